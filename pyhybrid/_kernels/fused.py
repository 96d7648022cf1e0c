"""What the fused kernels of all devices do around their loop.

They cut long rows into pieces. The pieces of a hub spread over all threads, and adding their partial results keeps
float32 from drifting. Since the cuts depend on the plan alone, so do the bits of the result.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from pyhybrid._kernels.task import NUMBER, OUT, SHARED, Leg, Operands, Task, per_task, read
from pyhybrid._kernels.walk import Form, Walk
from pyhybrid._runtime import memory

#: Runs a task's kernels on `(operands, results)`.
Run = Callable[[Walk, Task, Sequence[Tensor | float], Sequence[Tensor]], None]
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
    """Allocates and converts for one back end's kernel."""

    run: Run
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
        self.run(walk, native, given, results)
        if native is task:
            return results
        return [out.to(leg.dtype) for out, leg in zip(results, task.results, strict=True)]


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
def in_pieces(task: Task) -> Task:
    """Return the task that writes unrounded partial results."""
    partials = tuple(leg._replace(dtype=task.accumulator(number)) for number, leg in enumerate(task.results))
    return dataclasses.replace(task, results=partials)


@per_task
def merging(task: Task, numbers: tuple[int, ...]) -> Task:
    """Return the task that reduces some of those partial results, each as a flat row."""
    sources, targets = [], []
    for axis, number in enumerate(numbers, 1):
        result = task.results[number]
        sources.append(Leg(1, task.accumulator(number), (task.width(result),), axis=axis))
        targets.append(sources[-1]._replace(role=OUT, dtype=result.dtype))
    roots = tuple(read(number, leg) for number, leg in enumerate(sources))
    widths = [leg.shape[0] for leg in sources]
    return Task(task.reduction, roots, tuple(sources), tuple(targets), task.dtype, 1, (1, *widths))


def merged(copies: Tensor, reduction: str) -> Tensor:
    """Reduce the first dim, a power of two, in place and in an order that depends on its size alone."""
    while copies.shape[0] > 1:
        first, second = copies.chunk(2)
        copies = _MERGES[reduction](first, second, out=first)
    return copies[0]


def roles_to_find(form: Form, role: int, roles: tuple[int, ...]) -> tuple[int, ...]:
    """Return the roles whose rows a loop must find: those that a task reads, and those with masks."""
    return tuple(sorted({*roles, *form.masked} - {role}))
