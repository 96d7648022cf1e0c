"""Plans and structures that follow from other structures, each built once and cached on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from pyhybrid._engine import graphs
from pyhybrid._engine.aggregate import counts
from pyhybrid._engine.autograd import run
from pyhybrid._engine.broadcast import diagonal, spread
from pyhybrid._engine.graphs import FIRST_TERMS, TERMS, AnyPlan, DeferredPlan, Recipe
from pyhybrid._engine.reductions import first_terms
from pyhybrid._engine.remembering import derived, derived_for_real
from pyhybrid._kernels.task import OUT, Shape, counting
from pyhybrid._planning import journal, keys, planner, spellings
from pyhybrid._planning.equations import letters, narrowed
from pyhybrid._planning.plan import ListedPlan, Plan, Rows
from pyhybrid._planning.structures import AnyStructure, Full, Mask, Pattern, Structure
from pyhybrid._runtime import memory, private
from pyhybrid._runtime.modes import deferring, tracing, untraced
from pyhybrid.checks import InputError, same_device

_DERIVATIONS: dict[str, Callable[..., Pattern]] = {}


def derivation[F: Callable[..., Pattern]](function: F) -> F:
    """Let a traced graph call a function from patterns to a pattern, through `pattern_from`."""
    _DERIVATIONS[function.__name__] = function
    return function


def pattern_from(
    function: Callable[..., Pattern],
    sources: Sequence[Pattern],
    shape: Shape,
    count: int | None,
    canonical: bool = True,
) -> Pattern:
    """Call a `derivation`, whose result has `shape` and, if that is known beforehand, `count` entries."""
    if deferring():
        return graphs.entries(Recipe.of(function.__name__, sources, sources[0].device), shape, count, canonical)
    return function(*sources)


def plan_named(name: str, structures: list[Any]) -> Any:
    """Return the plan that a recipe stands for."""
    if name.startswith(FIRST_TERMS):
        return first_terms(plan_named(name[1:], structures))
    if name == "listed":
        return plan_of(*structures)
    return sparse_result(name, *structures[1:])[1] if structures[OUT] is None else plan_onto(name, *structures)


def pattern_named(name: str, structures: list[Any]) -> Pattern:
    """Return the pattern that a recipe stands for."""
    if name in _DERIVATIONS:
        return _DERIVATIONS[name](*structures)
    if name.startswith(TERMS):
        return terms_of(plan_named(name[1:], structures))
    return sparse_result(name, *structures[1:])[0]


def _planned(equation: str, structures: tuple[AnyStructure | None, ...]) -> tuple[Plan, Any]:
    if torch.compiler.is_dynamo_compiling():
        return untraced(_planned, equation, structures)
    spelling = spellings.standard(equation, tuple(map(type, structures)))
    target = structures[OUT]
    if isinstance(target, Full):
        memory.require(8 * math.prod(target.rows), target.device, "the result", memory.TOO_DENSE)
    plan, pattern = derived_for_real(_plan, spelling.equation, *spelling.arranged(structures))
    return spelling.as_given(plan), pattern


def _plan(equation: str, *structures: AnyStructure | None) -> tuple[Plan, Pattern | None]:
    _device(structures)
    return planner.build(equation, structures)


def _device(structures: Sequence[AnyStructure | None]) -> torch.device:
    devices = [structure.device for structure in structures if structure is not None]
    for device in devices[1:]:
        same_device(devices[0], device, "the operands")
    return devices[0]


def plan_onto(equation: str, *structures: AnyStructure) -> AnyPlan:
    """Return the plan for a target and its operands."""
    if deferring():
        recipe = Recipe.of(equation, structures, _device(structures))
        return DeferredPlan(recipe, [structure.rows for structure in structures])
    return _planned(equation, structures)[0]


def sparse_result(equation: str, *operands: AnyStructure) -> tuple[Pattern, AnyPlan]:
    """Return the entries that a term reaches, and the plan that writes them. Sparse operands have all their labels."""
    structures = (None, *operands)
    if deferring():
        roles, recipe = planner.roles_of(equation), Recipe.of(equation, structures, _device(operands))
        sizes = planner.label_sizes(roles, structures)
        pattern = graphs.entries(recipe, tuple([sizes[label] for label in roles[OUT]]))
        return pattern, DeferredPlan(recipe, [structure.rows for structure in (pattern, *operands)])
    plan, pattern = _planned(equation, structures)
    return pattern, plan


def groups_of(equation: str, pattern: Pattern | Mask) -> Pattern | Full:
    """Return the groups that a reduction forms: all of them, unless that is far more than there are entries."""
    out, labels = planner.roles_of(equation)
    shape = tuple([pattern.shape[labels.index(label)] for label in out])
    # A tracer may not know the number of entries.
    if isinstance(pattern, Mask) or keys.is_compact(math.prod(shape), 1 << 22 if tracing() else pattern.rows[0]):
        return Full(shape, pattern.device)
    return sparse_result(equation, pattern)[0]


def masked_result(equation: str, shape: Shape, *operands: AnyStructure) -> tuple[Mask, AnyPlan]:
    """Return the mask of the entries that a term reaches, and the plan that writes them."""
    plan = plan_onto(equation, Full(shape, operands[0].device), *operands)
    if tracing():
        return Mask.around(counts(plan) > 0), plan
    structures = (Full(shape, plan.device), *operands)
    spelling = spellings.standard(equation, tuple(map(type, structures)))
    # A transpose shares the plan, but not the mask.
    written = spelling.order.index(OUT) if spelling.order else OUT
    return derived(_reached, spelling.equation, written, *spelling.arranged(structures)), plan


def _reached(equation: str, written: int, *structures: AnyStructure) -> Mask:
    """Return the mask of the rows that a term reaches, in one role of a standard equation."""
    plan = _planned(equation, structures)[0]
    return Mask.around((counts(plan) if written == OUT else run(plan, counting(written), ())[0]) > 0)


def terms_of(plan: Any) -> Pattern:
    """Return a plan's terms as the entries of a tensor with a dim for each role's flat rows."""
    shape = tuple([math.prod(rows) for rows in plan.shapes])
    if isinstance(plan, DeferredPlan):
        return graphs.entries(plan.recipe.marked(TERMS), shape, count_terms(plan), canonical=False)
    terms = plan.remember("terms", lambda: Pattern(plan.listed(), shape, canonical=False))
    return journal.note(terms, terms_of, plan)


def count_terms(plan: AnyPlan) -> int:
    """Return the number of a plan's terms, without listing them."""
    if isinstance(plan, DeferredPlan):
        return torch.ops.pyhybrid.count_terms(*plan.recipe)
    if plan.lists_all_terms:
        return plan.count
    return journal.note(plan.remember("count", lambda: int(counts(plan).sum())), count_terms, plan)


