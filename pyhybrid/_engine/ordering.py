"""Arranges a plain product: which labels become dense dims, and into which smaller products a sum is cut.

`A @ B @ x` in one kernel would visit every path of two steps. Summing one label at a time visits each entry once.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import with_empty
from pyhybrid._engine.factors import Factor, Goal, Product, as_dense_dims, multiplied, sizes_of
from pyhybrid._planning.structures import AnyStructure, Full, Mask, Pattern
from pyhybrid._runtime.cache import memoized
from pyhybrid._runtime.modes import tracing


def plain_product(
    factors: Sequence[Factor], goal: Goal, reduction: str = "sum", empty: float | None = None
) -> tuple[AnyStructure, Tensor]:
    """Return the structure and values of a product of the operands. A derived pattern may leave labels dense."""
    out, moved = goal.labels, plain_labels(factors, goal.labels) if goal.target in (Full, Pattern) else ""
    if moved:
        dense_dim = max([factor.dense_dim for factor in factors])
        factors = [as_dense_dims(factor, moved, dense_dim) for factor in factors]
        goal = Goal("".join([label for label in out if label not in moved]), goal.target)
    if reduction == "sum" and len(factors) > 1:
        factors = _without_own_labels(factors, goal.labels)
    is_cut = reduction == "sum" and len(factors) > 2
    structure, values, plan = _in_steps(factors, goal) if is_cut else multiplied(factors, goal, reduction)
    if empty is not None:
        values = with_empty(plan, values, empty)
    if moved and isinstance(structure, Full):
        places = [out.index(label) for label in goal.labels + moved]
        values = values.movedim(list(range(len(places))), places)
    return structure, values


def is_one_kernel(factors: Sequence[Factor], goal: Goal) -> bool:
    """Tell whether a product is sure to need no arranging."""
    if len(factors) > 2 or all(isinstance(factor.structure, Full) for factor in factors):
        return False
    own = _own_labels(tuple([factor.labels for factor in factors]), goal.labels)
    return not (plain_labels(factors, goal.labels) or any(own))


def plain_labels(factors: Sequence[Factor], out: str) -> str:
    """Return the result's labels that only plain operands have, in a product of sparse and plain ones.

    As dense dims they cost no terms, and are vectorised.
    """
    sparse = None
    for labels, structure, _ in factors:
        if isinstance(structure, Mask):
            return ""
        if isinstance(structure, Pattern):
            sparse = (sparse or "") + labels
    return "" if sparse is None else "".join([label for label in out if label not in sparse])


def _without_own_labels(factors: Sequence[Factor], out: str) -> Sequence[Factor]:
    """Sum each operand over the labels that only it has, which would otherwise multiply the others' work."""
    own = _own_labels(tuple([factor.labels for factor in factors]), out)
    if not any(own) or _is_covered(factors, []):
        return factors
    sizes, reduced = sizes_of(factors), []
    for factor, labels in zip(factors, own, strict=True):
        if any(sizes[label] != 1 for label in labels):
            factor = _step([factor], "".join([label for label in labels_of([factor]) if label not in labels]))
        reduced.append(factor)
    return reduced


@memoized
def _own_labels(operands: tuple[str, ...], out: str) -> list[str]:
    others = [out + "".join(operands[:number] + operands[number + 1 :]) for number in range(len(operands))]
    return ["".join([label for label in own if label not in rest]) for own, rest in zip(operands, others, strict=True)]


def _is_covered(factors: Sequence[Factor], wanted: list[Factor]) -> bool:
    """Tell whether one sparse structure has all labels, so that there are no more terms than it has entries."""
    return any(set(labels_of(factors)) <= set(factor.labels) for factor in _sparse([*factors, *wanted]))


def _in_steps(factors: Sequence[Factor], goal: Goal) -> Product:
    """Return the sum of products."""
    remaining = list(factors)
    while len(remaining) > 2:
        wanted = [Factor(goal.labels, goal.target, None)] if isinstance(goal.target, Pattern) else []
        step = _cheapest_step(remaining, goal.labels, wanted)
        if step is None:
            break
        group = [factor for number, factor in enumerate(remaining) if number in step]
        remaining = [factor for number, factor in enumerate(remaining) if number not in step]
        needed = goal.labels + labels_of(remaining)
        kept = "".join([label for label in labels_of(group) if label in needed])
        group += _restriction(group, kept, remaining, wanted or _reader(group, kept, remaining))
        remaining.append(_step(group, kept))
    return multiplied(remaining, goal)


def labels_of(factors: Sequence[Factor]) -> str:
    """Return the distinct labels of some operands."""
    return "".join(dict.fromkeys("".join([factor.labels for factor in factors])))


def _sparse(factors: Sequence[Factor]) -> list[Factor]:
    return [factor for factor in factors if isinstance(factor.structure, Pattern)]


