"""Indexing with torch's rules: integers, slices and None come first, and then the index tensors together."""

import functools
import itertools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.broadcast import trimmed
from pyhybrid._engine.remembering import built
from pyhybrid._functions import shapes
from pyhybrid._planning import selection
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime.modes import outside_modes, tracing, unwrapped
from pyhybrid._tensor.base import Hybrid, HybridTensor, as_plain
from pyhybrid._tensor.unsigned import take_rows
from pyhybrid.checks import IndexingError, InputError

_ALL = slice(None)


def getitem[H: Hybrid](tensor: H, key: Any) -> H:
    """Return `tensor[key]`."""
    shape = tensor.shape
    items = [_item(item, tensor.device) for item in (key if isinstance(key, tuple) else (key,))]
    named = sum([_width(item) for item in items])
    dots = [place for place, item in enumerate(items) if isinstance(item, EllipsisType)]
    if named > len(shape) or len(dots) > 1:
        raise IndexingError(f"the index names {named} dims and has {len(dots)} '...', for the shape {list(shape)}")
    for place in dots:
        items[place : place + 1] = [_ALL] * (len(shape) - named)

    basic: list[int | slice] = []
    inserted: list[int] = []
    tensors: dict[int, Tensor] = {}
    place = 0  # among the dims that are left once the integers, slices and None are applied
    for item in items:
        dim = len(basic)
        if isinstance(item, int):
            basic.append(_checked_position(item, shape[dim], dim))
        elif isinstance(item, slice):
            basic.append(_checked_slice(item, shape[dim]))
            place += 1
        elif item is None:
            inserted.append(place)
            place += 1
        else:
            for index in _index_tensors(item, shape, dim):
                tensors[place] = index
                basic.append(_ALL)
                place += 1

    if _narrows(basic) or not (inserted or tensors):
        tensor = _sliced(tensor, basic)
    for place in inserted:
        tensor = shapes.unsqueeze(tensor, place)
    return _taken(tensor, tensors) if tensors else tensor


def _narrows(items: Sequence[int | slice]) -> bool:
    return not all(isinstance(item, slice) and item == _ALL for item in items)


def _item(item: Any, device: torch.device) -> Any:
    # `type(item)` would fix an integer that a compiled graph keeps dynamic.
    if isinstance(item, (int, slice)) and not isinstance(item, bool):
        return item
    if item is None or item is ...:
        return item
    if isinstance(item, HybridTensor):
        if item.dtype is torch.bool:
            return item
    elif not isinstance(item, str):
        index = checks.tensor(item, "the index")
        if index.ndim and index.dtype in (torch.bool, torch.uint8):
            return index.to(device, torch.bool)
        if index.dtype is not torch.bool:
            index = checks.indices(index, "the index", ("size",) * index.ndim)
            return index.to(device, torch.int64) if index.ndim else int(index)
    raise IndexingError(f"an index may hold integers, slices, None, ... and integer or boolean tensors, not {item!r}")


def _width(item: Any) -> int:
    """Return how many dims an item indexes."""
    if isinstance(item, (int, slice)):
        return 1
    if item is None or item is ...:
        return 0
    return item.ndim if item.dtype is torch.bool else 1


def _checked_position(index: int, size: int, dim: int) -> int:
    if not -size <= index < size:
        raise IndexingError(f"the index {index} is out of range for dim {dim}, of size {size}")
    return index


def _checked_slice(item: slice, size: int) -> slice:
    if tracing():
        # Reading the bounds would fix sizes that the graph keeps dynamic. Whatever applies the slice checks it.
        return item
    start, stop, step = checks.slice_bounds(item, size)
    if (start, stop, step) == (0, size, 1):
        return _ALL  # so the tensor keeps its structure, and its plans
    return slice(start, stop, step)


def _index_tensors(item: Any, shape: Sequence[int], dim: int) -> Sequence[Tensor]:
    """Return the positions that a tensor names, in range and counted from the front."""
    if item.dtype is not torch.bool:
        if item.numel():
            low, high = (int(end) for end in item.aminmax())
            for end in (low, high):
                _checked_position(end, shape[dim], dim)
            return [item % shape[dim] if low < 0 else item]
        return [item]
    if item.shape != shape[dim : dim + item.ndim]:
        raise IndexingError(f"a boolean index of shape {list(item.shape)} does not fit {list(shape)} from dim {dim} on")
    if isinstance(item, Tensor) or item._is_masked or item._fills().any():
        return as_plain(item).nonzero().unbind(1)
    item = shapes.with_structural(item, item.ndim)
    return item._structure.tensor[:, item._values].unbind()


def _sliced[H: Hybrid](tensor: H, items: list[int | slice]) -> H:
    """Apply integers and slices to the leading dims."""
    source = tensor._structure
    values = tensor._values
    count = len(source.shape)
    structure: Any = source
    if isinstance(source, Mask):
        values = _indexed(tensor._stored(), items)
        if _narrows(items[:count]):
            structure = _sliced_mask(source, items[:count])
    else:
        rows: Tensor | slice = _ALL
        if _narrows(items[:count]):
            structure, rows = outside_modes(selection.sliced, source, items[:count])
        if values is not None:
            if len(items) > count:
                values = _indexed(values, [_ALL, *items[count:]])
            values = values[rows] if isinstance(rows, slice) else take_rows(values, rows)
    return tensor._moved(structure, values, lambda array: array[_within(items, array, tensor.shape)])


