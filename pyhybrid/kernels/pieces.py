"""Cuts long rows into pieces of a fixed length, for the fused kernels.

The pieces of a hub spread over all threads, and adding their partial results keeps float32 from
drifting. Since the cuts depend on the plan alone, so do the bits of the result.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid.cache import lasting
from pyhybrid.kernels.walk import OUT, Axis, Leg, Task, Walk, index_dtype


class Cut(NamedTuple):
    """The long rows of a walk."""

    rows: Tensor
    #: For each piece, its row and the position in that row of its first candidate term.
    pieces: Tensor
    #: Reduces the pieces to one result for each long row.
    merge: Walk


def axis_table(axes: tuple[Axis, ...], device: torch.device) -> Tensor:
    """Return axes as an `[axes, 4]` tensor with at least one row."""
    return lasting(lambda: torch.tensor(axes or [(1, 0, 0, 0)], dtype=torch.int64, device=device))


def long_rows(walk: Walk, piece: int) -> Cut:
    """Return the rows with more than `piece` candidate terms."""
    if ("cut", piece) not in walk.derived:
        walk.derived["cut", piece] = lasting(_cut, walk, piece)
    return walk.derived["cut", piece]


def _cut(walk: Walk, piece: int) -> Cut:
    lengths = walk.pointers.diff().long()
    if walk.grid is not None:
        outer, mask = walk.grid.outer, walk.grid.masks[0]
        lengths = lengths.as_strided([axis.size for axis in outer], [axis.group for axis in outer])
        lengths = lengths.flatten() * walk.grid.span
        if mask is not None:
            lengths = lengths * mask
    rows = (lengths > piece).nonzero()[:, 0]
    counts = (lengths[rows] + piece - 1) // piece
    pointers = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    owners = torch.repeat_interleave(counts)
    order = torch.arange(len(owners), device=rows.device)
    pieces = torch.stack([rows[owners], (order - pointers[owners]) * piece], 1)
    dtype = index_dtype(len(order))
    order = order.to(dtype)
    return Cut(
        rows, pieces, Walk(OUT, len(rows), pointers.to(dtype), order, order, int(counts.max()) if len(rows) else 0)
    )


def finish_long_rows(
    reduce_rows: Callable[..., Tensor], walk: Walk, task: Task, cut: Cut, partial: Tensor, out: Tensor
) -> None:
    """Merge the pieces' results into the long rows of `out`."""
    leg, one = task.legs[0], Leg(1, 1)
    merge = Task(task.reduction, (leg, leg, leg), (len(cut.rows), *leg), partial.dtype)
    merged = reduce_rows(cut.merge, merge, partial, None, None)
    if task.reduction in ("max", "min") and walk.grid is not None:
        # The masks may leave a long row without any term.
        if "empty" not in walk.derived:
            count = Task("sum", (one, one, one), (walk.rows, 1, 1), torch.int64)
            walk.derived["empty"] = lasting(lambda: reduce_rows(walk, count, None, None, None)[cut.rows] == 0)
        merged.masked_fill_(walk.derived["empty"], 0)
    out.view(walk.rows, *leg).index_copy_(0, cut.rows, merged.to(out.dtype))
