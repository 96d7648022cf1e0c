"""Picks entries out of sorted coordinates on the CPU; see `torch.index` for what each function returns."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from pyhybrid._kernels.numba.buffers import length
from pyhybrid._kernels.numba.launch import CPU, Kernel, empty, parts_for, share
from pyhybrid._kernels.tables import Bound
from pyhybrid._kernels.torch.index import pointers_of
from pyhybrid._kernels.walk import index_dtype


def between(coordinates: Tensor, dim: int, low: int, high: int, start: int, stop: int) -> tuple[int, int]:
    """Narrow sorted entries by binary search."""
    first, last = coordinates.numpy()[dim, low:high].searchsorted((start, stop)).tolist()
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
    out, rows = empty((sum(bound[3] for bound in bounds), ends[-1])), empty(ends[-1], found.dtype)
    _renumber(parts, coordinates, table, found, torch.tensor(ends, device=CPU), out, rows)
    return out, rows


@register_jitable(_nrt=False, error_model="numpy")
def _balanced(pointers: Any, part: int, parts: int) -> int:
    """Return the run at which a part starts, so that parts get equal numbers of runs plus entries."""
    low, high = 0, length(pointers) - 1
    goal = (high + pointers[high]) * part // parts
    while low < high:
        middle = (low + high) >> 1
        if middle + pointers[middle] < goal:
            low = middle + 1
        else:
            high = middle
    return low


@Kernel
def _copy(part: int, parts: int, coordinates: Any, dims: int, starts: Any, pointers: Any, out: Any, rows: Any) -> None:
    entries, total = length(coordinates) // dims, length(rows)
    for owner in range(_balanced(pointers, part, parts), _balanced(pointers, part + 1, parts)):
        begin, end = pointers[owner], pointers[owner + 1]
        shift = starts[owner] - begin
        for slot in range(begin, end):
            out[slot], rows[slot] = owner, slot + shift
        for dim in range(1, dims):
            for slot in range(begin, end):
                out[dim * total + slot] = coordinates[dim * entries + slot + shift]


def ranges(coordinates: Tensor, starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Copy runs of entries."""
    pointers, (dims, entries) = pointers_of(counts), coordinates.shape
    total = int(pointers[-1])
    out, rows = empty((dims, total)), empty(total, index_dtype(entries))
    _copy(parts_for(total * dims), coordinates.contiguous(), dims, starts.contiguous(), pointers, out, rows)
    return out, rows


@Kernel
def _take(part: int, parts: int, column: Any, rows: Any, out: Any) -> None:
    start, stop = share(length(rows), part, parts)
    for slot in range(start, stop):
        out[slot] = column[rows[slot]]


def take(column: Tensor, rows: Tensor, out: Tensor) -> None:
    """Gather on all threads, where torch uses one."""
    _take(parts_for(2 * rows.shape[0]), column.contiguous(), rows.contiguous(), out)
