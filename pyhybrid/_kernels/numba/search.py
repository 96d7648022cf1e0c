"""Breadth-first search from all or some nodes of a graph, and the union of what the two ends of each edge reach."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numba.extending import register_jitable
from torch import Tensor

from pyhybrid._kernels.numba.buffers import length
from pyhybrid._kernels.numba.launch import CPU, Kernel, empty, parts_for, share
from pyhybrid._kernels.numba.sorting import group
from pyhybrid._kernels.torch.index import pointers_of
from pyhybrid._runtime import memory

# Searches are counted in rounds, so that a result that cannot fit is refused early.
_PAIRS_IN_A_ROUND = 1 << 26
_FIRST_TABLE_SIZE = 1 << 10
#: In `ends`: the root reaches more nodes than the hash table takes.
_OVERFLOWED = -1
#: About 2**31 divided by the golden ratio, which spreads evenly spaced nodes over a table.
_HASH_FACTOR = 0x4F1BBCDD


@register_jitable(_nrt=False, error_model="numpy")
def _first_edge(pointers: Any, sources: Any, node: int) -> int:
    """Return where a node's edges start. Without `pointers`, bisect the sorted `sources`."""
    if pointers is not None:
        return pointers[node]
    low, high = 0, length(sources)
    while low < high:
        middle = (low + high) >> 1
        if sources[middle] < node:
            low = middle + 1
        else:
            high = middle
    return low


@register_jitable(_nrt=False, error_model="numpy")
def _claim(holders: Any, depths: Any, base: int, size: int, node: int) -> int:
    """Return the place of a node's depth: in a hash table whose places have `holders`, or else at its own number."""
    if holders is None:
        return base + node
    place = (node * _HASH_FACTOR & 0x7FFFFFFF) * size >> 31
    while depths[base + place] >= 0 and holders[base + place] != node:
        place = (place + 1) & (size - 1)
    holders[base + place] = node
    return base + place


@Kernel
def _search(
    part: int, parts: int, pointers: Any, sources: Any, targets: Any, roots: Any, hops: int, begin: int, end: int,
    size: int, holders: Any, depths: Any, queue: Any, ends: Any, out: Any,
) -> None:  # fmt: skip
    """Count what each root reaches in `ends`, or given those counts' running sum, list it in `out`.

    Each part has `size` places of `holders`, `depths` and `queue`. The queue holds places of `depths`.
    """
    base = part * size
    start, stop = share(end - begin, part, parts)
    for number in range(begin + start, begin + stop):
        queue[base] = _claim(holders, depths, base, size, roots[number])
        depths[queue[base]] = 0
        head, tail = 0, 1
        overflowed = False
        while head < tail and depths[queue[base + head]] < hops and not overflowed:
            here = queue[base + head]
            node = here - base if holders is None else holders[here]
            for edge in range(_first_edge(pointers, sources, node), _first_edge(pointers, sources, node + 1)):
                there = _claim(holders, depths, base, size, targets[edge])
                if depths[there] < 0:
                    if holders is not None and 2 * tail >= size:
                        overflowed = True
                        break
                    queue[base + tail] = there
                    depths[there] = depths[here] + 1
                    tail += 1
            head += 1
        for position in range(tail):
            here = queue[base + position]
            if out is not None:
                slot, total = ends[number] - tail + position, length(out) // 3
                out[slot] = roots[number]
                out[total + slot] = here - base if holders is None else holders[here]
                out[2 * total + slot] = depths[here]
            depths[here] = -1
        if out is None:
            ends[number] = _OVERFLOWED if overflowed else tail
            if overflowed:
                return


class _Scratch(NamedTuple):
    """What the parts of `_search` write on."""

    size: int
    holders: Tensor | None
    depths: Tensor
    queue: Tensor


def _scratch(parts: int, size: int, nodes: int) -> _Scratch:
    """Return hash tables of `size`, a power of two, or a place for every node if that is no more."""
    size = min(size, nodes)
    memory.require(24 * parts * size, CPU, f"a search of {size:,} nodes", "check the number of nodes")
    holders = empty(parts * size) if size < nodes else None
    return _Scratch(size, holders, empty(parts * size).fill_(-1), empty(parts * size))


