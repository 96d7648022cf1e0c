"""Reductions of plain tensors by raw indices."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate
from pyhybrid._engine.broadcast import spread
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.stream import WIDEST
from pyhybrid._kernels.walk import index_dtype
from pyhybrid._planning import compact
from pyhybrid._planning.equations import letters
from pyhybrid._planning.plan import FEWEST_TO_STREAM, ListedPlan, Plan
from pyhybrid._planning.structures import Full, Pattern
from pyhybrid._runtime import cache, memory, private
from pyhybrid._runtime.modes import is_watched, tracing
from pyhybrid.checks import InputError
from pyhybrid.sparse import coalesced


def torch_scatter_reduce(dim: int, src: Tensor, ind: Tensor, dim_size: int | None, aggr: str = "sum") -> Tensor:
    """Reduce the slices of `src` along `dim` into `dim_size` groups; slice `n` goes to group `ind[n]`.

    An empty group gives 0 (1 for `"mul"`). If `dim_size` is None, it is the largest index plus one.

    An `ind` of several dims names a group for each element, as in torch_scatter: its dims are the first ones of
    `src`, and it is repeated along the rest and along those of size 1.

    >>> torch_scatter_reduce(0, torch.tensor([-1.0, -4.0, 7.0]), torch.tensor([2, 2, 0]), 3, "max")
    tensor([ 7.,  0., -1.])
    >>> torch_scatter_reduce(1, torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[0, 0, 1], [1, 0, 1]]), 2)
    tensor([[ 3,  3],
            [ 5, 10]])
    """
    reduction = checks.reduction(aggr, "aggr")
    src = checks.tensor(src, "src")
    ind = checks.tensor(ind, "ind")
    ind = checks.indices(ind, "ind", ("nnz",) * max(ind.ndim, 1))
    dim = checks.dim(dim, src.ndim, "dim")
    size = None if dim_size is None else checks.size(dim_size, "dim_size")
    if ind.ndim > 1:
        return _scattered_in_lines(dim, src, ind, size, reduction)
    if src.shape[dim] != ind.shape[0]:
        raise InputError(
            f"ind has {ind.shape[0]} indices but src has size {src.shape[dim]} in dim {dim}; give one each"
        )
    plan: AnyPlan | None = _borrowing(src, ind, size)
    if plan is None:
        listing = Pattern.of(ind, None if size is None else (size,), "ind")
        plan = lookup.plan_onto("i->i", Full(listing.shape, listing.device), listing)
    if not dim:
        return aggregate(plan, src, reduction)
    return aggregate(plan, src.movedim(dim, 0), reduction).movedim(0, dim)


def _borrowing(src: Tensor, ind: Tensor, size: int | None) -> Plan | None:
    """Return a plan that reads the user's own index, if that would be streamed and no derivative will need it.

    Checking an index takes less time than copying it, or than comparing it with a copy.
    """
    if is_watched(src) or not (src.is_cpu and ind.is_cpu):
        return None
    kernels, count = kernels_for(ind.device), len(ind)
    is_streamed = kernels.streams and count >= FEWEST_TO_STREAM and src.numel() <= WIDEST * count
    if not is_streamed or ind.dtype not in (torch.int32, torch.int64) or memory.flaw_for_kernels(ind):
        return None
    (low,), (high,), _, is_sorted = kernels.keys.survey(ind[None])
    size = high + 1 if size is None else size
    checks.in_range(low, high, size, "ind", "the result")
    if is_sorted or size > count:
        return None
    return ListedPlan([(size,), (count,)], [ind, None], count, ind.device, narrows=False)


def _scattered_in_lines(dim: int, src: Tensor, ind: Tensor, size: int | None, reduction: str) -> Tensor:
    """Scatter by an index of several dims. Each of its lines along `dim` has groups of its own."""
    if ind.ndim > src.ndim or any(own not in (1, full) for own, full in zip(ind.shape, src.shape, strict=False)):
        raise InputError(
            f"ind has shape {list(ind.shape)}; it must be a vector, "
            f"or have the first sizes of src, {list(src.shape)}, or 1 in place of any"
        )
    # The dims along which the index is only repeated stay dense, so that whole rows are added at once.
    for other in () if tracing() else range(ind.ndim):
        if other != dim and ind.shape[other] > 1 and not ind.stride(other):
            ind = ind.narrow(other, 0, 1)
    listed = tuple([other for other in range(src.ndim) if other == dim or (other < ind.ndim and ind.shape[other] != 1)])
    front, place = tuple(range(len(listed))), listed.index(dim)
    sizes = [src.shape[other] for other in listed]
    lines = math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :])

    def build(index: Tensor) -> tuple[Pattern, int]:
        arranged = spread(index, src.ndim).movedim(listed, front)
        return _listing(arranged.reshape(lines[0], arranged.shape[place], lines[2]).expand(lines), size)

    if tracing():
        listing, groups = build(ind)
    else:
        key = ("lines", listed, lines, size)
        listing, groups = cache.from_tensor(ind, key, build, _private_copy, compact.holds_the_same)
    labels, rows = letters(len(listing.shape)), src.movedim(listed, front).flatten(0, len(listed) - 1)
    out = aggregate(
        lookup.plan_onto(f"{labels}->{labels}", Full(listing.shape, listing.device), listing), rows, reduction
    )
    return out.reshape(*sizes[:place], groups, *sizes[place + 1 :], *rows.shape[1:]).movedim(front, listed)


def _private_copy(index: Tensor) -> Tensor:
    return compact.private_copy(index.flatten()).view(index.shape)


def _listing(index: Tensor, groups: int | None) -> tuple[Pattern, int]:
    """Return the result's row for each element of an `[outer, length, inner]` index, and the number of groups."""
    if groups is None:
        groups = max(int(index.max()) + 1, 0) if index.numel() else 0
    shape = index.shape[0], groups, index.shape[2]
    dtype = torch.int64 if tracing() else index_dtype(math.prod(shape))
    outer = torch.arange(shape[0], dtype=dtype, device=index.device)[:, None, None]
    inner = torch.arange(shape[2], dtype=dtype, device=index.device)
    if tracing():
        # With a coordinate of their own, the groups are checked when the graph runs.
        coordinates = torch.stack(torch.broadcast_tensors(outer, index.long(), inner))
        return Pattern.checked(coordinates.flatten(1), shape, "ind"), groups
    if index.numel():
        low, high = map(int, index.aminmax())
        checks.in_range(low, high, groups, "ind", "the result")
    memory.require(math.prod(shape), index.device, "the result", "check dim_size and ind")
    rows = (outer * (groups * shape[2]) + inner).add(index.to(dtype), alpha=shape[2])
    return Pattern.checked(rows.flatten(), (math.prod(shape),), "ind"), groups


