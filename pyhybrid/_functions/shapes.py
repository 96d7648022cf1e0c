"""Reshaping and reordering of dims."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate
from pyhybrid._engine.remembering import derived
from pyhybrid._functions import fills
from pyhybrid._kernels.task import Shape
from pyhybrid._planning import keys
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime.modes import tracing
from pyhybrid._tensor.base import Hybrid
from pyhybrid.checks import InputError


def with_structural[H: Hybrid](tensor: H, count: int) -> H:
    """Make the first `count` dims structural, where they aren't yet. The entries stay the same."""
    known = tensor._structural_dim
    if count <= known:
        return tensor
    shape = tuple(tensor.shape)
    structure = lookup.extended(tensor._structure, shape[known:count])
    return tensor._moved(structure, tensor._stored().reshape(*structure.rows, *shape[count:]), lambda array: array)


def permute[H: Hybrid](input: H, dims: Sequence[int]) -> H:
    """Reorder the dims. A dense dim that gets in front of a structural one becomes structural."""
    order = checks.dims(dims, input.ndim, "dims")
    if len(order) != input.ndim:
        raise InputError(f"dims is {list(order)}; it must name each of the {input.ndim} dims once")
    known = input._structural_dim
    count = max([0] + [place + 1 for place, dim in enumerate(order) if dim < known])
    first = tuple(sorted(order[:count])) + order[count:]
    if first != tuple(range(input.ndim)):
        rows = len(input._structure.rows)
        values = input._stored().permute([*range(rows), *[dim - known + rows for dim in first[known:]]])
        input = input._moved(input._structure, values, lambda array: array.permute(first))
    tensor = with_structural(input, count)
    second = [first.index(dim) for dim in order]
    source = tensor._structure
    labels = letters(count)
    out = "".join([labels[dim] for dim in second[:count]])
    structure: Any = source
    stored = tensor._values
    if out != labels and isinstance(source, Mask):
        structure = derived(_permuted_mask, source, tuple(second[:count]))
        stored = tensor._stored().permute(second)
    elif out != labels:
        structure, plan = lookup.sparse_result(f"{labels}->{out}", source)
        stored = None if stored is None else aggregate(plan, stored)
    return tensor._moved(structure, stored, lambda array: array.permute(second))


def _permuted_mask(mask: Mask, dims: tuple[int, ...]) -> Mask:
    return Mask.around(mask.tensor.permute(dims))


def transpose[H: Hybrid](input: H, dim0: int, dim1: int) -> H:
    """Exchange two dims."""
    first = checks.dim(dim0, input.ndim or 1, "dim0")
    second = checks.dim(dim1, input.ndim or 1, "dim1")
    return permute(input, [second if dim == first else first if dim == second else dim for dim in range(input.ndim)])


def t[H: Hybrid](input: H) -> H:
    """Transpose a matrix."""
    if input.ndim > 2:
        raise InputError(f"t() and .T need at most 2 dims, and got {input.ndim}; use .transpose(dim0, dim1)")
    return permute(input, list(range(input.ndim))[::-1])


def movedim[H: Hybrid](input: H, source: int | Sequence[int], destination: int | Sequence[int]) -> H:
    """Move dims to other places, and keep the order of the rest."""
    sources = checks.dims(source, input.ndim, "source")
    places = checks.dims(destination, input.ndim, "destination")
    if len(sources) != len(places):
        raise InputError(f"source is {list(sources)} and destination is {list(places)}; give equally many dims")
    order = [dim for dim in range(input.ndim) if dim not in sources]
    for place, dim in sorted(zip(places, sources, strict=True)):
        order.insert(place, dim)
    return permute(input, order)


