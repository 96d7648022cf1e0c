"""Elementwise functions of any mix of sparse or masked tensors, plain tensors and numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, counts
from pyhybrid._engine.broadcast import common_shape, padded, spread
from pyhybrid._functions import fills, indexing, shapes
from pyhybrid._planning.equations import letters, narrowed
from pyhybrid._planning.plan import Shape
from pyhybrid._planning.structures import Mask
from pyhybrid._tensor.base import HybridTensor, leading
from pyhybrid.checks import InputError


def combined(function: Callable[..., Tensor], *given: Any, additive: bool = False) -> Any:
    """Apply `function` where the sparse or masked operands all have entries, and to their fill values.

    If it is `additive`, apply it where any has an entry, with zeros for the others.
    """
    same = _on_same_entries(function, given, additive)
    if same is not None:
        return same
    operands: list[Any] = [
        checks.tensor(part, "an operand") if isinstance(part, np.ndarray) else part for part in given
    ]
    filled = any(isinstance(part, HybridTensor) and part._fill is not None for part in operands)
    if additive and filled:
        operands = [part._filled_with(0) if _is_bare(part) else part for part in operands]
    structure, operands = _target(*_lined_up(operands), additive)
    parts = [part if _is_number(part) else on(part, structure, additive) for part in operands]
    hybrids = [part for part in operands if isinstance(part, HybridTensor)]
    result = _computed(function, parts, leading(hybrids), structure, additive)
    if filled:
        result._fill = None if any(map(_is_bare, hybrids)) else _fill(function, operands, result, additive)
    return result


def _on_same_entries(function: Callable[..., Tensor], operands: Sequence[Any], additive: bool) -> Any:
    """Take the commonest case, numbers and tensors of one structure and shape without fill values, or return None."""
    hybrids: list[HybridTensor[Any]] = []
    parts = []
    for part in operands:
        if isinstance(part, HybridTensor):
            values = part._values
            if values is None or part._fill is not None:
                return None
            if hybrids and (part._structure is not hybrids[0]._structure or values.shape != hybrids[0]._stored().shape):
                return None
            hybrids.append(part)
            part = values
        elif isinstance(part, (Tensor, np.ndarray)):
            return None
        parts.append(part)
    return _computed(function, parts, leading(hybrids), hybrids[0]._structure, additive)


def _computed(function: Callable[..., Tensor], parts: list[Any], template: Any, structure: Any, additive: bool) -> Any:
    if not additive and isinstance(structure, Mask) and any(map(fills.is_exposed, parts)):
        parts = fills.guarded(parts, spread(structure.tensor, template.ndim))
    return template._like(structure, function(*parts))


def _is_array(operand: Any) -> bool:
    return isinstance(operand, HybridTensor | Tensor)


def _is_bare(operand: Any) -> bool:
    return isinstance(operand, HybridTensor) and operand._fill is None


def _is_number(operand: Any) -> bool:
    return not operand.ndim if isinstance(operand, Tensor) else not isinstance(operand, HybridTensor)


def _fill(function: Callable[..., Tensor], operands: list[Any], result: HybridTensor[Any], additive: bool) -> Any:
    parts = [part._fills() if isinstance(part, HybridTensor) else part for part in operands]
    arrays = [part for part in parts if isinstance(part, Tensor)]
    shape, pattern = common_shape(*[part.shape for part in arrays]), result._structure
    fills.require_small(shape, result._values, *arrays)
    if not additive and any(map(fills.is_exposed, arrays)):
        parts = fills.guarded(parts, fills.absent(pattern, shape[: len(pattern.shape)], len(shape)) > 0)
    return fills.canonical_fill(function(*parts).to(result.dtype), _absorbs(function, operands))


def _absorbs(function: Any, operands: list[Any]) -> bool:
    """Tell whether a fill value of 0 is multiplied or divided, so that no derivative passes through it."""
    name = getattr(function, "__name__", "")
    scaled = operands if name in ("mul", "multiply") else operands[:1] if name in ("div", "divide", "truediv") else []
    return any(isinstance(getattr(part, "_fill", None), int) for part in scaled)


def _lined_up(operands: list[Any]) -> tuple[list[Any], Shape]:
    """Give the operands equally many dims, and structural dims. Return them and the result's structural shape."""
    hybrids = [part for part in operands if isinstance(part, HybridTensor)]
    first, arrays = hybrids[0], [part for part in operands if _is_array(part)]
    for part in arrays:
        if isinstance(part, HybridTensor) and type(part._structure) is not type(first._structure):
            raise InputError(
                "a sparse and a masked tensor cannot be combined; call .to_sparse() or .to_masked() on one"
            )
        if part.ndim or isinstance(part, HybridTensor):
            checks.same_device(first.device, part.device, "the operands")
    # Without fill values, tensors with equally many structural dims pair those, and their dense dims broadcast.
    paired = all(_is_bare(part) and len(part._structure.shape) == len(first._structure.shape) for part in hybrids)
    dense = max([part.dense_dim for part in hybrids]) if paired else min([part.dense_dim for part in hybrids])
    ndim = max([len(first._structure.shape) + dense] + [part.ndim for part in arrays])

    def widened(part: Any) -> Any:
        if not isinstance(part, HybridTensor):
            return part[(None,) * (ndim - part.ndim)] if isinstance(part, Tensor) and part.ndim else part
        tail = padded(part.denseshape, dense)
        shape = padded(part._structure.shape + tail, ndim)
        part = part if part.ndim == ndim else shapes.reshaped(part, shape, ndim - len(tail))
        return shapes.with_structural(part, ndim - dense)

    lined_up = [widened(part) for part in operands]
    return lined_up, common_shape(*[part.shape for part in lined_up if _is_array(part)], what="shapes")[: ndim - dense]


