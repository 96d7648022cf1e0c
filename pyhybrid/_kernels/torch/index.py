"""The index kernels in plain torch, for any device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyhybrid._kernels.tables import FEWER_TERMS, Bound, Cost, Groups, Runs, Survey, require_terms
from pyhybrid._kernels.walk import index_dtype

_CANDIDATES_AT_ONCE = 1 << 23
# The blocks, their concatenation, and the reports.
_TRIANGLE_COST = Cost(88, FEWER_TERMS)


def survey(coordinates: Tensor) -> Survey:
    """Find each dim's extremes, and how far the entries are in order."""
    steps = coordinates.diff(dim=1)
    rises = steps[-1] > 0
    for step in steps.flip(0)[1:]:
        rises = (step > 0) | ((step == 0) & rises)
    orders = torch.stack([rises.all(), (steps[0] >= 0).all()])
    *extremes, canonical, grouped = torch.cat([coordinates.amin(1), coordinates.amax(1), orders]).tolist()
    return Survey(extremes[: len(coordinates)], extremes[len(coordinates) :], bool(canonical), bool(grouped))


def pointers_of(counts: Tensor) -> Tensor:
    """Return where each group starts, and then where the last ends."""
    return torch.cat([counts.new_zeros(1, dtype=torch.int64), counts.cumsum(0)])


def compress(keys: Tensor, groups: int) -> Tensor:
    """Return the pointers of sorted keys below `groups`."""
    bounds = torch.arange(groups + 1, dtype=keys.dtype, device=keys.device)
    return torch.searchsorted(keys.contiguous(), bounds, out_int32=index_dtype(len(keys)) is torch.int32)


def owners(pointers: Tensor, out: Tensor) -> None:
    """Write each entry's group."""
    out.copy_(torch.repeat_interleave(pointers.diff(), output_size=len(out)))


def group(keys: Tensor, groups: int, first: Tensor, second: Tensor) -> Groups:
    """Order two columns by keys below `groups`, stably."""
    keys, order = keys.sort(stable=True)
    firsts = first.index_select(0, order)
    return Groups(compress(keys, groups), firsts, firsts if second is first else second.index_select(0, order), None)


def sort_runs(keys: Tensor, bound: int) -> Runs:
    """Sort keys below `bound`, stably, and find the runs of equal ones."""
    keys, order = keys.sort(stable=True)
    distinct, owners, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    dtype = index_dtype(len(keys))
    order, longest = order.to(dtype), min(len(keys), 1) if len(distinct) == len(keys) else None
    return Runs(distinct, owners.to(dtype), Groups(pointers_of(counts).to(dtype), order, order, longest))


def merge(first: Tensor, second: Tensor) -> tuple[Tensor, list[Groups]]:
    """Return the union of two lists of sorted, distinct keys, and each one's places in it, grouped by those."""
    keys, places = torch.cat([first, second]).unique(return_inverse=True)
    both = places.to(index_dtype(len(places))).split([len(first), len(second)])
    return keys, [Groups(compress(own, len(keys)), own, own, min(len(own), 1)) for own in both]


def lookup(keys: Tensor, queries: Tensor) -> Tensor:
    """Return each query's position among sorted, distinct keys, of which there is at least one, or -1."""
    positions = torch.searchsorted(keys, queries).clamp_(max=len(keys) - 1)
    return positions.masked_fill_(keys[positions] != queries, -1)


