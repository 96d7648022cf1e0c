"""Compiles and launches the loops over streams."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from pyhybrid._kernels import fused, threads
from pyhybrid._kernels.expression import ordered
from pyhybrid._kernels.numba import machine_code
from pyhybrid._kernels.numba.accumulators import Accumulators, cells_of
from pyhybrid._kernels.numba.launch import CHECKED, CPU, empty, fixed_parts, pack, parts_for, run
from pyhybrid._kernels.numba.rows import native
from pyhybrid._kernels.numba.simd import Code
from pyhybrid._kernels.numba.stream_loops import (
    GAP,
    IntoCopies,
    IntoFirst,
    IntoList,
    IntoTarget,
    ListLoop,
    PathForm,
    PathLoop,
)
from pyhybrid._kernels.stream import Paths, Stream
from pyhybrid._kernels.tables import FEWER_TERMS, Cost, require_terms
from pyhybrid._kernels.task import OUT, SHARED, Operands, Task, per_task
from pyhybrid._runtime import memory

#: The dtype of each needed column of a list, by role.
ListForm = tuple[tuple[int, torch.dtype | None], ...]
Function = Callable[[int], None]

_TERMS_FOR_A_PART = 1 << 14
# Three columns while the parts are joined, and then while they are grouped.
_LISTING = Cost(24, FEWER_TERMS)
_FUNCTIONS: dict[Hashable, Function] = {}


def _compiled(key: Hashable, write: Callable[[Code], None]) -> Function:
    if key not in _FUNCTIONS:
        code = Code(CHECKED)
        write(code)
        _FUNCTIONS[key] = machine_code.function_of(code.module)
    return _FUNCTIONS[key]


def _has_own_rows(role: int, form: ListForm | PathForm) -> bool:
    """Tell whether all terms of a row come in one part."""
    return isinstance(form, PathForm) and role in (OUT, form.first_role)


@per_task
def _kernel(task: Task, form: ListForm | PathForm) -> Function:
    def write(code: Code) -> None:
        loop = PathLoop(code, form) if isinstance(form, PathForm) else ListLoop(code, dict(form))
        sink = (IntoTarget if task.role == OUT else IntoFirst) if _has_own_rows(task.role, form) else IntoCopies
        loop.emit(sink(Accumulators(code, task)))

    legs = [leg._replace(shape=()) for leg in (*task.results, *[task.operands[number] for number in task.reads])]
    return _compiled((task.reduction, task.dtype, *legs, task.roots, task.channels, form), write)


def reduce_stream(stream: Stream, task: Task, operands: Operands) -> list[Tensor]:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    wanted, task = task.results, native(task)
    given = [operands[number] for number in task.reads]
    for place, (number, values) in enumerate(zip(task.reads, given, strict=True)):
        if isinstance(values, Tensor):
            given[place] = fused.flat(values, task.operands[number].dtype)
    form = _form(stream.source, task)
    reduce = _in_place if _has_own_rows(task.role, form) else _in_copies
    results = reduce(stream, task, _kernel(task, form), given)
    return [out.to(leg.dtype) for out, leg in zip(results, wanted, strict=True)]


def _form(source: Paths | tuple[Tensor | None, ...], task: Task) -> ListForm | PathForm:
    if isinstance(source, Paths):
        return _path_form(source)
    return tuple([(role, None if (column := source[role]) is None else column.dtype) for role in _roles(task)])


def _roles(task: Task) -> tuple[int, ...]:
    return task.roles if task.role == SHARED else (task.role, *task.roles)


def _path_form(paths: Paths) -> PathForm:
    return PathForm(paths.is_restricted, paths.first_role, tuple([matrix.entries is not None for matrix in paths[:3]]))


class _PathBlock:
    """The block of a loop over paths, up to what its sink takes."""

    def __init__(self, paths: Paths, parts: int) -> None:
        #: One for each thread and column.
        self.slots = min(parts, threads.available()) * paths.columns
        self.positions = empty(self.slots, torch.int32)
        self.words = array("q", (0, 0, parts, 0, paths.work.shape[0] - 1, paths.columns))
        pack(self.words, (paths.work, *paths.target, *paths.first, *paths.second, self.positions))

    def run(self, function: Function, paths: Paths, arguments: Sequence[Tensor | float | None]) -> None:
        """Run the loop, on no more threads than have slots."""
        pack(self.words, arguments)
        run(function, self.words, "the kernel of a sparse product", self.slots // paths.columns)


def _in_place(stream: Stream, task: Task, function: Function, operands: Operands) -> list[Tensor]:
    paths = stream.source
    assert isinstance(paths, Paths)
    work = (stream.terms + paths.first.keys.shape[0]) * (1 + len(ordered(task.roots)) // 4)
    block = _PathBlock(paths, max(1, min(parts_for(work, 8), 8 * work // paths.columns)))
    results = [empty(stream.shapes[task.role] + leg.shape, leg.dtype) for leg in task.results]
    cells = [empty(block.slots * cell.width * (task.role == OUT), cell.dtype) for cell in cells_of(task)]
    block.run(function, paths, (1, *task.channels, *results, *operands, *cells))
    return results


def _in_copies(stream: Stream, task: Task, function: Function, operands: Operands) -> list[Tensor]:
    rows = stream.sizes[task.role]
    # Clearing and merging the copies should take less time than the terms do.
    parts = fixed_parts(
        min(stream.terms // _TERMS_FOR_A_PART, max(stream.terms // (8 * rows), 1 + (stream.terms > 2 * rows)))
    )
    cells = [empty((parts, rows, cell.width), cell.dtype) for cell in cells_of(task)]
    arguments = (1, *task.channels, *cells[: len(task.results)], *operands, *cells, rows)
    if isinstance(stream.source, Paths):
        _PathBlock(stream.source, parts).run(function, stream.source, arguments)
    else:
        words = array("q", (0, 0, parts, stream.terms))
        pack(words, (*[stream.source[role] for role in _roles(task)], *arguments))
        run(function, words, "the kernel of a scatter")

    results = []
    for copies, leg in zip(cells, task.results, strict=False):
        out = empty(stream.shapes[task.role] + leg.shape, leg.dtype)
        flat = out.view(rows, -1).copy_(fused.merged(copies, task.reduction))
        if len(cells) > len(task.results):
            flat.masked_fill_(fused.merged(cells[-1], "max") == 0, 0)
        results.append(out)
    return results


def list_paths(paths: Paths, most: int | None = None) -> Tensor | None:
    """Return the terms as `[3, terms]`, in the order of the first operand. Give up if they are far more than `most`."""
    form, bound = _path_form(paths), int(paths.work[-1])
    # A vector pays from about four candidates in a row on.
    in_vectors = paths.second.keys.shape[0] >= 4 * paths.second.pointers.shape[0] and machine_code.has_feature(
        "avx512f"
    )
    function = _compiled((form, in_vectors), lambda code: PathLoop(code, form).emit(IntoList(code, in_vectors)))
    parts = fixed_parts((bound + paths.first.keys.shape[0]) // _TERMS_FOR_A_PART)

    def listed(rooms: list[int], limit: int) -> tuple[list[int], list[Tensor] | None]:
        starts = list(accumulate([room + GAP for room in rooms], initial=0))
        numbers = torch.tensor([*starts, *[0] * (parts + 1)], device=CPU).split([parts + 1, parts, 1])
        columns = empty((3, starts[-1]), torch.int32)
        _PathBlock(paths, parts).run(function, paths, (limit, *numbers, *columns))
        counts = numbers[1].tolist()
        if max(counts) > limit:
            return counts, None
        return counts, [columns[:, start : start + count] for start, count in zip(starts, counts, strict=False)]

    if most is None:
        if not paths.is_restricted:
            require_terms(bound, CPU, _LISTING)
        rooms, finished = listed([0] * parts, memory.capacity(CPU) // _LISTING.nbytes // parts + 1)
        require_terms(sum(rooms) if finished else parts * max(rooms), CPU, _LISTING, exact=bool(finished))
    else:
        rooms = [min(bound, 2 * most // parts)] * parts
    pieces = listed(rooms, max(rooms))[1]
    return None if pieces is None else torch.cat(pieces, 1)
