"""Cutting, repeating and reversing dims."""

import functools
import itertools
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.remembering import built, derived
from pyhybrid._functions import indexing, shapes
from pyhybrid._planning import keys, selection
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime.modes import outside_modes
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid._tensor.unsigned import take_rows
from pyhybrid.checks import InputError


def narrow[H: Hybrid](input: H, dim: int, start: int, length: int) -> H:
    """Take `length` positions of a dim, from `start` on."""
    size = input.size(dim)
    start = checks.integer(start, "start")
    length = checks.size(length, "length")
    first = start + size if start < 0 else start
    if first < 0 or first + length > size:
        raise InputError(f"start is {start} and length is {length}, which do not fit dim {dim}, of size {size}")
    return indexing.along(input, dim, slice(first, first + length))


def chunk[H: Hybrid](input: H, chunks: int, dim: int = 0) -> tuple[H, ...]:
    """Cut a dim into at most `chunks` parts, of which only the last may be smaller."""
    if checks.integer(chunks, "chunks") < 1:
        raise InputError(f"chunks is {chunks}; it must be at least 1")
    size = input.size(dim)
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


def split[H: Hybrid](tensor: H, split_size: int | Sequence[int], dim: int = 0) -> tuple[H, ...]:
    """Cut a dim into parts of one size, or of the listed sizes. Their gradients are gathered in one pass."""
    dim = checks.dim(dim, tensor.ndim, "dim")
    sizes = _sections(split_size, tensor.shape[dim])
    source = tensor._structure
    structures: Sequence[Pattern | Mask]
    values: Sequence[Tensor | None]
    if dim >= len(source.shape):
        structures = [source] * len(sizes)
        values = tensor._stored().split(sizes, dim - tensor.ndim)
    elif isinstance(source, Mask):
        structures = built(lambda: [Mask.around(mask) for mask in source.tensor.split(sizes, dim)])
        values = tensor._stored().split(sizes, dim)
    else:
        structures, order = outside_modes(_split_pattern, source, sizes, dim)
        counts = [structure.rows[0] for structure in structures]
        values = [None] * len(sizes) if tensor._values is None else take_rows(tensor._values, order).split(counts)

    starts = itertools.accumulate(sizes, initial=0)
    return tuple(
        [
            tensor._moved(structure, part, functools.partial(_narrowed, dim=dim, start=start, length=size))
            for structure, part, start, size in zip(structures, values, starts, sizes, strict=False)
        ]
    )


def _sections(given: int | Sequence[int], size: int) -> list[int]:
    if isinstance(given, Sequence):
        sizes = list(checks.sizes(given, "split_size"))
        if not sizes or sum(sizes) != size:
            raise InputError(f"split_size is {sizes}; the sizes must add up to that of the dim, {size}")
        return sizes
    step = checks.size(given, "split_size")
    if not size:
        return [0]
    if not step:
        raise InputError(f"split_size is 0, but the dim has size {size}")
    return [min(step, size - start) for start in range(0, size, step)]


def _split_pattern(pattern: Pattern, sizes: list[int], dim: int) -> tuple[list[Pattern], Tensor]:
    """Return the parts, and the order of the entries in them."""
    lengths = pattern.tensor.new_tensor(sizes)
    ends = lengths.cumsum(0)
    owners = torch.bucketize(pattern.tensor[dim], ends, right=True)
    order = keys.order([owners], [len(sizes)])
    coordinates = pattern.tensor.clone()
    coordinates[dim] -= (ends - lengths)[owners]
    pieces = coordinates.index_select(1, order).split(owners.bincount(minlength=len(sizes)).tolist(), 1)
    parts = [
        Pattern(piece.contiguous(), (*pattern.shape[:dim], size, *pattern.shape[dim + 1 :]))
        for piece, size in zip(pieces, sizes, strict=True)
    ]
    return parts, order


def _narrowed(array: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Narrow an array that may broadcast along the dim."""
    return array if array.shape[dim] == 1 else array.narrow(dim, start, length)


def expand[H: Hybrid](input: H, size: Sequence[int]) -> H:
    """Repeat the entries along dims of size 1, and along new dims in front. A size of -1 stays as it is."""
    wanted = [checks.integer(length, "a size") for length in size]
    added = len(wanted) - input.ndim
    if added < 0:
        raise InputError(f"the shape {list(input.shape)} cannot be expanded to {wanted}, which has fewer dims")
    shape = [input.shape[dim - added] if length == -1 and dim >= added else length for dim, length in enumerate(wanted)]
    for _ in range(added):
        input = shapes.unsqueeze(input, 0)
    return indexing.expanded(input, checks.sizes(shape, "size"))


def flip[H: Hybrid](input: H, dims: int | Sequence[int]) -> H:
    """Reverse some dims."""
    chosen = checks.dims(dims, input.ndim, "dims")
    source = input._structure
    structural = tuple(sorted([dim for dim in chosen if dim < len(source.shape)]))
    dense = [dim - input.ndim for dim in chosen if dim not in structural]
    structure = source
    values = input._stored().flip(dense) if dense else input._values
    if structural and isinstance(source, Mask):
        structure = derived(_flipped_mask, source, structural)
        values = input._stored().flip(chosen)
    elif structural:
        structure, order = outside_modes(derived, _flipped, source, structural)
        values = None if values is None else take_rows(values, order)
    return input._moved(structure, values, lambda array: array.flip(chosen))


def _flipped_mask(mask: Mask, dims: tuple[int, ...]) -> Mask:
    return Mask.around(mask.tensor.flip(dims))


def _flipped(pattern: Pattern, dims: tuple[int, ...]) -> tuple[Pattern, Tensor | selection.Spans]:
    """Return the reversed pattern, and the order of the entries in it."""
    if dims == (0,) and pattern.has_pointers:
        return selection.taken(pattern, dims, [torch.arange(pattern.shape[0] - 1, -1, -1, device=pattern.device)], 0)
    columns = [pattern.shape[dim] - 1 - column if dim in dims else column for dim, column in enumerate(pattern.tensor)]
    # Entries that agree up to the last reversed dim are in order already.
    count = dims[-1] + 1
    order = keys.order(columns[:count], pattern.shape[:count])
    return Pattern(keys.reordered(columns, order), pattern.shape), order


def getitem[H: Hybrid](tensor: H, key: object) -> H:
    """Return `tensor[key]`. A slice with a negative step is one with a positive step, of the reversed dim."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(_runs_backward(item) for item in items):
        return indexing.getitem(tensor, key)
    widths = [_width(item) for item in items]
    dims = []
    for place, item in enumerate(items):
        if _runs_backward(item):
            follows_ellipsis = any(earlier is ... for earlier in items[:place])
            dims.append(tensor.ndim - sum(widths[place:]) if follows_ellipsis else sum(widths[:place]))
            start, stop = [None if end is None else -1 - end for end in (item.start, item.stop)]
            items[place] = slice(start, stop, -item.step)
    # An index that names too many dims gets its error from the call below.
    return indexing.getitem(flip(tensor, dims) if sum(widths) <= tensor.ndim else tensor, tuple(items))


def _runs_backward(item: object) -> TypeGuard[slice]:
    return isinstance(item, slice) and isinstance(item.step, (int, np.integer, Tensor)) and bool(item.step < 0)


def _width(item: object) -> int:
    """Return how many dims an item of an index names."""
    if item is None or item is ...:
        return 0
    if isinstance(item, int | slice):
        return 1
    index = item if isinstance(item, HybridTensor) else checks.tensor(item, "the index")
    return index.ndim if index.dtype in (torch.bool, torch.uint8) else 1
