"""Norms of the entries, and what is scaled by them."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.aggregate import is_integral
from pyhybrid._functions import fills, indexing, signatures
from pyhybrid._functions.broadcasting import hybrids_among, lined_up
from pyhybrid._functions.elementwise import Rule, combined
from pyhybrid._functions.neural.entries import AnyTensor, operand
from pyhybrid._functions.reductions import reduced
from pyhybrid._kernels.task import accumulator
from pyhybrid._tensor.base import Hybrid, as_plain
from pyhybrid.checks import Dims, InputError


def widened(tensor: Hybrid, user: str) -> Hybrid:
    """Return a tensor in the dtype that its statistics are computed in."""
    if is_integral(tensor.dtype):
        raise InputError(f"{user} needs floating-point values, got {tensor.dtype}; convert with .float()")
    return tensor.to(accumulator(tensor.dtype))


def has_too_many_groups(tensor: Hybrid, dims: Sequence[int]) -> bool:
    """Tell whether a statistic over `dims` must stay sparse, since a plain one would be far larger than the tensor."""
    groups = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
    return not tensor._has_fill and not fills.is_small(groups, tensor._values)


def _real(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a norm. Dynamo cannot trace `to_real`, so real dtypes avoid it."""
    return dtype.to_real() if dtype.is_complex else dtype


def _power(magnitudes: Tensor, exponent: float, at_zero: float = 0.0) -> Tensor:
    """Raise to a power, with a derivative of 0 at 0, as torch's norms have."""
    zero = magnitudes == 0
    return (magnitudes.masked_fill(zero, 1) ** exponent).masked_fill(zero, at_zero)


def _norms(tensor: Hybrid, order: float, dims: tuple[int, ...], keepdim: bool, sparse: bool = False) -> AnyTensor:
    """Return the norm of each group of entries. That of an empty group is 0."""
    wide = widened(tensor, "a norm")
    if dims and min(dims) >= tensor._structural_dim:
        last = [dim - tensor.ndim for dim in dims]
        return fills.mapped(tensor, lambda values: torch.linalg.vector_norm(values, order, last, keepdim))
    real = _real(tensor.dtype)
    if math.isinf(order):
        return reduced(combined(torch.abs, wide), "max" if order > 0 else "min", dims, keepdim, sparse).to(real)

    def term(values: Tensor) -> Tensor:
        if order == 2:
            return (values * values.conj()).real
        if order == 1:
            return values.abs()
        if order == 0:
            return values.abs().sign()
        return _power(values.abs(), order, at_zero=0.0 if order > 0 else torch.inf)

    def root(sums: Tensor) -> Tensor:
        return (sums if order in (0, 1) else _power(sums, 1 / order)).to(real)

    sums = reduced(combined(term, wide), "sum", dims, keepdim, sparse)
    return root(sums) if isinstance(sums, Tensor) else combined(root, sums)


def vector_norm(
    x: Hybrid, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> AnyTensor:
    """See `torch.linalg.vector_norm`."""
    dims = () if dim is None else checks.dims(dim, max(x.ndim, 1), "dim")
    if not dims or not x.ndim:
        dims = tuple(range(x.ndim))
    norms = _norms(signatures.cast(x, dtype), ord, dims, keepdim)
    return as_plain(norms) if dim is None else norms


def norm(
    input: Hybrid,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> AnyTensor:
    """See `torch.norm`, which takes any dims as one vector."""
    if p is None or p == "fro":
        p = 2
    if isinstance(p, str):
        raise _needs_singular_values(p)
    return vector_norm(input, p, dim, keepdim, dtype=dtype)


def matrix_norm(
    input: Hybrid,
    ord: float | str = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> AnyTensor:
    """See `torch.linalg.matrix_norm`."""
    dims = checks.dims((-2, -1) if dim is None else dim, input.ndim, "dim")
    if len(dims) != 2:
        raise InputError(f"dim is {list(dims)}; a matrix norm needs two dims")
    input = signatures.cast(input, dtype)
    if ord == "fro":
        norms = _norms(input, 2, dims, keepdim)
    elif isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise _needs_singular_values(ord)
    else:
        summed = dims[0] if abs(ord) == 1 else dims[1]
        sums = reduced(combined(torch.abs, widened(input, "a norm")), "sum", (summed,), True, sparse=True)
        norms = reduced(sums, "max" if ord > 0 else "min", dims, keepdim).to(_real(input.dtype))
    return as_plain(norms) if dim is None and input.ndim == 2 else norms


def linalg_norm(
    input: Hybrid,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> AnyTensor:
    """See `torch.linalg.norm`, which takes two dims as a matrix."""
    count = input.ndim if dim is None else len(checks.dims(dim, input.ndim, "dim"))
    if ord is None:
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    if count == 2:
        return matrix_norm(input, ord, dim, keepdim, dtype=dtype)
    if count > 2 or isinstance(ord, str):
        raise InputError(f"ord is {ord!r}, which is no norm over {count} dims; use torch.linalg.vector_norm")
    return vector_norm(input, ord, dim, keepdim, dtype=dtype)


def _needs_singular_values(order: float | str) -> InputError:
    return InputError(
        f"the matrix norm of order {order!r} is not supported, only 'fro', ±1 and ±inf; for one of the singular "
        "values, call .to_dense() first if the missing entries are zeros"
    )


def normalize(input: Hybrid, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Hybrid:
    """See `F.normalize`."""
    dims = tuple(range(input.ndim)) if dim is None else checks.dims(dim, input.ndim, "dim")
    # In half precision, a norm may overflow and `eps` is 0.
    wide = widened(input, "normalize")
    norms = _norms(wide, p, dims, True, has_too_many_groups(input, dims))
    scaled = combined(lambda values, norm: values / norm.clamp_min(eps), wide, norms, rule=Rule.QUOTIENT)
    return scaled.to(input.dtype)


def cosine_similarity(x1: AnyTensor, x2: AnyTensor, dim: int = 1, eps: float = 1e-8) -> AnyTensor:
    """See `F.cosine_similarity`. Masked vectors are compared where both are valid, and sparse ones have zeros."""
    pair: list[AnyTensor] = lined_up([operand(x1, "x1"), operand(x2, "x2")])[0]  # type: ignore[assignment]
    dim = checks.dim(dim, pair[0].ndim, "dim")
    if any(part._is_masked for part in hybrids_among(pair)):
        pair = [combined(_first, *pair), combined(_first, *pair[::-1])]
    length = max(part.shape[dim] for part in pair)
    units = [_unit_vectors(part, dim, length, eps) for part in pair]
    return reduced(combined(torch.mul, *units, rule=Rule.PRODUCT), "sum", (dim,), False)


def _first(first: Tensor, second: Tensor) -> Tensor:
    return torch.broadcast_tensors(first, second)[0]


def _unit_vectors(tensor: AnyTensor, dim: int, length: int, eps: float) -> AnyTensor:
    """Normalise along `dim`, after broadcasting it to `length`."""
    shape = (*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])
    if isinstance(tensor, Tensor):
        return F.normalize(tensor.expand(shape), dim=dim, eps=eps)
    return normalize(indexing.expanded(tensor, shape), dim=dim, eps=eps)
