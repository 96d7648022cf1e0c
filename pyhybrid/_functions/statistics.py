"""Variance, softmax and the like, composed of reductions and elementwise functions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import is_integral
from pyhybrid._engine.reductions import root_of
from pyhybrid._engine.softmax import softmax_over
from pyhybrid._functions import entries, fills
from pyhybrid._functions.elementwise import combined
from pyhybrid._functions.reductions import reduced
from pyhybrid._kernels.task import accumulator
from pyhybrid._planning.equations import letters, without
from pyhybrid._runtime.precision import widest_float
from pyhybrid._tensor.base import HybridTensor, as_plain
from pyhybrid.checks import InputError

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
    return as_plain(result)


def _finished(sums: Any, function: Callable[[Tensor], Tensor], dims: Dims, keepdim: bool) -> Any:
    result = function(sums) if isinstance(sums, Tensor) else sums.tuplewiseapply(function)
    return result if keepdim else result.squeeze(dims)


def _sizes(tensor: HybridTensor[Any], dims: Dims) -> Tensor:
    """Return the number of entries in each group."""
    if tensor._has_fill:
        size = float(math.prod([tensor.shape[dim] for dim in dims]))
        return torch.full((), size, dtype=widest_float(tensor.device), device=tensor.device)
    return entries.count(tensor, dims)


def variance(tensor: HybridTensor[Any], dims: Dims, correction: float, keepdim: bool, root: bool) -> Any:
    """Return the variance or its `root`: 0 for an empty group, and as in torch NaN for one that is too small."""
    if _is_fused(tensor, dims):
        return _fused_variance(tensor, dims, correction, keepdim, root)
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
        return (root_of(result) if root else result).to(real)

    return _finished(reduced(squares, "sum", dims, True), finish, dims, keepdim)


def _fused_variance(tensor: HybridTensor[Any], dims: Dims, correction: float, keepdim: bool, root: bool) -> Any:
    def corrected(result: Tensor) -> Tensor:
        sizes = _sizes(tensor, dims).to(accumulator(result.dtype))
        factors = torch.where(sizes > 0, sizes / (sizes - correction).clamp_min(0), 1)
        return (result * (factors.sqrt() if root else factors)).to(result.dtype)

    if not correction:
        return reduced(tensor, "std" if root else "var", dims, keepdim)
    return _finished(reduced(tensor, "std" if root else "var", dims, True), corrected, dims, keepdim)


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
    if _is_fused(tensor, dims):
        return reduced(tensor, "logsumexp", dims, keepdim)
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


def with_fill(tensor: HybridTensor[Any], reduction: str, dims: Dims, keepdim: bool, sparse: bool) -> Any:
    """Do what `reduce` does for `"logsumexp"`, `"var"` or `"std"`, on a tensor whose absent entries count."""
    if sparse and not _is_dense(tensor, dims):
        raise InputError(f"{reduction} counts the fill value in every group; leave out return_sparse")
    if reduction == "logsumexp":
        return logsumexp(tensor, dims, keepdim)
    return variance(tensor, dims, 0, keepdim, reduction == "std")


def softmax(tensor: HybridTensor[Any], dims: Dims, log: bool) -> Any:
    """Return the softmax or its `log` over the entries. A group of -inf gives zeros, with a finite gradient."""
    x, dtype = _floats(tensor)
    if _is_fused(x, dims):
        return _fused_softmax(x, dims, log).to(dtype)
    if _is_dense(x, dims) and len(dims) == 1:
        (dim,) = _from_end(x, dims)

        def dense(values: Tensor) -> Tensor:
            lost = values.isneginf().all(dim, True)
            result = (torch.log_softmax if log else torch.softmax)(values.masked_fill(lost, 0), dim)
            return result.masked_fill(lost, -torch.inf if log else 0)

        return fills.mapped(x, dense).to(dtype)
    shifted = combined(torch.sub, x, _shift(x, dims))
    powers = combined(torch.exp, shifted)
    sums = _nonzero(_groups(powers, "sum", dims))
    return (combined(torch.sub, shifted, sums.log()) if log else combined(torch.div, powers, sums)).to(dtype)


def _is_fused(x: HybridTensor[Any], dims: Dims) -> bool:
    """Tell whether the groups are made of real entries alone."""
    return len(dims) > 0 and max(dims) < x._structural_dim and not (x._has_fill or x.dtype.is_complex)


def _fused_softmax(x: HybridTensor[Any], dims: Dims, log: bool) -> HybridTensor[Any]:
    structure, values = x._structure, x._stored()
    entry = letters(x._structural_dim)
    group = without(entry, dims)
    groups = lookup.groups_of(f"{entry}->{group}", structure)
    pool = lookup.plan_onto(f"{entry}->{group}", groups, structure)
    repeat = lookup.plan_onto(f"{group}->{entry}", structure, groups)
    return x._like(structure, softmax_over(pool, repeat, values, log))
