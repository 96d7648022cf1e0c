"""Elementwise functions of any mix of sparse or masked tensors, plain tensors and numbers."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.broadcast import common_shape, spread
from pyhybrid._functions import fills, indexing
from pyhybrid._functions.broadcasting import Operand, Shape, checked, hybrids_among, lined_up, values_on
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._tensor import unsigned
from pyhybrid._tensor.base import Hybrid, HybridTensor, leading
from pyhybrid.checks import InputError

Function = Callable[..., Tensor]


class Rule(enum.Enum):
    """How a function treats an entry that only some of its operands have."""

    #: It is unknown if masked. If sparse it is 0, so the result is on the union.
    GENERAL = enum.auto()
    #: The same, for `+` and `-`. No unused value can harm their gradients, and masked operands may meet sparse ones.
    SUM = enum.auto()
    #: It is left out, and a fill value of 0 in any factor absorbs the others.
    PRODUCT = enum.auto()
    #: It is left out, and a fill value of 0 in the first operand absorbs the other.
    QUOTIENT = enum.auto()
    #: It is left out. This keeps a tensor's entries where it meets statistics of its own.
    INTERSECTION = enum.auto()
    #: It is 0 in both layouts, and a plain operand is read at the entries alone, as in PygHO's `add`.
    UNION = enum.auto()


_INTERSECTING = (Rule.PRODUCT, Rule.QUOTIENT, Rule.INTERSECTION)
_LINEAR = (Rule.SUM, Rule.UNION)


def combined(function: Function, *given: Operand, rule: Rule = Rule.INTERSECTION) -> Hybrid:
    """Apply `function` to the operands' entries, and to their fill values."""
    result = _on_same_entries(function, given, rule)
    if result is not None:
        return result
    operands = checked(given)
    hybrids = hybrids_among(operands)
    if any(part._is_masked for part in hybrids):
        return _on_masks(function, operands, rule)
    if any(part._has_fill for part in hybrids):
        return _with_fills(function, operands, rule)

    sparse_dim = max([part._structural_dim for part in hybrids])
    operands, shape = lined_up(operands)
    if rule is Rule.GENERAL or rule is Rule.SUM:
        _refuse_plain_matrices(operands, shape, sparse_dim)
    if rule in _INTERSECTING:
        return _evaluated(function, *_intersection(operands, shape), rule)
    return _evaluated(function, *_union(operands, shape), rule)


def applied(function: Function, arguments: Sequence[Operand], keywords: Mapping[str, Operand], rule: Rule) -> Hybrid:
    """Like `combined`, for a call whose operands may be keywords."""
    if not keywords:
        return combined(function, *arguments, rule=rule)

    def call(*parts: Operand) -> Tensor:
        return function(*parts[: len(arguments)], **dict(zip(keywords, parts[len(arguments) :], strict=True)))

    return combined(call, *arguments, *keywords.values(), rule=rule)


def _on_same_entries(function: Function, operands: Sequence[Operand], rule: Rule) -> Hybrid | None:
    """Take the commonest case, numbers and tensors of one structure and shape without fill values, or return None."""
    hybrids: list[Hybrid] = []
    parts = []
    for part in operands:
        if isinstance(part, HybridTensor):
            values = part._values
            if values is None or part._has_fill:
                return None
            if hybrids and (part._structure is not hybrids[0]._structure or values.shape != hybrids[0]._stored().shape):
                return None
            hybrids.append(part)
            part = values
        elif isinstance(part, (Tensor, np.ndarray)):
            return None
        parts.append(part)
    return _computed(function, parts, leading(hybrids), hybrids[0]._structure, rule)


def _on_masks(function: Function, operands: list[Operand], rule: Rule) -> Hybrid:
    if rule is not Rule.SUM:
        require_one_kind(operands)
    operands, shape = lined_up(operands)
    operands = [dense_if_sparse(part) for part in operands]
    if rule is Rule.UNION:
        return _evaluated(function, *_union(operands, shape), rule)
    return _evaluated(function, *_intersection(operands, shape), rule)


def dense_if_sparse(operand: Any) -> Any:
    """Return a sparse operand as a plain tensor, and any other as it is."""
    if isinstance(operand, HybridTensor) and not operand._is_masked:
        return operand.to_dense()
    return operand


def require_one_kind(operands: Sequence[Operand]) -> None:
    """Refuse a sparse tensor among masked ones."""
    if not all(part._is_masked for part in hybrids_among(operands)):
        raise InputError(
            "only + and - combine a sparse and a masked tensor; call .to_dense() on the sparse one if its absent "
            "entries are zeros, or .to_masked() if they are unknown"
        )


