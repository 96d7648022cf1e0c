"""One fused product of any number of operands: the choice of its plan, and its run."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, reduce_message
from pyhybrid._engine.broadcast import diagonal, with_dense_dims
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._engine.messages import Message, applying
from pyhybrid._engine.recording import Argument
from pyhybrid._engine.remembering import cached_on
from pyhybrid._kernels.task import OUT
from pyhybrid._planning.planner import label_sizes
from pyhybrid._planning.structures import AnyStructure, Full, Mask, Pattern
from pyhybrid._runtime.cache import memoized


class Factor(NamedTuple):
    """An operand of a product, or its result. Missing values are ones."""

    labels: str
    structure: AnyStructure
    values: Tensor | None

    @property
    def dense_dim(self) -> int:
        """The number of dims in a row."""
        return 0 if self.values is None else self.values.ndim - len(self.structure.rows)


class Goal(NamedTuple):
    """A product's result: its labels, and either its structure or the kind of structure to derive for it."""

    labels: str
    target: AnyStructure | type[AnyStructure]


class Route(NamedTuple):
    """How a product is run."""

    plan: AnyPlan
    #: The result's structure, if it was derived.
    derived: AnyStructure | None
    #: Each operand's role. Those with the same structure and labels have the same.
    roles: tuple[int, ...]

    def structure(self, goal: Goal) -> AnyStructure:
        """Return the result's structure."""
        structure = self.derived or goal.target
        assert not isinstance(structure, type)
        return structure

    def arguments(self, factors: Sequence[Factor]) -> list[Argument]:
        """Return the operands as a user's function gets them."""
        return [Argument(role, factor.values) for role, factor in zip(self.roles, factors, strict=True)]


def route_of(factors: Sequence[Factor], goal: Goal) -> Route:
    """Return the route for operands whose sizes agree. Only sparse ones may repeat a label."""
    given = None if isinstance(goal.target, type) else goal.target
    kind = goal.target.__name__ if isinstance(goal.target, type) else ""
    key = (goal.labels, kind, *[factor.labels for factor in factors])
    return cached_on(key, (given, *[factor.structure for factor in factors]), lambda: new_route(factors, goal))


def new_route(factors: Sequence[Factor], goal: Goal) -> Route:
    """Like `route_of`, for a caller that has a cache of its own."""
    distinct: list[Factor] = []
    roles = []
    for factor in factors:
        alike = [n for n, other in enumerate(distinct, 1) if _is_alike(factor, other.labels, other.structure)]
        if not alike:
            distinct.append(factor)
        roles.append(alike[0] if alike else len(distinct))
    equation = ",".join([factor.labels for factor in distinct]) + "->" + goal.labels
    structures = [factor.structure for factor in distinct]
    target, derived = goal.target, None
    if target is Pattern:
        return Route(*lookup.sparse_result(equation, *structures)[::-1], tuple(roles))
    if isinstance(target, type):
        sizes = sizes_of(distinct)
        target = derived = Full(tuple([sizes[label] for label in goal.labels]), structures[0].device)
    plan = lookup.plan_onto(equation, target, *structures)
    # An operand on the result's own rows is read once a row, and its gradient needs no other walk.
    roles = [OUT if _is_alike(one, goal.labels, target) else role for one, role in zip(factors, roles, strict=True)]
    if goal.target is Mask:
        return Route(plan, lookup.masked_result(equation, target.shape, *structures)[0], tuple(roles))
    return Route(plan, derived, tuple(roles))


def sizes_of(factors: Sequence[Factor]) -> dict[str, int]:
    """Return each label's size."""
    return label_sizes(["", *[factor.labels for factor in factors]], [None, *[factor.structure for factor in factors]])


def _is_alike(factor: Factor, labels: str, structure: AnyStructure) -> bool:
    if factor.labels != labels:
        return False
    return factor.structure is structure or (isinstance(factor.structure, Full) and isinstance(structure, Full))


