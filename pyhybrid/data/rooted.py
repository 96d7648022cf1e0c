"""Cuts the subgraphs of a few roots out of one large graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels.torch.index import lookup
from pyhybrid.checks import InputError
from pyhybrid.data.samplers import EdgeRooted, KHop, Roots, edges_from, root_numbers
from pyhybrid.sparse import SparseTensor


class Subgraphs(NamedTuple):
    """The part of a graph that some roots' tuples touch, with its `n` nodes numbered from 0.

    Attributes:
        A: All edges between those nodes, `[n, n, ...]`, with their values.
        X: The roots' tuples, `[n, n]` or `[n, n, n, 2]`.
        node_ids: Each node's number in the whole graph, rising: `x[node_ids]` are their features.
        roots: Each root's number here, in the order given: `h[roots]` are their results.
    """

    A: SparseTensor
    X: SparseTensor
    node_ids: Tensor
    roots: Tensor

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Subgraphs:
        """Return the same on another device."""
        parts: list[Any] = [part.to(torch.device(device), non_blocking=non_blocking) for part in self]
        return Subgraphs(*parts)


def subgraphs(A: SparseTensor, sampler: KHop | EdgeRooted, roots: Roots) -> Subgraphs:
    """Sample the tuples of some roots, and leave out the rest of the graph.

    Time and memory depend on the nodes reached and the edges that leave them, and not on the size of `A`.

    >>> from pyhybrid.data import KHop, subgraphs
    >>> path = SparseTensor.from_edge_index([[0, 1, 2, 3], [1, 2, 3, 4]])
    >>> part = subgraphs(path, KHop(1), [3, 0])
    >>> part.node_ids.tolist(), part.roots.tolist(), part.A.indices.tolist()
    ([0, 1, 3, 4], [2, 0], [[0, 2], [1, 3]])
    """
    if not isinstance(sampler, KHop | EdgeRooted):
        raise InputError(f"sampler is {sampler!r}; pass one that takes roots, KHop(hops) or EdgeRooted(hops)")
    roots = root_numbers(roots, A)
    if A._nonzero_fill() is not None:
        raise InputError("A has a fill value other than 0; the edges are its stored entries, so pass A.with_fill(None)")
    X = sampler(A, roots=roots)
    tuples = X._structure.tensor
    # A root that no edge leaves is in no triple. The renumbering keeps the order, so the entries stay sorted.
    node_ids, renumbered = torch.cat([roots, tuples.flatten()]).unique(return_inverse=True)
    X = SparseTensor(renumbered[len(roots) :].view_as(tuples), X.values, (len(node_ids),) * len(tuples))
    return Subgraphs(_induced(A, node_ids), X, node_ids, renumbered[: len(roots)])


def _induced(A: SparseTensor, node_ids: Tensor) -> SparseTensor:
    """Return `A[node_ids][:, node_ids]` for rising numbers, without a pass over all of A's rows or columns."""
    edges = A._structure.tensor
    leaving = edges_from(edges, node_ids)
    targets = lookup(node_ids, edges[1, leaving])
    inside = targets >= 0
    kept = leaving[inside]
    indices = torch.stack([torch.searchsorted(node_ids, edges[0, kept]), targets[inside]])
    values = None if A.values is None else A.values.index_select(0, kept)
    return SparseTensor(indices, values, (len(node_ids),) * 2, fill_value=0 if A._has_fill else None, attrs=A.attrs)
