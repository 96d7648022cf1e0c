"""Chooses and counts entries. The shape stays the same."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.broadcast import spread, trimmed
from pyhybrid._engine.remembering import derived
from pyhybrid._functions import fills, shapes
from pyhybrid._functions.broadcasting import values_on
from pyhybrid._functions.reductions import reduced
from pyhybrid._planning import keys
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime.modes import outside_modes, unwrapped
from pyhybrid._tensor.base import Hybrid, HybridTensor, as_plain
from pyhybrid._tensor.unsigned import take_rows
from pyhybrid.checks import InputError


class _Subset(NamedTuple):
    """Some of a pattern's entries, and which rows of the values they have."""

    pattern: Pattern
    rows: Tensor


def _subset(pattern: Pattern, flags: Tensor) -> _Subset:
    rows = unwrapped(flags).expand(pattern.rows).nonzero()[:, 0]
    return _Subset(Pattern.around(keys.reordered(pattern.narrow, rows), pattern.shape), rows)


def _on_subset[H: Hybrid](tensor: H, subset: _Subset) -> H:
    values = tensor._values
    if subset.pattern.rows == tensor._structure.rows:
        return tensor._like(tensor._structure, values)  # so it keeps its plans
    return tensor._like(subset.pattern, None if values is None else take_rows(values, subset.rows))


def kept[H: Hybrid](tensor: H, flags: Tensor) -> H:
    """Keep the entries whose flag is True. `flags` broadcasts to the rows of the values."""
    structure = tensor._structure
    if isinstance(structure, Mask):
        mask = Mask.of(structure.tensor & flags, "the condition")
        return tensor._like(lookup.recognised(mask, structure), tensor._values)
    return _on_subset(tensor, outside_modes(_subset, structure, flags))


def kept_by_position[H: Hybrid](tensor: H, flags: Callable[..., Tensor], *arguments: Hashable) -> H:
    """Like `kept`, for a pattern's or mask's `flags(structure, *arguments)`. Such calls share their plans."""
    structure = tensor._structure
    if isinstance(structure, Mask):
        return tensor._like(derived(_by_position, structure, flags, *arguments), tensor._values)
    return _on_subset(tensor, outside_modes(derived, _by_position, structure, flags, *arguments))


def _by_position(structure: Pattern | Mask, flags: Callable[..., Tensor], *arguments: Hashable) -> Any:
    found = flags(structure, *arguments)
    return Mask.around(structure.tensor & found) if isinstance(structure, Mask) else _subset(structure, found)


def presence[H: Hybrid](tensor: H) -> H:
    """Return True at each entry, without dense dims or a fill value."""
    true = torch.ones((), dtype=torch.bool, device=tensor.device)
    return tensor._unfilled()._like(tensor._structure, true.expand(tensor._structure.rows))


def _booleans(given: object, tensor: Hybrid, argument: str) -> Hybrid | Tensor:
    flags = given if isinstance(given, HybridTensor) else checks.tensor(given, argument)
    if not isinstance(given, HybridTensor | Tensor):
        flags = flags.to(tensor.device)
    if flags.dtype is not torch.bool:
        raise InputError(f"{argument} has dtype {flags.dtype}; pass booleans, True at the entries to keep")
    checks.same_device(tensor.device, flags.device, f"this tensor and {argument}")
    return flags


def _require_leading(shape: torch.Size, tensor: Hybrid, argument: str, alternative: str = "") -> None:
    """Check that a shape covers the structural dims, and broadcasts from the left."""
    fits = all(size in (1, full) for size, full in zip(shape, tensor.shape, strict=False))
    if not (fits and tensor._structural_dim <= len(shape) <= tensor.ndim):
        raise InputError(
            f"{argument} has shape {list(shape)}; it must have the first {tensor._structural_dim} or more sizes of "
            f"{list(tensor.shape)}, or 1 in place of any{alternative}"
        )


def filtered[H: Hybrid](tensor: H, condition: object) -> H:
    """Keep the entries where a condition holds. A dense dim along which it varies becomes structural."""
    flags = _booleans(condition, tensor, "condition")
    structure = tensor._structure
    if isinstance(flags, Tensor) and flags.shape == structure.rows:
        return kept(tensor, flags)
    one_each = "" if tensor._is_masked else f"; or else be a vector with a flag for each of {structure.rows[0]} entries"
    _require_leading(flags.shape, tensor, "condition", one_each)

    if isinstance(flags, HybridTensor) and (flags._is_masked or tensor._is_masked):
        flags = flags.to_dense()
    if isinstance(flags, HybridTensor):
        tensor = shapes.with_structural(tensor, flags.ndim)
        return kept(tensor, values_on(shapes.with_structural(flags, flags.ndim), tensor._structure))
    count = max(tensor._structural_dim, trimmed(flags).ndim)
    tensor = shapes.with_structural(tensor, count)
    flags = spread(trimmed(flags), count)
    return kept(tensor, flags if tensor._is_masked else fills.at_entries(flags, tensor._structure))


def without_zeros[H: Hybrid](tensor: H) -> H:
    """Drop the entries whose elements are all zero."""
    tensor._factors("drop_zeros")
    nonzero = tensor._stored() != 0
    if tensor.dense_dim:
        nonzero = nonzero.flatten(-tensor.dense_dim).any(-1)
    return kept(tensor, nonzero)


def without[H: Hybrid](tensor: H, other: Hybrid) -> H:
    """Drop the entries that another tensor has, whatever its values are."""
    present = presence(checks.instance(other, HybridTensor, "other"))
    _require_leading(present.shape, tensor, "the structure of other")
    if not present._is_masked and not tensor._is_masked:
        return filtered(tensor, ~present._filled_with(0))  # type: ignore[operator]
    return filtered(tensor, ~present.to_dense())


def with_mask[H: Hybrid](tensor: H, mask: object) -> H:
    """Return the tensor on exactly the entries that a mask names. New ones hold the fill value, or else 0."""
    if isinstance(mask, HybridTensor) and mask.dtype is not torch.bool:
        mask = presence(mask)
    flags = _booleans(mask, tensor, "mask")
    _require_leading(flags.shape, tensor, "mask")
    tensor = shapes.with_structural(tensor, flags.ndim)
    shape = tensor._structure.shape

    is_listed = isinstance(flags, HybridTensor) and not flags._is_masked and flags._nonzero_fill() is None
    if isinstance(flags, HybridTensor) and is_listed and flags.shape == shape and not tensor._is_masked:
        pattern = without_zeros(shapes.with_structural(flags, flags.ndim))._structure
    else:
        structure = Mask.of(as_plain(flags).expand(shape), "mask")
        if tensor._is_masked:
            return tensor._like(structure, tensor._entries())
        pattern = lookup.valid_entries(structure)
    return tensor._like(pattern, values_on(tensor, pattern))


def count(tensor: Hybrid, dims: tuple[int, ...]) -> Tensor:
    """Count the elements of the entries over `dims`. Those dims, and all dense ones, get the size 1."""
    structural = tensor._structural_dim
    entries = as_plain(reduced(presence(tensor), "sum", tuple([dim for dim in dims if dim < structural]), True))
    return spread(entries, tensor.ndim) * math.prod([tensor.shape[dim] for dim in dims if dim >= structural])
