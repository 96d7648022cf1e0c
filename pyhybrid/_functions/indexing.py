"""Indexing with torch's rules: integers, slices and None come first, and then the index tensors together."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._functions import shapes
from pyhybrid._planning import selection
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime.modes import outside_modes, unwrapped
from pyhybrid._tensor.base import H, HybridTensor
from pyhybrid.checks import IndexingError, InputError

_ALL = slice(None)


def getitem(tensor: H, key: Any) -> H:
    """Return `tensor[key]`."""
    shape, device = tensor.shape, tensor.device
    items = [_item(item, device) for item in (key if isinstance(key, tuple) else (key,))]
    named = sum([_width(item) for item in items])
    dots = [place for place, item in enumerate(items) if item is ...]
    if named > len(shape) or len(dots) > 1:
        raise IndexingError(f"the index names {named} dims and has {len(dots)} '...', for the shape {list(shape)}")
    for place in dots:
        items[place : place + 1] = [_ALL] * (len(shape) - named)

    basic: list[int | slice] = []
    inserted, tensors, place = [], {}, 0
    for item in items:
        dim = len(basic)
        if item is None:
            inserted.append(place)
        elif isinstance(item, int):
            basic.append(_position(item, shape[dim], dim))
        elif isinstance(item, slice):
            basic.append(_bounded(item, shape[dim]))
        else:
            for index in _index_tensors(item, shape, dim):
                tensors[place + len(basic) - dim] = index
                basic.append(_ALL)
        place += 1 if item is None else 0 if isinstance(item, int) else _width(item)

    if any(item is not _ALL for item in basic) or not (inserted or tensors):
        tensor = _sliced(tensor, basic)
    for place in inserted:
        tensor = shapes.unsqueeze(tensor, place)
    return _taken(tensor, tensors) if tensors else tensor


def _item(item: Any, device: torch.device) -> Any:
    if item is None or item is ... or type(item) in (int, slice):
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
    if item is None or item is ...:
        return 0
    return item.ndim if getattr(item, "dtype", None) is torch.bool else 1


def _position(index: int, size: int, dim: int) -> int:
    if not -size <= index < size:
        raise IndexingError(f"the index {index} is out of range for dim {dim}, of size {size}")
    return index % size


def _bounded(item: slice, size: int) -> slice:
    try:
        start, stop, step = item.indices(size)
    except (TypeError, ValueError) as error:
        raise IndexingError(f"{item} cannot index: {error}") from None
    if step < 0:
        raise IndexingError(f"{item} has a negative step; index with a tensor of positions to reverse a dim")
    return _ALL if (start, stop, step) == (0, size, 1) else slice(start, max(start, stop), step)


def _index_tensors(item: Any, shape: Sequence[int], dim: int) -> Sequence[Tensor]:
    """Return the positions that a tensor names, in range and counted from the front."""
    if item.dtype is not torch.bool:
        if item.numel():
            low, high = (int(end) for end in item.aminmax())
            _position(low, shape[dim], dim), _position(high, shape[dim], dim)
            return [item % shape[dim] if low < 0 else item]
        return [item]
    if item.shape != shape[dim : dim + item.ndim]:
        raise IndexingError(f"a boolean index of shape {list(item.shape)} does not fit {list(shape)} from dim {dim} on")
    if isinstance(item, Tensor) or isinstance(item._structure, Mask) or item._fills().any():
        return item.to_dense().nonzero().unbind(1)
    item = shapes.with_structural(item, item.ndim)
    return item._structure.tensor[:, item._values].unbind()


def _sliced(tensor: H, items: list[int | slice]) -> H:
    """Apply integers and slices to the leading dims."""
    source, values = tensor._structure, tensor._values
    count = len(source.shape)
    structure: Any = source
    if isinstance(source, Mask):
        values = tensor._stored()[tuple(items)]
        if any(item is not _ALL for item in items[:count]):
            structure = lookup.built(lambda: Mask.around(source.tensor[tuple(items[:count])]))
    else:
        rows: Tensor | slice = _ALL
        if any(item is not _ALL for item in items[:count]):
            coordinates, shape, rows = outside_modes(selection.sliced, source.tensor, source.shape, items[:count])
            structure = Pattern(coordinates, shape)
        if values is not None:
            values = values[(_ALL, *items[count:])] if len(items) > count else values
            values = values[rows] if isinstance(rows, slice) else values.index_select(0, rows)
    return tensor._moved(structure, values, lambda array: array[_within(items, array, tensor.shape)])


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


def _taken(tensor: H, tensors: dict[int, Tensor]) -> H:
    """Apply index tensors to their dims."""
    dims = list(tensors)
    try:
        indices = torch.broadcast_tensors(*[outside_modes(unwrapped, index) for index in tensors.values()])
    except RuntimeError:
        found = " and ".join(str(list(index.shape)) for index in tensors.values())
        raise IndexingError(f"index tensors of shapes {found} do not broadcast") from None
    adjacent = dims[-1] - dims[0] + 1 == len(dims)
    items = [indices[dims.index(dim)] if dim in dims else _ALL for dim in range(dims[-1] + 1)]
    if dims[0] < len(tensor._structure.shape) or not adjacent:
        tensor = shapes.with_structural(tensor, len(items))
    source, values = tensor._structure, tensor._values
    structure: Any = source
    if dims[0] >= len(source.shape):
        values = tensor._stored()[(_ALL,) * len(source.rows) + tuple(items[len(source.shape) :])]
    elif isinstance(source, Mask):
        structure, values = (
            lookup.built(lambda: Mask.around(source.tensor[tuple(items)])),
            tensor._stored()[tuple(items)],
        )
    else:
        place = dims[0] if adjacent else 0
        coordinates, shape, rows = outside_modes(
            selection.taken, source.tensor, source.shape, dims, indices, place, source.cache
        )
        structure, values = Pattern(coordinates, shape), None if values is None else values.index_select(0, rows)
    return tensor._moved(structure, values, lambda array: array[_within(items, array, tensor.shape)])


def along(tensor: H, dim: int, item: Any) -> H:
    """Index one dim."""
    return getitem(tensor, (_ALL,) * checks.dim(dim, tensor.ndim, "dim") + (item,))


def select(input: H, dim: int, index: int) -> H:
    """Take one position of a dim, and drop the dim."""
    return along(input, dim, checks.integer(index, "index"))


def index_select(input: H, dim: int, index: Tensor) -> H:
    """Take the listed positions of a dim."""
    return along(input, dim, checks.indices(index, "index", ("positions",)))


def unbind(input: H, dim: int = 0) -> tuple[H, ...]:
    """Return every position of a dim. Their gradients are gathered in one pass."""
    position, source = checks.dim(dim, input.ndim, "dim"), input._structure
    if position >= len(source.shape):
        parts: Any = input._stored().unbind(position - input.ndim)
        structures: Any = [source] * len(parts)
    elif isinstance(source, Mask):
        parts = input._stored().unbind(position)
        structures = lookup.built(lambda: [Mask.around(mask) for mask in source.tensor.unbind(position)])
    elif position:
        return unbind(shapes.movedim(input, position, 0))
    else:
        pieces = outside_modes(selection.split, source.tensor, source.shape[0])
        structures = [Pattern(piece, source.shape[1:]) for piece in pieces]
        sizes = [piece.shape[1] for piece in pieces]
        parts = itertools.repeat(None) if input._values is None or not sizes else input._values.split(sizes)
    return tuple(
        input._moved(structure, part, lambda array, n=n: array.select(position, min(n, array.shape[position] - 1)))  # type: ignore[misc]
        for n, (structure, part) in enumerate(zip(structures, parts, strict=False))
    )


def expanded(tensor: H, shape: Sequence[int]) -> H:
    """Repeat the entries along the leading dims of size 1, up to `shape`."""
    for dim, size in enumerate(shape):
        if tensor.shape[dim] != size:
            if tensor.shape[dim] != 1:
                raise InputError(f"the shape {list(tensor.shape)} cannot be expanded to {list(shape)}")
            tensor = _taken(tensor, {dim: torch.zeros((), dtype=torch.int64, device=tensor.device).expand(size)})
    return tensor