def without_repeats(factor: Factor) -> Factor:
    """Take the diagonal of a masked or plain operand's dims that have one label."""
    labels, structure, values = factor
    if isinstance(structure, Pattern) or len(set(labels)) == len(labels):
        return factor
    kept = "".join(dict.fromkeys(labels))
    if isinstance(structure, Mask):
        structure = lookup.mask_diagonal(structure, labels, kept)
    else:
        structure = Full(tuple([structure.shape[labels.index(label)] for label in kept]), structure.device)
    return Factor(kept, structure, None if values is None else diagonal(values, labels, kept))


def as_dense_dims(factor: Factor, moved: str, dense_dim: int) -> Factor:
    """Make a plain operand's labels among `moved` its first dense dims, with size 1 for those that it lacks."""
    own = "".join([label for label in moved if label in factor.labels])
    if not own:
        return factor
    kept, values = _with_last(factor, own)
    index = [slice(None)] * len(kept.labels) + [slice(None) if label in own else None for label in moved]
    return kept._replace(values=with_dense_dims(values[tuple(index)], len(index), dense_dim))


def as_last_dim(factor: Factor, summed: str) -> Factor:
    """Make some of a plain operand's labels one last dense dim."""
    kept, values = _with_last(factor, summed)
    start, count = len(kept.labels), len(summed)
    return kept._replace(
        values=values.movedim(list(range(start, start + count)), list(range(-count, 0))).flatten(-count)
    )


def _with_last(factor: Factor, last: str) -> tuple[Factor, Tensor]:
    """Return a plain operand without some labels, and its values with the dims of those after the others."""
    assert factor.values is not None
    kept = "".join([label for label in factor.labels if label not in last])
    values = diagonal(factor.values, factor.labels, kept + last)
    return Factor(kept, Full(tuple(values.shape[: len(kept)]), values.device), None), values


class Product(NamedTuple):
    """A product's result, and the plan that wrote it."""

    structure: AnyStructure
    values: Tensor
    plan: AnyPlan


def multiplied(factors: Sequence[Factor], goal: Goal, reduction: str = "sum") -> Product:
    """Reduce the plain product of the operands. A sum over booleans counts them."""
    summed = ""
    if isinstance(goal.target, Pattern) and reduction == "sum" and len(factors) > 1:
        # What only plain operands sum over costs no terms as a dense dim, and is vectorised.
        if all(isinstance(factor.structure, Full) for factor in factors):
            shared = [label for label in factors[0].labels if all(label in factor.labels for factor in factors)]
            summed = "".join([label for label in shared if label not in goal.labels])
        factors = [as_last_dim(factor, summed) for factor in factors] if summed else factors
    route = route_of(factors, goal)
    is_reducing = summed or any(label not in goal.labels for factor in factors for label in factor.labels)
    values = reduce_product(route.plan, route.arguments(factors), reduction, bool(is_reducing), bool(summed))
    return Product(route.structure(goal), values, route.plan)


def reduce_product(
    plan: AnyPlan, arguments: Sequence[Argument], reduction: str, counts_flags: bool, sums_last_dim: bool = False
) -> Tensor:
    """Reduce the product of some rows over a plan. With `counts_flags`, a sum of booleans is an integer."""
    roles, operands = [], []
    for role, values, *_ in arguments:
        if values is not None:
            roles.append(role)
            operands.append(values)
            counts_flags = counts_flags and values.dtype is torch.bool
    if not operands:
        return aggregate(plan, None, reduction)
    message = _dot(tuple(roles)) if sums_last_dim else applying("product", tuple(roles))
    return reduce_message(plan, message, operands, reduction, counts_flags)


@memoized
def _dot(roles: tuple[int, ...]) -> Message:
    """Return the product summed over the last dim."""
    return Message(applying("product", roles).text.replace("result 0", "sum 0;drop 1;result 2"), roles)


def product_of(present: Sequence[bool]) -> Callable[..., Tensor]:
    """Return the default product as a function of rows. Operands without values are left out, or they would promote."""

    def product(*rows: Tensor) -> Tensor:
        kept = [row for row, is_present in zip(rows, present, strict=True) if is_present]
        return functools.reduce(operator.mul, kept or rows)

    return product
