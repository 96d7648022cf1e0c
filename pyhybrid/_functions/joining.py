"""Stacking and concatenation."""

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.broadcast import common_shape, padded, spread, trimmed
from pyhybrid._engine.remembering import built, cached_on
from pyhybrid._functions import fills, shapes
from pyhybrid._functions.broadcasting import values_on
from pyhybrid._kernels.task import Shape
from pyhybrid._kernels.torch.index import pointers_of
from pyhybrid._planning import compact, keys
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import is_watched, outside_modes, tracing
from pyhybrid._tensor import metadata
from pyhybrid._tensor.base import Hybrid, HybridTensor, leading
from pyhybrid._tensor.metadata import Members
from pyhybrid._tensor.unsigned import take_rows
from pyhybrid.checks import InputError


def stack[H: Hybrid](tensors: Sequence[H], dim: int = 0) -> H:
    """Join tensors of one shape along a new dim, which is structural unless it comes after a dense one."""
    parts = _checked(tensors)
    position = checks.dim(dim, parts[0].ndim + 1, "dim")
    _require_shapes(parts, None)
    if position > parts[0]._structural_dim:
        parts = [shapes.unsqueeze(part, position) for part in parts]
        return _joined(_with_own_masks(parts, position), position, False)
    return _joined(parts, position, True)


def cat[H: Hybrid](tensors: Sequence[H], dim: int = 0) -> H:
    """Join tensors along a dim. Along a dense dim, sparse tensors give the union of their entries."""
    parts = _checked(tensors)
    position = checks.dim(dim, parts[0].ndim, "dim")
    _require_shapes(parts, position)
    return _joined(_with_own_masks(parts, position), position, False)


def _with_own_masks[H: Hybrid](parts: list[H], dim: int) -> list[H]:
    """Make `dim` masked if the parts' masks differ, so that what is unknown in one of them stays so."""
    first = parts[0]
    if not first._is_masked or dim < first._structural_dim:
        return parts
    if all(lookup.equal(first._structure, part._structure) for part in parts):
        return parts
    return [shapes.with_structural(part, dim + 1) for part in parts]


def catvalue[H: Hybrid](tensors: Sequence[H]) -> H:
    """Join along the last dense dim, and broadcast the dense dims before it."""
    dense = [part.denseshape for part in tensors]
    if not all(dense):
        raise InputError(
            f"catvalue joins the last dense axis, but the dense shapes are {[list(shape) for shape in dense]}; "
            "give scalar values an axis with .unsqueeze(-1)"
        )
    if all(shape[:-1] == dense[0][:-1] for shape in dense):
        return _joined(_checked(tensors), tensors[0].ndim - 1, False)
    common = common_shape(*[shape[:-1] for shape in dense])
    parts = []
    for part in _checked(tensors):
        structural = part._structure.shape
        part = shapes.reshaped(part, structural + padded(part.denseshape, len(common) + 1), len(structural))
        values = part._stored().expand(*part._structure.rows, *common, -1)
        parts.append(part._moved(part._structure, values, lambda array: array))
    return _joined(parts, parts[0].ndim - 1, False)


def _checked[H: Hybrid](tensors: Sequence[H]) -> list[H]:
    first = next(part for part in tensors if isinstance(part, HybridTensor))
    for part in tensors:
        if not isinstance(part, HybridTensor) or part._is_masked != first._is_masked:
            raise InputError(
                f"a {type(first).__name__} cannot be joined with a {type(part).__name__}; convert one with "
                ".to_sparse(), .to_masked(), SparseTensor.from_dense or MaskedTensor"
            )
        checks.same_device(first.device, part.device, "the tensors")
        if part._has_fill != first._has_fill:
            raise InputError(
                "only some of the tensors have a fill value; "
                "if the absent entries of the others are zeros, call .with_fill(0) on them"
            )
    count = max([part._structural_dim for part in tensors])
    return [shapes.with_structural(part, min(count, part.ndim)) for part in tensors]


def _require_shapes[H: Hybrid](parts: list[H], dim: int | None) -> None:
    shapes = [[size for place, size in enumerate(part.shape) if place != dim] for part in parts]
    for part, shape in zip(parts, shapes, strict=True):
        if shape != shapes[0] or part.ndim != parts[0].ndim:
            rule = "they must be equal" if dim is None else f"they may differ in dim {dim} only"
            raise InputError(f"the tensors have shapes {list(parts[0].shape)} and {list(part.shape)}; {rule}")


def _joined[H: Hybrid](parts: list[H], dim: int, new: bool) -> H:
    """Join along the dim `dim`, or along a `new` structural one in its place."""
    first = parts[0]
    if not new and dim >= first._structural_dim:
        contents = _along_dense_dim(parts, dim)
    elif first._is_masked:
        contents = _along_masked_dim(parts, dim, new)
    else:
        contents = _along_sparse_dim(parts, dim, new)
    result = leading(parts)._like(*contents)

    def side_by_side(arrays: list[Tensor]) -> Tensor:
        """Join arrays that broadcast over the parts."""
        arrays = [spread(array, first.ndim) for array in arrays]
        if new:
            arrays = [array.unsqueeze(dim) for array in arrays]
        common = list(common_shape(*[array.shape[:dim] + (1,) + array.shape[dim + 1 :] for array in arrays]))
        sizes = [[*common[:dim], 1 if new else part.shape[dim], *common[dim + 1 :]] for part in parts]
        common[dim] = result.shape[dim]
        fills.require_small(common, result._values, *arrays)
        return trimmed(torch.cat([array.expand(size) for array, size in zip(arrays, sizes, strict=True)], dim))

    if any(part._has_fill_tensor for part in parts):
        given = [trimmed(part._fills()).to(result.dtype) for part in parts]
        constant = not any(fill.ndim or fill.requires_grad or fill != given[0] for fill in given)
        result._fill = given[0] if constant else side_by_side(given)
    return _with_members(result, parts, side_by_side)