def _terms(factors: Sequence[Factor]) -> float:
    """Estimate the terms of a product, as if entries were scattered at random.

    A tracer must not specialise on sizes, so it gets the count for typical ones.
    """
    sizes = dict.fromkeys(labels_of(factors), 1000) if tracing() else sizes_of(factors)
    terms = math.prod([float(size) for size in sizes.values()])
    for factor in _sparse(factors):
        volume = math.prod([float(sizes[label]) for label in set(factor.labels)])
        entries = 1000 * 10 ** (len(set(factor.labels)) - 1) if tracing() else factor.structure.rows[0]
        terms *= min(entries / max(volume, 1), 1)
    return terms


def _cheapest_step(factors: list[Factor], out: str, wanted: list[Factor]) -> list[int] | None:
    """Return the operands that have some summed label, and those that only filter them, unless all are best fused."""
    if _is_covered(factors, wanted):
        return None
    best, least = None, math.inf
    for label in labels_of(factors):
        scope = labels_of([factor for factor in factors if label in factor.labels])
        step = [number for number, factor in enumerate(factors) if set(factor.labels) <= set(scope)]
        if label not in out and 1 < len(step) < len(factors):
            terms = _terms([factors[number] for number in step]) * _share(wanted, scope)
            if terms < least:
                best, least = step, terms
    return best


def _share(wanted: list[Factor], scope: str) -> float:
    """Estimate the share of a step's work that a sparse target can use."""
    for labels, structure, _ in wanted:
        sizes = [size for label, size in zip(labels, structure.shape, strict=True) if label in scope]
        if tracing():
            return 0.01 if len(sizes) > 1 else 1
        return min(structure.rows[0] / max(math.prod(sizes), 1), 1)
    return 1


def _reader(group: list[Factor], kept: str, rest: list[Factor]) -> list[Factor]:
    """Return a sparse operand that has all labels of an outer product of plain ones, and so reads only some of it."""
    if any(not isinstance(factor.structure, Full) or set(kept) <= set(factor.labels) for factor in group):
        return []
    return [factor for factor in _sparse(rest) if set(kept) <= set(factor.labels)][:1]


def _restriction(group: list[Factor], kept: str, rest: list[Factor], wanted: list[Factor]) -> list[Factor]:
    """Return the entries of a step's result that a sparse target can use, as one more operand."""
    if not wanted:
        return []
    sources = wanted
    # One more sparse operand narrows them further, if joining it costs less than the step would.
    if len(_sparse(rest)) == 1 and _terms(wanted + _sparse(rest)) < _terms(group):
        sources = wanted + _sparse(rest)
    labels = "".join([label for label in kept if label in labels_of(sources)])
    # Plain operands keep their matrix product, unless most of it would be wasted.
    if not labels or not (_sparse(group) or labels == kept or _share(wanted, kept) < 0.1):
        return []
    equation = ",".join([factor.labels for factor in sources]) + "->" + labels
    return [Factor(labels, lookup.sparse_result(equation, *[factor.structure for factor in sources])[0], None)]


def _is_compact(group: list[Factor], labels: str) -> bool:
    """Tell whether a mask over some labels of the sparse operands would be little larger than their entries."""
    if len(labels) <= 1:
        return True
    return not tracing() and math.prod([sizes_of(group)[label] for label in labels]) <= 4 * _terms(_sparse(group))


def _listed(factor: Factor) -> Factor:
    """Make a masked operand sparse, so that a step's result can be."""
    if not isinstance(factor.structure, Mask):
        return factor
    pattern = lookup.valid_entries(factor.structure)
    values = None if factor.values is None else multiplied([factor], Goal(factor.labels, pattern)).values
    return Factor(factor.labels, pattern, values)


def _step(group: list[Factor], kept: str) -> Factor:
    """Return a step's result. It has just the entries that a term reaches, so gaps stay gaps in the next step."""
    if not _is_compact(group, "".join([label for label in kept if label in labels_of(_sparse(group))])):
        group = [_listed(factor) for factor in group]
    kinds = [type(factor.structure) for factor in group]
    dense = plain_labels(group, kept)
    if Mask in kinds or Pattern not in kinds or not dense:
        kind = Mask if Mask in kinds else Pattern if Pattern in kinds else Full
        return Factor(kept, *plain_product(group, Goal(kept, kind)))
    # Labels that only plain operands have are computed as dense dims, and then join the structure.
    sparse = "".join([label for label in kept if label not in dense])
    dense_dim = max([factor.dense_dim for factor in group])
    sizes = sizes_of(group)
    parts = [as_dense_dims(factor, dense, dense_dim) for factor in group]
    reached, values, _ = multiplied(parts, Goal(sparse, Mask if _is_compact(group, sparse) else Pattern))
    assert not isinstance(reached, Full)
    structure = lookup.extended(reached, tuple([sizes[label] for label in dense]))
    return Factor(
        sparse + dense, structure, values.reshape(structure.rows + values.shape[len(reached.rows) + len(dense) :])
    )
