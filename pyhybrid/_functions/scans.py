"""Running sums and products, which pass over missing entries."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions import fills, groups
from pyhybrid._functions.signatures import cast
from pyhybrid._tensor.base import Hybrid


def cumsum(input: Hybrid, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """Give each entry the sum of the entries up to it along `dim`."""
    return _scanned(cast(input, dtype), dim, lambda values, dim: values.cumsum(dim, dtype=dtype), "cumsum", 0)


def cumprod(input: Hybrid, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """Give each entry the product of the entries up to it along `dim`."""
    return _scanned(cast(input, dtype), dim, lambda values, dim: values.cumprod(dim, dtype=dtype), "cumprod", 1)


def _scanned[H: Hybrid](
    tensor: H, dim: int, scan: Callable[[Tensor, int], Tensor], name: str, neutral: int
) -> H | Tensor:
    dim = checks.dim(dim, tensor.ndim, "dim")
    if dim >= tensor._structural_dim:
        return fills.mapped(tensor, lambda values: scan(values, dim - tensor.ndim))
    if tensor._has_fill:
        return scan(fills.written_out(tensor, name), dim)

    def padded(values: Tensor, valid: Tensor, dim: int) -> Tensor:
        return scan(torch.where(valid, values, values.new_full((), neutral)), dim)

    return tensor._like(tensor._structure, groups.along(tensor, dim, padded))
