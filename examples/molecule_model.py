"""A higher-order GNN for molecules, and its training on one process or several."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import pyhybrid.nn as hnn
from pyhybrid import contract
from pyhybrid.data import Batch, Collate, EdgeRooted, KHop

LAYERS = {
    "ngnn": hnn.NGNNConv,
    "sswl": hnn.SSWLConv,
    "dssgnn": hnn.DSSGNNConv,
    "gnnak": hnn.GNNAKConv,
    "sun": hnn.SUNConv,
    "ppgn": hnn.PPGNConv,
    "i2": hnn.I2Conv,
}


class Categories(nn.Module):
    """The mean of one embedding for each column of a plain, sparse or masked tensor of integers."""

    def __init__(self, counts: Sequence[int], width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(count, width) for count in counts)

    def forward(self, columns: Any) -> Any:
        """Turn `[..., columns]` into `[..., width]`."""
        first, *rest = (table(columns[..., number]) for number, table in enumerate(self.tables))
        return sum(rest, first) / len(self.tables)


class MoleculeGNN(nn.Module):
    """Predicts one number for each molecule of a sparse or masked `Batch` that `sampler` chose the tuples of.

    `atoms` counts the categories in each column of `x`, and `bonds` those of `edge_attr`.
    """

    def __init__(
        self, layer: str, atoms: Sequence[int], bonds: int, width: int, layers: int, hops: int, norm: str = "layer"
    ) -> None:
        super().__init__()
        kind = LAYERS[layer]
        self.triples, self.ignores_edges = kind.order == 3, kind is hnn.PPGNConv
        self.sampler = EdgeRooted(hops) if self.triples else KHop(hops)
        self.atom, self.root = Categories(atoms, width), nn.Linear(width, width)
        self.distance = Categories([hops + 2] * 2, width) if self.triples else nn.Embedding(hops + 1, width)
        self.bond = nn.Embedding(bonds, width)
        self.layers = nn.ModuleList(kind(width, width, norm=norm) for _ in range(layers))
        self.readout = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, batch: Batch) -> Tensor:
        """Return the predictions, `[molecules]`."""
        h, A = self.atom(batch.x), self.bond(batch.A)

        # A tuple starts from its first atom, its last atom and their distances. `...` is the masked layout's batch dim.
        equation = "...i,...k->...ijk" if self.triples else "...i,...j->...ij"
        X = self.distance(batch.X) + contract(equation, self.root(h), h, onto=batch.X)
        if self.ignores_edges:
            # PPGN reads the graph from X alone. Every bond is one of X's pairs.
            X = X + A

        for layer in self.layers:
            X = X + layer(A, X)

        # An atom without bonds is the root of no triple, so its own features join in.
        per_atom = self.readout(h + hnn.pool_tuples(X, batch.nodes))
        # Dividing by a typical molecule's size keeps the first predictions on the scale of the targets.
        return hnn.pool_nodes(per_atom, batch.nodes)[:, 0] / 16


def place() -> tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def summed(tensor: Tensor) -> Tensor:
    """Add a tensor up over the processes, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


class Trainer:
    """Trains a model on standardised targets. Every process is given the whole of each batch, and takes its share."""

    def __init__(self, model: MoleculeGNN, train: Sequence[Any], layout: str, device: torch.device) -> None:
        self.model, self.train, self.device = model.to(device), train, device
        self.parallel = DistributedDataParallel(model) if dist.is_initialized() else model
        self.collate = Collate(model.sampler, layout)
        self.mean, self.std = targets(train).mean().item(), targets(train).std().item()

    def _errors(self, model: nn.Module, molecules: Sequence[Any]) -> Tensor:
        """Return the absolute error on each molecule, in standard deviations."""
        batch = self.collate(molecules).to(self.device)
        return (model(batch) - (batch.y.double() - self.mean) / self.std).abs()

    def backward(self, molecules: Sequence[Any]) -> Tensor:
        """Give every process the gradient of the mean error on `molecules`. Return the sum of its own errors."""
        rank, processes = place()
        share = molecules[rank::processes]
        # The others wait for this process's gradient, so without a share it runs one molecule and counts none.
        total = self._errors(self.parallel, share or molecules[:1])[: len(share)].sum()
        # DistributedDataParallel takes the mean over the processes, whose shares may differ in size.
        (total * processes / len(molecules)).backward()
        return total.detach()

    @torch.no_grad()
    def error(self, molecules: Sequence[Any], batch_size: int) -> float:
        """Return the mean absolute error, in the target's unit."""
        rank, processes = place()
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        self.model.eval()
        for start in range(0, len(molecules), batch_size)[rank::processes]:
            total += self._errors(self.model, molecules[start : start + batch_size]).sum()
        self.model.train()
        return summed(total).item() * self.std / len(molecules)

    def fit(self, watched: Sequence[Any], epochs: int, batch_size: int, seed: int) -> list[tuple[float, float]]:
        """Train. Return, for each epoch, the error on its batches and then that on `watched`."""
        steps, curve = epochs * math.ceil(len(self.train) / batch_size), []
        optimizer = torch.optim.Adam(self.model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=4e-3, total_steps=steps)
        shuffling = torch.Generator().manual_seed(seed)
        with tqdm(total=steps, unit="batch", disable=place()[0] > 0) as progress:
            for epoch in range(epochs):
                progress.set_description(f"epoch {epoch + 1}/{epochs}")
                total, seen = 0.0, 0
                for chosen in torch.randperm(len(self.train), generator=shuffling).split(batch_size):
                    optimizer.zero_grad()
                    total += summed(self.backward([self.train[n] for n in chosen.tolist()])).item() * self.std
                    optimizer.step()
                    schedule.step()
                    seen += len(chosen)
                    progress.set_postfix(train_mae=total / seen, refresh=False)
                    progress.update()
                curve.append((total / seen, self.error(watched, batch_size)))
        return curve


def targets(molecules: Sequence[Any]) -> Tensor:
    """Return each molecule's target, in float64."""
    return torch.tensor([molecule.y.item() for molecule in molecules], dtype=torch.float64)
