"""Whole training steps on shuffled batches of molecules, and sampling."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks import matrix_products, plain_layers
from benchmarks.harness import OURS, Contender, Row, Workload, nbytes
from benchmarks.inputs import Source
from benchmarks.sparse_products import CHANNELS
from pyhybrid import nn
from pyhybrid.data import Batch, Collate, EdgeRooted, KHop

LAYERS = (nn.NGNNConv, nn.SSWLConv, nn.DSSGNNConv, nn.GNNAKConv, nn.SUNConv, nn.PPGNConv, nn.I2Conv)
#: The options of the layers' perceptrons.
VARIANTS = {
    "ReLU at depth 1": {"depth": 1, "activation": torch.nn.ReLU},
    "SiLU at depth 2": {"depth": 2, "activation": torch.nn.SiLU},
}
#: For the geometric mean of the layers' ratios to plain torch.
MEAN_TARGET = 3.5
GPU_TARGET = 2
_BATCHES, _BATCH_SIZE = 5, 128
_WORKERS = 4


class Model(torch.nn.Module):
    """Six residual layers between embeddings of the bonds and distances, and a linear readout."""

    def __init__(self, kind: Any, variant: str) -> None:
        super().__init__()
        self.bond, self.distance = torch.nn.Embedding(4, CHANNELS), torch.nn.Embedding(5, CHANNELS)
        self.layers = torch.nn.ModuleList(kind(CHANNELS, CHANNELS, **VARIANTS[variant]) for _ in range(6))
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


def _from_workers(collate: Collate, graphs: list[list[Any]], device: torch.device) -> Iterator[Batch]:
    """Yield batches as a GPU's user gets them. The workers also get ahead while a peer has its turn."""
    turns = itertools.cycle(range(len(graphs)))
    loader = DataLoader(graphs, None, sampler=turns, num_workers=_WORKERS, collate_fn=collate, pin_memory=True)
    for batch in loader:
        yield batch.to(device, non_blocking=True)


def _steps(source: Source, kind: Any, variant: str) -> Workload:
    """Return steps over the same shuffled batches. Only pyhybrid's collates, samples and builds plans."""
    device, collate = torch.get_default_device(), Collate(EdgeRooted(3) if kind.order == 3 else KHop(3))
    chosen = torch.randperm(len(source.graphs))[: _BATCHES * _BATCH_SIZE].view(_BATCHES, -1).tolist()
    graphs = [[source.graphs[number]._asdict() for number in numbers] for numbers in chosen]
    for graph in itertools.chain(*graphs):
        graph["edge_attr"] = graph["edge_index"].sum(0) % 4

    def load(graphs: list[Any]) -> Batch:
        with torch.device("cpu"):
            return collate(graphs).to(device)

    def prepared(batch: Batch) -> tuple[Any, ...]:
        at = plain_layers.precomputed(batch.A.shape[0], batch.A.indices, batch.X.indices)
        return at, batch.A.values, batch.X.values.view(batch.X.nnz, -1)[:, 0].clone(), batch.nodes.indices[0]

    ours = Model(kind, variant)
    theirs, inputs = copy.deepcopy(ours), itertools.cycle([prepared(load(part)) for part in graphs])
    loader = map(collate, itertools.cycle(graphs)) if device.type == "cpu" else _from_workers(collate, graphs, device)
    contenders = {
        OURS: _stepper(ours, lambda: ours(next(loader))),
        "plain torch": _stepper(theirs, lambda: theirs.plain(*next(inputs))),
    }
    # A step reads a batch, and reads and writes the parameters and Adam's two moments.
    state = 3 * nbytes(*ours.parameters())
    return Workload(
        contenders, state + nbytes([(graph["edge_index"], graph["edge_attr"]) for graph in graphs[0]]), state
    )


def _beside_its_products(source: Source, kind: Any, variant: str) -> Workload:
    workload = _steps(source, kind, variant)
    step = workload.contenders[OURS]
    batches = [matrix_products.recorded(step) for _ in range(_BATCHES)]
    replay = matrix_products.replayer(torch.get_default_device())
    for products in batches:
        replay(products)
    turns = itertools.cycle(batches)
    return workload._replace(contenders={OURS: step}, yardsticks={"its matrix products": lambda: replay(next(turns))})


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


def step_name(kind: Any, variant: str) -> str:
    """Return the name of the row that sets a model against plain torch."""
    return f"training step, {kind.__name__}, {variant}"


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads. On the CPU, a step may take 1.25 times as long as its matrix products alone."""
    for variant, kind in itertools.product(VARIANTS, LAYERS):
        name = step_name(kind, variant)
        yield Row(name, partial(_steps, source, kind, variant), 1.5, GPU_TARGET)
        if torch.get_default_device().type == "cpu":
            yield Row(f"{name}, beside its matrix products", partial(_beside_its_products, source, kind, variant), 0.8)
