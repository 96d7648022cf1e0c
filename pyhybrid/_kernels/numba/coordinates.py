"""Checks, copies, compares and compresses coordinates on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from pyhybrid._kernels import fused
from pyhybrid._kernels.numba.buffers import length
from pyhybrid._kernels.numba.launch import Kernel, balanced, empty, first_at_least, parts_for, share
from pyhybrid._kernels.tables import Survey
from pyhybrid._kernels.walk import index_dtype

_UNSORTED, _GROUPED, _CANONICAL = range(3)
#: So many entries are compared before the answer is looked at.
_BLOCK = 4096


@register_jitable(_nrt=False, error_model="numpy")
def _order_of(coordinates: Any, dims: int, start: int, stop: int) -> int:
    """Compare some entries with those before them. The first two loops are vectorised, and settle most cases."""
    count = length(coordinates) // dims
    for block in range(start, stop, _BLOCK):
        falls = 0
        for entry in range(block, min(block + _BLOCK, stop)):
            falls |= coordinates[entry] < coordinates[entry - 1]
        if falls:
            return _UNSORTED
    second, doubts = min(dims - 1, 1) * count, 0
    for entry in range(start, stop):
        is_tied = coordinates[entry] == coordinates[entry - 1]
        doubts |= is_tied & (coordinates[second + entry] <= coordinates[second + entry - 1])
    if not doubts:
        return _CANONICAL
    for entry in range(start, stop):
        rises = False
        for position in range((dims - 1) * count + entry, -1, -count):
            this, previous = coordinates[position], coordinates[position - 1]
            rises = (this > previous) | ((this == previous) & rises)
        if not rises:
            return _GROUPED
    return _CANONICAL


@Kernel
def _survey(part: int, parts: int, coordinates: Any, dims: int, facts: Any) -> None:
    count = length(coordinates) // dims
    start, stop = share(count, part, parts)
    slot = part * (2 * dims + 1)
    for dim in range(dims):
        low = high = coordinates[dim * count]
        for entry in range(dim * count + start, dim * count + stop):
            low, high = min(low, coordinates[entry]), max(high, coordinates[entry])
        facts[slot + dim], facts[slot + dims + dim] = low, high
    facts[slot + 2 * dims] = _order_of(coordinates, dims, max(start, 1), stop)


def survey(coordinates: Tensor) -> Survey:
    """Find each dim's extremes, and how far the entries are in order."""
    dims, parts = coordinates.shape[0], parts_for(coordinates.numel() // 2)
    facts = empty((parts, 2 * dims + 1))
    _survey(parts, coordinates.contiguous(), dims, facts)
    columns = list(zip(*facts.tolist(), strict=True))
    order = min(columns[-1])
    return Survey([*map(min, columns[:dims])], [*map(max, columns[dims:-1])], order == _CANONICAL, order != _UNSORTED)


@Kernel
def _narrow(part: int, parts: int, source: Any, out: Any, lost: Any) -> None:
    start, stop = share(length(source), part, parts)
    bits = 0
    for position in range(start, stop):
        value = source[position]
        out[position] = value
        bits |= value
    lost[part] = bits >> 31


def narrowed(indices: Tensor) -> Tensor | None:
    """Return a copy as int32, unless some index is negative or too large for that."""
    parts = parts_for(indices.numel() // 4)
    out, lost = empty(tuple(indices.shape), torch.int32), empty(parts)
    _narrow(parts, fused.flat(indices), out, lost)
    return None if any(lost.tolist()) else out


@Kernel
def _compare(part: int, parts: int, first: Any, second: Any, differences: Any) -> None:
    start, stop = share(length(first), part, parts)
    bits = 0
    for position in range(start, stop):
        bits |= first[position] ^ second[position]
    differences[part] = bits


def equal(first: Tensor, second: Tensor) -> bool:
    """Tell whether indices of one shape, and of any dtypes, are equal."""
    parts = parts_for(first.numel() // 4)
    differences = empty(parts)
    _compare(parts, fused.flat(first), second, differences)
    return not any(differences.tolist())


@Kernel
def _check_rows(part: int, parts: int, pointers: Any, columns: Any, width: int, facts: Any) -> None:
    """Count the flaws, and the columns that don't rise, less those that start a row."""
    entries = length(columns)
    flaws = (pointers[0] != 0) + (pointers[length(pointers) - 1] != entries) + (columns[0] >= width)
    falls = 0
    start, stop = share(entries - 1, part, parts)
    for entry in range(start + 1, stop + 1):
        flaws += columns[entry] >= width
        falls += columns[entry] <= columns[entry - 1]
    start, stop = share(length(pointers) - 1, part, parts)
    for row in range(start, stop):
        first, end = pointers[row], pointers[row + 1]
        flaws += end < first
        entry = min(first, entries - 1)
        falls -= (first > 0) & (first < end) & (columns[entry] <= columns[max(entry - 1, 0)])
    facts[part], facts[parts + part] = flaws, falls


def sorted_rows(pointers: Tensor, columns: Tensor, width: int) -> tuple[Tensor, Tensor] | None:
    """Return int32 copies of a matrix in CSR that has entries, if each row's columns rise and are below `width`."""
    starts, keys = narrowed(pointers), narrowed(columns)
    if starts is None or keys is None:
        return None
    parts = parts_for(keys.shape[0] // 4 + starts.shape[0])
    facts = empty((2, parts))
    _check_rows(parts, starts, keys, width, facts)
    return None if any(map(sum, facts.tolist())) else (starts, keys)


@Kernel
def _combine(part: int, parts: int, keys: Any, size: int, column: Any, out: Any) -> None:
    start, stop = share(length(out), part, parts)
    for entry in range(start, stop):
        out[entry] = keys[entry] * size + column[entry]


def combined(keys: Tensor, size: int, column: Tensor) -> Tensor:
    """Return `keys * size + column` as int64, in one pass whatever their dtypes."""
    out = empty(keys.shape[0])
    _combine(parts_for(keys.shape[0] // 2), keys.contiguous(), size, column.contiguous(), out)
    return out


@Kernel
def _split(part: int, parts: int, keys: Any, shift: int, mask: int, out: Any) -> None:
    start, stop = share(length(out), part, parts)
    for entry in range(start, stop):
        out[entry] = keys[entry] >> shift & mask


def split(keys: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return the int32 coordinates of positions in a flattened shape whose sizes are powers of two."""
    out, shift = empty((len(sizes), keys.shape[0]), torch.int32), 0
    for size, column in zip(sizes[::-1], out.unbind()[::-1], strict=True):
        _split(parts_for(keys.shape[0] // 2), keys.contiguous(), shift, size - 1, column)
        shift += size.bit_length() - 1
    return out


@Kernel
def _compress(part: int, parts: int, keys: Any, pointers: Any) -> None:
    """Let each entry write where its group ends. The last one is right, and an empty group ends with the one before."""
    low, high = share(length(pointers) - 1, part, parts)
    start, stop = first_at_least(keys, 0, length(keys), low), first_at_least(keys, 0, length(keys), high)
    for group in range(low, high):
        pointers[group + 1] = 0
    for entry in range(start, stop):
        pointers[keys[entry] + 1] = entry + 1
    for group in range(low, high):
        start = max(start, pointers[group + 1])
        pointers[group + 1] = start
    if not part:
        pointers[0] = 0


def compress(keys: Tensor, groups: int) -> Tensor:
    """Return the pointers of sorted keys below `groups`."""
    pointers = empty(groups + 1, index_dtype(keys.shape[0]))
    _compress(parts_for((keys.shape[0] + groups) // 2), keys.contiguous(), pointers)
    return pointers


@Kernel
def _owners(part: int, parts: int, pointers: Any, out: Any) -> None:
    """Let each group mark its start, over the marks of empty ones before it. A running maximum fills the rest."""
    low, high = balanced(pointers, part, parts), balanced(pointers, part + 1, parts)
    start, stop = pointers[low], pointers[high]
    for entry in range(start, stop):
        out[entry] = 0
    for group in range(low, high):
        if pointers[group] < stop:
            out[pointers[group]] = group
    owner = 0
    for entry in range(start, stop):
        owner = max(owner, out[entry])
        out[entry] = owner


def owners(pointers: Tensor, out: Tensor) -> None:
    """Write each entry's group."""
    _owners(parts_for((out.shape[0] + pointers.shape[0]) // 2), pointers.contiguous(), out)
