"""What the fused kernels of all devices do around their loop.

Long rows are cut into pieces of a fixed length. The pieces of a hub spread over all threads, and
adding their partial results keeps float32 from drifting. Since the cuts depend on the plan alone,
so do the bits of the result.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyhybrid._kernels.task import NUMBER, OUT, SHARED, Operands, Task, counting, per_task, read
from pyhybrid._kernels.torch.index import pointers_of
from pyhybrid._kernels.walk import Form, Walk, index_dtype
from pyhybrid._runtime import memory

#: Runs a task's kernel on `(operands, results)`. It passes over long rows or, given pieces, computes those alone.
Launch = Callable[[Walk, Task, Sequence[Tensor | float], Sequence[Tensor], Tensor | None], None]
_MERGES: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "mul": torch.mul,
}


def flat(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor whose own memory holds exactly these values, in order."""
    # Conjugation and negation may be only flags, and a subclass may have no memory of its own.
    plain = type(values) in (Tensor, nn.Parameter) and values.is_contiguous() and values.data_ptr()
    if plain and not (values.is_conj() or values.is_neg()) and (dtype is None or values.dtype is dtype):
        return values
    return memory.empty(values.shape, dtype or values.dtype, values.device).copy_(values)


@dataclasses.dataclass(frozen=True)
class Driver:
    """Allocates, converts and merges for one back end's kernel."""

    launch: Launch
    #: The most terms that are reduced in one go.
    piece: int
    #: Returns the task with the dtypes that the kernel reads and writes.
    native: Callable[[Task], Task]

    def reduce_rows(self, walk: Walk, task: Task, operands: Operands) -> list[Tensor]:
        """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
        native, given = self.native(task), list[Tensor | float]()
        for number in task.reads:
            values, leg = operands[number], native.operands[number]
            if isinstance(values, Tensor):
                if not values.is_contiguous() and _reads_few(walk, leg.role, values):
                    return self.reduce_rows(*_gathered(walk, task, operands, number))
                values = flat(values, leg.dtype)
            given.append(values)  # type: ignore[arg-type]
        rows = walk.shapes[task.role]
        results = [memory.empty(rows + leg.shape, leg.dtype, walk.device) for leg in native.results]
        self.launch(walk, native, given, results, None)
        if walk.most_candidates > self.piece:
            self._long_rows(walk, native, given, results)
        if native is task:
            return results
        return [out.to(leg.dtype) for out, leg in zip(results, task.results, strict=True)]

    def _long_rows(self, walk: Walk, task: Task, operands: list[Tensor | float], results: list[Tensor]) -> None:
        cut = walk.remember(("cut", self.piece), lambda: _cut(walk, self.piece))
        if not len(cut.rows):
            return
        partial_task, merges = _in_pieces(task)
        shapes = [((len(cut.pieces), task.width(leg)), leg.dtype) for leg in partial_task.results]
        partials = [memory.empty(shape, dtype, walk.device) for shape, dtype in shapes]
        self.launch(walk, partial_task, operands, partials, cut.pieces)
        for out, partial, merge in zip(results, partials, merges, strict=True):
            (merged,) = self.reduce_rows(cut.merge, merge, [partial])
            if task.reduction in ("max", "min") and walk.grid is not None:
                merged.masked_fill_(self._emptied(walk, cut)[:, None], 0)
            out.view(walk.rows, -1).index_put_((cut.rows,), merged)

    def _emptied(self, walk: Walk, cut: "_Cut") -> Tensor:
        """Tell which long rows the masks leave without any term."""

        def build() -> Tensor:
            return self.reduce_rows(walk, counting(walk.role), [])[0].view(-1)[cut.rows] == 0

        return walk.remember(("emptied", self.piece), build)


def with_dtypes(task: Task, is_native: Callable[[torch.dtype], bool]) -> Task:
    """Return the task with its computing dtypes in place of those that a kernel cannot load or store."""
    operands = tuple(
        leg if leg.role == NUMBER or is_native(leg.dtype) else leg._replace(dtype=task.dtype_of(read(0, leg).kind))
        for leg in task.operands
    )
    # A sum over heads may be built up in the result's own memory.
    results = tuple(
        leg if is_native(leg.dtype) and (leg.per_head or task.heads == 1) else leg._replace(dtype=task.accumulator(n))
        for n, leg in enumerate(task.results)
    )
    if (operands, results) == (task.operands, task.results):
        return task
    return dataclasses.replace(task, operands=operands, results=results)


def _reads_few(walk: Walk, role: int, values: Tensor) -> bool:
    """Tell whether the terms read so few rows of a strided operand that gathering those beats copying all."""
    if walk.grid is not None or role in (walk.role, SHARED):
        return False
    return len(values) == walk.sizes[role] > 4 * walk.terms


def _gathered(walk: Walk, task: Task, operands: Operands, number: int) -> tuple[Walk, Task, Operands]:
    """Give an operand one row for each term, in a role of its own."""
    values = operands[number]
    assert isinstance(values, Tensor)
    rows = values.index_select(0, walk.column(task.operands[number].role)).contiguous()
    shapes = (*walk.shapes[:-1], (walk.terms,), ())
    wider = walk.remember("wider", lambda: dataclasses.replace(walk, shapes=shapes, columns=(*walk.columns, None)))
    return wider, _moved(task, number, len(walk.columns)), [*operands[:number], rows, *operands[number + 1 :]]


@per_task
def _moved(task: Task, number: int, role: int) -> Task:
    legs = list(task.operands)
    legs[number] = legs[number]._replace(role=role)
    return dataclasses.replace(task, operands=tuple(legs))


@per_task
def _in_pieces(task: Task) -> tuple[Task, list[Task]]:
    """Return the task that writes unrounded partial results, and for each the task that merges them."""
    partials = tuple(leg._replace(dtype=task.accumulator(n)) for n, leg in enumerate(task.results))
    merges = []
    for result, partial in zip(task.results, partials, strict=True):
        width = task.width(result)
        source = partial._replace(role=1, shape=(width,), per_head=False, axis=1, components=1, planar=False)
        target = source._replace(role=OUT, dtype=result.dtype)
        merges.append(Task(task.reduction, (read(0, source),), (source,), (target,), task.dtype, 1, (1, width)))
    return dataclasses.replace(task, results=partials), merges


class _Cut(NamedTuple):
    rows: Tensor
    #: For each piece, its row and the position in that row of its first candidate term.
    pieces: Tensor
    #: Reduces the pieces to one result for each long row.
    merge: Walk


def _cut(walk: Walk, piece: int) -> _Cut:
    lengths = walk.starts().diff().long()
    if walk.grid is not None:
        outer = walk.grid.outer
        lengths = lengths.as_strided([axis.size for axis in outer], [axis.group for axis in outer])
        lengths = lengths.flatten() * walk.grid.span
        mask = None if walk.role == SHARED else walk.grid.masks[walk.role]
        if mask is not None:
            lengths = lengths * mask
    rows = (lengths > piece).nonzero()[:, 0]
    counts = (lengths[rows] + piece - 1) // piece
    pointers, owners = pointers_of(counts), torch.repeat_interleave(counts)
    total = len(owners)
    pieces = torch.stack([rows[owners], (torch.arange(total, device=walk.device) - pointers[owners]) * piece], 1)
    shapes = ((len(rows),), (total,), ())
    longest = math.ceil(walk.most_candidates / piece)
    return _Cut(
        rows, pieces, Walk(OUT, shapes, walk.device, total, pointers.to(index_dtype(total)), (None,) * 2, longest)
    )


def merged(copies: Tensor, reduction: str) -> Tensor:
    """Reduce the first dim, a power of two, in place and in an order that depends on its size alone."""
    while copies.shape[0] > 1:
        first, second = copies.chunk(2)
        copies = _MERGES[reduction](first, second, out=first)
    return copies[0]


def roles_to_find(form: Form, role: int, roles: tuple[int, ...]) -> tuple[int, ...]:
    """Return the roles whose rows a loop must find: those that a task reads, and those with masks."""
    return tuple(sorted({*roles, *form.masked} - {role}))


def grid_numbers(walk: Walk, roles: Sequence[int]) -> list[int]:
    """Return a grid's span, and for each axis its size and its strides in the groups and in `roles`."""
    if walk.grid is None:
        return []
    numbers = [walk.grid.span]
    for axis in walk.grid.outer + walk.grid.inner:
        numbers += [axis.size, axis.group, *[axis.strides[role] for role in roles]]
    return numbers
