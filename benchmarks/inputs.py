"""Molecules and seeded random graphs."""

import functools
import importlib.util
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Graph(NamedTuple):
    """Directed edges `[2, edges]`, on the CPU."""

    edge_index: Tensor
    num_nodes: int


class Batch(NamedTuple):
    """Graphs side by side, with their 3-hop tuples. Both lists of indices are sorted."""

    nodes: int
    edges: Tensor
    tuples: Tensor


class Source:
    """Where the inputs come from.

    The molecules are those of a CSV of SMILES, RDKit's own, or without RDKit, random ones of drug size.
    The networks are those of edge lists, or random ones. The matrices are those of Matrix Market files.
    """

    def __init__(self, path: Path | None, edge_lists: Sequence[Path] = (), matrices: Sequence[Path] = ()) -> None:
        self.path = path
        self.edge_lists = edge_lists
        self.matrices = matrices
        self.real = path is not None or importlib.util.find_spec("rdkit") is not None
        self.name = path.name if path else "RDKit's NCI set" if self.real else "random molecule-like graphs"

    @functools.cached_property
    def graphs(self) -> list[Graph]:
        """All the molecules."""
        if not self.real:
            return [_molecule_like(random.Random(seed)) for seed in range(2048)]
        from examples.readers.smiles import DEFAULT_CSV, read_molecules

        with torch.device("cpu"):
            return [Graph(one.edge_index, one.num_nodes) for one in read_molecules(self.path or DEFAULT_CSV).molecules]

    @functools.cached_property
    def networks(self) -> dict[str, Graph]:
        """Large graphs by name, with sorted, distinct edges in both directions."""
        with torch.device("cpu"):
            if self.edge_lists:
                return {path.stem: _undirected(_listed_edges(path)) for path in self.edge_lists}
            return {
                # As in PubMed: 19,717 nodes, 44,000 citations, and up to about 200 for one node.
                "random citations": _undirected(_random_edges(19_717, 44_400, 1.1), 19_717),
                # As in SNAP's Facebook graph: 4,039 nodes, 88,000 friendships, and up to a thousand for one node.
                "random friendships": _undirected(_random_edges(4039, 93_000, 1.0), 4039),
            }

    @property
    def network(self) -> Graph:
        """The last of the networks."""
        return list(self.networks.values())[-1]

    def padded(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the adjacency matrices of the first molecules, and the mask of their node pairs."""
        graphs = self.graphs[:count]
        sizes = torch.tensor([graph.num_nodes for graph in graphs])
        nodes = torch.arange(int(sizes.max())) < sizes[:, None]
        mask = nodes[:, :, None] & nodes[:, None]
        adjacency = torch.zeros_like(mask)
        for matrix, graph in zip(adjacency, graphs, strict=True):
            matrix[tuple(graph.edge_index.to(mask.device))] = True
        return adjacency, mask

    def batch(self, count: int) -> Batch:
        """Return the first molecules as one block-diagonal graph."""
        adjacency, mask = self.padded(count)
        nodes = mask.diagonal(0, 1, 2)
        step = adjacency.float() + nodes.diag_embed()
        numbers = nodes.flatten().cumsum(0).view_as(nodes) - 1

        def indices(matrices: Tensor) -> Tensor:
            graph, row, column = matrices.nonzero().T
            return torch.stack([numbers[graph, row], numbers[graph, column]])

        return Batch(int(nodes.sum()), indices(adjacency), indices(step @ step @ step))


def _listed_edges(path: Path) -> Tensor:
    """Return the edges of a file, with the nodes numbered from 0."""
    listed = np.loadtxt(path, np.int64, comments=("#", "%"), usecols=(0, 1), ndmin=2)
    return torch.from_numpy(listed).T.unique(return_inverse=True)[1]


def _random_edges(nodes: int, edges: int, spread: float) -> Tensor:
    """Return edges between nodes whose degrees are log-normal, with `spread` as the deviation of their logarithms."""
    generator = torch.Generator().manual_seed(0)
    weights = (spread * torch.special.ndtri((torch.arange(nodes) + 0.5) / nodes)).exp()
    shuffled = weights[torch.randperm(nodes, generator=generator)]
    return torch.multinomial(shuffled, 2 * edges, replacement=True, generator=generator).view(2, edges)


def _undirected(ends: Tensor, nodes: int | None = None) -> Graph:
    nodes = nodes or int(ends.max()) + 1
    keys = torch.cat([ends[0] * nodes + ends[1], ends[1] * nodes + ends[0]]).unique()
    return Graph(torch.stack([keys // nodes, keys % nodes]), nodes)


def _molecule_like(generator: random.Random) -> Graph:
    """Return a chain with short branches and a few rings."""
    size = generator.randint(12, 34)
    bonds = {(max(0, node - generator.choice([1, 1, 1, 2])), node) for node in range(1, size)}
    bonds |= {(start, start + 5) for start in generator.sample(range(size - 5), 3)}
    edges = torch.tensor(sorted(bonds), device="cpu").T
    return Graph(torch.cat([edges, edges.flip(0)], 1), size)


def random_graph(nodes: int, edges: int, skew: float = 1.0) -> Tensor:
    """Return about `edges` sorted, distinct edges. A `skew` above 1 makes hubs."""
    ends = (torch.rand(2, edges, dtype=torch.float64) ** skew * nodes).long()
    keys = (ends[0] * nodes + ends[1]).unique()
    return torch.stack([keys // nodes, keys % nodes])


def pointers(rows: Tensor, count: int) -> Tensor:
    """Return the CSR pointers of sorted row indices."""
    return torch.searchsorted(rows, torch.arange(count + 1, device=rows.device))
