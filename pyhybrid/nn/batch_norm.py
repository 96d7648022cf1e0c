"""Batch normalisation of any number of rows, and on the CPU as one step with ReLU, which keeps only its input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyhybrid._engine.autograd import transformed
from pyhybrid._kernels import fused, kernels_for
from pyhybrid._kernels.task import accumulator
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import tracing, under_transform
from pyhybrid.nn.submodules import is_plain

# Below this many values, torch's two calls take less time.
_FUSED_FROM = 1 << 16


def activated(norm: Any, activation: nn.Module, rows: Tensor) -> Tensor:
    """Return `activation(norm(rows))`."""
    if not is_plain(norm, nn.BatchNorm1d):
        return activation(_called(norm, rows))
    usual = norm.track_running_stats
    usual = usual and norm.weight is not None and norm.bias is not None and norm.momentum is not None
    # torch's module refuses a single row, and so cannot be traced for a count that depends on the data.
    if usual and (torch.compiler.is_compiling() or len(rows) < 2):
        return activation(_written_out(norm, rows))
    if usual and is_plain(activation, type(activation)) and fuses(norm, activation, rows):
        return _with_relu(norm, rows)
    return activation(_called(norm, rows))


def _called(norm: nn.Module, rows: Tensor) -> Tensor:
    """Call any normalisation. With too few rows for statistics, a batch normalisation takes its running ones."""
    has_fallback = isinstance(norm, nn.BatchNorm1d) and norm.training and norm.track_running_stats
    if not has_fallback or torch.compiler.is_compiling() or len(rows) > 1:
        return norm(rows)
    try:
        return norm.eval()(rows)
    finally:
        norm.train()


def _written_out(norm: Any, rows: Tensor) -> Tensor:
    """Normalise. Fewer than two rows have no statistics of their own, and take the running ones."""
    mean, variance, wide = norm.running_mean, norm.running_var, rows.to(accumulator(rows.dtype))
    if norm.training:
        count = wide.new_full((), rows.shape[0])
        mean = torch.where(count > 1, wide.sum(0) / count.clamp_min(1), mean)
        squares = (wide - mean).square().sum(0)
        unbiased = torch.where(count > 1, squares / (count - 1).clamp_min(1), variance)
        variance = torch.where(count > 1, squares / count.clamp_min(1), variance)
        _track(norm, mean.detach(), unbiased.detach())
    return ((wide - mean) * (variance + norm.eps).rsqrt() * norm.weight + norm.bias).to(rows.dtype)


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), norm.momentum)
    norm.running_var.lerp_(variance.to(norm.running_var.dtype), norm.momentum)
    norm.num_batches_tracked.add_(1)


def fuses(norm: Any, activation: nn.Module, rows: Tensor) -> bool:
    """Tell whether one kernel can stand in for a usual `BatchNorm1d` and the activation."""
    if not norm.training or tracing() or under_transform() or type(activation) is not nn.ReLU:
        return False
    hooked = private.has_hooks(norm) or private.has_hooks(activation)
    suits = rows.dtype in (torch.float32, torch.float64) and rows.numel() >= _FUSED_FROM and not hooked
    same = all(part.dtype is rows.dtype and part.is_cpu for part in (rows, norm.weight, norm.bias))
    return same and suits and rows.shape[1] == len(norm.weight) and kernels_for(rows.device).name == "numba"


def _with_relu(norm: Any, rows: Tensor) -> Tensor:
    from pyhybrid._kernels.numba import normalisation  # importing Numba takes a while

    rows = rows.contiguous()
    with torch.no_grad():
        mean, variance = normalisation.moments(rows)
        _track(norm, mean, variance * (len(rows) / (len(rows) - 1)))
    precision = (variance + norm.eps).rsqrt_()
    return _NormalisedReLU.apply(rows, norm.weight, norm.bias, mean, precision, norm.eps, normalisation)


class _NormalisedReLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, precision: Tensor, eps: float, kernels: Any
    ) -> Tensor:
        ctx.eps, ctx.kernels = eps, kernels
        ctx.save_for_backward(rows, weight, bias, mean, precision)
        return kernels.forward(rows, mean, weight * precision, bias.contiguous())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        rows, weight, bias, mean, precision = ctx.saved_tensors
        if torch.is_grad_enabled() or transformed(upstream):
            # Higher derivatives go through torch's own.
            pull = torch.func.vjp(
                lambda x, w, b: F.batch_norm(x, None, None, w, b, True, 0, ctx.eps).relu(),
                rows,
                weight,
                bias,
            )[1]
            return *pull(upstream[0]), None, None, None, None
        found = ctx.kernels.backward(
            rows, mean, weight * precision, bias.contiguous(), precision, fused.flat(upstream[0])
        )
        return *found, None, None, None, None
