"""Molecules and seeded random graphs."""

import functools
import importlib.util
import random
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
    The network is that of an edge list, or a random one.
    """

    def __init__(self, path: Path | None, edge_list: Path | None = None) -> None:
        self.path = path
        self.edge_list = edge_list
        self.network_name = edge_list.name if edge_list else "a random graph with hubs"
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
    def network(self) -> Graph:
        """One large graph, with sorted, distinct edges in both directions."""
        with torch.device("cpu"):
            if self.edge_list is None:
                # As in SNAP's Facebook graph: 4,039 nodes, 88,000 friendships, and up to a thousand for one node.
                draws = torch.rand(2, 90_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
                ends = (draws**1.7 * 4039).long()
            else:
                listed = np.loadtxt(self.edge_list, np.int64, comments=("#", "%"), usecols=(0, 1), ndmin=2)
                ends = torch.from_numpy(listed).T
            names, ends = ends.unique(return_inverse=True)
            nodes = len(names)
            keys = torch.cat([ends[0] * nodes + ends[1], ends[1] * nodes + ends[0]]).unique()
            return Graph(torch.stack([keys // nodes, keys % nodes]), nodes)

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
    return torch.searchsorted(rows, torch.arange(count + 1))
