"""Lets a sum over all terms ride on the walk of another role: it is taken for each row first, and then over those."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from pyhybrid._kernels.stream import Stream
from pyhybrid._kernels.task import OUT, SHARED, Operands, Task, per_task, read
from pyhybrid._kernels.walk import Walk, index_dtype


def reduce_rows(
    reduce: Callable[..., list[Tensor]], walk: Walk | Stream, task: Task, operands: Operands
) -> list[Tensor]:
    """Run a task that has riders, given what runs one without."""
    by_rows, pools = _in_two_steps(task)
    results = reduce(walk, by_rows, operands)
    whole = walk.remember("all rows", lambda: _of_all_rows(walk)) if isinstance(walk, Walk) else _of_all_rows(walk)
    for number, pool in pools.items():
        (results[number],) = reduce(whole, pool, [results[number]])
    return results


def _of_all_rows(walk: Walk | Stream) -> Walk:
    rows = walk.sizes[walk.role]
    pointers = torch.arange(2, dtype=index_dtype(rows), device=walk.device) * rows
    return Walk(SHARED, (walk.shapes[walk.role], ()), walk.device, rows, pointers, (None,), rows)


@per_task
def _in_two_steps(task: Task) -> tuple[Task, dict[int, Task]]:
    legs, pools = list(task.results), {}
    for number, leg in enumerate(task.results):
        if leg.role == SHARED:
            legs[number] = leg._replace(role=task.role, dtype=task.accumulator(number))
            source = legs[number]._replace(role=OUT)
            heads = task.heads if leg.per_head else 1
            pools[number] = Task("sum", (read(0, source),), (source,), (leg,), task.dtype, heads, task.channels)
    return dataclasses.replace(task, results=tuple(legs)), pools
