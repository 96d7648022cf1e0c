"""The linear map of many rows, by the fastest routine for it."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid._engine.backward import plain_gradient
from pyhybrid._kernels import dense
from pyhybrid._runtime.modes import tracing, under_transform


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(rows, weight, bias)`."""
    kernels = _kernels(rows, weight)
    if kernels is None or not (bias is None or (dense.is_readable(bias) and bias.shape == weight.shape[:1])):
        return F.linear(rows, weight, bias)
    return _Linear.apply(kernels, rows, weight, bias)


def add_linear(total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Add `F.linear(rows, weight)` to a fresh total, in place."""
    kernels, shape = _kernels(rows, weight), (rows.shape[0], weight.shape[0])
    if kernels is None or not (dense.is_readable(total) and total.is_contiguous() and total.shape == shape):
        return total.addmm_(rows.to(total.dtype), weight.T.to(total.dtype))
    return _Linear.apply(kernels, rows, weight, total)


def _kernels(rows: Tensor, weight: Tensor) -> ModuleType | None:
    if under_transform() or torch.is_autocast_enabled("cpu"):
        return None
    return dense.kernels_of(rows, weight)


class _Linear(torch.autograd.Function):
    """Adds the product to a bias, or in place to a matrix."""

    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, rows: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
        _, needs_rows, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if needs_weight else None, weight if needs_rows else None)
        out = kernels.linear(rows, weight, addend)
        ctx.kernels = kernels
        ctx.is_in_place = out is addend
        if ctx.is_in_place:
            ctx.mark_dirty(addend)
        return out

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), upstream = ctx.saved_tensors, plain_gradient(upstreams[0])
        _, needs_rows, needs_weight, needs_addend = ctx.needs_input_grad
        of_rows = of_weight = of_addend = None
        with torch.autocast("cpu", enabled=False):
            if needs_rows:
                of_rows = linear(upstream, weight.T)
            if needs_weight:
                # The kernel gives no derivatives of its own, and both operands must still be what it can read.
                is_plain = not (torch.is_grad_enabled() or tracing() or under_transform())
                kernels = ctx.kernels if is_plain and dense.is_readable(rows) and dense.is_readable(upstream) else None
                of_weight = upstream.T @ rows if kernels is None else kernels.transposed_product(upstream, rows)
        if needs_addend:
            of_addend = upstream if ctx.is_in_place else upstream.sum(0)
        return None, of_rows, of_weight, of_addend
