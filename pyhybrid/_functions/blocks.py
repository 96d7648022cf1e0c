"""Matrices that are made of blocks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.broadcast import padded
from pyhybrid._engine.remembering import built
from pyhybrid._functions import joining, shapes
from pyhybrid._functions.broadcasting import hybrids_among
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._tensor.base import CLASSES, Hybrid, HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.contraction import multiply


def block_diag(*tensors: Hybrid | Tensor) -> Hybrid:
    """Place matrices along the diagonal. Dense dims after the first two are those of each entry."""
    first = hybrids_among(tensors)[0]
    blocks = [_matrix(_as_kind_of(first, tensor)) for tensor in tensors]
    width = checks.size(sum([block.shape[1] for block in blocks]), "the joined size")
    bands = []
    start = 0
    for block in blocks:
        bands.append(_band(block, start, width))
        start += block.shape[1]
    return joining.cat(bands)


def _as_kind_of(model: Hybrid, operand: object) -> Hybrid:
    """Make each element of a plain operand an entry. Refuse a fill value that is not 0."""
    if isinstance(operand, HybridTensor):
        operand._factors("a block matrix")
        return operand._filled_with(0) if operand._has_fill else operand
    values = checks.tensor(operand, "an operand")
    if model._is_masked:
        return CLASSES[Mask](values)
    single = CLASSES[Pattern](values.new_zeros((0, 1), dtype=torch.int64), values[None], values.shape)
    return shapes.with_structural(single, values.ndim)._filled_with(0 if model._has_fill else None)


def _matrix[H: Hybrid](tensor: H) -> H:
    if tensor._structural_dim > 2:
        raise InputError(f"block_diag takes at most 2 sparse or masked dims, and got {tensor._structural_dim}")
    if tensor.ndim < 2:
        tensor = shapes.reshape(tensor, padded(tensor.shape, 2))
    return shapes.with_structural(tensor, 2)


def _band[H: Hybrid](block: H, start: int, width: int) -> H:
    """Widen a block with zeros, so that it begins at the column `start`."""
    source = block._structure
    if isinstance(source, Mask):
        margins = (start, width - start - source.shape[1])
        mask = built(lambda: Mask.around(F.pad(source.tensor, margins, value=True)))
        return block._like(mask, F.pad(block._stored(), (0, 0) * block.dense_dim + margins))

    def shifted() -> Pattern:
        rows, columns = source.tensor
        return Pattern(torch.stack([rows, columns + start]), (source.shape[0], width))

    return block._like(built(shifted), block._values)


def kron(input: Hybrid | Tensor, other: Hybrid | Tensor) -> Any:
    """Return the Kronecker product, which has an entry for each pair of entries."""
    first = hybrids_among([input, other])[0]
    operands = [_as_kind_of(first, operand) for operand in (input, other)]
    ndim = max([operand.ndim for operand in operands])
    a, b = [shapes.with_structural(shapes.reshape(part, padded(part.shape, ndim)), ndim) for part in operands]
    if a._is_masked != b._is_masked:
        raise InputError("kron takes tensors of one kind; convert one with .to_sparse(), .to_masked() or .to_dense()")

    outer = letters(ndim)
    inner = letters(ndim, ndim)
    interleaved = "".join([left + right for left, right in zip(outer, inner, strict=True)])
    product = multiply(f"{outer},{inner}->{interleaved}", (a, b), ("", "input", "other"))
    shape = [left * right for left, right in zip(a.shape, b.shape, strict=True)]
    return shapes.reshape(product, shape).to(torch.promote_types(a.dtype, b.dtype))
