"""Whole training steps on shuffled batches of molecules, and sampling."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import plain_layers
from benchmarks.harness import Contender, Row
from benchmarks.inputs import Source
from benchmarks.sparse_products import CHANNELS
from pyhybrid import nn
from pyhybrid.data import Batch, Collate, EdgeRooted, KHop

LAYERS = (nn.NGNNConv, nn.SSWLConv, nn.DSSGNNConv, nn.GNNAKConv, nn.SUNConv, nn.PPGNConv, nn.I2Conv)
_BATCHES, _BATCH_SIZE = 5, 128


class Model(torch.nn.Module):
    """Six residual layers between embeddings of the bonds and distances, and a linear readout."""

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.bond, self.distance = torch.nn.Embedding(4, CHANNELS), torch.nn.Embedding(5, CHANNELS)
        self.layers = torch.nn.ModuleList(kind(CHANNELS, CHANNELS) for _ in range(6))
        self.readout = torch.nn.Linear(CHANNELS, 1)
        torch.nn.init.normal_(self.bond.weight, std=0.3)

    def forward(self, batch: Batch) -> Tensor:
        """Return a number for each graph."""
        A, X = self.bond(batch.A), self.distance(batch.X[..., 0] if batch.X.dense_dim else batch.X)
        for layer in self.layers:
            X = X + layer(A, X)
        return self.readout(nn.pool_nodes(nn.pool_tuples(X, batch.nodes), batch.nodes))

    def plain(self, at: plain_layers.Indices, bonds: Tensor, distances: Tensor, owners: Tensor) -> Tensor:
        """Return the same in plain torch."""
        a, x = self.bond(bonds), self.distance(distances)
        for layer in self.layers:
            x = x + plain_layers.forward(layer, at, a, x)
        return self.readout(x.new_zeros(_BATCH_SIZE, CHANNELS).index_add_(0, owners, plain_layers.pooled(at, x, 0)))


def _steps(source: Source, kind: Any) -> dict[str, Contender]:
    """Return steps over the same shuffled batches. Only pyhybrid's collates, samples and builds plans."""
    device, collate = torch.get_default_device(), Collate(EdgeRooted(3) if kind.order == 3 else KHop(3))
    chosen = torch.randperm(len(source.graphs))[: _BATCHES * _BATCH_SIZE].view(_BATCHES, -1).tolist()
    graphs = [[source.graphs[number]._asdict() for number in numbers] for numbers in chosen]
    for graph in itertools.chain(*graphs):
        graph["edge_attr"] = graph["edge_index"].sum(0) % 4

    def load(graphs: list[Any]) -> Batch:
        return collate(graphs).to(device)

    def prepared(batch: Batch) -> tuple[Any, ...]:
        at = plain_layers.precomputed(batch.A.shape[0], batch.A.indices, batch.X.indices)
        return at, batch.A.values, batch.X.values.view(batch.X.nnz, -1)[:, 0].clone(), batch.nodes.indices[0]

    ours = Model(kind)
    theirs, inputs = copy.deepcopy(ours), itertools.cycle([prepared(load(part)) for part in graphs])
    loader = map(load, itertools.cycle(graphs))
    return {
        "pyhybrid": _stepper(ours, lambda: ours(next(loader))),
        "plain torch": _stepper(theirs, lambda: theirs.plain(*next(inputs))),
    }


def _stepper(model: Model, predict: Callable[[], Tensor]) -> Contender:
    # With a rate of 0 the update is computed in full, and the two models stay comparable.
    optimizer = torch.optim.Adam(model.parameters(), lr=0)

    def step() -> Tensor:
        optimizer.zero_grad()
        predicted = predict()
        predicted.abs().mean().backward()
        optimizer.step()
        return predicted.detach() / predicted.detach().abs().max()

    return step


def sampling(source: Source) -> Iterator[tuple[str, float, float]]:
    """Yield the seconds to collate 12,000 molecules and sample their 3-hop tuples, and the limit."""
    graphs, collate = list(itertools.islice(itertools.cycle(source.graphs), 12_000)), Collate(KHop(3))
    collate(graphs[:1000])
    start = time.perf_counter()
    collate(graphs)
    yield "3-hop tuples of 12,000 molecules, s", time.perf_counter() - start, 2


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads."""
    for kind in LAYERS:
        yield Row(f"training step, {kind.__name__}", partial(_steps, source, kind), 1.5)