def plan_of(terms: Pattern) -> AnyPlan:
    """Return the plan whose terms are the entries of an `[out, left, right]` pattern."""
    if deferring():
        return DeferredPlan(Recipe.of("listed", [terms], terms.device), [(size,) for size in terms.shape])
    return derived_for_real(_plan_of, terms)


def _plan_of(terms: Pattern) -> Plan:
    pointers, shapes = terms.pointers() if terms.has_pointers else None, [(size,) for size in terms.shape]
    grouped: dict[int, Rows | None] = {} if pointers is None else {OUT: Rows.of(pointers)}
    return ListedPlan(shapes, terms.narrow.unbind(), terms.rows[0], terms.device, None, grouped)


def equal(first: Structure, second: Structure) -> bool:
    """Tell whether two structures of one kind and shape are known to have the same entries."""
    if first is second or deferring():
        return first is second
    return derived_for_real(_have_equal_entries, first, second)


def _have_equal_entries(first: Structure, second: Structure) -> bool:
    return torch.equal(first.tensor, second.tensor)


def recognised(new: Structure, *operands: AnyStructure | None) -> Any:
    """Return the operand that has the same entries as a derived structure, so that they share plans, or else that."""
    for operand in () if tracing() else operands:
        alike = type(operand) is type(new) and operand.shape == new.shape and operand.rows == new.rows
        if alike and equal(new, cast(Structure, operand)):
            return operand
    return new


