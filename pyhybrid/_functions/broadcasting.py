"""Lines up the operands of an elementwise function, and reads each at the entries of the result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, counts
from pyhybrid._engine.broadcast import common_shape, padded, spread
from pyhybrid._functions import fills, shapes
from pyhybrid._planning.equations import letters, narrowed
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._tensor.base import Hybrid, HybridTensor

Shape = tuple[int, ...]
#: An argument of an elementwise function. What is no tensor or array, such as a number or an option, passes through.
Operand = object


def checked(operands: Sequence[Operand]) -> list[Operand]:
    """Return the operands with each array as a plain, strided tensor."""
    return [checks.tensor(part, "an operand") if isinstance(part, Tensor | np.ndarray) else part for part in operands]


def hybrids_among(operands: Sequence[Operand]) -> list[Hybrid]:
    """Return the sparse and masked operands."""
    return [part for part in operands if isinstance(part, HybridTensor)]


def lined_up(operands: Sequence[Operand]) -> tuple[list[Operand], Shape]:
    """Give the operands equally many dims, and structural dims. Return them and the result's structural shape."""
    hybrids = hybrids_among(operands)
    first = hybrids[0]
    arrays = [part for part in operands if isinstance(part, HybridTensor) or (isinstance(part, Tensor) and part.ndim)]
    for part in arrays:
        checks.same_device(first.device, part.device, "the operands")

    # Without fill values, tensors with equally many structural dims pair those, and their dense dims broadcast.
    structural = first._structural_dim
    if all(not part._has_fill and part._structural_dim == structural for part in hybrids):
        dense = max([part.dense_dim for part in hybrids])
    else:
        dense = min([part.dense_dim for part in hybrids])
    ndim = max([structural + dense] + [part.ndim for part in arrays])

    widened = [_widened(part, ndim, dense) for part in operands]
    whole = common_shape(*[part.shape for part in widened if isinstance(part, HybridTensor | Tensor)], what="shapes")
    return widened, whole[: ndim - dense]


def _widened(operand: Operand, ndim: int, dense: int) -> Operand:
    """Give an operand `ndim` dims, of which the last `dense` are dense."""
    if isinstance(operand, Tensor) and operand.ndim:
        return operand[(None,) * (ndim - operand.ndim)]
    if not isinstance(operand, HybridTensor):
        return operand
    if operand.ndim != ndim:
        tail = padded(operand.denseshape, dense)
        operand = shapes.reshaped(operand, padded(operand._structure.shape + tail, ndim), ndim - len(tail))
    return shapes.with_structural(operand, ndim - dense)


def values_on(operand: Operand, structure: Pattern | Mask, zeroed: bool = True) -> Any:
    """Return what a lined-up operand holds at the entries of `structure`: where it has none, its fill value or 0.

    A masked operand keeps its padding, unless `zeroed`.
    """
    if isinstance(operand, Tensor) and operand.ndim and isinstance(structure, Pattern):
        return fills.at_entries(operand, structure)
    if not isinstance(operand, HybridTensor):
        return operand
    own = operand._structure
    if own.shape == structure.shape and lookup.equal(structure, own):
        return operand._stored()
    if isinstance(structure, Mask):
        return operand._entries() if zeroed else operand._stored()

    plan = lookup.plan_onto(f"{narrowed(own.shape, structure.shape)}->{letters(len(own.shape))}", structure, own)
    values = aggregate(plan, operand._values)
    if not operand._has_fill_tensor:
        return values
    return torch.where(spread(counts(plan) > 0, values.ndim), values, fills.at_entries(operand._fills(), structure))