def _target(operands: list[Any], shape: Shape, additive: bool) -> tuple[Any, list[Any]]:
    """Return the result's entries, and the operands, expanded where the entries need that."""
    hybrids = [number for number, part in enumerate(operands) if isinstance(part, HybridTensor)]
    bare = [number for number in hybrids if _is_bare(operands[number])]
    deciding = bare or hybrids
    whole = [number for number in deciding if operands[number]._structure.shape == shape]
    # An operand without a fill value adds no entries by being broadcast, unless nothing else has the shape.
    for number in deciding:
        part = operands[number]
        if number in whole or (bare and whole):
            continue
        if not bare and whole and math.prod(part._structure.shape) ** 2 <= part._structure.rows[0] * math.prod(shape):
            operands[number] = part.to_dense()  # smaller than its repeated entries
        else:
            operands[number] = indexing.expanded(part, shape)
    deciding = [number for number in deciding if isinstance(operands[number], HybridTensor)]
    structures = [operands[number]._structure for number in deciding]
    structure = next(one for one in structures if one.shape == shape)
    for other in structures:
        if bare and not additive:
            structure = lookup.intersection(structure, other)
        elif other.shape == shape:
            structure = lookup.union(structure, other)
    return structure, operands


def on(operand: Any, structure: Any, zeroed: bool = True) -> Tensor:
    """Return what an operand holds at the entries of `structure`: where it has none, its fill value or 0.

    A masked operand keeps its padding, unless `zeroed`.
    """
    if isinstance(operand, Tensor):
        return operand if isinstance(structure, Mask) else fills.at_entries(operand, structure)
    own = operand._structure
    if own.shape == structure.shape and lookup.equal(structure, own):
        return operand._stored()
    if isinstance(own, Mask):
        return operand._entries() if zeroed else operand._stored()
    plan = lookup.plan_onto(f"{narrowed(own.shape, structure.shape)}->{letters(len(own.shape))}", structure, own)
    values = aggregate(plan, operand._values, None, "sum")
    if not isinstance(operand._fill, Tensor):
        return values
    return torch.where(spread(counts(plan) > 0, values.ndim), values, fills.at_entries(operand._fills(), structure))


def applied(function: Callable[..., Tensor], arguments: Sequence[Any], keywords: dict[str, Any], additive: bool) -> Any:
    """Like `combined`, for a call whose operands may be keywords."""
    if not keywords:
        return combined(function, *arguments, additive=additive)

    def call(*parts: Any) -> Tensor:
        return function(*parts[: len(arguments)], **dict(zip(keywords, parts[len(arguments) :], strict=True)))

    return combined(call, *arguments, *keywords.values(), additive=additive)
