"""Tuple samplers. Each takes the adjacency matrix of a whole batch, and the number of nodes in each of its graphs."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.remembering import cached_on
from pyhybrid._kernels.torch.index import expand
from pyhybrid._planning.structures import Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.precision import device_with_float64
from pyhybrid.checks import InputError
from pyhybrid.sparse import SparseTensor

Sizes = Sequence[int] | Tensor | None
#: The numbers of some nodes, or a boolean for every node.
Roots = Sequence[int] | Set[int] | Tensor

# The peak memory for each tuple, temporaries included. tests/test_batch_memory.py compares them with the process's.
_BYTES_FOR_A_NEAR_PAIR = 112
_BYTES_FOR_A_TRIPLE = 68
_BYTES_FOR_A_PATH = 84
_BYTES_FOR_A_RESISTANCE = 128
_FEWER_HOPS = "use fewer hops, smaller graphs, or a few roots= at a time"


def _edges(A: SparseTensor) -> Pattern:
    if checks.instance(A, SparseTensor, "A").sparse_dim != 2 or A.shape[0] != A.shape[1]:
        raise InputError(f"A has the sparse shape {list(A.sparseshape)}; it must be [nodes, nodes]")
    return A._structure


def _refusal(bytes_each: int, remedy: str, held: int = 0) -> Callable[[int], None]:
    """Return a function that raises if a number of tuples cannot fit on the CPU, beside the bytes `held`."""

    def require(count: int) -> None:
        memory.require(held + bytes_each * count, torch.device("cpu"), f"the first {count:,} tuples", remedy)

    return require


def _distances(
    edges: Tensor, nodes: int, hops: int, require: Callable[[int], None], roots: Tensor | None = None
) -> Tensor:
    from pyhybrid._kernels.numba import search  # importing Numba takes a while

    return search.distances(edges.cpu(), nodes, min(hops, nodes), require, roots).to(edges.device)


def root_numbers(roots: Roots, A: SparseTensor) -> Tensor:
    """Check a user's roots, and return their numbers on A's device."""
    nodes = _edges(A).shape[0]
    given = checks.tensor(sorted(roots) if isinstance(roots, Set) else roots, "roots")
    if given.dtype is torch.bool:
        if given.shape != (nodes,):
            raise InputError(f"roots is a mask of shape {list(given.shape)}; it must be [{nodes}], one for each node")
        given = given.nonzero()[:, 0]
    numbers = checks.indices(given, "roots", ("roots",)).to(A.device, torch.int64)
    if len(numbers):
        checks.in_range(int(numbers.min()), int(numbers.max()), nodes, "roots", "the nodes")
    return numbers


def edges_from(edges: Tensor, nodes: Tensor) -> Tensor:
    """Return the positions, among sorted edges, of those that leave some nodes. The others are not read."""
    starts = torch.searchsorted(edges[0], nodes)
    return expand(starts, torch.searchsorted(edges[0], nodes, right=True) - starts)[1]


def _on_cpu(edges: Pattern) -> Tensor:
    """Return the edges for a search. Those of a GPU are copied once, and not for each batch of roots."""
    return edges.tensor if edges.tensor.is_cpu else cached_on("on the CPU", [edges], edges.tensor.cpu)


class _Pairs:
    """All pairs of nodes within each graph, in order."""

    def __init__(self, edges: Pattern, sizes: Sizes, bytes_each: int) -> None:
        nodes, device = edges.shape[0], edges.device
        self.sizes = checks.indices([nodes] if sizes is None else sizes, "sizes", ("graphs",)).to(device, torch.int64)
        if (self.sizes < 0).any() or self.sizes.sum() != nodes:
            raise InputError(
                f"sizes must count the nodes of each graph, {nodes} in all; they add to {self.sizes.sum()}"
            )
        count = int(self.sizes.cpu().double().square().sum())
        remedy = "use KHop, or " + ("pass the sizes of the graphs" if sizes is None else "fewer or smaller graphs")
        memory.require(bytes_each * count, device, f"all {count:,} pairs", remedy)
        #: The search runs on the CPU, wherever the pairs are. It lists three int64 for each.
        self.require_search = _refusal(24, remedy)
        starts, lengths = (
            part.repeat_interleave(self.sizes) for part in (self.sizes.cumsum(0) - self.sizes, self.sizes)
        )
        if (starts[edges.tensor[0]] != starts[edges.tensor[1]]).any():
            raise InputError("an edge of A joins two graphs; sizes must list the graphs in the order of their nodes")
        self.indices, self._shifts = torch.stack(expand(starts, lengths)), lengths.cumsum(0) - lengths - starts

    def holding(self, coordinates: Tensor, values: Tensor, elsewhere: int) -> Tensor:
        """Return one value for each pair."""
        places = self._shifts[coordinates[0]] + coordinates[1]
        return values.new_full(self.indices.shape[1:], elsewhere).index_put_((places,), values)


@dataclass(frozen=True)
class KHop:
    """The pairs `(i, j)` with a path of at most `hops` edges from `i` to `j`. Each holds its distance.

    >>> from pyhybrid.data import KHop
    >>> X = KHop(1)(SparseTensor.from_edge_index([[0, 1], [1, 2]]))
    >>> X.indices.tolist(), X.values.tolist()
    ([[0, 0, 1, 1, 2], [0, 1, 1, 2, 2]], [0, 1, 0, 1, 0])
    >>> KHop(1)(SparseTensor.from_edge_index([[0, 1], [1, 2]]), roots=[1]).indices.tolist()
    [[1, 1], [1, 2]]
    """

    hops: int = 3

    def __post_init__(self) -> None:
        checks.size(self.hops, "hops")

    def __call__(self, A: SparseTensor, sizes: Sizes = None, *, roots: Roots | None = None) -> SparseTensor:
        """Return the tuples as `[nodes, nodes]`, int64: all, or those whose `i` is among the `roots`."""
        edges = _edges(A)
        chosen = None if roots is None else root_numbers(roots, A).unique().cpu()
        require = _refusal(_BYTES_FOR_A_NEAR_PAIR, _FEWER_HOPS)
        found = _distances(_on_cpu(edges), edges.shape[0], int(self.hops), require, chosen).to(A.device)
        return SparseTensor(found[:2], found[2].clone(), edges.shape)


@dataclass(frozen=True)
class EdgeRooted:
    """The triples `(i, j, k)` of an edge `(i, j)` and a node at most `hops` edges from either end, for `I2Conv`.

    Each holds the distances from `i` and from `j` to `k`, with `hops + 1` for any longer one.

    >>> from pyhybrid.data import EdgeRooted
    >>> EdgeRooted(1)(SparseTensor.from_edge_index([[0], [1]])).values.tolist()
    [[0, 2], [1, 0]]
    """

    hops: int = 3

    def __post_init__(self) -> None:
        checks.size(self.hops, "hops")

    def __call__(self, A: SparseTensor, sizes: Sizes = None, *, roots: Roots | None = None) -> SparseTensor:
        """Return the tuples as `[nodes, nodes, nodes, 2]`, int64: all, or those whose `i` is among the `roots`."""
        from pyhybrid._kernels.numba import search  # importing Numba takes a while

        edges = _on_cpu(_edges(A))
        if roots is not None:
            edges = edges[:, edges_from(edges, root_numbers(roots, A).unique().cpu())].contiguous()
        near = KHop(self.hops)(A, roots=None if roots is None else edges.flatten())
        pairs, depths = near._structure.tensor.cpu(), near._stored().cpu()
        require = _refusal(_BYTES_FOR_A_TRIPLE, _FEWER_HOPS, held=_BYTES_FOR_A_NEAR_PAIR * near.nnz)
        triples, values = search.around_edges(edges, pairs, depths, int(self.hops) + 1, require)
        return SparseTensor(triples.to(A.device), values.to(A.device), (A.shape[0],) * 3)


@dataclass(frozen=True)
class ShortestPaths:
    """All pairs `(i, j)` within each graph. Each holds the length of the shortest path from `i` to `j`, or -1.

    With a `cutoff`, longer and missing paths are both `cutoff + 1`, which suits an embedding.

    >>> from pyhybrid.data import ShortestPaths
    >>> ShortestPaths()(SparseTensor.from_edge_index([[0], [1]])).to_dense().tolist()
    [[0, 1], [-1, 0]]
    """

    cutoff: int | None = None

    def __post_init__(self) -> None:
        checks.size(self.cutoff or 0, "cutoff")

    def __call__(self, A: SparseTensor, sizes: Sizes = None) -> SparseTensor:
        """Return the tuples as `[nodes, nodes]`, int64."""
        edges = _edges(A)
        pairs, nodes = _Pairs(edges, sizes, _BYTES_FOR_A_PATH), edges.shape[0]
        hops = nodes if self.cutoff is None else int(self.cutoff)
        found = _distances(edges.tensor, nodes, hops, pairs.require_search)
        values = pairs.holding(found, found[2], -1 if self.cutoff is None else self.cutoff + 1)
        return SparseTensor(pairs.indices, values, edges.shape)


@dataclass(frozen=True)
class Resistance:
    """All pairs within each graph. Each holds its resistance distance, or -1 if no path joins it.

    Two neighbours are joined by one unit resistor, whatever the direction and value of their edges.

    >>> from pyhybrid.data import Resistance
    >>> Resistance()(SparseTensor.from_edge_index([[0, 1, 2], [1, 2, 0]])).to_dense()[0]
    tensor([0.0000, 0.6667, 0.6667])
    """

    def __call__(self, A: SparseTensor, sizes: Sizes = None) -> SparseTensor:
        """Return the tuples as `[nodes, nodes]`, of torch's default dtype."""
        edges = _edges(A)
        if (precise := device_with_float64(A.device)) != A.device:
            return self(A.to(precise), sizes).to(A.device)
        pairs, nodes = _Pairs(edges, sizes, _BYTES_FOR_A_RESISTANCE), edges.shape[0]
        both = torch.cat([edges.tensor, edges.tensor.flip(0)], 1)
        one = torch.ones((), dtype=torch.float64, device=edges.device)
        adjacent = pairs.holding(both, one, 0)
        joined = pairs.holding(_distances(both, nodes, nodes, pairs.require_search), one, 0)
        values, starts = torch.empty_like(adjacent), pairs.sizes.square().cumsum(0) - pairs.sizes.square()
        for size in pairs.sizes.unique().tolist():
            places = starts[pairs.sizes == size, None, None] + torch.arange(size**2, device=one.device).view(size, size)
            links, same = adjacent[places], joined[places]
            # Adding the projection onto its null space makes the Laplacian invertible, and changes no distance.
            inverse = torch.linalg.inv(links.sum(2).diag_embed() - links + same / same.sum(2, keepdim=True))
            own = inverse.diagonal(0, 1, 2)
            values[places] = (own[:, :, None] + own[:, None] - (inverse + inverse.mT)).where(same > 0, -1)
        return SparseTensor(pairs.indices, values.to(torch.get_default_dtype()), edges.shape)
