"""Breadth-first search from every node of a graph."""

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


def distances(edges: Tensor, nodes: int, hops: int) -> Tensor:
    """Return `[3, pairs]`: each root, in order, a node at most `hops` edges on from it, and their distance."""
    memory.require(64 * nodes, CPU, f"a search of {nodes:,} nodes", "check the number of nodes")
    pointers, targets, *_ = group(edges[0], nodes, edges[1], edges[1])
    parts = parts_for(20 * nodes)
    scratch = empty(parts * nodes).fill_(-1), empty(parts * nodes)
    ends, begin, total = empty(nodes), 0, 0
    while begin < nodes:
        end = min(
            begin + max(_PAIRS_IN_A_ROUND // max(total // begin if begin else nodes, 1), 1), 16 * begin + 4096, nodes
        )
        _search(parts, pointers, targets, hops, begin, end, *scratch, ends, None)
        begin, total = end, total + int(ends[begin:end].sum())
        memory.require(80 * total, CPU, f"the first {total:,} tuples", "use fewer hops, or smaller graphs")
    out = empty((3, total))
    _search(parts, pointers, targets, hops, 0, nodes, *scratch, torch.cumsum(ends, 0), out)
    return out
