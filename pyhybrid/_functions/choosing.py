"""`where` and `masked_fill`, whose result needs only the operand that the condition chooses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.broadcast import spread, trimmed
from pyhybrid._functions import elementwise
from pyhybrid._functions.broadcasting import Operand, checked, hybrids_among, lined_up
from pyhybrid._functions.elementwise import Function, Rule
from pyhybrid._planning.structures import Mask
from pyhybrid._tensor.base import Hybrid, HybridTensor, leading
from pyhybrid.checks import InputError


class _Places(NamedTuple):
    """Where a function has each role among its arguments."""

    condition: int
    if_true: int
    if_false: int


def where(condition: Operand, input: Operand = None, other: Operand = None) -> Hybrid:
    """Take `input` where the condition holds, and `other` elsewhere."""
    if input is None or other is None:
        raise InputError("where needs a condition and two operands; to keep the entries where it holds, use .filter")
    return _chosen(torch.where, (condition, input, other), _Places(condition=0, if_true=1, if_false=2))


def where_method(input: Operand, condition: Operand, other: Operand) -> Hybrid:
    """Do the same, with the arguments of `Tensor.where`."""
    return where(condition, input, other)


def masked_fill(input: Operand, mask: Operand, value: Operand) -> Hybrid:
    """Take `value` where `mask` holds, and `input` elsewhere."""
    return _chosen(torch.masked_fill, (input, mask, value), _Places(condition=1, if_true=2, if_false=0))


def _chosen(function: Function, operands: Sequence[Operand], places: _Places) -> Hybrid:
    condition, if_true, if_false = [operands[place] for place in places]
    if not any(part._is_masked for part in hybrids_among(operands)):
        # An absent condition is False. If only zeros can be chosen there, no part of a plain operand is dropped.
        candidates = [if_false] if isinstance(condition, HybridTensor) else [if_true, if_false]
        bare = not any(part._has_fill for part in hybrids_among(operands))
        rule = Rule.UNION if bare and all(map(_is_zero_when_absent, candidates)) else Rule.GENERAL
        return elementwise.combined(function, *operands, rule=rule)

    elementwise.require_one_kind(operands)
    within_condition = all(_same_mask(condition, part) for part in hybrids_among([if_true, if_false]))
    if within_condition or _same_mask(if_true, if_false):
        # Validity does not depend on the choice, so the masks and their plans are kept.
        return elementwise.combined(function, *operands, rule=Rule.GENERAL)
    return _with_chosen_mask(function, operands, places)


def _is_zero_when_absent(operand: Operand) -> bool:
    return isinstance(operand, HybridTensor) or (isinstance(operand, int | float) and operand == 0)


def _same_mask(first: Operand, second: Operand) -> bool:
    if not (isinstance(first, HybridTensor) and isinstance(second, HybridTensor)):
        return False
    return first._structure.shape == second._structure.shape and lookup.equal(first._structure, second._structure)


def _with_chosen_mask(function: Function, given: Sequence[Operand], places: _Places) -> Hybrid:
    operands, shape = lined_up(checked(given))
    parts = [part._stored() if isinstance(part, HybridTensor) else part for part in operands]
    values = function(*parts)
    known, if_true, if_false = [_validity(operands[place], values) for place in places]
    valid = trimmed(known & torch.where(parts[places.condition], if_true, if_false))  # type: ignore[call-overload]

    # A dense dim along which the condition varies becomes masked.
    count = max(len(shape), valid.ndim)
    mask = Mask.of(spread(valid, count).expand(values.shape[:count]), "the condition")
    hybrids = hybrids_among(operands)
    return leading(hybrids)._like(lookup.recognised(mask, *[part._structure for part in hybrids]), values)


def _validity(operand: Operand, result: Tensor) -> Tensor:
    """Return where an operand is valid, with as many dims as the result."""
    if isinstance(operand, HybridTensor):
        return spread(operand._structure.tensor, result.ndim)
    return result.new_ones((1,) * result.ndim, dtype=torch.bool)
