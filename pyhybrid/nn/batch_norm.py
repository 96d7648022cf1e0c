"""Batch normalisation of any number of rows, in one step with the activation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pyhybrid._engine import normalisation
from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.task import accumulator
from pyhybrid._runtime.modes import tracing, under_transform
from pyhybrid.nn.submodules import is_plain

#: Below this many values, torch's two calls take less time. On a GPU, the passes saved must pay for a dozen launches.
FUSED_FROM = {"numba": 1 << 16, "triton": 1 << 24}
_ACTIVATIONS = frozenset(
    getattr(nn, name)
    for name in """
    CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 SELU
    SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Threshold
    """.split()  # noqa: SIM905
)


def activated(norm: Any, activation: nn.Module, rows: Tensor) -> Tensor:
    """Return `activation(norm(rows))`."""
    if not is_plain(norm, nn.BatchNorm1d):
        return activation(_called(norm, rows))
    usual = norm.track_running_stats
    usual = usual and norm.weight is not None and norm.bias is not None and norm.momentum is not None
    # torch's module refuses a single row, and so cannot be traced for a count that depends on the data.
    if usual and (torch.compiler.is_compiling() or len(rows) < 2):
        return activation(_written_out(norm, rows))
    if usual and fuses(norm, activation, rows):
        return _fused(norm, activation, rows)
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


def fuses(norm: nn.BatchNorm1d, activation: nn.Module, rows: Tensor) -> bool:
    """Tell whether the kernels can stand in for a usual, plain `BatchNorm1d` and the activation."""
    if not norm.training or tracing() or under_transform():
        return False
    if rows.numel() < FUSED_FROM.get(kernels_for(rows.device).name, math.inf):
        return False
    if type(activation) not in _ACTIVATIONS or not is_plain(activation, type(activation)):
        return False
    parameters = (norm.weight, norm.bias, *activation.parameters())
    fits = all(x.dtype is accumulator(rows.dtype) and x.device == rows.device for x in parameters)
    return fits and rows.is_floating_point() and rows.shape[1:] == norm.weight.shape


def _fused(norm: nn.BatchNorm1d, activation: nn.Module, rows: Tensor) -> Tensor:
    rows = rows.contiguous()
    with torch.no_grad():
        mean, variance = normalisation.moments(rows)
        _track(norm, mean, variance * (len(rows) / (len(rows) - 1)))
    return normalisation.normalised(rows, norm.weight, norm.bias, mean, variance, norm.eps, activation)
