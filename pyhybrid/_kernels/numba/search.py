"""Breadth-first search from every node of a graph, and the union of what the two ends of each edge reach."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhybrid._kernels.numba.buffers import length
from pyhybrid._kernels.numba.launch import CPU, Kernel, empty, parts_for, share
from pyhybrid._kernels.numba.sorting import group
from pyhybrid._runtime import memory

# Searches are counted in rounds, so that a result that cannot fit is refused early.
_PAIRS_IN_A_ROUND = 1 << 26


@Kernel
def _search(
    part: int, parts: int, pointers: Any, targets: Any, hops: int, begin: int, end: int,
    depths: Any, queue: Any, ends: Any, out: Any,
) -> None:  # fmt: skip
    """Count what each root reaches in `ends`, or given those counts' running sum, list it in `out`."""
    base = part * (length(pointers) - 1)
    start, stop = share(end - begin, part, parts)
    for root in range(begin + start, begin + stop):
        queue[base], depths[base + root], head, tail = root, 0, 0, 1
        while head < tail and depths[base + queue[base + head]] < hops:
            node = queue[base + head]
            for edge in range(pointers[node], pointers[node + 1]):
                target = targets[edge]
                if depths[base + target] < 0:
                    queue[base + tail], depths[base + target] = target, depths[base + node] + 1
                    tail += 1
            head += 1
        for position in range(tail):
            node = queue[base + position]
            if out is not None:
                slot, total = ends[root] - tail + position, length(out) // 3
                out[slot], out[total + slot], out[2 * total + slot] = root, node, depths[base + node]
            depths[base + node] = -1
        if out is None:
            ends[root] = tail


def distances(edges: Tensor, nodes: int, hops: int, require: Callable[[int], None]) -> Tensor:
    """Return `[3, pairs]`: each root, in order, a node at most `hops` edges on from it, and their distance.

    `require` is told how many pairs have been counted so far, and raises if they will not fit.
    """
    parts = parts_for(20 * nodes)
    memory.require((32 + 16 * parts) * nodes, CPU, f"a search of {nodes:,} nodes", "check the number of nodes")
    pointers, targets, *_ = group(edges[0], nodes, edges[1], edges[1])
    scratch = empty(parts * nodes).fill_(-1), empty(parts * nodes)
    ends, begin, total = empty(nodes), 0, 0
    while begin < nodes:
        end = min(
            begin + max(_PAIRS_IN_A_ROUND // max(total // begin if begin else nodes, 1), 1), 16 * begin + 4096, nodes
        )
        _search(parts, pointers, targets, hops, begin, end, *scratch, ends, None)
        begin, total = end, total + int(ends[begin:end].sum())
        require(total)
    out = empty((3, total))
    _search(parts, pointers, targets, hops, 0, nodes, *scratch, torch.cumsum(ends, 0), out)
    return out


@Kernel
def _merge(
    part: int, parts: int, sources: Any, targets: Any, pointers: Any, near: Any, depths: Any, far: int,
    ends: Any, triples: Any, values: Any,
) -> None:  # fmt: skip
    """Count in `ends` the nodes near either end of each edge, or given those counts' running sum, list them."""
    start, stop = share(length(sources), part, parts)
    for edge in range(start, stop):
        source, target = sources[edge], targets[edge]
        left, left_end = pointers[source], pointers[source + 1]
        right, right_end = pointers[target], pointers[target + 1]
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
    edges: Tensor, pairs: Tensor, depths: Tensor, nodes: int, far: int, require: Callable[[int], None]
) -> tuple[Tensor, Tensor]:
    """Return each edge with each node that one of its ends is paired with, `[3, triples]`, and the two distances.

    `pairs` are sorted and have the distances `depths`. An end that lacks the node gets `far`. `require` is told a
    lower bound on the number of triples and then the number itself, and raises if they will not fit.
    """
    pointers = torch.searchsorted(pairs[0], torch.arange(nodes + 1, device=CPU))
    fewest = int(pointers.diff()[edges].amax(0).sum())
    require(fewest)
    parts = parts_for(4 * fewest, per_thread=8)
    arguments = edges[0], edges[1], pointers, pairs[1], depths, far
    ends = empty(edges.shape[1])
    _merge(parts, *arguments, ends, None, None)
    total = int(ends.sum())
    require(total)
    triples, values = empty((3, total)), empty((total, 2))
    _merge(parts, *arguments, ends.cumsum(0), triples, values)
    return triples, values
