"""Hands the entries of sparse and masked tensors to torch's own functions."""

from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.broadcast import spread
from pyhybrid._functions import densifying, elementwise, groups, shapes
from pyhybrid._functions.broadcasting import hybrids_among, lined_up, values_on
from pyhybrid._planning.structures import Mask
from pyhybrid._tensor.base import Hybrid, HybridTensor, as_plain, leading

AnyTensor = Hybrid | Tensor


def operand(value: object, argument: str) -> AnyTensor:
    """Check that an argument is a tensor of some kind."""
    return value if isinstance(value, HybridTensor) else checks.tensor(value, argument)


def has_gaps(tensor: object) -> TypeGuard[Hybrid]:
    """Tell whether a tensor's missing entries are to be skipped: it is masked, or sparse without a fill value."""
    return isinstance(tensor, HybridTensor) and not tensor._has_fill


def moved_last(tensor: AnyTensor, dim: int) -> AnyTensor:
    """Make `dim` the last dim."""
    return tensor.movedim(dim, -1) if isinstance(tensor, Tensor) else shapes.movedim(tensor, dim, -1)


def as_whole_rows(tensor: Hybrid, dim: int) -> Hybrid | None:
    """Make `dim` the last dim and a dense one, or return None if there may be gaps along it.

    A transpose leaves a dense dim masked, although the mask does not vary along it.
    """
    if dim >= tensor._structural_dim:
        return shapes.movedim(tensor, dim, -1)
    if not tensor._is_masked or not tensor.shape[dim]:
        return None
    moved = groups.moved_last(tensor, dim)
    last = tensor._structural_dim - 1
    if not densifying.has_whole_rows(moved._structure, last):
        return None
    return shapes.movedim(densifying.densify(moved, 1, None), last, -1)


def on_shared_entries(function: Callable[..., Tensor], given: Sequence[AnyTensor]) -> Hybrid:
    """Call `function` on the entries that all operands with gaps have. Those must agree in their leading sizes.

    Unlike an elementwise function it may reduce dense dims, and check the range of its inputs: padding is 0.
    """
    if any(part._is_masked for part in hybrids_among(given)):
        given = [part if has_gaps(part) else as_plain(part) for part in given]
        elementwise.require_one_kind(given)
    operands, _ = lined_up(given)
    deciding = [part for part in operands if has_gaps(part)]
    structure = deciding[0]._structure
    for other in deciding[1:]:
        structure = lookup.intersection(structure, other._structure)

    parts = [values_on(part, structure, zeroed=False) for part in operands]
    if isinstance(structure, Mask):
        valid = spread(structure.tensor, deciding[0].ndim)
        parts = [torch.where(valid, part, 0) for part in parts]
    else:
        parts = [part.expand(*structure.rows, *part.shape[1:]) if part.ndim else part for part in parts]
    return leading(deciding)._like(structure, function(*parts))
