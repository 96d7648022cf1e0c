"""Plans and structures that follow from other structures, each built once and cached on them."""

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from pyhybrid import planner
from pyhybrid.aggregate import counts
from pyhybrid.cache import Cache, lasting
from pyhybrid.checks import same_device
from pyhybrid.index import keys
from pyhybrid.pattern import AnyStructure, Full, Mask, Pattern, Structure
from pyhybrid.plan import Plan, Shape

T = TypeVar("T")
S = TypeVar("S", bound=Structure)


def _cached(key: Any, structures: tuple[AnyStructure | None, ...], build: Callable[[], T]) -> T:
    """Cache on the first structure that is an object. Those of plain tensors count by value."""
    objects, values = [], [key]
    for structure in structures:
        if isinstance(structure, Structure):
            objects.append(structure)
            values.append(True)
        else:
            values.append(structure)
    owner = objects[0].cache if objects else Cache()
    return owner.get(tuple(values), build, *objects[1:])


def _build(equation: str, structures: tuple[AnyStructure | None, ...]) -> tuple[Plan, Any]:
    devices = [structure.device for structure in structures if structure is not None]
    for device in devices[1:]:
        same_device(devices[0], device, "the operands")
    return planner.build(equation, structures)


def plan_onto(equation: str, target: AnyStructure, *operands: AnyStructure) -> Plan:
    """Return the plan that writes the entries of `target`."""
    structures = (target, *operands)
    return _cached(equation, structures, lambda: _build(equation, structures)[0])


def sparse_result(equation: str, *operands: Pattern) -> tuple[Pattern, Plan]:
    """Return the entries that a term reaches, and the plan that writes them."""
    structures = (None, *operands)
    plan, pattern = _cached(equation, structures, lambda: _build(equation, structures))
    return pattern, plan


def masked_result(equation: str, shape: Shape, *operands: AnyStructure) -> tuple[Mask, Plan]:
    """Return the mask of the entries that a term reaches, and the plan that writes them."""
    plan = plan_onto(equation, Full(shape, operands[0].device), *operands)
    if "mask" not in plan.derived:
        plan.derived["mask"] = lasting(lambda: Mask.around(counts(plan) > 0))
    return plan.derived["mask"], plan


def terms_of(plan: Plan) -> Pattern:
    """Return a plan's terms as the entries of an `[out, left, right]` tensor of flat rows."""
    if "terms" not in plan.derived:
        shape = tuple(math.prod(rows) for rows in plan.shapes)
        plan.derived["terms"] = Pattern(lasting(plan.listed), shape, canonical=False)
    return plan.derived["terms"]


def plan_of(terms: Pattern) -> Plan:
    """Return the plan whose terms are the entries of an `[out, left, right]` pattern."""
    out, left, right = terms.shape
    return terms.cache.get("plan", lambda: Plan(((out,), (left,), (right,)), terms.tensor.unbind()))


def remembered(structure: Structure, key: Hashable, build: Callable[[], T], *partners: Structure) -> T:
    """Return `build()`, computed once for these structures."""
    return build() if torch.compiler.is_compiling() else structure.cache.get(key, build, *partners)


def equal(first: Structure, second: Structure) -> bool:
    """Tell whether two structures of one kind and shape have the same entries."""
    return first is second or first.cache.get("equal", lambda: torch.equal(first.tensor, second.tensor), second)


def union(first: S, second: S) -> S:
    """Return the entries that either of two structures has."""

    def build() -> Any:
        if isinstance(first, Mask):
            return Mask.around(first.tensor | second.tensor)
        both = torch.cat([first.tensor, second.tensor], 1)
        return Pattern(keys.distinct(both.unbind(), first.shape, both.shape[1], first.device)[0], first.shape)

    return first if equal(first, second) else first.cache.get("union", build, second)


def extended(structure: S, sizes: Shape) -> S:
    """Return the structure with further dims, along which every entry is present."""

    def build() -> Any:
        shape = structure.shape + sizes
        if isinstance(structure, Mask):
            return Mask.around(structure.tensor[(..., *[None] * len(sizes))].expand(shape))
        count = math.prod(sizes)
        added = keys.decode(torch.arange(count, device=structure.device), sizes).repeat(1, structure.rows[0])
        return Pattern(torch.cat([structure.tensor.repeat_interleave(count, 1), added]), shape)

    return remembered(structure, ("extended", sizes), build)