_Contents = tuple[Pattern | Mask, Tensor | None]


def _along_dense_dim[H: Hybrid](parts: list[H], dim: int) -> _Contents:
    structure = parts[0]._structure
    for part in parts[1:]:
        structure = lookup.union(structure, part._structure)
    return structure, torch.cat([values_on(part, structure) for part in parts], dim - parts[0].ndim)


def _along_masked_dim[H: Hybrid](parts: list[H], dim: int, new: bool) -> _Contents:
    def join(tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors, dim) if new else torch.cat(tensors, dim)

    mask = built(lambda: Mask.around(join([part._structure.tensor for part in parts])))
    return mask, join([part._stored() for part in parts])


def _along_sparse_dim[H: Hybrid](parts: list[H], dim: int, new: bool) -> _Contents:
    sources = [part._structure for part in parts]
    if all(source is sources[0] for source in sources):
        key = ("joined", len(parts), dim, new)
        pattern, order = cached_on(key, sources[:1], lambda: _entries(sources, dim, new))
    else:
        pattern, order = built(lambda: _entries(sources, dim, new))
    if all(part._values is None for part in parts):
        return pattern, None
    values = _rows_end_to_end([part._stored() for part in parts])
    return pattern, values if order is None else take_rows(values, order)


def _rows_end_to_end(parts: list[Tensor]) -> Tensor:
    """Join values along their rows: in the library's own memory, which is faster to fill, if autograd allows."""
    first = parts[0]
    if any(is_watched(part) or part.dtype is not first.dtype or type(part) is not Tensor for part in parts):
        return torch.cat(parts)
    shape = (sum([part.shape[0] for part in parts]), *first.shape[1:])
    return torch.cat(parts, out=memory.empty(shape, first.dtype, first.device))


def _with_members[H: Hybrid](result: H, parts: list[H], side_by_side: Callable[[list[Tensor]], Tensor]) -> H:
    """Let the result remember which part each position came from, if their classes or metadata differ."""
    if all(type(part) is type(parts[0]) and not (part._attrs or part._members or part._attributes()) for part in parts):
        return result
    table: list[metadata.Member] = []
    starts = []
    for part in parts:
        starts.append(len(table))
        table += part._member_table()
    if metadata.alike(table):
        result._members = None
        return result

    ids = []
    for part, start in zip(parts, starts, strict=True):
        ids.append(torch.tensor(start, device="cpu") if part._members is None else part._members.ids + start)
    result._attrs = None
    return result._among(Members(side_by_side(ids), tuple(table)))


def _entries(patterns: list[Pattern], dim: int, new: bool) -> tuple[Pattern, Tensor | None]:
    """Return the joined pattern, and the order of the parts' entries in it, unless they keep theirs."""
    shape = patterns[0].shape
    sizes = [1 if new else pattern.shape[dim] for pattern in patterns]
    shape = (*shape[:dim], checks.size(sum(sizes), "the joined size"), *shape[dim + (not new) :])
    entries, device = sum([part.rows[0] for part in patterns]), patterns[0].device
    if not (dim or tracing()) and compact.suits(entries, device):
        if new:
            pointers = torch.tensor([0, *itertools.accumulate(part.rows[0] for part in patterns)], device=device)
            return _end_to_end([part.narrow for part in patterns], shape, pointers), None
        if all(part.has_pointers for part in patterns):
            lengths = torch.cat([cast(Tensor, part.pointers()).diff() for part in patterns])
            return _end_to_end([part.later_dims for part in patterns], shape, pointers_of(lengths)), None
    coordinates = memory.empty((len(shape), entries), torch.int64, device)
    start = offset = 0
    for pattern, size in zip(patterns, sizes, strict=True):
        target = coordinates[:, start : start + pattern.rows[0]]
        if new:
            target[:dim] = pattern.tensor[:dim]
            target[dim] = offset
            target[dim + 1 :] = pattern.tensor[dim:]
        else:
            target.copy_(pattern.tensor)[dim] += offset
        start += pattern.rows[0]
        offset += size
    if not dim:
        return Pattern(coordinates, shape), None
    order = outside_modes(keys.order, coordinates[:dim].unbind(), shape[:dim])
    return Pattern(outside_modes(keys.reordered, coordinates.unbind(), order), shape), order


def _end_to_end(later_dims: list[Tensor], shape: Shape, pointers: Tensor) -> Pattern:
    """Join patterns along a compressed first dim, which leaves their other coordinates as they are."""
    size = (len(shape) - 1, sum([part.shape[1] for part in later_dims]))
    joined = memory.empty(size, torch.int32 if compact.fits(shape) else torch.int64, pointers.device)
    return Pattern.around(torch.cat(later_dims, 1, out=joined), shape, pointers)
