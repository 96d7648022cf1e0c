"""Runs a task for a whole batch of `vmap`, by folding the batch into the heads, or a vector product's channels."""

import dataclasses
import math
from collections.abc import Sequence

from torch import Tensor

from pyhybrid._engine.backward import Run
from pyhybrid._kernels.expression import NARROW
from pyhybrid._kernels.task import OUT, Leg, Operands, Shape, Task, per_task


def over_batch(
    task: Task, operands: Operands, dims: Sequence[int | None], size: int, rows: Sequence[Shape], run: Run
) -> list[Tensor]:
    """Return the results with the batch as their first dim. `dims` says where each operand has it, if anywhere."""
    folded = _folded(task, size, tuple(dim is not None for dim in dims))
    arranged = list(operands)
    for number in task.reads:
        values, leg, dim = operands[number], task.operands[number], dims[number]
        if isinstance(values, Tensor) and folded.operands[number] is not leg:
            before, own, after = _sizes(task, leg)
            count = math.prod(rows[leg.role]) if leg.role >= OUT else 1
            values = values[None] if dim is None else values.movedim(dim, 0)
            values = values.reshape(len(values), count, before, own, after).movedim(0, 2)
            arranged[number] = values.expand(count, before, size, _extent(task), after).reshape(
                _shape(rows, folded.operands[number])
            )
    results = []
    for out, leg in zip(run(folded, arranged), task.results, strict=True):
        before, own, after = _sizes(task, leg)
        count = math.prod(rows[leg.role]) if leg.role >= OUT else 1
        out = out.reshape(count, before, size, _extent(task), after)
        if own != _extent(task):
            out = out.sum(3, dtype=leg.dtype)
        results.append(out.movedim(2, 0).reshape(size, *_shape(rows, leg)))
    return results


def _shape(rows: Sequence[Shape], leg: Leg) -> Shape:
    return rows[leg.role] + leg.shape if leg.role >= OUT else leg.shape


def _extent(task: Task) -> int:
    """Return the size of what the batch is folded into."""
    return task.heads if task.roots else task.channels[-1]


def _sizes(task: Task, leg: Leg) -> tuple[int, int, int]:
    """Return how many values a row has before that, along it, and after it."""
    if task.roots:
        return 1, task.heads if leg.per_head else 1, task.channels[leg.axis]
    if leg.planar:
        return leg.components, task.channels[leg.axis], 1
    return 1, task.channels[leg.axis], leg.components


@per_task
def _folded(task: Task, size: int, batched: tuple[bool, ...]) -> Task:
    extent = size * _extent(task)

    def folded(leg: Leg) -> Leg:
        before, _, after = _sizes(task, leg)
        leg = leg._replace(shape=(before, extent, after))
        return leg._replace(per_head=True) if task.roots else leg._replace(axis=1)

    def varies(leg: Leg) -> bool:
        return leg.per_head if task.roots else leg.axis != NARROW

    legs = zip(task.operands, batched, strict=True)
    operands = tuple(folded(leg) if is_batched or varies(leg) else leg for leg, is_batched in legs)
    task = dataclasses.replace(task, operands=operands, results=tuple(map(folded, task.results)))
    return dataclasses.replace(task, heads=extent) if task.roots else dataclasses.replace(task, channels=(1, extent))