def distances(edges: Tensor, nodes: int, hops: int, require: Callable[[int], None], roots: Tensor | None) -> Tensor:
    """Return `[3, pairs]`: each root, in order, a node at most `hops` edges on from it, and their distance.

    Without `roots`, all nodes are. With them, the edges must be sorted, and no step takes time or memory for the
    whole graph. `require` is told how many pairs have been counted so far, and raises if they will not fit.
    """
    if roots is None:
        parts = parts_for(20 * nodes)
        memory.require((40 + 16 * parts) * nodes, CPU, f"a search of {nodes:,} nodes", "check the number of nodes")
        pointers, targets, *_ = group(edges[0], nodes, edges[1], edges[1])
        roots = torch.arange(nodes, device=CPU)
        graph: tuple[Tensor | None, ...] = pointers, edges[0], targets
        scratch = _scratch(parts, nodes, nodes)
    else:
        parts = parts_for(1000 * len(roots))
        graph = None, edges[0], edges[1]
        scratch = _scratch(parts, _FIRST_TABLE_SIZE, nodes)

    ends = empty(len(roots)).zero_()
    begin = total = 0
    while begin < len(roots):
        pairs_each = max(total // begin if begin else nodes, 1)
        end = min(begin + max(_PAIRS_IN_A_ROUND // pairs_each, 1), 16 * begin + 4096, len(roots))
        _search(parts, *graph, roots, hops, begin, end, *scratch, ends, None)
        if scratch.holders is not None and (ends[begin:end] == _OVERFLOWED).any():
            scratch = _scratch(parts, 8 * scratch.size, nodes)
            continue
        total += int(ends[begin:end].sum())
        begin = end
        require(total)
    out = empty((3, total))
    _search(parts, *graph, roots, hops, 0, len(roots), *scratch, torch.cumsum(ends, 0), out)
    return out


@Kernel
def _merge(
    part: int, parts: int, sources: Any, targets: Any, rows: Any, pointers: Any, near: Any, depths: Any, far: int,
    ends: Any, triples: Any, values: Any,
) -> None:  # fmt: skip
    """Count in `ends` the nodes near either end of each edge, or given those counts' running sum, list them."""
    start, stop = share(length(sources), part, parts)
    for edge in range(start, stop):
        source, target = sources[edge], targets[edge]
        source_row, target_row = rows[edge], rows[length(sources) + edge]
        left, left_end = pointers[source_row], pointers[source_row + 1]
        right, right_end = pointers[target_row], pointers[target_row + 1]
        slot = 0
        if triples is not None and edge > 0:
            slot = ends[edge - 1]
        while left < left_end or right < right_end:
            from_left = left < left_end and (right == right_end or near[left] <= near[right])
            from_right = right < right_end and (left == left_end or near[right] <= near[left])
            if triples is not None:
                total = length(triples) // 3
                triples[slot], triples[total + slot] = source, target
                triples[2 * total + slot] = near[left] if from_left else near[right]
                values[2 * slot] = depths[left] if from_left else far
                values[2 * slot + 1] = depths[right] if from_right else far
            left += from_left
            right += from_right
            slot += 1
        if triples is None:
            ends[edge] = slot


def around_edges(
    edges: Tensor, pairs: Tensor, depths: Tensor, far: int, require: Callable[[int], None]
) -> tuple[Tensor, Tensor]:
    """Return each edge with each node that one of its ends is paired with, `[3, triples]`, and the two distances.

    `pairs` are sorted, pair every end with itself, and have the distances `depths`. An end that lacks the node gets
    `far`. `require` is told a lower bound on the number of triples and then the number itself, and raises if they will
    not fit.
    """
    roots, counts = pairs[0].unique_consecutive(return_counts=True)
    # If the roots are all the nodes up to the last, each is its own row.
    rows = edges if not len(roots) or roots[-1] == len(roots) - 1 else torch.searchsorted(roots, edges)
    fewest = int(counts[rows].amax(0).sum())
    require(fewest)
    parts = parts_for(4 * fewest, per_thread=8)
    arguments = edges[0], edges[1], rows, pointers_of(counts), pairs[1], depths, far
    ends = empty(edges.shape[1])
    _merge(parts, *arguments, ends, None, None)
    total = int(ends.sum())
    require(total)
    triples, values = empty((3, total)), empty((total, 2))
    _merge(parts, *arguments, ends.cumsum(0), triples, values)
    return triples, values
