"""Picks entries out of sorted coordinates. Leading dims are searched, so they cost no more than the result."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.tables import Cost, require_terms
from pyhybrid._planning import joins, keys
from pyhybrid._runtime import memory
from pyhybrid._runtime.cache import Cache

Shape = tuple[int, ...]

_FEWER = "index fewer positions"


def sliced(coordinates: Tensor, shape: Shape, items: Sequence[int | slice]) -> tuple[Tensor, Shape, Tensor | slice]:
    """Apply positions and bounded slices. Return the new coordinates and shape, and which entries those were."""
    index, low, high, searched = kernels_for(coordinates.device).keys, 0, coordinates.shape[1], True
    bounds, sizes, settled = [], [], 0
    for dim, size in enumerate(shape):
        item = items[dim] if dim < len(items) else slice(None)
        start, stop, step = (item, item + 1, 1) if isinstance(item, int) else item.indices(size)
        if searched and (start or stop < size):
            low, high = index.between(coordinates, dim, low, high, start, stop)
        searched = searched and stop - start <= 1
        settled += dim == settled and isinstance(item, int)
        bounds.append((start, stop, step, isinstance(item, slice)))
        if isinstance(item, slice):
            sizes.append(len(range(start, stop, step)))
    if settled >= len(items):
        return coordinates[settled:, low:high].contiguous(), tuple(sizes), slice(low, high)
    picked, rows = index.within(coordinates, low, high, bounds)
    return picked, tuple(sizes), slice(low, high) if rows.shape[0] == high - low else rows


def taken(
    coordinates: Tensor, shape: Shape, dims: Sequence[int], indices: Sequence[Tensor], place: int, cache: Cache
) -> tuple[Tensor, Shape, Tensor]:
    """Apply index tensors of one shape, which takes the `place` of their `dims`. Return the same as `sliced`."""
    device, wanted = coordinates.device, tuple(indices[0].shape)
    count, others = math.prod(wanted), [dim for dim in range(len(shape)) if dim not in dims]
    memory.require(40 * count, device, "the index", _FEWER)
    sizes = [shape[dim] for dim in others]
    result = (*sizes[:place], *wanted, *sizes[place:])
    if list(dims) == [0]:
        queries = indices[0].flatten().contiguous()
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
    labels = [chr(dim) for dim in dims]
    asked = joins.Table({label: index.flatten() for label, index in zip(labels, indices, strict=True)}, count, device)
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