def require_equal(first: Structure, second: Structure, message: str) -> None:
    """Raise unless two structures of one kind and shape have the same entries; in a graph, when it runs."""
    if first is not second and deferring():
        private.assume(first.tensor.shape[-1] == second.tensor.shape[-1])
        private.assert_async((first.tensor == second.tensor).all(), message)
    elif not equal(first, second):
        raise InputError(message)


def union(first: Any, second: Any) -> Any:
    """Return the entries that either of two patterns or masks has."""
    if equal(first, second):
        return first
    if isinstance(first, Mask):
        return derived(_combined, torch.logical_or, first, second)
    return pattern_from(_union, [first, second], first.shape, None)


def intersection(first: Any, second: Any) -> Any:
    """Return the entries of `first` that `second`, which may broadcast, has too: `first` itself, if that is all."""
    if first is second:
        return first
    if isinstance(first, Mask):
        return recognised(derived(_combined, torch.logical_and, first, second), first)
    labels = letters(len(first.shape))
    pattern = sparse_result(f"{labels},{narrowed(second.shape, first.shape)}->{labels}", first, second)[0]
    return first if not deferring() and pattern.rows == first.rows else pattern


def _combined(operation: Callable[[Tensor, Tensor], Tensor], first: Mask, second: Mask) -> Mask:
    return Mask.around(operation(first.tensor, second.tensor))


@derivation
def _union(first: Pattern, second: Pattern) -> Pattern:
    return derived(_merged, first, second)


def _merged(first: Pattern, second: Pattern) -> Pattern:
    coordinates, places = keys.union(first.narrow, second.narrow, first.shape)
    both, labels = Pattern.around(coordinates, first.shape), letters(len(first.shape))
    # The merge has found all that the plans for spreading each operand's values need.
    for own, (pointers, owners, _, longest) in zip((first, second), places, strict=True):
        grouped: dict[int, Rows | None] = {OUT: Rows(pointers, longest)}
        plan: Plan = ListedPlan([both.rows, own.rows], [owners, None], len(owners), own.device, None, grouped)
        derived_for_real(_plan, f"{labels}->{labels}", both, own, known=cast(tuple[Plan, Pattern | None], (plan, None)))
    return both


def mask_diagonal(mask: Mask, labels: str, out: str) -> Mask:
    """Return the diagonal of the dims that have one label."""
    return derived(_mask_diagonal, mask, labels, out)


def _mask_diagonal(mask: Mask, labels: str, out: str) -> Mask:
    return Mask.around(diagonal(mask.tensor, labels, out))


def all_valid(mask: Mask) -> Mask:
    """Return the mask of this shape that is True everywhere."""
    return derived(_all_valid, mask)


def _all_valid(mask: Mask) -> Mask:
    return Mask.around(torch.ones_like(mask.tensor))


def valid_entries(mask: Mask) -> Pattern:
    """Return the coordinates at which a mask is True."""
    return derived(_valid_entries, mask)


def _valid_entries(mask: Mask) -> Pattern:
    return Pattern(mask.tensor.nonzero().T.contiguous(), mask.shape)


def extended[S: Structure](structure: S, sizes: Shape) -> S:
    """Return the structure with further dims, along which every entry is present."""
    return derived(_extended, structure, torch.Size(sizes))


def _extended(structure: Any, sizes: torch.Size) -> Any:
    shape, entries = structure.shape + tuple(sizes), structure.tensor
    if isinstance(structure, Mask):
        return Mask.around(spread(entries, len(shape)).expand(shape))
    ranges = [torch.arange(size, device=structure.device) for size in (entries.shape[1], *sizes)]
    entry, *added = [grid.flatten() for grid in torch.meshgrid(*ranges, indexing="ij")]
    return Pattern(torch.cat([entries[:, entry], torch.stack(added)]), shape)
