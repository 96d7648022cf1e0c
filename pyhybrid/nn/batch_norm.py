"""Training-mode batch normalisation and ReLU as one step on the CPU, which keeps only its input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyhybrid.kernels import fused, kernels_for
from pyhybrid.modes import tracing, under_transform
from pyhybrid.ops import transformed

# Below this many values, torch's two calls take less time.
_FUSED_FROM = 1 << 16


def fuses(norm: nn.Module, activation: nn.Module, rows: Tensor) -> bool:
    """Tell whether `with_relu` can stand in for the two modules."""
    if tracing() or under_transform() or type(norm) is not nn.BatchNorm1d or type(activation) is not nn.ReLU:
        return False
    hooked = any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in (norm, activation))
    usual = norm.training and norm.affine and norm.track_running_stats and norm.momentum is not None and not hooked
    suits = rows.dtype in (torch.float32, torch.float64) and rows.numel() >= _FUSED_FROM and len(rows) > 1
    same = usual and all(part.dtype is rows.dtype and part.is_cpu for part in (rows, norm.weight, norm.bias))
    return same and suits and rows.shape[1] == len(norm.weight) and kernels_for(rows.device).name == "numba"


def with_relu(norm: Any, rows: Tensor) -> Tensor:
    """Return `relu(norm(rows))`, and update the running statistics."""
    from pyhybrid.kernels.cpu import normalisation  # importing Numba takes a while

    rows = rows.contiguous()
    with torch.no_grad():
        mean, variance = normalisation.moments(rows)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (len(rows) / (len(rows) - 1)), norm.momentum)
        norm.num_batches_tracked.add_(1)
    return _NormalisedReLU.apply(
        rows, norm.weight, norm.bias, mean, (variance + norm.eps).rsqrt_(), norm.eps, normalisation
    )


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
