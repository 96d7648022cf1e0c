"""Lets all spellings of a product share one plan: other labels, another order of operands, and its transposes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pyhybrid._kernels.stream import Paths, Stream
from pyhybrid._kernels.task import OUT, SHARED
from pyhybrid._kernels.walk import Axis, Walk
from pyhybrid._planning.equations import letters
from pyhybrid._planning.plan import Derived, Plan
from pyhybrid._planning.planner import roles_of
from pyhybrid._planning.structures import Full, Pattern
from pyhybrid._runtime.cache import memoized, once


class Spelling(NamedTuple):
    """A product's standard equation."""

    equation: str
    #: For each of its roles, that in the given equation. None if they are the same.
    order: tuple[int, ...] | None

    def arranged[T](self, things: Sequence[T]) -> Sequence[T]:
        """Put what belongs to the given roles in the standard order."""
        return things if self.order is None else [things[role] for role in self.order]

    def as_given(self, plan: Plan) -> Plan:
        """Return the standard equation's plan with the given roles."""
        return plan if self.order is None else _Reordered(plan, self.order)


@memoized
def standard(equation: str, kinds: tuple[type, ...]) -> Spelling:
    """Return the standard form of an equation whose roles have these kinds of structure."""
    roles = roles_of(equation)
    order = list(range(len(roles)))
    sparse = [role for role in order if kinds[role] is Pattern]
    leading = roles[sparse[0] if sparse else OUT]
    if len(sparse) == 1 and kinds.count(Full) == len(roles) - 1 and set("".join(roles)) <= set(leading):
        # The terms are the entries of one pattern, whichever role is written: A·x, Aᵀ·y and the sampled y·xᵀ.
        plain = sorted(set(order) - set(sparse), key=lambda role: (_places(roles[role], leading), role))
        order = [plain[0], *sparse, *plain[1:]]
    else:
        leading = roles[OUT]
        if len(roles) == 3:
            order[1:] = sorted(order[1:], key=lambda role: sorted(_places(roles[role], leading)) or [len(leading)])
    labels = "".join(dict.fromkeys(leading + "".join([roles[role] for role in order])))
    out, *operands = [roles[role].translate(str.maketrans(labels, letters(len(labels)))) for role in order]
    return Spelling(f"{','.join(operands)}->{out}", None if order == sorted(order) else tuple(order))


def _places(labels: str, among: str) -> list[int]:
    return [among.index(label) for label in labels if label in among]


class _Reordered(Plan):
    """Another plan under other numbers for its roles. It is made for each use, and that plan keeps what it derives."""

    __slots__ = ("_plan", "_roles")
    MEASURED = ("_plan",)

    def __init__(self, plan: Plan, order: tuple[int, ...]) -> None:
        self._plan = plan
        #: For each role, that in the other plan.
        self._roles = [order.index(role) for role in range(len(order))]
        super().__init__(self._picked(plan.shapes), plan.count, plan.device)
        self._derived = plan.remember(("reordered", order), Derived)
        self.origin = plan.origin and plan.origin.then(_Reordered, order)

    def _picked[T](self, things: Sequence[T]) -> tuple[T, ...]:
        return tuple([things[role] for role in self._roles])

    def _theirs(self, role: int) -> int:
        return role if role == SHARED else self._roles[role]

    @property
    def lists_all_terms(self) -> bool:
        return self._plan.lists_all_terms

    def walk(self, role: int) -> Walk:
        return once(self._derived, role, lambda: self._renumbered(self._plan.walk(self._theirs(role)), role))

    def _renumbered(self, walk: Walk, role: int) -> Walk:
        def axes(some: tuple[Axis, ...]) -> tuple[Axis, ...]:
            return tuple([axis._replace(strides=self._picked(axis.strides)) for axis in some])

        grid = walk.grid
        if grid is not None:
            grid = grid._replace(outer=axes(grid.outer), inner=axes(grid.inner), masks=self._picked(grid.masks))
        return dataclasses.replace(
            walk, role=role, shapes=(*self.shapes, ()), columns=self._picked(walk.columns), grid=grid
        )

    def stream(self, role: int) -> Stream | None:
        stream = self._plan.stream(self._theirs(role))
        if stream is None:
            return None
        source = stream.source
        source = source._replace(first_role=self._roles.index(1)) if isinstance(source, Paths) else self._picked(source)
        return Stream(role, (*self.shapes, ()), self.device, stream.terms, source)

    def listed(self) -> Tensor:
        return self._plan.listed()[self._roles]
