"""Whole training runs, against the same models in plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyhybrid import MaskedTensor, SparseTensor
from pyhybrid.nn import HybridParameter
from tests.oracle import close


class Tagger(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.positions = nn.Parameter(torch.randn(6, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, norm_first=norm_first)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.RMSNorm(8), enable_nested_tensor=not norm_first)
        self.head = nn.Linear(8, 5)

    def forward(self, words, padding=None):
        x = self.embedding(words) + self.positions[: words.shape[1]]
        return self.head(self.encoder(x, src_key_padding_mask=padding))


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_encoder_on_padded_sequences(norm_first):
    sentences = [torch.randint(11, (length,)) for length in (6, 1, 4, 3)]
    tags = [sentence % 5 for sentence in sentences]
    words = MaskedTensor.from_list(sentences)
    ours = Tagger(norm_first).double()
    theirs = copy.deepcopy(ours)
    optimiser = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], 0.1, momentum=0.9)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

    padded = nn.utils.rnn.pad_sequence(sentences, batch_first=True)
    targets = nn.utils.rnn.pad_sequence(tags, batch_first=True, padding_value=criterion.ignore_index)
    padding = targets == criterion.ignore_index
    losses = []
    for _ in range(8):
        loss = criterion(ours(words).transpose(1, 2), MaskedTensor.from_list(tags))
        expected = criterion(theirs(padded, padding).transpose(1, 2), targets)
        close(loss, expected)
        optimiser.zero_grad()
        (loss + expected).backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    with torch.no_grad():
        expected = theirs(padded, padding)[~padding]
        close(ours.eval()(words).data[~padding], expected)
        close(ours(words, padding).data[~padding], expected)


NODES = 12


class GCN(nn.Module):
    def __init__(self, edges):
        super().__init__()
        self.A = HybridParameter(SparseTensor(edges, shape=(NODES, NODES)))
        self.first = nn.Linear(4, 8)
        self.second = nn.Linear(8, 3)

    def adjacency(self):
        A = self.A().sigmoid()
        A = A.filter(torch.rand(A.nnz) > 0.3) + SparseTensor.eye(NODES, dtype=A.dtype)
        scale = A.sum(1).rsqrt()
        return A * scale[:, None] * scale

    def forward(self, x):
        A = self.adjacency()
        return A @ self.second((A @ self.first(x)).relu())


class DenseGCN(GCN):
    def adjacency(self):
        weights = self.A.values.sigmoid()
        weights = weights * (torch.rand(len(weights)) > 0.3)
        A = weights.new_zeros(NODES, NODES).index_put(tuple(self.A.indices), weights) + torch.eye(NODES)
        scale = A.sum(1).rsqrt()
        return A * scale[:, None] * scale


def test_a_gcn_with_a_learnable_adjacency_saved_and_resumed(tmp_path):
    edges = (torch.rand(NODES, NODES) < 0.3).fill_diagonal_(False).nonzero().T
    x = torch.randn(NODES, 4, dtype=torch.float64)
    labels, known = torch.randint(3, (NODES,)), torch.rand(NODES) < 0.6

    def started(kind, edges, seed):
        torch.manual_seed(seed)
        model = kind(edges).double()
        return model, torch.optim.Adam(model.parameters(), 0.05)

    def train(model, optimiser, targets, steps):
        for step in steps:
            torch.manual_seed(step)
            optimiser.zero_grad()
            F.cross_entropy(model(x), targets).backward()
            optimiser.step()

    reference, optimiser = started(DenseGCN, edges, 1)
    train(reference, optimiser, labels.where(known, -100), range(6))

    model, optimiser = started(GCN, edges, 1)
    train(model, optimiser, MaskedTensor(labels, known), range(3))
    torch.save([model.state_dict(), optimiser.state_dict()], tmp_path / "checkpoint.pt")
    # The checkpoint brings the graph too.
    model, optimiser = started(GCN, edges[:, :1], 2)
    for part, state in zip((model, optimiser), torch.load(tmp_path / "checkpoint.pt"), strict=True):
        part.load_state_dict(state)
    train(model, optimiser, MaskedTensor(labels, known), range(3, 6))

    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert (model.A().values != 1).any()
