"""Picks entries out of sorted coordinates. Leading dims are searched, so they cost no more than the result."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.tables import Cost, require_terms
from pyhybrid._planning import joins, keys
from pyhybrid._runtime import memory
from pyhybrid._runtime.cache import Cache

Shape = tuple[int, ...]

_FEWER = "index fewer positions"


def sliced(coordinates: Tensor, shape: Shape, items: Sequence[int | slice]) -> tuple[Tensor, Shape, Tensor | slice]:
    """Apply positions and slices. Return the new coordinates and shape, and which entries those were."""
    index = kernels_for(coordinates.device).keys
    low, high = 0, coordinates.shape[1]
    # The entries from `low` to `high` are sorted along a dim as long as each dim before it is down to one position.
    searched = True
    leading_positions = 0
    bounds = []
    sizes = []
    for dim, size in enumerate(shape):
        item = items[dim] if dim < len(items) else slice(None)
        if isinstance(item, int):
            start, stop, step = item % size, item % size + 1, 1
        else:
            start, stop, step = checks.slice_bounds(item, size)
        if searched and (start or stop < size):
            low, high = index.between(coordinates, dim, low, high, start, stop)
        searched = searched and stop - start <= 1
        if dim == leading_positions and isinstance(item, int):
            leading_positions += 1
        bounds.append((start, stop, step, isinstance(item, slice)))
        if isinstance(item, slice):
            sizes.append(len(range(start, stop, step)))
    if leading_positions >= len(items):
        return coordinates[leading_positions:, low:high].contiguous(), tuple(sizes), slice(low, high)
    picked, rows = index.within(coordinates, low, high, bounds)
    return picked, tuple(sizes), slice(low, high) if rows.shape[0] == high - low else rows


def taken(
    coordinates: Tensor, shape: Shape, dims: Sequence[int], indices: Sequence[Tensor], place: int, cache: Cache
) -> tuple[Tensor, Shape, Tensor]:
    """Apply index tensors of one shape, which takes the `place` of their `dims`. Return the same as `sliced`."""
    device = coordinates.device
    wanted = tuple(indices[0].shape)
    count = math.prod(wanted)
    others = [dim for dim in range(len(shape)) if dim not in dims]
    memory.require(40 * count, device, "the index", _FEWER)
    sizes = [shape[dim] for dim in others]
    result = (*sizes[:place], *wanted, *sizes[place:])
    # The kernels take no strides, and flattening keeps those of a vector.
    flat = [index.flatten().contiguous() for index in indices]
    if list(dims) == [0]:
        queries = flat[0]
        if shape[0] <= 64 * count:  # then finding every row once costs less than a few such calls
            pointers = cache.get(
                "rows", lambda: torch.searchsorted(coordinates[0], torch.arange(shape[0] + 1, device=device))
            )
            starts, stops = pointers.take(queries), pointers[1:].take(queries)
        else:
            starts, stops = (torch.searchsorted(coordinates[0], queries, right=right) for right in (False, True))
        counts = stops.sub_(starts)
        require_terms(int(counts.sum()), device, Cost(8 + 12 * len(result), _FEWER))
        picked, rows = kernels_for(device).keys.ranges(coordinates, starts, counts)
        return picked if len(wanted) == 1 else torch.cat([keys.decode(picked[0], wanted), picked[1:]]), result, rows
    asked = joins.Table({chr(dim): index for dim, index in zip(dims, flat, strict=True)}, count, device)
    stored = joins.Table({chr(dim): coordinates[dim] for dim in dims}, coordinates.shape[1], device)
    cost = Cost(16 + 16 * len(result), _FEWER)
    found, rows = joins.pairs(asked, stored, {chr(dim): shape[dim] for dim in dims}, cost)
    if place:
        order = keys.order([coordinates[dim].index_select(0, rows) for dim in range(place)], shape[:place])
        found, rows = found.index_select(0, order), rows.index_select(0, order)
    columns = [coordinates[dim].index_select(0, rows) for dim in others]
    return torch.stack([*columns[:place], *keys.decode(found.long(), wanted), *columns[place:]]), result, rows


def split(coordinates: Tensor, size: int) -> list[Tensor]:
    """Return the coordinates at each position of the first dim, without that dim."""
    memory.require(1000 * size, torch.device("cpu"), f"{size:,} tensors", "index the positions that you need")
    counts = torch.bincount(coordinates[0], minlength=size).tolist()
    return [piece.contiguous() for piece in coordinates[1:].split(counts, 1)] if size else []