def reshape[H: Hybrid](input: H, shape: Sequence[int]) -> H:
    """Give the same entries another shape, in row-major order. Dense dims that merge with others become structural."""
    old = tuple(input.shape)
    wanted = [checks.integer(size, "a size in shape") for size in shape]
    known = math.prod([size for size in wanted if size != -1])
    fitted = [math.prod(old) // known if size == -1 and known else size for size in wanted]
    if wanted.count(-1) > 1 or min([0, *fitted]) < 0 or math.prod(fitted) != math.prod(old):
        raise InputError(f"shape is {wanted}, which does not fit the {math.prod(old):,} elements of {list(old)}")
    new = checks.sizes(fitted, "shape")
    for count in range(input._structural_dim, len(old) + 1):
        products = math.prod(old[:count]), math.prod(old[count:])
        splits = [n for n in range(len(new) + 1) if (math.prod(new[:n]), math.prod(new[n:])) == products]
        if splits:
            # Sizes of 1 could go either way. Keep the number of dense dims, as far as possible.
            split = min(max(len(new) - len(old) + count, splits[0]), splits[-1])
            return reshaped(with_structural(input, count), new, split)
    raise AssertionError("with no dense dims, every shape of the same size fits")


def reshaped[H: Hybrid](tensor: H, shape: Shape, count: int) -> H:
    """Reshape to `shape`, whose first `count` dims hold as many elements as the structural dims do."""
    source = tensor._structure
    old = tuple(tensor.shape)
    structure = source
    if source.shape != shape[:count]:
        structure = derived(_regrouped, source, torch.Size(shape[:count]))
    plain = tensor._values is None and len(shape) == count
    values = None if plain else tensor._stored().reshape(structure.rows + shape[count:])

    def move(array: Tensor) -> Tensor:
        before = list(array.shape)
        after = [1] * len(shape)
        for sources, targets in _groups(old, shape):
            if any(size != 1 for size in array.shape[sources]):
                before[sources] = old[sources]
                after[targets] = shape[targets]
        fills.require_small(after, array, values)
        return array.expand(before).reshape(after)

    return tensor._moved(structure, values, move)


def _groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes of one size into the shortest runs of dims that hold the same elements."""
    if not math.prod(old):
        return [(slice(0, len(old)), slice(0, len(new)))]
    groups = []
    i = 0
    j = 0
    while i < len(old) or j < len(new):
        start = i, j
        if old[i : i + 1] == (1,) or new[j : j + 1] == (1,):
            i, j = i + (old[i : i + 1] == (1,)), j + (new[j : j + 1] == (1,))
        else:
            i, j = i + 1, j + 1
            while (left := math.prod(old[start[0] : i])) != (right := math.prod(new[start[1] : j])):
                i, j = i + (left < right), j + (right < left)
        groups.append((slice(start[0], i), slice(start[1], j)))
    return groups


def _regrouped(structure: Any, sizes: torch.Size) -> Any:
    shape = tuple(sizes)
    if not tracing() and math.prod(shape) != math.prod(structure.shape):  # as requested for another batch
        raise InputError(f"{list(structure.shape)} cannot be reshaped to {list(shape)}")
    if isinstance(structure, Mask):
        return Mask.around(structure.tensor.view(shape))
    coordinates = structure.tensor
    if not math.prod(shape) or not shape:
        return Pattern(coordinates.new_zeros(len(shape), coordinates.shape[1]), shape)
    rows = []
    for sources, targets in _groups(structure.shape, shape):
        if math.prod(shape[targets]) >= 2**63:
            raise InputError(f"reshaping {list(structure.shape)} to {list(shape)} needs positions beyond 2**63 - 1")
        if shape[targets]:
            columns = coordinates[sources].unbind()
            count = coordinates.shape[1]
            (flat,), _ = keys.encode([columns], structure.shape[sources], [count], structure.device)
            rows.append(flat[None] if len(shape[targets]) == 1 else keys.decode(flat, shape[targets]))
    return Pattern(torch.cat(rows), shape)


def flatten[H: Hybrid](input: H, start_dim: int = 0, end_dim: int = -1) -> H:
    """Merge a run of dims."""
    shape = tuple(input.shape) or (1,)
    start = checks.dim(start_dim, len(shape), "start_dim")
    end = checks.dim(end_dim, len(shape), "end_dim") + 1
    if start >= end:
        raise InputError(f"start_dim is {start_dim}, which comes after end_dim, {end_dim}")
    return reshape(input, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def unflatten[H: Hybrid](input: H, dim: int, sizes: Sequence[int]) -> H:
    """Split one dim into several."""
    position = checks.dim(dim, input.ndim, "dim")
    return reshape(input, (*input.shape[:position], *sizes, *input.shape[position + 1 :]))


def unsqueeze[H: Hybrid](input: H, dim: int) -> H:
    """Insert a dim of size 1, which is dense if it comes after all the structural ones."""
    position = checks.dim(dim, input.ndim + 1, "dim")
    count = input._structural_dim
    return reshaped(input, (*input.shape[:position], 1, *input.shape[position:]), count + (position < count))


def squeeze[H: Hybrid](input: H, dim: int | Sequence[int] | None = None) -> H:
    """Drop the dims of size 1, or those of them in `dim`."""
    shape = input.shape
    count = input._structural_dim
    chosen = range(input.ndim) if dim is None else checks.dims(dim, max(input.ndim, 1), "dim")
    kept = [place for place, size in enumerate(shape) if size != 1 or place not in chosen]
    return reshaped(input, tuple([shape[place] for place in kept]), len([place for place in kept if place < count]))
