"""Extrema together with their positions, as `torch.max(tensor, dim)` returns them."""

from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import reduce_message
from pyhybrid._engine.broadcast import spread
from pyhybrid._engine.messages import applying
from pyhybrid._engine.remembering import cached_on
from pyhybrid._functions import fills, shapes
from pyhybrid._functions.elementwise import combined
from pyhybrid._functions.reductions import reduced
from pyhybrid._kernels.task import OUT
from pyhybrid._planning.equations import letters, narrowed
from pyhybrid._planning.structures import Full, Mask, Pattern
from pyhybrid._runtime.modes import under_transform
from pyhybrid._tensor.base import Hybrid
from pyhybrid.checks import InputError


def with_positions(tensor: Hybrid, reduction: str, dim: int, keepdim: bool) -> tuple[Any, Any]:
    """Return the `"max"` or `"min"` along a dim, and the first position that has it, which gets the whole gradient.

    In a plain result, a group without entries has the value 0 and the position -1.
    """
    dim = checks.dim(dim, tensor.ndim, "dim")
    structure = tensor._structure
    plain = getattr(torch, reduction)
    size = tensor.shape[dim]
    fill = tensor._fills() if tensor._has_fill else None
    if not size:
        raise InputError(f"dim {dim} has size 0, so no position holds its {reduction}")
    if dim >= len(structure.shape):
        last = dim - tensor.ndim
        return (
            fills.mapped(tensor, lambda values: plain(values, last, keepdim).values),
            fills.mapped(tensor, lambda values: plain(values, last, keepdim).indices),
        )
    if fill is not None and fill.shape[dim] != 1:
        fills.require_small(tensor.shape, tensor._values, fill)
        return plain(tensor.to_dense(), dim, keepdim)

    bare = tensor._unfilled()
    values = reduced(tensor.detach(), reduction, (dim,), True)
    best = values if isinstance(values, Tensor) else values._stored()
    labels = letters(len(structure.shape))
    # Counting from the end makes the first position the highest, and leaves 0 for a group without any.
    if isinstance(structure, Mask):
        owner = Full((size,), tensor.device)
        named = labels[dim]
        ranks = torch.arange(size, 0, -1, device=tensor.device)
    else:
        owner = structure
        named = labels
        ranks = cached_on(("ranks", dim), [structure], lambda: size - structure.tensor[dim])
    groups = Full(tuple(best.shape[: len(labels)]), tensor.device)
    plan = lookup.plan_onto(f"{labels},{named}->{narrowed(groups.shape, structure.shape)}", groups, structure, owner)
    highest_rank = applying("rank_if_attained", (1, 2, OUT), torch.int64)
    scores = reduce_message(plan, highest_rank, (tensor._stored().detach(), ranks, best), "max")
    stored = scores
    if fill is not None:
        first = spread(first_absent(structure, dim), tensor.ndim)
        scores = torch.maximum(scores, ((fill == values) | (fill != fill)) * (size - first))
    if tensor.requires_grad or under_transform():
        own = spread(ranks[(None,) * dim] if isinstance(structure, Mask) else ranks, bare._stored().ndim)
        picked = reduced(combined(lambda x, score: x.where(own == score, 0), bare, scores), "sum", (dim,), True)
        values = (picked if fill is None else torch.where(stored == scores, picked, fill)).to(tensor.dtype)
    positions: Any = torch.where(scores > 0, size - scores, -1)
    if not isinstance(values, Tensor):
        positions = values.with_values(positions)
    if keepdim:
        return values, positions
    return values.squeeze(dim), positions.squeeze(dim)


def first_absent(pattern: Pattern, dim: int) -> Tensor:
    """Return the first position along `dim` that has no entry, or the dim's size."""
    return pattern.cache.get(("first absent", dim), lambda: _first_gaps(pattern, dim))


def _first_gaps(pattern: Pattern, dim: int) -> Tensor:
    cells = (*pattern.shape[:dim], 1, *pattern.shape[dim + 1 :])
    plan: Any = fills.cell_plan(pattern, cells)
    walk = plan.walk(OUT)
    coordinates = pattern.tensor[dim]
    starts = walk.starts()[:-1].long()
    low, high = torch.zeros_like(starts), walk.starts().diff().long()
    # A group's coordinates rise, so they equal their ranks up to the first gap, and exceed them after it.
    for _ in range(walk.longest.bit_length()):
        middle = (low + high) >> 1
        entries = walk.column(1).index_select(0, (starts + middle).clamp_(max=len(coordinates) - 1))
        whole = (coordinates.index_select(0, entries) == middle) & (low < high)
        low, high = torch.where(whole, middle + 1, low), torch.where(whole, high, middle)
    return low.view(cells)


def position(tensor: Hybrid, reduction: str, dim: int | None, keepdim: bool) -> Any:
    """Return `argmax` or `argmin`. Without a dim, the position is that in the flattened tensor."""
    tensor = tensor.detach()
    if dim is not None:
        return with_positions(tensor, reduction, dim, keepdim)[1]
    if tensor._has_fill_tensor and tensor._fills().numel() != 1 and not tensor.dense_dim:
        # Flattening would spread the fill value out, so take the rows first.
        values, columns = with_positions(tensor, reduction, -1, False)
        row = getattr(torch, f"arg{reduction}")(values)
        found = row * tensor.shape[-1] + columns.flatten()[row]
    else:
        found = with_positions(shapes.flatten(tensor), reduction, 0, False)[1]
    return found.reshape((1,) * tensor.ndim) if keepdim else found
