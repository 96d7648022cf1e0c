"""Reductions over any dims: of the entries, or of everything that a tensor with a fill value stands for."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, counts, is_integral, with_empty
from pyhybrid._engine.autograd import wants_gradient
from pyhybrid._engine.broadcast import spread, trimmed
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._engine.remembering import cached_on
from pyhybrid._functions import elementwise, fills, indexing, shapes
from pyhybrid._kernels.task import accumulator
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Full, Mask, Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import under_transform
from pyhybrid._runtime.precision import widest_float
from pyhybrid._tensor.base import Hybrid

_DENSE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "mul": torch.prod,
    "any": lambda values, dim: values.select(dim, 0),
}


def reduced(
    tensor: Hybrid,
    reduction: str,
    dims: tuple[int, ...],
    keepdim: bool,
    sparse: bool = False,
    empty: complex | None = None,
) -> Any:
    """Reduce over distinct dims, counted from the front. A group without entries is `empty`, if that is given.

    A sparse tensor gives a plain one, unless `sparse` is set or only dense dims are reduced.
    """
    sparse = sparse or (len(dims) > 0 and min(dims) >= tensor._structural_dim)
    if empty is not None:
        empty = checks.storable(empty, _dtype(tensor.dtype, reduction), "empty")
    if not tensor._has_fill:
        return _of_entries(tensor, reduction, dims, keepdim, sparse, empty)
    if not math.prod([tensor.shape[dim] for dim in dims]):
        # Every group is empty, even of absent entries.
        if empty is None:
            empty = int(reduction == "mul")
        return _of_entries(tensor._unfilled(), reduction, dims, keepdim, sparse, empty)

    result = _with_fill(tensor, reduction, dims, sparse)
    if keepdim:
        return result
    return shapes.squeeze(result, dims) if sparse else result.squeeze(dims)


def _of_entries(
    tensor: Hybrid, reduction: str, dims: tuple[int, ...], keepdim: bool, sparse: bool, empty: complex | None = None
) -> Any:
    structure = tensor._structure
    count = len(structure.shape)
    over_dense_dims = len(dims) > 0 and max(dims) >= count
    values: Tensor | None
    if over_dense_dims:
        structure, values = _over_dense_dims(tensor, reduction, dims, keepdim)
    else:
        values = tensor._values
    key = (count, dims, keepdim, sparse)
    target, plan, labels, out = cached_on(key, [structure], lambda: _route(structure, values, *key))
    reductions = aggregate(plan, values, reduction, True)
    if over_dense_dims:
        reductions = reductions.to(_dtype(tensor.dtype, reduction))

    if empty is not None and not isinstance(target, Pattern):
        reductions = with_empty(plan, reductions, empty)
        if target is not None:
            target = lookup.all_valid(target)
    if target is None:
        return reductions
    result = tensor._result(target, reductions, reduction != "mul")._following(tensor, labels, out)
    if empty is not None and isinstance(target, Pattern):
        return result._filled_with(empty)
    return result


class _Route(NamedTuple):
    """How to reduce a structure."""

    #: The result's structure, unless it is plain.
    target: Pattern | Mask | None
    plan: AnyPlan
    #: The labels of the tensor's structural dims, and of the result's.
    labels: str
    out: str


def _route(
    structure: Pattern | Mask, values: Tensor | None, count: int, dims: tuple[int, ...], keepdim: bool, sparse: bool
) -> _Route:
    """Plan a reduction of the first `count` dims over `dims`, and of any further structural dims."""
    labels = letters(len(structure.shape))
    units = letters(count, len(structure.shape))
    kept = [dim for dim in range(count) if keepdim or dim not in dims]
    out = "".join([units[dim] if dim in dims else labels[dim] for dim in kept])
    equation = f"{labels}->{out}"
    shape = tuple([1 if dim in dims else structure.shape[dim] for dim in kept])
    if isinstance(structure, Mask):
        return _Route(*lookup.masked_result(equation, shape, structure), labels[:count], out)
    if sparse:
        return _Route(*lookup.sparse_result(equation, structure), labels[:count], out)

    row_bytes = 4 if values is None else math.prod(values.shape[1:]) * values.dtype.itemsize
    remedy = "keep the result sparse with the method .reduce(aggr, dims, return_sparse=True)"
    memory.require(math.prod(shape) * row_bytes, structure.device, "the result", remedy)
    return _Route(None, lookup.plan_onto(equation, Full(shape, structure.device), structure), labels[:count], out)


def _dtype(dtype: torch.dtype, reduction: str) -> torch.dtype:
    """Return the dtype that torch would give."""
    if not is_integral(dtype) or reduction in ("max", "min", "any"):
        return dtype
    return torch.get_default_dtype() if reduction in ("mean", *checks.STATISTICS) else torch.int64


def _widened(values: Tensor, reduction: str) -> Tensor:
    if reduction == "mean" and is_integral(values.dtype):
        return values.to(widest_float(values.device))
    return values.to(accumulator(values.dtype)) if reduction in ("sum", "mean", "mul") else values


def _over_dense_dims(tensor: Hybrid, reduction: str, dims: tuple[int, ...], keepdim: bool) -> tuple[Any, Tensor]:
    """Reduce the dense dims among `dims`, or else make them the last structural ones."""
    structure = tensor._structure
    shape = tensor.denseshape
    count = len(structure.shape)
    rows = len(structure.rows)
    dense = [dim - count for dim in sorted(dims) if dim >= count]
    sizes = tuple([shape[dim] for dim in dense])
    rest = [1 if dim in dense else size for dim, size in enumerate(shape) if keepdim or dim not in dense]
    values = tensor._entries().movedim([rows + dim for dim in dense], list(range(rows, rows + len(dense))))
    # Ties share a gradient equally only within one reduction.
    shares_ties = reduction in ("max", "min") and (len(dense) < len(dims) or values.is_complex())
    if shares_ties or reduction in checks.STATISTICS or not math.prod(sizes):
        structure = lookup.extended(structure, sizes)
        return structure, values.reshape(*structure.rows, *rest)
    values = values.reshape(*structure.rows, math.prod(sizes), *rest)
    return structure, _DENSE[reduction](_widened(values, reduction), rows)


def _with_fill(tensor: Hybrid, reduction: str, dims: tuple[int, ...], sparse: bool) -> Any:
    """Reduce the stored entries and the absent ones together, and keep the dims."""
    pattern = tensor._structure
    shape = tensor.shape
    dtype = _dtype(tensor.dtype, reduction)
    count = len(pattern.shape)
    bare = tensor._unfilled()
    if not dims or min(dims) >= count or (reduction == "sum" and not tensor._has_fill_tensor):
        result = _of_entries(bare, reduction, dims, True, sparse or not dims)
        if isinstance(result, Tensor):
            return result
        result._fill = 0
        if tensor._has_fill_tensor:
            result._fill = trimmed(_over(_widened(fills.dense_fill(tensor), reduction), dims, reduction).to(dtype))
        return result if sparse else result.to_dense()
    if reduction == "any":
        first = indexing.getitem(tensor, tuple([slice(1 if dim in dims else None) for dim in range(len(shape))]))
        return first if sparse else first.to_dense()

    size = math.prod([1 if dim in dims else length for dim, length in enumerate(shape)]) * 8
    memory.require(size, tensor.device, "the result", "reduce over more dims, or a slice at a time")
    bare = bare._like(pattern, _widened(tensor._stored(), reduction))
    fill = _widened(fills.dense_fill(tensor), reduction)
    result = _total(bare, fill, dims, reduction).to(dtype)
    if not sparse:
        return result
    groups = _of_entries(bare._like(pattern, None), "any", tuple([dim for dim in dims if dim < count]), True, True)
    values = fills.at_entries(result, groups._structure).expand(*groups._structure.rows, *result.shape[count:])
    return groups._like(groups._structure, values)._filled_with(result)


def _over(values: Tensor, dims: tuple[int, ...], reduction: str) -> Tensor:
    """Reduce a plain tensor over several dims, and keep them."""
    if dims and reduction not in ("mul", "any"):
        return _DENSE[reduction](values, dims, True)
    for dim in dims:
        values = _DENSE[reduction](values, dim).unsqueeze(dim)
    return values


def _total(bare: Hybrid, fill: Tensor, dims: tuple[int, ...], reduction: str) -> Tensor:
    """Combine the stored entries with the fill value of each cell, weighted by the cell's absent entries."""
    pattern = bare._structure
    shape = bare.shape
    count = len(pattern.shape)
    volume = math.prod([shape[dim] for dim in dims])
    cells = tuple([fill.shape[dim] if dim in dims else shape[dim] for dim in range(count)])
    groups = tuple([1 if dim in dims else shape[dim] for dim in range(count)])
    if cells != groups and not fills.is_small(cells + shape[count:], bare._values, fill):
        # The fill varies along a reduced dim. A sum can still start from all of it and correct the stored entries.
        if reduction not in ("sum", "mean") or not fill.isfinite().all():
            fills.require_small(cells + shape[count:])
        fill = fill if is_integral(fill.dtype) else fill.to(torch.promote_types(fill.dtype, widest_float(fill.device)))
        repeats = volume // math.prod([fill.shape[dim] for dim in dims])
        total = _of_entries(elementwise.combined(torch.sub, bare, fill), "sum", dims, True, False)
        total = total + _over(fill, dims, "sum") * repeats
        return total / float(volume) if reduction == "mean" else total
    absent = fills.absent(pattern, cells, len(shape))
    stored = _of_entries(bare, "sum" if reduction == "mean" else reduction, dims, True, False)
    if reduction == "mul":
        return stored * _over(torch.where(absent > 0, fill, 1) ** absent, dims, "mul")
    if reduction in ("sum", "mean"):
        total = stored + _over(torch.where(absent > 0, fill, 0) * absent, dims, "sum")
        return total / float(volume) if reduction == "mean" else total

    # A group's stored extremum stands in for its cells that have no absent entries.
    reached = spread(counts(fills.cell_plan(pattern, groups)) > 0, len(shape))
    candidates = torch.where(absent > 0, fill.detach(), stored.detach())
    best = _over(candidates, dims, reduction)
    best = torch.where(reached, (torch.maximum if reduction == "max" else torch.minimum)(stored.detach(), best), best)
    if not (wants_gradient([stored, fill]) or under_transform()) or is_integral(best.dtype):
        return best
    ties = _of_entries(elementwise.combined(torch.eq, bare.detach(), best), "sum", dims, True, False)
    weights = absent * (fill == best)
    change = ties * _change(stored) + _over(weights * _change(fill), dims, "sum")
    return best + change / (ties + _over(weights, dims, "sum")).clamp_min(1)


def _change(values: Tensor) -> Tensor:
    """Return zeros that have the derivative of `values`."""
    finite = torch.where(values.isfinite(), values, 0)
    return finite - finite.detach()
