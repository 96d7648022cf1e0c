"""Chooses a task's launches: one, or more if rows are too long for a program. None of it waits for the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels import choice, fused
from pyhybrid._kernels.task import OUT, Coefficients, Operands, Task, counting, per_task
from pyhybrid._kernels.torch.index import pointers_of
from pyhybrid._kernels.triton import vector_body
from pyhybrid._kernels.triton.launch import Launch, Work
from pyhybrid._kernels.triton.row_loop import Items
from pyhybrid._kernels.triton.tiling import Tiling
from pyhybrid._kernels.walk import Axis, Grid, Walk

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
#: An H100 runs about 4,000 warps at once. A row with less than this share of all work delays no launch by much.
_SHARE_OF_A_PIECE = 1 / 16384
#: A shorter row is not worth two more launches.
_SHORTEST_PIECE = 128
#: A piece takes so many steps: enough to pay for its own result, and few enough to keep float32 from drifting.
_FEWEST_STEPS, _MOST_STEPS = 32, 1024


def reduce_rows(walk: Walk, task: Task, operands: Operands) -> list[Tensor]:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    is_too_large = isinstance(task.message, Coefficients) and len(task.message.values) > vector_body.MOST_ENTRIES
    if task.dtype.is_complex or is_too_large:
        return choice.after("triton", walk.device).rows.reduce_rows(walk, task, operands)
    return _DRIVER.reduce_rows(walk, task, operands)


@per_task
def _native(task: Task) -> Task:
    return fused.with_dtypes(task, lambda dtype: dtype in FLOATS or dtype in _INTEGERS)


class _InPieces(NamedTuple):
    """Reduces the pieces of long rows, and then their results."""

    task: Task
    size: int
    launch: Launch
    merge: _Schedule


class _Schedule(NamedTuple):
    """What to launch for a task on a walk."""

    #: Writes every row, unless all are long.
    whole_rows: Launch | None
    #: Then writes the long ones.
    pieces: _InPieces | None

    def run(self, results: Sequence[Tensor], operands: Sequence[Tensor | float]) -> None:
        if self.whole_rows is not None:
            self.whole_rows(results, operands)
        if self.pieces is not None:
            task, count, launch, merge = self.pieces
            partials = [results[0].new_empty((count, task.width(leg)), dtype=leg.dtype) for leg in task.results]
            launch(partials, operands)
            merge.run(results, partials)


def _run(walk: Walk, task: Task, operands: Sequence[Tensor | float], results: Sequence[Tensor]) -> None:
    walk.remember(task, lambda: _schedule(walk, task)).run(results, operands)


def _schedule(walk: Walk, task: Task) -> _Schedule:
    total = walk.candidates
    tiling = Tiling.of(task, total // walk.rows, walk.most_candidates)
    steps = total * _SHARE_OF_A_PIECE / (tiling.rows * tiling.terms)
    piece = max(tiling.terms * int(min(max(steps, _FEWEST_STEPS), _MOST_STEPS)), _SHORTEST_PIECE)
    if walk.most_candidates > piece and total == walk.rows * walk.most_candidates:
        return _Schedule(None, _even_pieces(walk, task, piece))
    whole_rows = Launch(walk, task, Work(Items.ROWS, walk.rows, tiling, piece))
    return _Schedule(whole_rows, _listed_pieces(walk, task, piece) if walk.most_candidates > piece else None)


def _even_pieces(walk: Walk, task: Task, piece: int) -> _InPieces:
    """Cut rows that are all equally long, which takes no list."""
    splits = math.ceil(walk.most_candidates / piece)
    partial, count = fused.in_pieces(task), walk.rows * splits
    tiling = Tiling.of(partial, walk.most_candidates, piece)
    work = Work(Items.EVEN_PIECES, count, tiling, piece, {"splits": splits})
    masks = None, _have_terms(walk, task, work)
    grid = Grid((Axis(walk.rows, 0, (0, splits)),), (Axis(splits, 0, (0, 1)),), masks, listed=False)
    merge = Walk(OUT, ((walk.rows,), (count,), ()), walk.device, 1, None, (None, None), 1, grid)
    return _InPieces(partial, count, Launch(walk, partial, work), _schedule(merge, _merging(task)))


class _Cut(NamedTuple):
    """A walk's long rows and their pieces. The host knows only bounds on their numbers, so the lists are padded."""

    #: Each piece's row, and the position in that of its first candidate term. For padding, that is past the end.
    rows: Tensor
    starts: Tensor
    long_rows: Tensor
    #: Where each long row's pieces start. Padding has none.
    pointers: Tensor


def _cut(walk: Walk, piece: int) -> _Cut:
    lengths, last = walk.candidates_by_row(), walk.rows - 1
    is_long = lengths > piece
    most_rows = min(walk.rows, walk.candidates // (piece + 1))
    numbers = torch.arange(most_rows + walk.candidates // piece, device=walk.device)
    found = torch.searchsorted(is_long.cumsum(0), numbers[:most_rows], right=True)
    long_rows = found.clamp(max=last)
    pointers = pointers_of(torch.where(found <= last, (lengths[long_rows] - 1) // piece + 1, 0))
    owners = torch.searchsorted(pointers[1:], numbers, right=True).clamp_(max=most_rows - 1)
    starts = torch.where(numbers < pointers[-1], (numbers - pointers[owners]) * piece, walk.most_candidates)
    return _Cut(long_rows[owners], starts, long_rows, pointers)


def _listed_pieces(walk: Walk, task: Task, piece: int) -> _InPieces:
    cut, partial = walk.remember(("padded cut", piece), lambda: _cut(walk, piece)), fused.in_pieces(task)
    count, rows = len(cut.rows), len(cut.long_rows)
    lists: dict[str, Tensor | int] = {"listed_rows": cut.rows, "listed_starts": cut.starts}
    work = Work(Items.LISTED_PIECES, count, Tiling.of(partial, piece, piece), piece, lists)

    longest, merging = math.ceil(walk.most_candidates / piece), _merging(task)
    grid = Grid((Axis(rows, 1, (0, 0)),), (), (None, _have_terms(walk, task, work)), listed=True)
    merge = Walk(OUT, ((rows,), (count,), ()), walk.device, count, cut.pointers, (None, None), longest, grid)
    placing = Work(
        Items.PLACED_ROWS, rows, Tiling.of(merging, longest, longest), longest, {"listed_rows": cut.long_rows}
    )
    return _InPieces(partial, count, Launch(walk, partial, work), _Schedule(Launch(merge, merging, placing), None))


def _merging(task: Task) -> Task:
    return fused.merging(task, tuple(range(len(task.results))))


def _have_terms(walk: Walk, task: Task, work: Work) -> Tensor | None:
    """Tell which pieces the masks leave any term, if that matters: an extremum of none is 0, and not infinite."""
    if task.reduction not in ("max", "min") or not walk.form.masked:
        return None
    counter, counts = counting(walk.role), torch.empty(work.size, dtype=torch.int64, device=walk.device)
    Launch(walk, counter, work._replace(tiling=Tiling.of(counter, work.piece, work.piece)))([counts], [])
    return counts > 0


_DRIVER = fused.Driver(_run, _native)
