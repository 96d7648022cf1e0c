"""Picks entries out of sorted coordinates. Leading dims are searched, so they cost no more than the result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.tables import Bound, Cost, require_terms
from pyhybrid._kernels.torch.index import pointers_of
from pyhybrid._planning import joins, keys
from pyhybrid._planning.structures import Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import is_watched

Shape = tuple[int, ...]

_FEWER = "index fewer positions"


class Spans(NamedTuple):
    """Runs of a pattern's entries: from each `starts[n]` on, as many as `pointers` gives run `n`."""

    starts: Tensor
    pointers: Tensor
    total: int

    def listed(self, entries: int) -> Tensor:
        """Return the position of each among the pattern's `entries`."""
        return kernels_for(self.starts.device).keys.ranges(self.starts, self.pointers, self.total, entries)

    def of_columns(self, coordinates: Tensor) -> Tensor:
        """Return these entries of `[dims, entries]` coordinates."""
        kernels = kernels_for(coordinates.device)
        if not kernels.streams:
            return keys.reordered(coordinates, self.listed(coordinates.shape[1]))
        picked = memory.empty((len(coordinates), self.total), coordinates.dtype, coordinates.device)
        for column, target in zip(coordinates, picked, strict=True):
            kernels.keys.take_runs(column, self.starts, self.pointers, target)
        return picked

    def of_rows(self, values: Tensor) -> Tensor | None:
        """Return these rows of the values, if they can be copied a run at a time, where torch does not see it."""
        kernels = kernels_for(values.device)
        if is_watched(values) or not kernels.streams or memory.flaw_for_kernels(values):
            return None
        picked = memory.empty((self.total, *values.shape[1:]), values.dtype, values.device)
        kernels.keys.take_runs(values.detach(), self.starts, self.pointers, picked)
        return picked


def sliced(pattern: Pattern, items: Sequence[int | slice]) -> tuple[Pattern, Tensor | slice]:
    """Apply positions and slices. Return the new pattern, and which entries those were."""
    bounds = [_bound(items[dim] if dim < len(items) else slice(None), size) for dim, size in enumerate(pattern.shape)]
    shape = tuple([len(range(start, stop, step)) for start, stop, step, is_kept in bounds if is_kept])
    narrowed = [dim for dim, size in enumerate(pattern.shape) if bounds[dim] != (0, size, 1, True)]
    start, stop, step, is_kept = bounds[0]
    stop = max(start, stop)
    pointers = pattern.pointers() if pattern.has_pointers else None
    if pointers is not None and narrowed == [0] and step == 1:
        pointers = pointers[start : stop + 1]
        low, high = int(pointers[0]), int(pointers[-1])
        return Pattern.around(
            _run_of(pattern.later_dims, low, high), shape, pointers - low if is_kept else None
        ), slice(low, high)

    coordinates, index = pattern.narrow, kernels_for(pattern.device).keys
    low, high = 0, coordinates.shape[1]
    # The entries from `low` to `high` are sorted along a dim as long as each dim before it is down to one position.
    for dim, (start, stop, _, _) in enumerate(bounds):
        if dim in narrowed:
            low, high = index.between(coordinates, dim, low, high, start, max(start, stop))
        if stop - start > 1:
            break
    dropped = len(bounds) - len(shape)
    if narrowed == list(range(dropped)) and not any(bound[3] for bound in bounds[:dropped]):
        return Pattern.around(_run_of(coordinates[dropped:], low, high), shape), slice(low, high)
    picked, rows = index.within(coordinates, low, high, bounds)
    return Pattern.around(picked, shape), slice(low, high) if rows.shape[0] == high - low else rows


def _run_of(coordinates: Tensor, low: int, high: int) -> Tensor:
    """Return some entries' coordinates: as a view, unless that would keep many more alive."""
    run = coordinates[:, low:high]
    return run if 8 * run.nbytes >= run.untyped_storage().nbytes() else run.clone()


def _bound(item: int | slice, size: int) -> Bound:
    if isinstance(item, int):
        return item % size, item % size + 1, 1, False
    return *checks.slice_bounds(item, size), True


def taken(
    pattern: Pattern, dims: Sequence[int], indices: Sequence[Tensor], place: int
) -> tuple[Pattern, Tensor | Spans]:
    """Apply index tensors of one shape, which takes the `place` of their `dims`. Return the pattern and its entries."""
    device, shape = pattern.device, pattern.shape
    wanted = tuple(indices[0].shape)
    count = math.prod(wanted)
    others = [dim for dim in range(len(shape)) if dim not in dims]
    memory.require(40 * count, device, "the index", _FEWER)
    sizes = [shape[dim] for dim in others]
    result = (*sizes[:place], *wanted, *sizes[place:])
    # The kernels take no strides, and flattening keeps those of a vector.
    flat = [index.flatten().contiguous() for index in indices]
    if list(dims) == list(range(len(dims))):
        return _taken_in_front(pattern, flat, wanted)
    coordinates = pattern.narrow
    asked = joins.Table({chr(dim): index for dim, index in zip(dims, flat, strict=True)}, count, device)
    stored = joins.Table({chr(dim): coordinates[dim] for dim in dims}, coordinates.shape[1], device)
    cost = Cost(16 + 16 * len(result), _FEWER)
    found, rows = joins.pairs(asked, stored, {chr(dim): shape[dim] for dim in dims}, cost)
    if place:
        order = keys.order([coordinates[dim].index_select(0, rows) for dim in range(place)], shape[:place])
        found, rows = found.index_select(0, order), rows.index_select(0, order)
    columns = [coordinates[dim].index_select(0, rows) for dim in others]
    return Pattern(torch.stack([*columns[:place], *keys.decode(found.long(), wanted), *columns[place:]]), result), rows


def _taken_in_front(pattern: Pattern, queries: list[Tensor], wanted: Shape) -> tuple[Pattern, Spans]:
    """Index the leading dims, where each query's entries are one run."""
    index, dims = kernels_for(pattern.device).keys, len(queries)
    # For many queries, finding every position costs less than searching for each.
    pointers = pattern.pointers() if pattern.has_pointers or pattern.rows[0] <= 64 * queries[0].shape[0] else None
    searched = pattern.narrow if pointers is None else pattern.later_dims
    starts, counts = index.spans(searched, pointers, torch.stack(queries))
    runs, shape = pointers_of(counts), wanted + pattern.shape[dims:]
    total = int(runs[-1])
    require_terms(total, pattern.device, Cost(8 + 12 * len(shape), _FEWER))
    rows = Spans(starts, runs, total)
    rest = rows.of_columns(pattern.later_dims[dims - 1 :])
    picked = Pattern.around(rest, (math.prod(wanted), *pattern.shape[dims:]), runs)
    if len(wanted) > 1:
        picked = Pattern(torch.cat([keys.decode(picked.tensor[0], wanted), rest]), shape)
    return picked, rows


def split(coordinates: Tensor, size: int) -> list[Tensor]:
    """Return the coordinates at each position of the first dim, without that dim."""
    memory.require(1000 * size, torch.device("cpu"), f"{size:,} tensors", "index the positions that you need")
    counts = torch.bincount(coordinates[0], minlength=size).tolist()
    return [piece.contiguous() for piece in coordinates[1:].split(counts, 1)] if size else []