def expand(starts: Tensor, counts: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """List `counts[n]` positions from each `starts[n]` on. Return each one's `n`, and the positions.

    Unless their `total` is given, this waits for the device.
    """
    owners = torch.repeat_interleave(counts, output_size=int(counts.sum()) if total is None else total)
    shifts = starts + counts - counts.cumsum(0)
    return owners, torch.arange(len(owners), device=owners.device).add_(shifts.index_select(0, owners))


def triangles(p: Tensor, q: Tensor, p_rows: Groups, q_rows: Groups, universe: int) -> tuple[Tensor, Groups]:
    """List the keys common to the rows `p[n]` and `q[n]`, for each `n`.

    A row's `first` holds its keys, distinct, rising and below `universe`; `second` holds what to
    report for them. Returns each match's `n`, and the two reports grouped by `n`. The shorter row
    of each pair is the one walked, so a hub costs little.
    """
    # One table holds the rows of both sides, those of `p` first.
    pointers = torch.cat([p_rows.pointers[:-1].long(), q_rows.pointers.long() + len(p_rows.first)])
    keys, lengths = torch.cat([p_rows.first, q_rows.first]), pointers.diff()
    cells = torch.repeat_interleave(lengths, output_size=len(keys)).mul_(universe).add_(keys)
    p, q = p.long(), q.long() + (len(p_rows.pointers) - 1)
    p_walks = lengths[p] <= lengths[q]
    walked, searched = torch.where(p_walks, p, q), torch.where(p_walks, q, p)
    counts, found, matches = lengths[walked], [], 0
    for block, total in _blocks(counts):
        owners, i = expand(pointers[walked[block]], counts[block], total)
        j = lookup(cells, searched[owners.add_(block.start)].mul_(universe).add_(keys[i]))
        found.append(torch.stack([owners, i, j]).index_select(1, (j >= 0).nonzero()[:, 0]))
        matches += found[-1].shape[1]
        require_terms(matches, p.device, _TRIANGLE_COST, exact=False)
    owners, i, j = torch.cat(found, 1)
    reports = torch.cat([p_rows.second, q_rows.second])
    groups = Groups(compress(owners, len(p)), reports[torch.minimum(i, j)], reports[torch.maximum(i, j)], None)
    return owners.to(index_dtype(len(p))), groups


def _blocks(counts: Tensor) -> Iterator[tuple[slice, int]]:
    """Cut counts into runs whose sums are bounded, and yield each with its sum."""
    total = int(counts.sum())
    if total <= _CANDIDATES_AT_ONCE:
        yield slice(0, len(counts)), total
        return
    start = 0
    for size in (counts.cumsum(0) // _CANDIDATES_AT_ONCE).unique_consecutive(return_counts=True)[1].tolist():
        yield slice(start, start + size), int(counts[start : start + size].sum())
        start += size


def between(coordinates: Tensor, dim: int, low: int, high: int, start: int, stop: int) -> tuple[int, int]:
    """Narrow the entries `low` to `high`, which are sorted in `dim`, to those from `start` to `stop` there."""
    first, last = torch.searchsorted(coordinates[dim, low:high], coordinates.new_tensor([start, stop])).tolist()
    return low + first, low + last


def within(coordinates: Tensor, low: int, high: int, bounds: Sequence[Bound]) -> tuple[Tensor, Tensor]:
    """Return the renumbered coordinates of the entries `low` to `high` that the bounds allow, and their positions."""
    starts, stops, steps, kept = coordinates.new_tensor(bounds, dtype=torch.int64).T[..., None]
    offsets = coordinates[:, low:high] - starts
    rows = ((offsets >= 0) & (offsets < stops - starts) & (offsets % steps == 0)).all(0).nonzero()[:, 0]
    return (offsets[:, rows] // steps)[kept[:, 0] > 0].contiguous(), rows + low


def spans(coordinates: Tensor, pointers: Tensor | None, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return where the sorted entries that start with each of `[dims, count]` queries begin, and how many they are.

    With `pointers` for the first dim, the coordinates lack it.
    """
    if pointers is None:
        low, high = (torch.searchsorted(coordinates[0], queries[0], right=right) for right in (False, True))
        coordinates = coordinates[1:]
    else:
        low, high = pointers[queries[0]].long(), pointers[queries[0] + 1].long()
    for column, keys in zip(coordinates, queries[1:], strict=False):
        low, high = (_first_at_least(column, low, high, keys + more) for more in (0, 1))
    return low, high - low


def _first_at_least(column: Tensor, low: Tensor, high: Tensor, keys: Tensor) -> Tensor:
    """Search for each key in its own sorted range of a column."""
    for _ in range(len(column).bit_length()):
        middle = (low + high) >> 1
        is_before = (low < high) & (column[middle.clamp(max=len(column) - 1)] < keys)
        low, high = torch.where(is_before, middle + 1, low), torch.where(is_before, high, middle)
    return low


def ranges(starts: Tensor, pointers: Tensor, total: int, entries: int) -> Tensor:
    """Return `total` positions below `entries`: from each `starts[n]` on, as many as `pointers` gives run `n`."""
    return expand(starts, pointers.diff(), total)[1]


def take(column: Tensor, rows: Tensor, out: Tensor) -> None:
    """Write `column[rows]` to `out`."""
    out.copy_(column.index_select(0, rows))