def coalesce(
    edge_index: Tensor, edge_attr: Tensor | Sequence[Tensor] | None = None, reduce: str = "sum"
) -> tuple[Tensor, Any]:
    """Sort `[dims, entries]` indices, and merge the attributes of duplicates: one tensor, or each of a list.

    >>> coalesce(torch.tensor([[1, 0, 1], [2, 2, 2]]), torch.tensor([1.0, 2.0, 3.0]))
    (tensor([[0, 1],
            [2, 2]]), tensor([2., 4.]))
    """
    reduction = checks.reduction(reduce, "reduce")
    edge_index = checks.indices(edge_index, "edge_index", ("sparse_dim", "nnz"))
    several = isinstance(edge_attr, list | tuple) and all(isinstance(part, Tensor) for part in edge_attr)
    parts: Any = edge_attr if several else [edge_attr]
    parts = [None if part is None else checks.tensor(part, "edge_attr") for part in parts]
    for part in parts:
        if part is not None and part.shape[:1] != edge_index.shape[1:]:
            raise InputError(
                f"edge_attr has shape {list(part.shape)}; it needs a row for each of {edge_index.shape[1]} entries"
            )
    pattern, parts = coalesced(Pattern.checked(edge_index, None, "edge_index"), parts, reduction)
    return pattern.tensor, parts if several else parts[0]


def ptr2batch(ptr: Tensor, dim_size: int | None = None) -> Tensor:
    """Return `batch`, of length `dim_size = ptr[-1]`, with `batch[ptr[i]:ptr[i + 1]] = i`.

    >>> ptr2batch(torch.tensor([0, 2, 2, 3]), 3)
    tensor([0, 0, 2])
    """
    ptr = checks.indices(ptr, "ptr", ("groups + 1",)).long()
    counts = ptr.diff()
    if tracing():
        valid = (ptr[0] == 0) & (counts >= 0).all() & (ptr[-1] == (ptr[-1] if dim_size is None else dim_size))
        private.assert_async(valid, "ptr must start at 0, never fall, and end at dim_size")
    else:
        if not len(ptr) or ptr[0] != 0 or (len(counts) and counts.min() < 0) or ptr.min() < 0:
            raise InputError(f"ptr must start at 0 and never fall, got {ptr}")
        end = int(ptr[-1])
        if dim_size is not None and checks.size(dim_size, "dim_size") != end:
            raise InputError(f"dim_size is {dim_size}, but ptr ends at {end}; they must be equal")
        memory.require(8 * end, ptr.device, "the result", "check ptr")
        dim_size = end
    return torch.repeat_interleave(counts, output_size=dim_size)


def deg2batch(deg: Tensor, dim_size: int | None = None) -> Tensor:
    """Return `batch`, of length `dim_size = deg.sum()`, which holds each `i` `deg[i]` times, in order.

    >>> deg2batch(torch.tensor([2, 0, 1]))
    tensor([0, 0, 2])
    """
    deg = checks.indices(deg, "deg", ("groups",)).long()
    if not tracing():
        if len(deg) and deg.min() < 0:
            raise InputError(f"deg holds {int(deg.min())}; a count cannot be negative")
        if dim_size is not None and checks.size(dim_size, "dim_size") != deg.sum():
            raise InputError(f"dim_size is {dim_size}, but deg adds up to {int(deg.sum())}; they must be equal")
    return ptr2batch(torch.cat([deg.new_zeros(1), deg.cumsum(0)]), dim_size)
