"""Turns coordinates of any shape into int64 keys in the same order, and sorts them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.tables import Groups, Runs
from pyhybrid._kernels.walk import index_dtype
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import tracing, under_transform

_KEY_LIMIT = 2**63 - 1
_FEWEST_FOR_A_KERNEL = 1 << 16


def positions(count: int, device: torch.device) -> Tensor:
    """Return 0, 1, ... in the narrowest index dtype."""
    return torch.arange(count, dtype=index_dtype(count), device=device)


def encode(
    tables: Sequence[Sequence[Tensor]], sizes: Sequence[int], counts: Sequence[int], device: torch.device
) -> tuple[list[Tensor], int]:
    """Give each entry of several tables a key, and return a bound above the keys.

    Each table has one column for each of `sizes`, and `counts[n]` entries. Keys compare as the
    coordinates do, also between tables. Where int64 runs out, ranks stand in for the coordinates.
    """
    if not sizes:
        return [torch.zeros(count, dtype=torch.int64, device=device) for count in counts], 1
    keys, bound = [table[0] for table in tables], sizes[0]
    for dim in range(1, len(sizes)):
        columns, size = [table[dim] for table in tables], sizes[dim]
        if bound * size > _KEY_LIMIT:
            keys, bound = _rank(keys, bound)
        if bound * size > _KEY_LIMIT:
            columns, size = _rank(columns, size)
        keys = [_combined(key, size, column) for column, key in zip(columns, keys, strict=True)]
        bound *= size
    return [key.long() for key in keys], bound


def _combined(keys: Tensor, size: int, column: Tensor) -> Tensor:
    """Return `keys * size + column`. torch would first copy the int32 of a compact pattern to int64."""
    if column.dtype is torch.int32 and _has_kernels(column):
        return kernels_for(column.device).keys.combined(keys, size, column)
    return torch.add(column, keys.long(), alpha=size)


def _has_kernels(column: Tensor) -> bool:
    return not (tracing() or under_transform()) and kernels_for(column.device).streams


def _narrowly_decoded(keys: Tensor, rounded: list[int]) -> Tensor:
    """Decode positions in a shape of powers of two, as int32 if that holds them."""
    if _has_kernels(keys) and keys.shape[0] >= _FEWEST_FOR_A_KERNEL and max(rounded, default=0) < 2**31:
        return kernels_for(keys.device).keys.split(keys, rounded)
    return decode(keys, rounded)


def is_compact(bound: int, count: int) -> bool:
    """Tell whether an array with a slot for every key below `bound` is in proportion to `count` entries."""
    return bound <= 4 * count + 4096


def compact(keys: list[Tensor], bound: int) -> tuple[list[Tensor], int]:
    """Return keys in the same order that can index an array."""
    return (keys, bound) if is_compact(bound, sum(key.shape[0] for key in keys)) else _rank(keys, bound)


def _rank(keys: list[Tensor], bound: int) -> tuple[list[Tensor], int]:
    joined = torch.cat(keys).long()
    runs = kernels_for(joined.device).keys.sort_runs(joined, bound)
    ranks = torch.empty_like(joined).scatter_(0, runs.groups.first.long(), runs.owners.long())
    return list(ranks.split([len(key) for key in keys])), len(runs.distinct)


def decode(keys: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return the `[dims, entries]` coordinates of positions in a flattened shape."""
    coordinates = memory.empty((len(sizes), keys.shape[0]), keys.dtype, keys.device)
    for dim in range(len(sizes) - 1, 0, -1):
        size, row, rest = max(sizes[dim], 1), coordinates[dim], coordinates[dim - 1]
        if size & (size - 1):
            torch.div(keys, size, rounding_mode="trunc", out=rest)
            torch.sub(keys, rest, alpha=size, out=row)
        else:
            torch.bitwise_right_shift(keys, size.bit_length() - 1, out=rest)
            torch.bitwise_and(keys, size - 1, out=row)
        keys = rest
    return coordinates.copy_(keys) if len(sizes) == 1 else coordinates


def distinct(columns: Sequence[Tensor], sizes: Sequence[int], count: int, device: torch.device) -> tuple[Tensor, Runs]:
    """Return the distinct coordinates among `count` entries, sorted and in any index dtype, and their runs."""
    rounded = _rounded(sizes)
    (keys,), bound = encode([columns], rounded or sizes, [count], device)
    runs = kernels_for(device).keys.sort_runs(keys, bound)
    if rounded is not None:
        return _narrowly_decoded(runs.distinct, rounded), runs
    leaders = runs.groups.first[runs.groups.pointers[:-1]]
    return torch.stack([column[leaders] for column in columns]).long(), runs


def union(first: Tensor, second: Tensor, sizes: Sequence[int]) -> tuple[Tensor, list[Groups]]:
    """Return the coordinates that either of two sorted lists has, and each one's places among them."""
    counts, rounded = [first.shape[1], second.shape[1]], _rounded(sizes)
    both, _ = encode([first.unbind(), second.unbind()], rounded or sizes, counts, first.device)
    keys, places = kernels_for(first.device).keys.merge(*both)
    if rounded:
        return _narrowly_decoded(keys, rounded), places
    coordinates = memory.empty((len(sizes), len(keys)), torch.int64, first.device)
    for own, groups in zip((first, second), places, strict=True):
        coordinates[:, groups.first] = own.long()
    return coordinates, places


def _rounded(sizes: Sequence[int]) -> list[int] | None:
    """Return the next powers of two, which decode by shifts, unless keys would then overflow."""
    rounded = [1 << max(size - 1, 0).bit_length() for size in sizes]
    return rounded if math.prod(rounded) <= _KEY_LIMIT else None


def strides_of(shape: Sequence[int]) -> list[int]:
    """Return the strides of a contiguous tensor."""
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def order(columns: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Return the positions that sort entries by at least one column, stably."""
    count, device = columns[0].shape[0], columns[0].device
    (keys,), bound = (columns, sizes[0]) if len(columns) == 1 else encode([columns], sizes, [count], device)
    index = kernels_for(device).keys
    if is_compact(bound, count):
        numbers = positions(count, device)
        return index.group(keys, bound, numbers, numbers).first
    return index.sort_runs(keys.long(), bound).groups.first


def reordered(columns: Sequence[Tensor] | Tensor, rows: Tensor) -> Tensor:
    """Return the given rows of some columns, as `[columns, rows]`."""
    dtype = torch.int32 if all(column.dtype is torch.int32 for column in columns) else torch.int64
    coordinates = memory.empty((len(columns), rows.shape[0]), dtype, rows.device)
    for column, target in zip(columns, coordinates, strict=True):
        kernels_for(rows.device).keys.take(column, rows, target)
    return coordinates
