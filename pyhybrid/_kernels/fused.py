"""What the fused kernels of all devices do around their loop.

Long rows are cut into pieces of a fixed length. The pieces of a hub spread over all threads, and
adding their partial results keeps float32 from drifting. Since the cuts depend on the plan alone,
so do the bits of the result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels.roles import OUT
from pyhybrid._kernels.torch.index import pointers_of
from pyhybrid._kernels.walk import Leg, Operands, Task, Walk, accumulator, index_dtype
from pyhybrid._runtime import memory

_NO_GRID = (None, None, 1, None, None, None)


def flat(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor whose memory holds exactly these values, in order."""
    # Conjugation and negation may be only flags, and a subclass may have no memory of its own.
    plain = values.is_contiguous() and values.data_ptr() and not (values.is_conj() or values.is_neg())
    if plain and (dtype is None or values.dtype is dtype):
        return values
    return memory.empty(values.shape, dtype or values.dtype, values.device).copy_(values)


def reads_few(walk: Walk, leg: Leg, values: Tensor) -> bool:
    """Tell whether the terms read so few rows of `values` that gathering those beats copying all."""
    return len(values) > 4 * len(walk.first) and len(values) * leg.heads * leg.channels == values.numel()


def gathered(walk: Walk, side: int, operands: Operands) -> tuple[Walk, Operands]:
    """Give one of two operands a row for each term, and return the walk that reads them in order."""
    columns, parts = [walk.first, walk.second], list[Any](operands)
    parts[side] = parts[side].index_select(0, columns[side])

    def build() -> Walk:
        columns[side] = torch.arange(len(walk.first), dtype=walk.first.dtype, device=walk.first.device)
        return Walk(walk.role, walk.rows, walk.pointers, columns[0], columns[1], walk.longest)

    return walk.remember(("gathered", side), build), parts


def geometry(walk: Walk) -> tuple[Any, ...]:
    """Return a walk's grid as arguments: the outer and inner axes as `[axes, 4]` tables, the span, and the masks."""
    grid = walk.grid
    if grid is None:
        return _NO_GRID

    def build() -> tuple[Any, ...]:
        tables = [torch.tensor(axes or [(1, 0, 0, 0)], device=walk.pointers.device) for axes in grid[:2]]
        return *tables, grid.span, *grid.masks

    return walk.remember("geometry", build)


def run(
    launch: Callable[[Tensor, Tensor | None, int], None],
    reduce_rows: Callable[..., Tensor],
    walk: Walk,
    task: Task,
    dtype: torch.dtype,
    piece: int,
) -> Tensor:
    """Return the result in `dtype`, given `launch(out, pieces, count)`, which passes over rows longer than `piece`."""
    device, leg = walk.pointers.device, task.legs[0]
    out = memory.empty(task.shape, dtype, device)
    launch(out, None, walk.rows)
    if walk.most_candidates <= piece:
        return out
    rows, pieces, merge = walk.remember(piece, lambda: _cut(walk, piece))
    if not len(rows):
        return out
    partial = torch.empty((len(pieces), *leg), dtype=accumulator(dtype), device=device)
    launch(partial, pieces, len(pieces))
    merged = reduce_rows(merge, Task(task.reduction, (leg, leg, leg), (len(rows), *leg), dtype), (partial, None), None)
    if task.reduction in ("max", "min") and walk.grid is not None:
        # The masks may leave a long row without any term.
        count = Task("sum", (Leg(1, 1), Leg(1, 1), Leg(1, 1)), (walk.rows, 1, 1), torch.int64)
        empty = walk.remember(("empty", piece), lambda: reduce_rows(walk, count, (None, None), None)[rows] == 0)
        merged.masked_fill_(empty, 0)
    out.view(walk.rows, *leg).index_copy_(0, rows, merged)
    return out


class _Cut(NamedTuple):
    rows: Tensor
    #: For each piece, its row and the position in that row of its first candidate term.
    pieces: Tensor
    #: Reduces the pieces to one result for each long row.
    merge: Walk


def _cut(walk: Walk, piece: int) -> _Cut:
    lengths = walk.pointers.diff().long()
    if walk.grid is not None:
        outer, mask = walk.grid.outer, walk.grid.masks[0]
        lengths = lengths.as_strided([axis.size for axis in outer], [axis.group for axis in outer])
        lengths = lengths.flatten() * walk.grid.span
        if mask is not None:
            lengths = lengths * mask
    rows = (lengths > piece).nonzero()[:, 0]
    counts = (lengths[rows] + piece - 1) // piece
    pointers, owners = pointers_of(counts), torch.repeat_interleave(counts)
    dtype = index_dtype(len(owners))
    order = torch.arange(len(owners), dtype=dtype, device=rows.device)
    pieces = torch.stack([rows[owners], (order - pointers[owners]) * piece], 1)
    longest = int(counts.max()) if len(rows) else 0
    return _Cut(rows, pieces, Walk(OUT, len(rows), pointers.to(dtype), order, order, longest))
