"""Variance, softmax and the like, composed of reductions and elementwise functions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, is_integral
from pyhybrid._engine.broadcast import spread
from pyhybrid._functions import fills
from pyhybrid._functions.elementwise import combined
from pyhybrid._functions.reductions import reduced
from pyhybrid._kernels.walk import accumulator
from pyhybrid._planning.equations import letters, without
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime.modes import tracing, under_transform
from pyhybrid._tensor.base import HybridTensor

Dims = tuple[int, ...]


def _is_dense(tensor: HybridTensor[Any], dims: Dims) -> bool:
    return len(dims) > 0 and min(dims) >= len(tensor._structure.shape)


def _from_end(tensor: HybridTensor[Any], dims: Dims) -> list[int]:
    return [dim - tensor.ndim for dim in dims]


def _floats(tensor: HybridTensor[Any]) -> tuple[Any, torch.dtype]:
    """Return a tensor in the dtype to compute in, and the dtype of the result."""
    dtype = torch.get_default_dtype() if is_integral(tensor.dtype) else tensor.dtype
    return tensor.to(accumulator(dtype)), dtype


def _plain(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result.to_dense()


def _finished(sums: Any, function: Callable[[Tensor], Tensor], dims: Dims, keepdim: bool) -> Any:
    result = function(sums) if isinstance(sums, Tensor) else sums.tuplewiseapply(function)
    return result if keepdim else result.squeeze(dims)


def _sizes(tensor: HybridTensor[Any], dims: Dims) -> Tensor:
    """Return the number of entries in each group."""
    count, shape = len(tensor._structure.shape), tensor.shape
    if tensor._fill is not None:
        return torch.tensor(float(math.prod([shape[dim] for dim in dims])), dtype=torch.float64)
    ones = torch.ones((), dtype=torch.int64, device=tensor.device)
    each = tensor._like(tensor._structure, ones.expand(tensor._structure.rows + (1,) * tensor.dense_dim))
    sizes = _plain(reduced(each, "sum", tuple([dim for dim in dims if dim < count]), True))
    return sizes * math.prod([shape[dim] for dim in dims if dim >= count])


def variance(tensor: HybridTensor[Any], dims: Dims, correction: float, keepdim: bool, root: bool) -> Any:
    """Return the variance or its `root`: 0 for an empty group, and as in torch NaN for one that is too small."""
    x, dtype = _floats(tensor)
    real = dtype.to_real() if dtype.is_complex else dtype
    if _is_dense(x, dims):
        plain: Any = torch.std if root else torch.var
        dense = fills.mapped(
            x, lambda values: plain(values, _from_end(x, dims), correction=correction, keepdim=keepdim)
        )
        return dense.to(real)
    sizes, mean = _sizes(x, dims), _plain(reduced(x, "mean", dims, True))
    squares = combined(lambda values, mean: ((change := values - mean) * change.conj()).real, x, mean)

    def finish(sums: Tensor) -> Tensor:
        result = sums / torch.where(sizes > 0, (sizes - correction).clamp_min(0), 1).to(sums.dtype)
        # The root has no derivative at 0, where torch gives a gradient of 0.
        return (torch.where(result == 0, 0, result.where(result != 0, 1).sqrt()) if root else result).to(real)

    return _finished(reduced(squares, "sum", dims, True), finish, dims, keepdim)


def _groups(x: Any, reduction: str, dims: Dims) -> Any:
    """Reduce for broadcasting back: to a plain tensor, unless that would be far larger than `x`."""
    groups = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return (
        _plain(reduced(x, reduction, dims, True))
        if fills.is_small(groups, x._values)
        else reduced(x, reduction, dims, True, True)
    )


def _shift(x: Any, dims: Dims) -> Any:
    """Return what to subtract so that no exponential overflows."""
    return _groups(torch.real(x.detach()), "max", dims).nan_to_num(0, 0, 0)


def _nonzero(sums: Any) -> Any:
    return torch.where(sums != 0, sums, 1)


def logsumexp(tensor: HybridTensor[Any], dims: Dims, keepdim: bool) -> Any:
    """Return log Σ exp. An empty group gives 0, and a group of -inf has a finite gradient."""
    x, dtype = _floats(tensor)

    def finish(sums: Tensor, shift: Tensor) -> Tensor:
        return torch.where(sums == 0, -torch.inf, _nonzero(sums).log() + shift).to(dtype)

    if _is_dense(x, dims):

        def dense(values: Tensor) -> Tensor:
            if not values.numel():
                return values.logsumexp(_from_end(x, dims), keepdim).to(dtype)
            shift = values.detach().real.amax(_from_end(x, dims), True).nan_to_num(0, 0, 0)
            result = finish((values - shift).exp().sum(_from_end(x, dims), True), shift)
            return result if keepdim else result.squeeze(_from_end(x, dims))

        return fills.mapped(x, dense)
    shift, sizes = _shift(x, dims), _sizes(x, dims)
    sums = reduced(combined(lambda values, shift: (values - shift).exp(), x, shift), "sum", dims, True)
    return _finished(sums, lambda sums: torch.where(sizes > 0, finish(sums, shift), 0), dims, keepdim)


def softmax(tensor: HybridTensor[Any], dim: int, log: bool) -> Any:
    """Return the softmax or its `log` over the entries. A group of -inf gives zeros, with a finite gradient."""
    x, dtype = _floats(tensor)
    if _is_dense(x, (dim,)):

        def dense(values: Tensor) -> Tensor:
            lost = values.isneginf().all(dim - x.ndim, True)
            result = (torch.log_softmax if log else torch.softmax)(values.masked_fill(lost, 0), dim - x.ndim)
            return result.masked_fill(lost, -torch.inf if log else 0)

        return fills.mapped(x, dense).to(dtype)
    if not (log or tracing() or under_transform()) and x._fill is None and isinstance(x._structure, Pattern):
        return x._like(x._structure, _Softmax.apply(x._stored(), x._structure, dim).to(dtype))
    if isinstance(x._structure, Mask) and x.device.type == "cpu" and x.numel() and not (tracing() or under_transform()):
        # torch's own is fastest on padded data. It needs a number above -inf in every group.
        mask = spread(x._structure.tensor, x.ndim)
        padded = x._stored().where(mask, torch.where(mask.any(dim, True), -torch.inf, 0).to(x.dtype))
        if padded.detach().amax(dim).min() > -torch.inf:
            return x._like(x._structure, (torch.log_softmax if log else torch.softmax)(padded, dim).to(dtype))
    shifted = combined(torch.sub, x, _shift(x, (dim,)))
    powers = combined(torch.exp, shifted)
    sums = _nonzero(_groups(powers, "sum", (dim,)))
    return (combined(torch.sub, shifted, sums.log()) if log else combined(torch.div, powers, sums)).to(dtype)


class _Softmax(torch.autograd.Function):
    """Softmax over a sparse dim in three buffers, where the composed form takes seven."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, pattern: Pattern, dim: int) -> Tensor:
        entry = letters(len(pattern.shape))
        group = without(entry, [dim])
        groups = lookup.groups_of(f"{entry}->{group}", pattern)
        pool, repeat = (
            lookup.plan_onto(f"{entry}->{group}", groups, pattern),
            lookup.plan_onto(f"{group}->{entry}", pattern, groups),
        )
        powers = aggregate(repeat, aggregate(pool, values, None, "max").nan_to_num_(0, 0, 0).neg_(), None, "sum")
        sums = _nonzero(aggregate(pool, powers.add_(values).exp_(), None, "sum"))
        out = aggregate(
            lookup.plan_onto(f"{entry},{group}->{entry}", pattern, pattern, groups), powers, sums.reciprocal_(), "sum"
        )
        ctx.plans = lookup.plan_onto(f"{entry},{entry}->{group}", groups, pattern, pattern), repeat
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        (out,), (pool, repeat) = ctx.saved_tensors, ctx.plans
        centre = aggregate(repeat, -aggregate(pool, upstream[0], out, "sum"), None, "sum")
        return centre.add_(upstream[0]).mul_(out), None, None
