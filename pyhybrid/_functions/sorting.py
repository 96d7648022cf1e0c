"""Sorting and top-k. Each group's entries move to the front, in order, and the missing ones to the end."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.broadcast import spread
from pyhybrid._engine.remembering import cached_on, derived
from pyhybrid._functions import entries, fills, groups, shapes
from pyhybrid._functions.broadcasting import values_on
from pyhybrid._planning import keys
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import outside_modes
from pyhybrid._tensor.base import Hybrid
from pyhybrid.checks import InputError

#: Values and their positions. Both are plain, or of the kind of the input.
Pair = tuple[Any, Any]


def sort(input: Hybrid, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    """Return `(values, indices)`, sorted along `dim`. The sort is always stable."""
    dim = checks.dim(dim, input.ndim, "dim")
    if dim >= input._structural_dim:
        last = dim - input.ndim
        pair = on_dense_dim(input, lambda values: values.sort(dim=last, descending=descending, stable=True))
    elif input._has_fill:
        pair = fills.written_out(input, "sort").sort(dim=dim, descending=descending, stable=True)
    else:
        pair = _leading(input, dim, input.shape[dim], descending)
    return torch.return_types.sort(pair)


def argsort(input: Hybrid, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    """Return the indices of `sort`."""
    return sort(input.detach(), dim, descending).indices


def topk(input: Hybrid, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Return `(values, indices)` of the `k` largest entries along `dim`, in order. A smaller group gives all it has."""
    dim = checks.dim(dim, input.ndim, "dim")
    k = checks.size(k, "k")
    if k > input.shape[dim]:
        raise InputError(f"k is {k}, but dim {dim} has size {input.shape[dim]}")
    if dim >= input._structural_dim:
        pair = on_dense_dim(input, lambda values: values.topk(k, dim - input.ndim, largest))
    elif not input._has_fill:
        pair = _leading(input, dim, k, largest)
    elif input._fills().shape[dim] != 1:
        pair = fills.written_out(input, "topk").topk(k, dim, largest)
    else:
        values, indices = _leading(_with_candidates(input, dim, k), dim, k, largest)
        pair = values.to_dense(), indices.to_dense()
    return torch.return_types.topk(pair)


def keep_topk[H: Hybrid](tensor: H, k: int, dim: int, largest: bool) -> H:
    """Drop all but the `k` largest entries of each group along `dim`. The rest stay where they are."""
    dim = checks.dim(dim, tensor.ndim, "dim")
    k = checks.size(k, "k")
    tensor = shapes.with_structural(tensor, tensor.ndim)

    def is_among_first(values: Tensor, valid: Tensor, dim: int) -> Tensor:
        first = _order(values, valid, dim, largest).narrow(dim, 0, min(k, values.shape[dim]))
        return torch.zeros_like(valid).scatter_(dim, first, True)

    return entries.kept(tensor, groups.along(tensor._unfilled().detach(), dim, is_among_first))


def on_dense_dim(tensor: Hybrid, function: Callable[[Tensor], Pair]) -> Pair:
    """Like `fills.mapped`, for a function that returns values and indices."""
    if tensor._has_fill:
        return (
            fills.mapped(tensor, lambda values: function(values)[0]),
            fills.mapped(tensor, lambda values: function(values)[1]),
        )
    values, indices = function(tensor._entries())
    return tensor._like(tensor._structure, values), tensor._like(tensor._structure, indices)


def _order(values: Tensor, valid: Tensor, dim: int, descending: bool) -> Tensor:
    """Return the positions that sort padded rows, with the padding last."""
    # No value could stand in for the padding: it would tie with an entry that is infinite or NaN.
    order = values.argsort(dim=dim, descending=descending, stable=True)
    is_padding = (~valid).expand_as(order).gather(dim, order)
    return order.gather(dim, is_padding.argsort(dim=dim, stable=True))


def sorted_groups(tensor: Hybrid, descending: bool) -> tuple[Tensor, Tensor]:
    """Sort along the last structural dim. Return the values and their positions, both laid out as values are."""
    structure = tensor._structure
    last = tensor._structural_dim - 1
    order = groups.apply(tensor.detach(), functools.partial(_order, descending=descending))
    if isinstance(structure, Mask):
        return tensor._stored().gather(last, order), order
    sources = spread(groups.runs_of(structure, last).firsts(), order.ndim) + order
    return tensor._stored().gather(0, sources), structure.tensor[last][sources]


def _leading[H: Hybrid](tensor: H, dim: int, count: int, descending: bool) -> tuple[H, H]:
    """Return the first `count` values and indices of each sorted group."""
    moved = groups.moved_last(tensor, dim)
    last = tensor._structural_dim - 1
    values, indices = sorted_groups(moved, descending)
    source = moved._structure
    structure, rows = outside_modes(derived, _packed, source, torch.Size([count]))
    labels = letters(last + 1)

    def arranged(array: Tensor) -> H:
        array = array.narrow(last, 0, count) if rows is None else array.index_select(0, rows)
        # A stack's members cannot be told apart any more along the sorted dim.
        result = moved._like(structure, array)._following(moved, labels, labels[:last])
        return shapes.movedim(result, last, dim)

    return arranged(values), arranged(indices)


def _packed(structure: Pattern | Mask, sizes: torch.Size) -> tuple[Pattern | Mask, Tensor | None]:
    """Move each group's first `sizes[0]` entries to its front. For a pattern, also return which entries those are."""
    (count,) = sizes
    if isinstance(structure, Mask):
        ranks = torch.arange(count, device=structure.device)
        return Mask.around(ranks < structure.tensor.sum(-1, keepdim=True)), None
    ranks = groups.runs_of(structure, len(structure.shape) - 1).ranks()
    rows = (ranks < count).nonzero()[:, 0]
    coordinates = torch.cat([structure.tensor[:-1], ranks[None]]).index_select(1, rows)
    return Pattern(coordinates, (*structure.shape[:-1], count)), rows


def _with_candidates[H: Hybrid](tensor: H, dim: int, k: int) -> H:
    """Store the fill value in at least `k` absent positions of each group, if it has as many, and drop the rest."""
    moved = groups.moved_last(tensor, dim)
    source = moved._structure
    *others, size = source.shape

    def build() -> Pattern:
        cells = torch.Size(others).numel()
        memory.require(8 * (len(others) + 3) * cells * k, source.device, "the result", "call .with_fill(None) first")
        # Among its first positions, a group has no more entries than it has in all.
        widths = (entries.count(moved, (len(others),)).flatten() + k).clamp_(max=size)
        owners = torch.repeat_interleave(widths)
        positions = torch.arange(len(owners), device=source.device) - (widths.cumsum(0) - widths)[owners]
        return Pattern(torch.cat([keys.decode(owners, others), positions[None]]), source.shape)

    pattern = lookup.union(source, cached_on(("candidates", k), [source], lambda: outside_modes(build)))
    return shapes.movedim(moved._like(pattern, values_on(moved, pattern))._unfilled(), len(others), dim)
