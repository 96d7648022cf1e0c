"""Sums of products whose sparse operands have nonzero fill values.

Such an operand is its fill, a plain tensor that is mostly broadcast, plus the entries' differences from that.
A sum of products is linear in each operand, so it splits into a product for each choice of these parts.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyhybrid._engine.factors import Factor, Goal, multiplied, sizes_of, without_repeats
from pyhybrid._engine.messages import promoted
from pyhybrid._engine.ordering import labels_of, plain_product
from pyhybrid._planning.equations import letters, narrowed
from pyhybrid._planning.structures import AnyStructure, Full, Mask, Pattern
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import innermost, tracing
from pyhybrid._runtime.precision import widest_float
from pyhybrid.checks import InputError


def sum_with_fills(
    factors: Sequence[Factor], fills: Sequence[Tensor | None], goal: Goal
) -> tuple[AnyStructure, Tensor, Tensor | None]:
    """Return the result's structure and values, and its fill value if it is a derived pattern."""
    dtype = promoted([part.dtype for part in (*[factor.values for factor in factors], *fills) if part is not None])
    sizes = sizes_of(factors)
    stored, *others = itertools.product(*[_parts(factor, fill) for factor, fill in zip(factors, fills, strict=True)])
    if goal.target is Mask:
        kept = _kept(goal, others[-1])
        reached = multiplied([part._replace(values=None) for part in others[-1]], Goal(kept, Mask)).structure
        assert isinstance(reached, Mask)
        mask = _widened(reached.tensor, kept, goal).expand([sizes[label] for label in goal.labels])
        goal = Goal(goal.labels, Mask.around(mask))
    structure, values = plain_product(stored, goal)

    rest = values.new_zeros(())
    for parts in others:
        repeats = math.prod([size for label, size in sizes.items() if label not in labels_of(parts) + goal.labels])
        if isinstance(goal.target, Pattern | Mask):
            rest = rest + plain_product(parts, goal)[1] * repeats
        else:
            kept = _kept(goal, parts)
            rest = rest + _widened(plain_product(parts, Goal(kept, Full))[1], kept, goal) * repeats
    dtype = torch.int64 if dtype is torch.bool else dtype
    if goal.target is not Pattern:
        return structure, (values + rest).to(dtype), None
    return structure, (values + _at_entries(rest, structure)).to(dtype), rest.to(dtype)


def _kept(goal: Goal, parts: Sequence[Factor]) -> str:
    return "".join([label for label in goal.labels if label in labels_of(parts)])


def _widened(values: Tensor, kept: str, goal: Goal) -> Tensor:
    """Give values a dim of size 1 for each of the result's labels that they lack."""
    return values[tuple([slice(None) if label in kept else None for label in goal.labels])]


def _at_entries(plain: Tensor, structure: AnyStructure) -> Tensor:
    cells = Full(tuple(plain.shape[: len(structure.shape)]), plain.device)
    source = Factor(narrowed(cells.shape, structure.shape), cells, plain)
    return multiplied([source], Goal(letters(len(cells.shape)), structure)).values


def _parts(factor: Factor, fill: Tensor | None) -> list[Factor]:
    """Return the operands that add up to this one."""
    if fill is None:
        return [factor]
    message = "a product needs finite fill values; compute with .to_dense() instead"
    if tracing():
        private.assert_async(fill.isfinite().all(), message)
    elif not innermost(fill).isfinite().all():
        raise InputError(message)
    # The differences are added to the fill again, which would cancel the digits of entries far smaller than it.
    if fill.is_floating_point() or fill.is_complex():
        fill = fill.to(torch.promote_types(fill.dtype, widest_float(fill.device)))
    else:
        fill = fill.long()
    differences = -_at_entries(fill, factor.structure) + (1 if factor.values is None else factor.values)
    constant = [dim for dim in range(len(factor.labels)) if fill.shape[dim] == 1]
    labels = "".join([label for dim, label in enumerate(factor.labels) if dim not in constant])
    fill = fill.squeeze(constant)
    plain = Factor(labels, Full(tuple(fill.shape[: len(labels)]), fill.device), fill)
    return [factor._replace(values=differences), without_repeats(plain)]
