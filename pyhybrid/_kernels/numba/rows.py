"""Compiles and launches the row loop."""

import platform
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels import choice, fused
from pyhybrid._kernels.expression import NARROW, ordered
from pyhybrid._kernels.numba import machine_code, scalar_rows, vector_row
from pyhybrid._kernels.numba.expression_row import CHAINS, ExpressionRow
from pyhybrid._kernels.numba.launch import CHECKED, pack, parts_for, run
from pyhybrid._kernels.numba.long_rows import InPieces
from pyhybrid._kernels.numba.row_loop import PIECE, Items, RowLoop
from pyhybrid._kernels.numba.scalar_rows import Direction
from pyhybrid._kernels.numba.simd import Code
from pyhybrid._kernels.numba.task_code import extents_of
from pyhybrid._kernels.task import Coefficients, Operands, Task, per_task
from pyhybrid._kernels.walk import Form, Grid, Walk

_FLOATS = {torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
if machine_code.has_feature("f16c") or platform.machine() in ("arm64", "aarch64"):
    _FLOATS.add(torch.float16)


def reduce_rows(walk: Walk, task: Task, operands: Operands) -> list[Tensor]:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    if isinstance(task.message, Coefficients) and (
        not task.dtype.is_floating_point or len(task.message.values) > vector_row.MOST_ENTRIES
    ):
        return choice.after("numba", walk.device).rows.reduce_rows(walk, task, operands)
    return _DRIVERS[_shape_of_loop(walk, task).piece].reduce_rows(walk, task, operands)


class _Loop(NamedTuple):
    """How a kernel steps through its rows."""

    #: The most terms that it reduces in one go. With several running results, more lose no more digits.
    piece: int = PIECE
    #: For rows of one value, what the lanes run along, or else the number of running results.
    direction: Direction | None = None
    chains: int = 1


_PLAIN, _IN_CHAINS = _Loop(), _Loop(CHAINS * PIECE, chains=CHAINS)
_PIECE_IN_LANES = 8 * PIECE
#: In shorter rows, the end of a second loop is mispredicted for too little gain.
_FEWEST_FOR_CHAINS = 16


def _shape_of_loop(walk: Walk, task: Task) -> _Loop:
    if not task.is_scalar:
        return _PLAIN
    direction = scalar_rows.direction_of(walk, task)
    if direction is not None:
        return _Loop(PIECE if direction.along_rows else _PIECE_IN_LANES, direction)
    is_long = walk.grid is None and walk.terms >= _FEWEST_FOR_CHAINS * walk.rows
    # A wide sweep has one running result, and room for the values of `PIECE` terms.
    return _IN_CHAINS if is_long and all(leg.axis == NARROW for leg in task.results) else _PLAIN


@per_task
def native(task: Task) -> Task:
    """Return the task with the dtypes that the kernels read and write."""
    return fused.with_dtypes(task, lambda dtype: dtype in _FLOATS or not (dtype.is_floating_point or dtype.is_complex))


class _Kernel(NamedTuple):
    function: Callable[[int], None]
    #: The roles whose rows it finds.
    roles: tuple[int, ...]
    #: What its body takes before the tensors.
    sizes: array[int]
    #: The work that one term takes.
    cost: int


_FUNCTIONS: dict[Hashable, Callable[[int], None]] = {}


@per_task
def _kernel(task: Task, form: Form, items: Items, piece: int, direction: Direction | None, chains: int) -> _Kernel:
    """Return a task's kernel. Tasks that differ only in large sizes share its function."""
    roles, channels = fused.roles_to_find(form, task.role, task.roles), max(task.channels)
    known: Hashable
    if isinstance(task.message, Coefficients):
        sizes = vector_row.arguments_of(task)
        known = (task.message.outline(), vector_row.width_of(task))
        cost = (1 + len(task.message.values) // 2) * -(-channels // vector_row.width_of(task))
    else:
        sizes = [task.heads, *task.channels]
        known = (task.roots, extents_of(task))
        cost = task.heads * (1 + channels * task.dtype.itemsize // 64) * (1 + len(ordered(task.roots)) // 4)
    legs = [leg._replace(shape=()) for leg in (*task.results, *[task.operands[number] for number in task.reads])]
    lists = form._replace(columns=tuple(form.columns[role] for role in roles))
    key = (task.reduction, task.dtype, *legs, known, lists, items, piece, direction, chains)
    if key not in _FUNCTIONS:
        code = Code(CHECKED)
        loop = RowLoop(code, form, task.role, task.roles, items, piece)
        if direction is not None:
            scalar_rows.ScalarRows(code, task, loop, direction).emit()
        else:
            loop.emit(ExpressionRow(code, task, chains) if task.roots else vector_row.VectorRow(code, task))
        _FUNCTIONS[key] = machine_code.function_of(code.module)
    return _Kernel(_FUNCTIONS[key], roles, array("q", sizes), cost)


def _occupied(pointers: Tensor) -> Tensor:
    starts = pointers.numpy()
    return torch.from_numpy((starts[1:] != starts[:-1]).nonzero()[0])


def _grid_numbers(grid: Grid, roles: Sequence[int]) -> list[int]:
    """Return a grid's span, and for each axis its size and its strides in the groups and in `roles`."""
    numbers = [grid.span]
    for axis in grid.outer + grid.inner:
        numbers += [axis.size, axis.group, *[axis.strides[role] for role in roles]]
    return numbers


def _launch(
    piece: int,
    walk: Walk,
    task: Task,
    operands: Sequence[Tensor | float],
    results: Sequence[Tensor],
    listing: Tensor | None,
) -> None:
    items, count = Items.ROWS, walk.rows
    terms = walk.terms if walk.grid is None else count * walk.most_candidates
    if listing is not None:
        items, count = Items.PIECES, len(listing)
        terms = count * piece
    elif walk.grid is None and count > 2 * terms + 1000 and task.reduction != "mul":
        # Most rows are empty. One fill is faster than a store for each, behind a branch that cannot be predicted.
        listing = walk.remember("occupied", lambda: _occupied(walk.starts()))
        items, count = Items.OCCUPIED, len(listing)
        for out in results:
            out.zero_()
    _, direction, chains = _shape_of_loop(walk, task)
    if direction is not None and direction.along_rows and walk.grid is not None and items is Items.PIECES:
        direction = None
    kernel = _kernel(task, walk.form, items, piece, direction, chains)

    words = array("q", (0, 0, parts_for(kernel.cost * (count + terms), 8), count, walk.terms))
    lists = [listing, walk.pointers]
    for role in kernel.roles:
        lists.append(walk.columns[role])
    if walk.grid is not None:
        words.extend(_grid_numbers(walk.grid, kernel.roles))
        lists += walk.grid.masks
    pack(words, lists)
    words += kernel.sizes
    pack(words, (*results, *operands))
    run(kernel.function, words, "the row kernel")


_DRIVERS = {piece: InPieces(_launch, piece, native) for piece in (PIECE, _IN_CHAINS.piece, _PIECE_IN_LANES)}
