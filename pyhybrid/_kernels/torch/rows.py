"""The row kernel in plain torch, for any device.

Terms are gathered a block at a time, so memory stays bounded. Sums are made of differentiable
torch operations alone, which lets `torch.func` transform them.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pyhybrid._kernels.coefficients import Table
from pyhybrid._kernels.roles import OUT
from pyhybrid._kernels.walk import Axis, Operands, Task, Triple, Walk, accumulator, neutral
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import outside_modes

Terms = tuple[Tensor, Tensor, Tensor]
#: `(out, owners, messages, reduction, whether the owners are sorted)` to `out` with the messages taken in.
Scatter = Callable[[Tensor, Tensor, Tensor, str, bool], Tensor]

_ELEMENTS_AT_ONCE = {"cpu": 1 << 20}
# A float32 sum of more terms than this, taken one by one, loses digits.
_DRIFTS_FROM = 1024


def scatter(out: Tensor, owners: Tensor, messages: Tensor, reduction: str, ordered: bool) -> Tensor:
    """Reduce messages into the rows of `out` that own them."""
    if reduction == "sum":
        if private.transforms_active() or not private.has_storage(messages):
            return out.index_add(0, owners, messages)  # `out` may lack a batch dim that the messages have
        return out.index_add_(0, owners, messages)
    name = {"max": "amax", "min": "amin", "mul": "prod"}[reduction]
    if private.transforms_active():
        return out.scatter_reduce(0, owners[:, None, None].expand_as(messages), messages, name)
    return out.scatter_reduce_(0, owners[:, None, None].expand_as(messages), messages, name)


def reduce_rows(walk: Walk, task: Task, operands: Operands, gate: Triple | None, scatter: Scatter = scatter) -> Tensor:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    device, dtype, own_leg = walk.pointers.device, accumulator(task.dtype), task.legs[0]
    heads, channels = max(leg.heads for leg in task.legs), max(leg.channels for leg in task.legs)
    table, total_dtype = task.table, dtype
    if task.reduction == "sum" and may_drift(walk) and device.type != "mps":
        total_dtype = torch.promote_types(dtype, torch.float64) if dtype is not torch.int64 else dtype
    start = neutral(task.reduction, dtype is not torch.int64)
    out = torch.full((walk.rows, *own_leg), start, dtype=total_dtype, device=device)
    reached = torch.zeros(walk.rows, dtype=torch.bool, device=device)

    operands, gates = _as_legs((None, *operands), task), gate and _as_legs(gate, task)
    width = (heads + (0 if table is None else len(table.values))) * channels
    block = max(1, _ELEMENTS_AT_ONCE.get(device.type, 1 << 26) // width)
    for terms in term_blocks(walk, block):
        count = len(terms[0])
        factors = _gather(operands, terms if table is None else (*terms, terms[table.source]), dtype)
        if table is not None:
            heads, messages = own_leg.heads, _vector_products(table, factors, own_leg.heads)
        elif gates:
            sources = _gather(gates, terms, dtype)
            extremum = sources.pop(0 if walk.role == OUT else 1)
            product = _multiply(sources, dtype, device)
            attained = (product == extremum) | product.isnan()
            # Gating each factor keeps an infinity that lost out of the other factor's derivative.
            factors = [torch.where(attained, factor, 0) for factor in factors if factor is not None]
            messages = torch.where(attained, _multiply(factors, dtype, device), start)
        else:
            messages = _multiply(factors, dtype, device)
        messages = messages.expand(count, heads, channels)
        messages = messages.sum_to_size(count, *own_leg).to(total_dtype)
        out = scatter(out, terms[0], messages, task.reduction, walk.grid is None)
        if task.reduction in ("max", "min"):
            reached = reached.index_fill(0, terms[0], True) if count else reached
    if task.reduction in ("max", "min"):
        out = torch.where(reached[:, None, None], out, 0)
    if table is not None and table.planar:
        out = out.transpose(1, 2).contiguous()
    # Unlike a view, this result may be written in place after an autograd function returns it.
    return private.untracked_view(out.to(task.dtype), task.shape)


def may_drift(walk: Walk) -> bool:
    """Tell whether some row is too long to be summed term by term in float32."""
    return walk.most_candidates > _DRIFTS_FROM


def _as_legs(tensors: Operands, task: Task) -> list[Tensor | None]:
    """View each tensor as `[rows, heads, channels]`."""
    views: list[Tensor | None] = []
    for number, (values, leg) in enumerate(zip(tensors, task.legs, strict=True)):
        if values is None or task.table is None or number == task.table.planar:
            views.append(None if values is None else values.reshape(-1, *leg))
        else:
            views.append(values.reshape(-1, leg.channels, leg.heads).transpose(1, 2))
    return views


def _vector_products(table: Table, factors: list[Tensor | None], size: int) -> Tensor:
    like = next(factor for factor in factors if factor is not None)
    components = torch.tensor(table.components, device=like.device).view(-1, 4).long().T
    products = torch.tensor(table.values, dtype=like.dtype, device=like.device)[:, None]
    for factor, chosen in zip(factors, components, strict=True):
        products = products if factor is None else products * factor.index_select(1, chosen)
    return products.new_zeros(products.shape[0], size, products.shape[2]).index_add(1, components[0], products)


def _gather(tensors: Operands, terms: tuple[Tensor, ...], dtype: torch.dtype) -> list[Tensor | None]:
    return [
        None if values is None else values.index_select(0, rows).to(dtype)
        for values, rows in zip(tensors, terms, strict=True)
    ]


def _multiply(factors: list[Tensor | None], dtype: torch.dtype, device: torch.device) -> Tensor:
    present = [factor for factor in factors if factor is not None]
    if not present:
        return torch.ones((), dtype=dtype, device=device)
    return present[0] if len(present) == 1 else present[0] * present[1]


def term_blocks(walk: Walk, block: int) -> Iterator[Terms]:
    """Yield the rows `(own, first, second)` of all terms that the masks allow, at most `block` at a time."""
    owners, grid = walk.remember("owners", lambda: torch.repeat_interleave(walk.pointers.diff().long())), walk.grid
    if grid is None:
        for start in range(0, len(owners), block):
            yield owners[start : start + block], walk.first[start : start + block], walk.second[start : start + block]
        return
    # Along an outer axis that picks the group, the listed terms already hold the position.
    strides = [math.prod(axis.size for axis in grid.outer[n + 1 :]) for n in range(len(grid.outer))]
    free = [axis._replace(group=stride) for axis, stride in zip(grid.outer, strides, strict=True) if not axis.group]
    axes = (*free, *grid.inner)
    candidates = len(owners) * math.prod(axis.size for axis in axes)
    for start in range(0, candidates, block):
        yield outside_modes(_allowed, walk, owners, axes, start, min(start + block, candidates))


def _allowed(walk: Walk, owners: Tensor, axes: tuple[Axis, ...], start: int, stop: int) -> Terms:
    assert walk.grid is not None
    position = torch.arange(start, stop, device=walk.pointers.device)
    rows = position.new_zeros(3, stop - start)
    for size, *strides in reversed(axes):
        step, position = position % size, position // size
        for row, stride in zip(rows, strides, strict=True):
            if stride:
                row.add_(step, alpha=stride)
    rows += torch.stack([base[position] for base in (owners, walk.first, walk.second)])
    allowed = [mask[row] for mask, row in zip(walk.grid.masks, rows, strict=True) if mask is not None]
    own, first, second = rows[:, torch.stack(allowed).all(0)] if allowed else rows
    return own, first, second