def _refuse_plain_matrices(operands: list[Operand], shape: Shape, sparse_dim: int) -> None:
    """Refuse a plain tensor that is more than a bias or a row's scale: most of it would silently be dropped."""
    dims = range(len(shape) - min(sparse_dim, 2), len(shape))
    for part in operands:
        if isinstance(part, Tensor) and part.ndim and sparse_dim and all(part.shape[dim] != 1 for dim in dims):
            raise InputError(
                f"a sparse tensor without a fill value meets a plain one of shape {list(part.shape)}, which has values "
                "where it has no entries. For matrix arithmetic, in which those are zeros, call .with_fill(0) on the "
                "sparse one first. For its entries alone, use sparse.add(plain), or for any other function put "
                "torch.ones_like(sparse, dtype=plain.dtype) * plain in place of the plain one"
            )


def _with_fills(function: Function, operands: list[Operand], rule: Rule) -> Hybrid:
    """Combine sparse operands, of which at least one has a fill value."""
    if rule not in _INTERSECTING:
        operands = [_with_zeros(part) for part in operands]
    operands, shape = lined_up(operands)
    if any(map(_lacks_fill, operands)):
        result = _evaluated(function, *_intersection(operands, shape), rule)
        result._fill = None
        return result

    if any(part._structure.shape == shape for part in hybrids_among(operands)):
        operands = [_dense_if_smaller(part, shape) for part in operands]
    structure, operands = _union(operands, shape)
    result = _evaluated(function, structure, operands, rule)
    result._fill = _combined_fill(function, operands, result, rule)
    return result


def _lacks_fill(operand: Operand) -> bool:
    return isinstance(operand, HybridTensor) and not operand._has_fill


def _with_zeros(operand: Operand) -> Operand:
    if isinstance(operand, HybridTensor) and not operand._has_fill:
        return operand._filled_with(0)
    return operand


def _dense_if_smaller(operand: Operand, shape: Shape) -> Operand:
    """Return an operand as a plain tensor, if that is smaller than its entries repeated up to `shape`."""
    if not isinstance(operand, HybridTensor) or operand._structure.shape == shape:
        return operand
    own = operand._structure
    if math.prod(own.shape) ** 2 <= own.rows[0] * math.prod(shape):
        return operand.to_dense()
    return operand


def _union(operands: list[Operand], shape: Shape) -> tuple[Pattern | Mask, list[Operand]]:
    """Return the entries that any operand has, and the operands, expanded to the structural `shape`."""
    operands = [indexing.expanded(part, shape) if isinstance(part, HybridTensor) else part for part in operands]
    first, *others = hybrids_among(operands)
    structure = first._structure
    for other in others:
        structure = lookup.union(structure, other._structure)
    return structure, operands


def _intersection(operands: list[Operand], shape: Shape) -> tuple[Pattern | Mask, list[Operand]]:
    """Return the entries that all operands without a fill value have, and the operands, expanded where need be."""
    # One operand of the whole shape is enough: the others broadcast against it.
    deciding = hybrids_among([part for part in operands if _lacks_fill(part)])
    if not any(part._structure.shape == shape for part in deciding):
        expanded = indexing.expanded(deciding[0], shape)
        operands = [expanded if part is deciding[0] else part for part in operands]
        deciding[0] = expanded
    structure = next(part._structure for part in deciding if part._structure.shape == shape)
    for part in deciding:
        structure = lookup.intersection(structure, part._structure)
    return structure, operands


def _evaluated(function: Function, structure: Pattern | Mask, operands: list[Operand], rule: Rule) -> Hybrid:
    parts = [values_on(part, structure, zeroed=rule is Rule.UNION) for part in operands]
    return _computed(function, parts, leading(hybrids_among(operands)), structure, rule)


def _computed(
    function: Function, parts: list[Operand], template: Hybrid, structure: Pattern | Mask, rule: Rule
) -> Hybrid:
    if isinstance(structure, Mask) and rule not in _LINEAR and any(map(fills.is_exposed, parts)):
        parts = fills.guarded(parts, spread(structure.tensor, template.ndim))
    try:
        values = function(*parts)
    except NotImplementedError as error:
        if not any(isinstance(part, Tensor) and part.dtype in unsigned.SIGNED for part in parts):
            raise
        raise InputError(f"torch lacks this for unsigned dtypes ({error}); convert with .long() first") from None
    return template._like(structure, values)


def _combined_fill(function: Function, operands: list[Operand], result: Hybrid, rule: Rule) -> Tensor | int:
    parts = [part._fills() if isinstance(part, HybridTensor) else part for part in operands]
    arrays = [part for part in parts if isinstance(part, Tensor)]
    shape = common_shape(*[part.shape for part in arrays])
    fills.require_small(shape, result._values, *arrays)
    if rule not in _LINEAR and any(map(fills.is_exposed, arrays)):
        absent = fills.absent(result._structure, shape[: result._structural_dim], len(shape))
        parts = fills.guarded(parts, absent > 0)
    return fills.canonical_fill(function(*parts).to(result.dtype), _absorbs(operands, rule))


def _absorbs(operands: list[Operand], rule: Rule) -> bool:
    """Tell whether a fill value of 0 is multiplied or divided, so that no derivative passes through it."""
    if rule is Rule.QUOTIENT:
        operands = operands[:1]
    elif rule is not Rule.PRODUCT:
        return False
    return any(part._has_zero_fill for part in hybrids_among(operands))
