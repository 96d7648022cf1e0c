"""Batches, layers and training on a device."""

import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pyhybrid import MaskedTensor, nn
from pyhybrid.data import Collate, EdgeRooted, KHop, Resistance, ShortestPaths
from tests.devices.comparison import CPU, agree
from tests.oracle import sample

pytestmark = pytest.mark.usefixtures("like_cuda_or_mps")

LAYERS = [getattr(nn, name) for name in nn.__all__ if name.endswith("Conv")]
LAYOUTS = ["sparse", "masked"]
WIDTH = 8


@pytest.fixture
def graphs():
    def graph(nodes):
        upper = (torch.rand(nodes, nodes) < 0.5).triu(1)
        edges = (upper | upper.T).nonzero().T
        bonds = torch.randint(2, edges.shape[1:])
        return {"x": torch.randint(3, (nodes, 2)), "edge_index": edges, "edge_attr": bonds, "y": torch.randn(())}

    return [graph(nodes) for nodes in (5, 1, 6)]


def contents(batch):
    return batch.x, batch.A, batch.X, batch.nodes, batch.y, batch.edge_index, batch.batch, batch.ptr, batch.sizes


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sampler", [KHop(2), EdgeRooted(1), ShortestPaths(), Resistance()], ids=repr)
def test_collating_graphs_that_are_on_the_device(device, graphs, layout, sampler):
    def collated(like):
        moved = [{name: field.to(like.device) for name, field in graph.items()} for graph in graphs]
        return contents(Collate(sampler, layout)(moved))

    agree(collated, device, torch.empty(0), order=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_taking_a_moved_batch_apart(device, graphs, layout):
    def parts(batch):
        return contents(batch), batch.split(batch.X), [list(graph.values()) for graph in batch.unbatch()]

    agree(parts, device, Collate(KHop(2), layout)(graphs))


class Network(torch.nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.bond, self.distance = torch.nn.Embedding(2, WIDTH), torch.nn.Embedding(4, WIDTH)
        self.layer = kind(WIDTH, WIDTH, **options)

    def forward(self, batch):
        X = self.distance(batch.X[..., 0] if batch.X.dense_dim else batch.X)
        X = self.layer(self.bond(batch.A), X)
        return X, nn.pool_nodes(nn.pool_tuples(X, batch.nodes), batch.nodes)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", LAYERS)
def test_layers(device, graphs, kind, layout):
    def step(network, batch):
        return network(batch), list(network.buffers())

    agree(step, device, Network(kind), Collate(EdgeRooted(1) if kind.order == 3 else KHop(2), layout)(graphs))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("options", "training"), [({"norm": "layer", "activation": torch.nn.SiLU, "depth": 2}, True), ({}, False)]
)
def test_options_of_layers(device, graphs, layout, options, training):
    network = Network(nn.NGNNConv, **options).train(training)
    agree(Network.__call__, device, network, Collate(KHop(2), layout)(graphs))


@pytest.mark.parametrize("holder", [nn.HybridBuffer, nn.HybridParameter])
@pytest.mark.parametrize("kind", LAYOUTS)
def test_holders_move_and_load(device, holder, kind):
    held, other = (holder(sample((4, 4), dtype=torch.float32).build(kind)) for _ in range(2))
    agree(lambda module: module(), device, held)
    held.to(device).load_state_dict(other.state_dict())
    assert held().device == device
    assert torch.equal(held().cpu(), other())


def test_a_transformer_on_padded_sequences(device):
    encoder = torch.nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.0, batch_first=True)
    tokens = MaskedTensor.from_lengths(torch.randn(3, 4, WIDTH), [4, 1, 2])
    agree(lambda encoder, tokens: encoder(tokens), device, encoder, tokens)


def test_dropout_keeps_the_entries(device):
    X = MaskedTensor.from_lengths(torch.ones(2, 100), [100, 50]).to(device)
    for tensor in (X, X.to_sparse()):
        dropped = torch.nn.Dropout(0.5)(tensor).to_dense()
        assert set(dropped[X.mask].tolist()) == {0, 2}
        assert not dropped[~X.mask].any()


@pytest.mark.standin_only  # The example needs tqdm.
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_molecule_example_trains(device, graphs, layout, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from molecule_model import MoleculeGNN
    from molecule_training import Recipe, Trainer

    molecules = [SimpleNamespace(**graph) for graph in graphs]
    model = MoleculeGNN("sswl", (3, 3), 2, WIDTH, layers=1, hops=2)
    recipe = Recipe(epochs=2, minutes=None, batch_size=3, learning_rate=0.01, weight_decay=0, seed=0)
    found, expected = (
        Trainer(copy.deepcopy(model), molecules, layout, on).fit(molecules, recipe).curve for on in (device, CPU)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