def _sliced_mask(mask: Mask, items: list[int | slice]) -> Mask:
    if tracing():  # a closure over a slice would fix its dynamic bounds
        return Mask.around(_indexed(mask.tensor, items))
    return built(lambda: Mask.around(mask.tensor[tuple(items)]))


def _indexed(array: Tensor, items: Sequence[int | slice]) -> Tensor:
    """Return `array[items]`. When traced, that would fix a dynamic integer, and `select` does not."""
    if not tracing():
        return array[tuple(items)]
    array = array[tuple([item if isinstance(item, slice) else _ALL for item in items])]
    for dim in reversed(range(len(items))):
        position = items[dim]
        if not isinstance(position, slice):
            array = array.select(dim, position)
    return array


def _within(items: Sequence[Any], array: Tensor, shape: Sequence[int]) -> tuple[Any, ...]:
    """Adapt an index to an array that has size 1 in the dims where it doesn't vary."""
    adapted = []
    for item, size, full in zip(items, array.shape, shape, strict=False):
        if isinstance(item, Tensor):
            item = item.to(array.device) if size == full != 1 else array.new_zeros((1,) * item.ndim, dtype=torch.int64)
        elif size == 1:
            item = 0 if isinstance(item, int) else _ALL
        adapted.append(item)
    return tuple(adapted)


def _taken[H: Hybrid](tensor: H, tensors: dict[int, Tensor]) -> H:
    """Apply index tensors to their dims."""
    dims = list(tensors)
    try:
        indices = torch.broadcast_tensors(*[outside_modes(unwrapped, index) for index in tensors.values()])
    except RuntimeError:
        found = " and ".join(str(list(index.shape)) for index in tensors.values())
        raise IndexingError(f"index tensors of shapes {found} do not broadcast") from None
    adjacent = dims[-1] - dims[0] + 1 == len(dims)
    items = [indices[dims.index(dim)] if dim in dims else _ALL for dim in range(dims[-1] + 1)]
    if dims[0] < tensor._structural_dim or not adjacent:
        tensor = shapes.with_structural(tensor, len(items))
    source = tensor._structure
    values = tensor._values
    structure: Any = source
    if dims[0] >= len(source.shape):
        values = tensor._stored()[(_ALL,) * len(source.rows) + tuple(items[len(source.shape) :])]
    elif isinstance(source, Mask):
        structure = built(lambda: Mask.around(source.tensor[tuple(items)]))
        values = tensor._stored()[tuple(items)]
    else:
        place = dims[0] if adjacent else 0
        structure, rows = outside_modes(selection.taken, source, dims, indices, place)
        if values is not None:
            values = take_rows(values, rows)
    return tensor._moved(structure, values, lambda array: array[_within(items, array, tensor.shape)])


def along[H: Hybrid](tensor: H, dim: int, item: Any) -> H:
    """Index one dim."""
    return getitem(tensor, (_ALL,) * checks.dim(dim, tensor.ndim, "dim") + (item,))


def select[H: Hybrid](input: H, dim: int, index: int) -> H:
    """Take one position of a dim, and drop the dim."""
    return along(input, dim, checks.integer(index, "index"))


def index_select[H: Hybrid](input: H, dim: int, index: Tensor) -> H:
    """Take the listed positions of a dim."""
    return along(input, dim, checks.indices(index, "index", ("positions",)).long())


def unbind[H: Hybrid](input: H, dim: int = 0) -> tuple[H, ...]:
    """Return every position of a dim. Their gradients are gathered in one pass."""
    position = checks.dim(dim, input.ndim, "dim")
    source = input._structure
    if position >= len(source.shape):
        parts: Any = input._stored().unbind(position - input.ndim)
        structures: Any = [source] * len(parts)
    elif isinstance(source, Mask):
        parts = input._stored().unbind(position)
        structures = built(lambda: [Mask.around(mask) for mask in source.tensor.unbind(position)])
    elif position:
        return unbind(shapes.movedim(input, position, 0))
    else:
        pieces = outside_modes(selection.split, source.tensor, source.shape[0])
        structures = [Pattern(piece, source.shape[1:]) for piece in pieces]
        sizes = [piece.shape[1] for piece in pieces]
        parts = itertools.repeat(None) if input._values is None or not sizes else input._values.split(sizes)
    # A fill value that varies along the dim is taken apart in one pass too.
    fill = input._fills().unbind(position) if input._has_fill_tensor else ()
    bare = input._unfilled() if fill else input
    results = []
    for number, (structure, values) in enumerate(zip(structures, parts, strict=False)):
        part = bare._moved(structure, values, functools.partial(_selected, dim=position, position=number))
        if fill:
            part._fill = trimmed(fill[min(number, len(fill) - 1)])
        results.append(part)
    return tuple(results)


def _selected(array: Tensor, dim: int, position: int) -> Tensor:
    """Take a position of an array that may broadcast along the dim."""
    return array.select(dim, min(position, array.shape[dim] - 1))


def expanded[H: Hybrid](tensor: H, shape: Sequence[int]) -> H:
    """Repeat the entries along the leading dims of size 1, up to `shape`."""
    for dim, size in enumerate(shape):
        if tensor.shape[dim] != size:
            if tensor.shape[dim] != 1:
                raise InputError(f"the shape {list(tensor.shape)} cannot be expanded to {list(shape)}")
            tensor = _taken(tensor, {dim: torch.zeros((), dtype=torch.int64, device=tensor.device).expand(size)})
    return tensor
