"""Turns trailing structural dims into dense ones."""

import math

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.broadcast import spread
from pyhybrid._engine.remembering import derived
from pyhybrid._functions import fills, groups
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime import memory
from pyhybrid._tensor.base import Hybrid
from pyhybrid.checks import InputError


def densify[H: Hybrid](tensor: H, count: int, value: complex | None) -> H:
    """Make the last `count` structural dims dense. An entry is kept if any part of it was there."""
    known = tensor._structural_dim
    if checks.size(count, "count") > known:
        raise InputError(f"count is {count}, but there are only {known} sparse or masked dims")
    if value is not None and tensor._has_fill:
        raise InputError("the gaps of this tensor hold its fill value; leave out value")
    gaps = tensor._fills()
    if value is not None:
        gaps = torch.full_like(gaps, checks.storable(value, tensor.dtype, "value"))
    if not count:
        return tensor._like(tensor._structure, tensor._values)
    if tensor._is_masked:
        return tensor._like(*_of_mask(tensor, known - count, None if value is None else gaps))
    return tensor._like(*_of_pattern(tensor, known - count, gaps))


def has_whole_rows(mask: Mask, kept: int) -> bool:
    """Tell whether a mask is the same all along the dims after its first `kept`."""
    return derived(_has_whole_rows, mask, kept)


def _has_whole_rows(mask: Mask, kept: int) -> bool:
    return bool((spread(derived(_rows_of, mask, kept).tensor, len(mask.shape)) == mask.tensor).all())


def _rows_of(mask: Mask, kept: int) -> Mask:
    return Mask.around(mask.tensor.flatten(kept).any(-1))


def _leaders_of(pattern: Pattern, kept: int) -> Pattern:
    return Pattern(pattern.tensor[:kept].index_select(1, groups.runs_of(pattern, kept).starts), pattern.shape[:kept])


def _of_mask(tensor: Hybrid, kept: int, gaps: Tensor | None) -> tuple[Mask, Tensor]:
    source = tensor._structure
    if gaps is not None:
        return derived(_rows_of, source, kept), torch.where(spread(source.tensor, tensor.ndim), tensor._stored(), gaps)
    if not has_whole_rows(source, kept):
        raise InputError("the mask varies along the dims that would become dense; pass value= to fill those gaps")
    return derived(_rows_of, source, kept), tensor._stored()


def _of_pattern(tensor: Hybrid, kept: int, gaps: Tensor) -> tuple[Pattern, Tensor]:
    source = tensor._structure
    runs = groups.runs_of(source, kept)
    pattern = derived(_leaders_of, source, kept)
    shape = pattern.rows + tuple(tensor.shape[kept:])
    memory.require(math.prod(shape) * tensor.dtype.itemsize, tensor.device, "the values", "make fewer dims dense")
    background = fills.at_entries(gaps, pattern).expand(shape)
    return pattern, background.index_put((runs.owners, *source.tensor[kept:]), tensor._stored())
