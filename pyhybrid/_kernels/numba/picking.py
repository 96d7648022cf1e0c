"""Picks entries out of sorted coordinates on the CPU; see `torch.index` for what each function returns."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from pyhybrid._kernels import fused
from pyhybrid._kernels.numba.buffers import length, prefetch
from pyhybrid._kernels.numba.launch import CPU, Kernel, balanced, empty, first_at_least, parts_for, share
from pyhybrid._kernels.tables import Bound
from pyhybrid._kernels.walk import index_dtype

#: What values of each size are copied as.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def between(coordinates: Tensor, dim: int, low: int, high: int, start: int, stop: int) -> tuple[int, int]:
    """Narrow sorted entries by binary search."""
    column = coordinates.numpy()[dim, low:high]
    # Keys of a wider dtype would have NumPy convert the whole column.
    first, last = column.searchsorted(np.array((start, stop), column.dtype)).tolist()
    return low + first, low + last


@register_jitable(_nrt=False, error_model="numpy")
def _allows(bounds: Any, dim: int, coordinate: int) -> bool:
    start, step = bounds[4 * dim], bounds[4 * dim + 2]
    return (start <= coordinate) & (coordinate < bounds[4 * dim + 1]) & (step == 1 or (coordinate - start) % step == 0)


@Kernel
def _allowed(part: int, parts: int, coordinates: Any, low: int, bounds: Any, rows: Any, counts: Any) -> None:
    """List each part's allowed entries at the start of its share of `rows`."""
    dims = length(bounds) // 4
    entries = length(coordinates) // dims
    start, stop = share(length(rows), part, parts)
    found = start
    for entry in range(low + start, low + stop):
        rows[found] = entry
        found += _allows(bounds, dims - 1, coordinates[(dims - 1) * entries + entry])
    for dim in range(dims - 2, -1, -1):
        stop, found = found, start
        for slot in range(start, stop):
            entry = rows[slot]
            rows[found] = entry
            found += _allows(bounds, dim, coordinates[dim * entries + entry])
    counts[part] = found - start


@Kernel
def _renumber(part: int, parts: int, coordinates: Any, bounds: Any, found: Any, ends: Any, out: Any, rows: Any) -> None:
    entries, target = length(coordinates) // (length(bounds) // 4), 0
    shift = share(length(found), part, parts)[0] - ends[part]
    for slot in range(ends[part], ends[part + 1]):
        rows[slot] = found[slot + shift]
    for dim in range(length(bounds) // 4):
        start, step = bounds[4 * dim], bounds[4 * dim + 2]
        if bounds[4 * dim + 3]:
            for slot in range(ends[part], ends[part + 1]):
                offset = coordinates[dim * entries + rows[slot]] - start
                out[target + slot] = offset if step == 1 else offset // step
            target += length(rows)


def within(coordinates: Tensor, low: int, high: int, bounds: Sequence[Bound]) -> tuple[Tensor, Tensor]:
    """Filter and renumber entries."""
    coordinates = coordinates.contiguous()
    table, parts = torch.tensor(bounds, dtype=torch.int64, device=CPU), parts_for(high - low)
    found, counts = empty(high - low, index_dtype(high)), empty(parts)
    _allowed(parts, coordinates, low, table, found, counts)
    ends = [0, *itertools.accumulate(counts.tolist())]
    out, rows = empty((sum(bound[3] for bound in bounds), ends[-1]), coordinates.dtype), empty(ends[-1], found.dtype)
    _renumber(parts, coordinates, table, found, torch.tensor(ends, device=CPU), out, rows)
    return out, rows


@Kernel
def _spans(
    part: int, parts: int, coordinates: Any, entries: int, pointers: Any, queries: Any, starts: Any, counts: Any
) -> None:
    count = length(starts)
    start, stop = share(count, part, parts)
    for query in range(start, stop):
        low, high, known = 0, entries, 0
        if pointers is not None:
            prefetch(pointers, queries[min(query + 16, stop - 1)])
            prefetch(coordinates, pointers[queries[min(query + 8, stop - 1)]] + 8)
            low, high, known = pointers[queries[query]], pointers[queries[query] + 1], 1
        for dim in range(known, length(queries) // count):
            key, base = queries[dim * count + query], (dim - known) * entries
            low = first_at_least(coordinates, base + low, base + high, key) - base
            high = first_at_least(coordinates, base + low, base + high, key + 1) - base
        starts[query], counts[query] = low, high - low


def spans(coordinates: Tensor, pointers: Tensor | None, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Find the runs of entries that start with given coordinates."""
    dims, count = queries.shape
    starts, counts = empty(count), empty(count)
    searched = coordinates[: dims - (pointers is not None)].contiguous()
    parts = parts_for(count * (2 + 40 * len(searched)))
    _spans(parts, searched, coordinates.shape[1], pointers, queries.contiguous(), starts, counts)
    return starts, counts


@Kernel
def _positions(part: int, parts: int, starts: Any, pointers: Any, rows: Any) -> None:
    for run in range(balanced(pointers, part, parts), balanced(pointers, part + 1, parts)):
        shift = starts[run] - pointers[run]
        for slot in range(pointers[run], pointers[run + 1]):
            rows[slot] = slot + shift


def ranges(starts: Tensor, pointers: Tensor, total: int, entries: int) -> Tensor:
    """List runs of positions."""
    rows = empty(total, index_dtype(entries))
    _positions(parts_for(total // 2 + 4 * starts.shape[0]), starts.contiguous(), pointers, rows)
    return rows


@Kernel
def _copy_runs(part: int, parts: int, source: Any, width: int, starts: Any, pointers: Any, out: Any) -> None:
    last = length(starts) - 1
    for run in range(balanced(pointers, part, parts), balanced(pointers, part + 1, parts)):
        coming = starts[min(run + 8, last)] * width
        prefetch(source, coming)
        prefetch(source, coming + 16)
        shift = (starts[run] - pointers[run]) * width
        for slot in range(pointers[run] * width, pointers[run + 1] * width):
            out[slot] = source[slot + shift]


def take_runs(source: Tensor, starts: Tensor, pointers: Tensor, out: Tensor) -> None:
    """Copy runs of rows, without listing each."""
    if out.numel():
        # A single value counts as contiguous whatever its stride, which a view as another dtype refuses.
        bits, target = (x.as_strided([x.numel()], [1]).view(_BITS[x.itemsize]) for x in (fused.flat(source), out))
        width = target.shape[0] // out.shape[0]
        _copy_runs(parts_for(target.shape[0] // 2 + 16 * starts.shape[0]), bits, width, starts, pointers, target)


@Kernel
def _take(part: int, parts: int, column: Any, rows: Any, out: Any) -> None:
    start, stop = share(length(rows), part, parts)
    for slot in range(start, stop):
        prefetch(column, rows[min(slot + 64, stop - 1)])
        out[slot] = column[rows[slot]]


def take(column: Tensor, rows: Tensor, out: Tensor) -> None:
    """Gather on all threads, where torch uses one."""
    _take(parts_for(2 * rows.shape[0]), column.contiguous(), rows.contiguous(), out)
