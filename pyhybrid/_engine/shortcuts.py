"""What a small product remembers, since arranging it anew would take longer than its kernel does."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine import reductions
from pyhybrid._engine.aggregate import lowered
from pyhybrid._engine.factors import Factor, Goal, new_route
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._engine.messages import applying
from pyhybrid._engine.ordering import is_one_kernel
from pyhybrid._kernels.task import Task
from pyhybrid._planning.structures import AnyStructure

#: The most values in an operand. Beyond that a shortcut would save little, and be one more holder of a large plan.
_MOST_VALUES_ON_THE_CPU = 1 << 18
_MOST_VALUES_ELSEWHERE = 1 << 26


def is_small(values: Tensor) -> bool:
    """Tell whether a product of such an operand is worth a shortcut."""
    return values.numel() <= (_MOST_VALUES_ON_THE_CPU if values.is_cpu else _MOST_VALUES_ELSEWHERE)


class Shortcut(NamedTuple):
    """A plain product whose kernel takes the operands' values as they are."""

    plan: AnyPlan
    #: The result's structure, if it was derived.
    derived: AnyStructure | None
    task: Task

    def run(self, values: Sequence[Tensor], reduction: str) -> Tensor:
        """Return the result's values, for operands with the structures, shapes and dtypes that it was made for."""
        return reductions.reduce(self.plan, self.task, values, reduction, False)


def shortcut_of(factors: Sequence[Factor], goal: Goal, values: Sequence[Tensor]) -> Shortcut | None:
    """Return a product's shortcut, unless something must be done to `values` first."""
    for factor, given in zip(factors, values, strict=True):
        if factor.values is not given or given.dtype is torch.bool:
            return None
    if not is_one_kernel(factors, goal):
        return None
    route = new_route(factors, goal)
    found = lowered(route.plan, applying("product", route.roles), values)
    return Shortcut(route.plan, route.derived, found.task) if found.is_direct else None
