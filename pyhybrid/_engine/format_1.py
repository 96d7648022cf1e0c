"""Runs the operator `pyhybrid::reduce`, which programs exported in format version 1 hold, as a task."""

import json
import math

import torch
from torch import Tensor

from pyhybrid._engine.formulas import FORMULAS, attains
from pyhybrid._engine.graphs import DeferredPlan, Recipe
from pyhybrid._engine.vectors import coefficients_of
from pyhybrid._kernels.expression import total, where
from pyhybrid._kernels.task import Leg, Shape, Task, accumulator, neutral, read
from pyhybrid._runtime.cache import memoized

# The output, both operands and a vector product's weights, which lie on the left operand's rows.
_ROLES = (0, 1, 2, 1)
_WEIGHTS = 3
#: For the part that is written, those that `first`, `second` and `third` are.
_READS = ((1, 2, 3), (0, 2, 3), (0, 1, 3), (0, 2, 1))


def reduce(
    first: Tensor | None, second: Tensor | None, third: Tensor | None,
    extremum: Tensor | None, left: Tensor | None, right: Tensor | None,
    recipe: str, structures: list[Tensor], sizes: list[int],
    shape: list[int], legs: list[int], written: int, reduction: str, dtype: torch.dtype, table: str,
) -> Tensor:  # fmt: skip
    """Reduce `first * second`, over the terms at which `left * right` is the extremum if one is given."""
    parts = (*_READS[written], 0, 1, 2)
    given = {n: values for n, values in enumerate((first, second, third, extremum, left, right)) if values is not None}
    described = tuple((number, parts[number], values.dtype) for number, values in given.items())
    task = _task(described, tuple(legs), written, reduction, dtype, table)
    rows: list[Shape] = [(), (), ()]
    rows[task.role] = (math.prod(shape) // max(task.width(task.results[0]), 1),)
    operands = []
    for values, leg in zip(given.values(), task.operands, strict=True):
        rows[leg.role] = (values.numel() // max(task.width(leg), 1),)
        operands.append(values.to(leg.dtype).reshape(rows[leg.role] + leg.shape))
    return DeferredPlan(Recipe(recipe, structures, sizes), rows).run(task, operands)[0].view(shape)


@memoized
def _task(
    operands: tuple[tuple[int, int, torch.dtype], ...],
    sizes: Shape,
    written: int,
    reduction: str,
    dtype: torch.dtype,
    table: str,
) -> Task:
    """`operands` holds each one's place among the arguments, its part and its dtype."""
    heads, channels = max(sizes[::2]), max(sizes[1::2])
    computed = torch.float32 if accumulator(dtype) is torch.int64 and not table else accumulator(dtype)

    def leg(part: int, stored: torch.dtype) -> Leg:
        shape, axis = sizes[2 * part : 2 * part + 2], int(sizes[2 * part + 1] != 1)
        stored = computed if computed.is_complex else stored
        if table:
            return Leg(_ROLES[part], stored, shape, False, axis, shape[0], part == _WEIGHTS)
        return Leg(_ROLES[part], stored, shape, shape[0] != 1, axis)

    legs, result = tuple(leg(part, stored) for _, part, stored in operands), leg(written, dtype)
    axes = (1,) if channels == 1 else (1, channels)
    if table:
        parts = [written, *[part for _, part, _ in operands]]
        entries = [[*[entry[part] for part in parts], entry[4]] for entry in json.loads(table)]
        return Task("sum", coefficients_of(json.dumps(entries), len(legs)), legs, (result,), computed, 1, axes)
    nodes = {place: read(number, legs[number]) for number, (place, _, _) in enumerate(operands)}
    term = FORMULAS["product"](*[node for place, node in nodes.items() if place < 3])
    if 3 in nodes:
        source = FORMULAS["product"](*[node for place, node in nodes.items() if place > 3])
        # The only gated max is of ranks, which are positive.
        term = where(
            attains(source, nodes[3]), term, 0 if reduction == "max" else neutral(reduction, accumulator(dtype))
        )
    if result.axis < len(axes) - 1:
        term = total(term, 1)
    task = Task(reduction, (), legs, (), computed, heads, axes)
    return task.writing(reduction, (term if accumulator(dtype) is torch.int64 else term * 1.0, result))
