"""Cuts long rows into pieces of a fixed length, and merges their results."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels import fused
from pyhybrid._kernels.task import OUT, SHARED, Task, counting
from pyhybrid._kernels.torch.index import pointers_of
from pyhybrid._kernels.walk import Walk, index_dtype
from pyhybrid._runtime import memory

#: Runs a task's kernel on `(operands, results)`. It passes over long rows or, given pieces, computes those alone.
Launch = Callable[[int, Walk, Task, Sequence[Tensor | float], Sequence[Tensor], Tensor | None], None]


class _Cut(NamedTuple):
    rows: Tensor
    #: For each piece, its row and the position in that row of its first candidate term.
    pieces: Tensor
    #: Reduces the pieces to one result for each long row.
    merge: Walk


class InPieces:
    """Runs a kernel that reduces at most `piece` terms in one go."""

    def __init__(self, launch: Launch, piece: int, native: Callable[[Task], Task]) -> None:
        self._launch = launch
        self._piece = piece
        self.reduce_rows = fused.Driver(self._run, native).reduce_rows

    def _run(self, walk: Walk, task: Task, operands: Sequence[Tensor | float], results: Sequence[Tensor]) -> None:
        self._launch(self._piece, walk, task, operands, results, None)
        if walk.most_candidates <= self._piece:
            return
        cut = walk.remember(("cut", self._piece), lambda: _cut(walk, self._piece))
        if not len(cut.rows):
            return
        partial_task = fused.in_pieces(task)
        shapes = [((len(cut.pieces), task.width(leg)), leg.dtype) for leg in partial_task.results]
        partials = [memory.empty(shape, dtype, walk.device) for shape, dtype in shapes]
        self._launch(self._piece, walk, partial_task, operands, partials, cut.pieces)
        for number, (out, partial) in enumerate(zip(results, partials, strict=True)):
            (merged,) = self.reduce_rows(cut.merge, fused.merging(task, (number,)), [partial])
            if task.reduction in ("max", "min") and walk.grid is not None:
                merged.masked_fill_(self._emptied(walk, cut)[:, None], 0)
            out.view(walk.rows, -1).index_put_((cut.rows,), merged)

    def _emptied(self, walk: Walk, cut: _Cut) -> Tensor:
        """Tell which long rows the masks leave without any term."""

        def build() -> Tensor:
            return self.reduce_rows(walk, counting(walk.role), [])[0].view(-1)[cut.rows] == 0

        return walk.remember(("emptied", self._piece), build)


def _cut(walk: Walk, piece: int) -> _Cut:
    lengths = walk.candidates_by_row()
    mask = None if walk.grid is None or walk.role == SHARED else walk.grid.masks[walk.role]
    if mask is not None:
        lengths = lengths * mask
    rows = (lengths > piece).nonzero()[:, 0]
    counts = (lengths[rows] + piece - 1) // piece
    pointers, owners = pointers_of(counts), torch.repeat_interleave(counts)
    total = len(owners)
    pieces = torch.stack([rows[owners], (torch.arange(total, device=walk.device) - pointers[owners]) * piece], 1)
    shapes = ((len(rows),), (total,), ())
    longest = math.ceil(walk.most_candidates / piece)
    merge = Walk(OUT, shapes, walk.device, total, pointers.to(index_dtype(total)), (None,) * 2, longest)
    return _Cut(rows, pieces, merge)
