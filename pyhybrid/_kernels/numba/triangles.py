"""Intersects rows on the CPU: the join behind a sparse product with a sparse target."""

from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from pyhybrid._kernels.numba.buffers import length
from pyhybrid._kernels.numba.launch import CPU, Kernel, empty, parts_for, share
from pyhybrid._kernels.tables import FEWER_TERMS, Cost, Groups, require_terms
from pyhybrid._kernels.walk import index_dtype
from pyhybrid._runtime import memory

# One step of a binary search costs about as much as reading this many entries in a row.
_SEARCH_COST = 8
# Up to this many terms, room for the most there could be is cheaper than counting them first.
_ROOM_WITHOUT_COUNTING = 1 << 22
# Two positions, and then the three columns.
_COST = Cost(20, FEWER_TERMS)


@register_jitable(_nrt=False)
def _find(keys: Any, low: int, high: int, key: int) -> int:
    """Return the position of `key` in the sorted, non-empty `keys[low:high]`, or -1."""
    size = high - low
    while size > 1:
        half = size >> 1
        low += half * (keys[low + half] <= key)
        size -= half
    return low if keys[low] == key else -1


@Kernel
def _intersect(
    part: int, parts: int, p: Any, q: Any,
    p_pointers: Any, p_keys: Any, q_pointers: Any, q_keys: Any, marks: Any,
    room: int, offsets: Any, ends: Any, p_hits: Any, q_hits: Any, totals: Any,
) -> None:  # fmt: skip
    """Write the positions of each pair of rows' common keys from `offsets[part]` on, while there is `room`.

    Without room the terms are only counted, up to `totals[part]`.
    """
    universe = length(marks) // parts
    mark = part * universe
    for key in range(mark, mark + universe):
        marks[key] = -1
    start, stop = share(length(p), part, parts)
    base, last, limit = offsets[part], room, totals[part]
    count = searched = 0
    marked = current = -1
    for pair in range(start, stop):
        row = p[pair]
        p_low, p_high = p_pointers[row], p_pointers[row + 1]
        q_low, q_high = q_pointers[q[pair]], q_pointers[q[pair] + 1]
        if q_high - q_low > _SEARCH_COST * (p_high - p_low):
            for i in range(p_low, p_high):
                j = _find(q_keys, q_low, q_high, p_keys[i])
                slot = base + min(count, last)
                p_hits[slot], q_hits[slot] = i, j
                count += j >= 0
        else:
            if row != marked:
                # Mark a row once searching it would have cost as much, so that a hub is never marked in vain.
                searched = (searched if row == current else 0) + q_high - q_low
                current = row
                if p_high - p_low <= _SEARCH_COST * (searched + 4):
                    marked, searched = row, 0
                    for i in range(p_low, p_high):
                        marks[mark + p_keys[i]] = i
            for j in range(q_low, q_high):
                i = marks[mark + q_keys[j]] if row == marked else _find(p_keys, p_low, p_high, q_keys[j])
                slot = base + min(count, last)
                p_hits[slot], q_hits[slot] = i, j
                count += (i >= p_low) & (i < p_high)
        ends[pair] = count
        if count > limit:
            break
    totals[part] = count


@Kernel
def _gather(
    part: int, parts: int, offsets: Any, totals: Any, ends: Any, p_hits: Any, q_hits: Any, p_rows: Any, q_rows: Any,
    pointers: Any, owners: Any, firsts: Any, seconds: Any, longest: Any,
) -> None:  # fmt: skip
    """Close the gaps between the parts, and turn positions into rows."""
    target = 0
    for earlier in range(part):
        target += totals[earlier]
    for term in range(totals[part]):
        firsts[target + term] = p_rows[p_hits[offsets[part] + term]]
        seconds[target + term] = q_rows[q_hits[offsets[part] + term]]
        owners[target + term] = 0
    start, stop = share(length(ends), part, parts)
    previous = most = 0
    for pair in range(start, stop):
        pointers[pair] = target + previous
        # Later pairs overwrite the empty ones before them, and a running maximum fills each run.
        if previous < totals[part]:
            owners[target + previous] = pair
        most = max(most, ends[pair] - previous)
        previous = ends[pair]
    owner = 0
    for term in range(target, target + totals[part]):
        owner = max(owner, owners[term])
        owners[term] = owner
    longest[part] = most
    if part == parts - 1:
        pointers[stop] = target + totals[part]


def triangles(p: Tensor, q: Tensor, p_rows: Groups, q_rows: Groups, universe: int) -> tuple[Tensor, Groups]:
    """List the keys common to the rows `p[n]` and `q[n]`; see `pyhybrid._kernels.torch.index.triangles`."""
    pairs = p.shape[0]
    assert p_rows.longest is not None and q_rows.longest is not None  # noqa: PT018  (the CPU's sorts know them)
    most = min(p_rows.longest, q_rows.longest)
    # Each part has marks of its own, which must not dwarf the input.
    parts = max(1, min(parts_for(pairs * (2 + most)), (8 * pairs + (1 << 20)) // max(universe, 1), pairs))
    dtype = index_dtype(max(p_rows.first.shape[0], q_rows.first.shape[0]))
    marks, ends = empty(parts * universe, dtype), empty(pairs)
    rows = p.contiguous(), q.contiguous(), p_rows.pointers, p_rows.first, q_rows.pointers, q_rows.first, marks

    def intersect(rooms: list[int], limit: int) -> tuple[list[int], tuple[Tensor, ...]]:
        # A part writes one slot past its last term, and 16 keep the parts on different cache lines.
        starts = [sum(rooms[:part]) + 16 * part for part in range(parts + 1)]
        offsets, totals = torch.tensor([starts[:-1], [limit] * parts], device=CPU)
        hits = empty(starts[-1], dtype), empty(starts[-1], dtype)
        _intersect(parts, *rows, max(rooms), offsets, ends, *hits, totals)
        return totals.tolist(), (offsets, totals, ends, *hits)

    if pairs * most <= _ROOM_WITHOUT_COUNTING:
        rooms = [(pairs // parts + 1) * most] * parts
    else:
        limit = memory.capacity(CPU) // _COST.nbytes
        rooms = intersect([0] * parts, limit)[0]
        require_terms(sum(rooms), CPU, _COST, exact=max(rooms) <= limit)
    counts, found = intersect(rooms, max(rooms))
    total, longest = sum(counts), empty(parts)
    pointers, owners = empty(pairs + 1, index_dtype(total)), empty(total, index_dtype(pairs))
    firsts, seconds = empty(total, p_rows.second.dtype), empty(total, q_rows.second.dtype)
    _gather(parts, *found, p_rows.second, q_rows.second, pointers, owners, firsts, seconds, longest)
    return owners, Groups(pointers, firsts, seconds, max(longest.tolist()))
