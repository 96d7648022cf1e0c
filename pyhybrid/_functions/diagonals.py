"""Diagonals and triangles of matrices."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.broadcast import padded, spread
from pyhybrid._engine.remembering import derived
from pyhybrid._functions import elementwise, entries, fills, indexing, shapes
from pyhybrid._functions.elementwise import Rule
from pyhybrid._kernels.task import Shape
from pyhybrid._planning import keys
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime import memory
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid.checks import InputError


def length_of(shape: Shape, offset: int) -> int:
    """Return the length of a diagonal in the last two dims."""
    return max(min(shape[-2] + min(offset, 0), shape[-1] - max(offset, 0)), 0)


def coordinates_of(shape: Shape, offset: int, device: torch.device) -> Tensor:
    """Return the sorted coordinates of a diagonal in the last two dims, for each position of the other dims."""
    sizes = (*shape[:-2], length_of(shape, offset))
    memory.require(16 * len(shape) * math.prod(sizes), device, "the diagonal", "use a smaller shape")
    places = keys.decode(torch.arange(math.prod(sizes), device=device), sizes)
    return torch.cat([places[:-1], places[-1:] + max(-offset, 0), places[-1:] + max(offset, 0)])


def _offsets(structure: Pattern | Mask) -> Tensor:
    """Return the diagonal of the last two dims on which each row of the values lies."""
    if isinstance(structure, Pattern):
        return structure.tensor[-1] - structure.tensor[-2]
    rows, columns = [torch.arange(size, device=structure.device) for size in structure.shape[-2:]]
    return columns - rows[:, None]


def _compared(structure: Pattern | Mask, comparison: Callable[[Tensor, int], Tensor], offset: int) -> Tensor:
    return comparison(_offsets(structure), offset)


def _whole_diagonal(pattern: Pattern, offset: int) -> Pattern:
    return Pattern(coordinates_of(pattern.shape, offset, pattern.device), pattern.shape)


def diagonal(input: Hybrid, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """Return a diagonal as the last dim. Over a sparse dim, the result is plain."""
    offset = checks.integer(offset, "offset")
    dims = checks.dims((dim1, dim2), input.ndim, "(dim1, dim2)")
    if min(dims) >= input._structural_dim:
        return fills.mapped(input, lambda values: values.diagonal(offset, dims[0] - input.ndim, dims[1] - input.ndim))
    tensor = shapes.with_structural(input, max(dims) + 1)
    length = length_of((input.shape[dims[0]], input.shape[dims[1]]), offset)
    for dim, start in zip(dims, (max(-offset, 0), max(offset, 0)), strict=True):
        tensor = indexing.along(tensor, dim, slice(start, start + length))
    found = tensor._diagonal(*tensor._diagonal_labels(sorted(dims)))
    return shapes.movedim(found, min(dims), -1) if found._is_masked else found.to_dense().movedim(min(dims), -1)


def triu(input: Hybrid, diagonal: int = 0) -> Any:
    """Zero what lies below a diagonal of the last two dims. A sparse tensor drops those entries."""
    return _triangle(input, torch.triu, torch.ge, checks.integer(diagonal, "diagonal"))


def tril(input: Hybrid, diagonal: int = 0) -> Any:
    """Zero what lies above a diagonal of the last two dims. A sparse tensor drops those entries."""
    return _triangle(input, torch.tril, torch.le, checks.integer(diagonal, "diagonal"))


def _triangle(
    tensor: Hybrid, plain: Callable[[Tensor, int], Tensor], is_inside: Callable[[Tensor, int], Tensor], offset: int
) -> Hybrid | Tensor:
    name = plain.__name__
    _require_matrices(tensor, name)
    if tensor._is_masked:
        return tensor._like(tensor._structure, plain(tensor._stored(), offset))
    if tensor.dense_dim >= 2:
        return fills.mapped(tensor, lambda values: plain(values, offset), linear=True)
    if tensor._nonzero_fill() is not None:
        return plain(fills.written_out(tensor, name), offset)
    tensor = shapes.with_structural(tensor, tensor.ndim)
    return entries.kept_by_position(tensor, _compared, is_inside, offset)


def _require_matrices(tensor: Hybrid, name: str) -> None:
    if tensor.ndim < 2:
        raise InputError(f"{name} needs at least 2 dims, and the shape is {list(tensor.shape)}")


def _matrices[H: Hybrid](tensor: H, name: str) -> H:
    """Return a tensor whose last two structural dims are those of its matrices."""
    _require_matrices(tensor, name)
    return shapes.with_structural(tensor, 2)


def remove_diagonal[H: Hybrid](tensor: H, offset: int) -> H:
    """Drop the entries on a diagonal of the last two structural dims."""
    offset = checks.integer(offset, "offset")
    tensor = _matrices(tensor, "remove_diagonal")
    return entries.kept_by_position(tensor, _compared, torch.ne, offset)


def set_diagonal[H: Hybrid](tensor: H, values: object, offset: int) -> H:
    """Replace a diagonal of the last two structural dims."""
    offset = checks.integer(offset, "offset")
    tensor = _matrices(tensor, "set_diagonal")
    source = tensor._structure
    sizes = (*source.shape[:-2], length_of(source.shape, offset))
    new = _diagonal_values(values, tensor, sizes + tuple(tensor.denseshape))
    valid = _validity(values, new, len(sizes))

    if isinstance(source, Mask):
        dims = len(sizes) - 1, len(sizes)
        flags = source.tensor.new_ones(sizes) if valid is None else valid
        mask = Mask.of(source.tensor.diagonal_scatter(flags, offset, *dims), "the mask")
        stored = tensor._stored().diagonal_scatter(new.movedim(dims[0], -1), offset, *dims)
        return tensor._like(lookup.recognised(mask, source), stored)

    bare = tensor._unfilled()
    added = bare._like(derived(_whole_diagonal, source, offset), new.flatten(0, len(sizes) - 1))
    if valid is not None:
        added = entries.kept(added, valid.flatten())
    both = elementwise.combined(torch.add, remove_diagonal(bare, offset), added, rule=Rule.UNION)
    return tensor._like(lookup.recognised(both._structure, source), both._values)


def _diagonal_values(given: object, tensor: Hybrid, shape: Shape) -> Tensor:
    if isinstance(given, int | float | complex):
        number = checks.storable(given, tensor.dtype, "values")
        return torch.full((), number, dtype=tensor.dtype, device=tensor.device).expand(shape)
    values = given.to_dense() if isinstance(given, HybridTensor) else checks.tensor(given, "values")
    if not torch.can_cast(values.dtype, tensor.dtype):
        raise InputError(f"values has dtype {values.dtype}, which {tensor.dtype} cannot hold; convert the tensor first")
    sizes = padded(values.shape, len(shape))
    if len(sizes) > len(shape) or any(size not in (1, full) for size, full in zip(sizes, shape, strict=True)):
        raise InputError(f"values has shape {list(values.shape)}; it must broadcast to the diagonal's, {list(shape)}")
    return values.to(tensor.device, tensor.dtype).expand(shape)


def _validity(given: object, values: Tensor, count: int) -> Tensor | None:
    """Return which entries of a diagonal with `count` structural dims are given, unless all are."""
    if not isinstance(given, HybridTensor) or given._has_fill:
        return None
    if given.dense_dim < values.ndim - count:
        raise InputError(f"values may lack whole entries only, so it needs {values.ndim - count} dense dims")
    present = spread(entries.presence(given).to_dense(), given.ndim - (values.ndim - count))
    return present.expand(values.shape[:count])
