"""A higher-order GNN for molecules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import pyhybrid.nn as hnn
from pyhybrid import contract
from pyhybrid.data import Batch, EdgeRooted, KHop, ShortestPaths

LAYERS = {
    "ngnn": hnn.NGNNConv,
    "sswl": hnn.SSWLConv,
    "dssgnn": hnn.DSSGNNConv,
    "gnnak": hnn.GNNAKConv,
    "sun": hnn.SUNConv,
    "ppgn": hnn.PPGNConv,
    "et": hnn.EdgeTransformerConv,
    "i2": hnn.I2Conv,
}
ACTIVATIONS = {
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "leaky-relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "softplus": nn.Softplus,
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

    `atoms` counts the categories in each column of `x`, and `bonds` those of `edge_attr`. With `all_pairs`, the tuples
    are all pairs of atoms, and those more than `hops` apart start alike. The other options are the layers'.
    """

    def __init__(
        self,
        layer: str,
        atoms: Sequence[int],
        bonds: int,
        width: int,
        layers: int,
        hops: int,
        norm: str | None = "layer",
        *,
        all_pairs: bool = False,
        activation: Callable[[], nn.Module] = nn.ReLU,
        **options: Any,
    ) -> None:
        super().__init__()
        kind = LAYERS[layer]
        self.triples = kind.order == 3
        self.ignores_edges = kind in (hnn.PPGNConv, hnn.EdgeTransformerConv)
        self.atom = Categories(atoms, width)
        self.root = nn.Linear(width, width)
        if self.triples:
            self.sampler, self.distance = EdgeRooted(hops), Categories([hops + 2] * 2, width)
        elif all_pairs:
            self.sampler, self.distance = ShortestPaths(hops), nn.Embedding(hops + 2, width)
        else:
            self.sampler, self.distance = KHop(hops), nn.Embedding(hops + 1, width)
        self.bond = nn.Embedding(bonds, width)
        self.layers = nn.ModuleList(
            kind(width, width, norm=norm, activation=activation, **options) for _ in range(layers)
        )
        self.readout = nn.Sequential(nn.Linear(width, width), activation(), nn.Linear(width, 1))

    def forward(self, batch: Batch) -> Tensor:
        """Return the predictions, `[molecules]`."""
        h, A = self.atom(batch.x), self.bond(batch.A)

        # A tuple starts from its first atom, its last atom and their distances. `...` is the masked layout's batch dim.
        equation = "...i,...k->...ijk" if self.triples else "...i,...j->...ij"
        X = self.distance(batch.X) + contract(equation, self.root(h), h, onto=batch.X)
        if self.ignores_edges:
            # These layers read the graph from X alone. Every bond is one of X's pairs.
            X = X + A

        for layer in self.layers:
            X = X + layer(A, X)

        # bfloat16 has too few digits for a prediction.
        with torch.autocast(X.device.type, enabled=False):
            # An atom without bonds is the root of no triple, so its own features join in.
            per_atom = self.readout(h + hnn.pool_tuples(X, batch.nodes))
            # Dividing by a typical molecule's size keeps the first predictions on the scale of the targets.
            return hnn.pool_nodes(per_atom, batch.nodes)[:, 0] / 16
