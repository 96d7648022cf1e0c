"""Small graphs and models for the tests of whole training steps."""

import torch

from pyhybrid import contract, nn

CHANNELS = 8


def graphs(count, seed=0):
    """Return rings with a chord, of different sizes."""
    generator, found = torch.Generator().manual_seed(seed), []
    for size in torch.randint(5, 12, (count,), generator=generator).tolist():
        sources, targets = torch.tensor([*range(size), 0]), torch.tensor([*range(1, size), 0, 2])
        edges = torch.stack([torch.cat([sources, targets]), torch.cat([targets, sources])])
        found.append({"edge_index": edges, "edge_attr": edges.sum(0) % 4, "num_nodes": size})
    return found


class UsersLayer(torch.nn.Module):
    """What a researcher might write, with derived structures, attention and a message that cannot be fused."""

    order = 2

    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = torch.nn.Linear(inputs, outputs)

    def forward(self, A, X):
        mirrored = X.transpose(-3, -2)
        paths = contract("...ik,...kj->...ij", mirrored, A, product=lambda x, a: self.linear(x + a), aggr="max")
        weighted = contract(
            "...ik,...kj->...ij", paths + X, X, onto=X, score=lambda a, b: (a * b).sum(-1, keepdim=True) / 8
        )
        first = contract("...ik,...kj->...ij", X.remove_diagonal(), A, onto=X, aggr="any")
        return torch.softmax(weighted + first, -2)


class Model(torch.nn.Module):
    def __init__(self, kind, depth):
        super().__init__()
        self.bond, self.distance = torch.nn.Embedding(4, CHANNELS), torch.nn.Embedding(5, CHANNELS)
        self.layers = torch.nn.ModuleList(kind(CHANNELS, CHANNELS) for _ in range(depth))
        self.readout = torch.nn.Linear(CHANNELS, 1)

    def forward(self, batch):
        A, X = self.bond(batch.A), self.distance(batch.X[..., 0] if batch.X.dense_dim else batch.X)
        for layer in self.layers:
            X = X + layer(A, X)
        return self.readout(nn.pool_nodes(nn.pool_tuples(X, batch.nodes), batch.nodes))

    def step(self, batch):
        """Return the predictions and the gradients."""
        self.zero_grad()
        predicted = self(batch)
        predicted.square().mean().backward()
        return [predicted.detach(), *[weight.grad for weight in self.parameters() if weight.grad is not None]]
