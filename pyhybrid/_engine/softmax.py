"""The softmax over groups of entries."""

from typing import Any

import torch
from torch import Tensor

from pyhybrid._engine.aggregate import aggregate, reduce_message
from pyhybrid._engine.autograd import transformed, wants_gradient
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._engine.messages import applying
from pyhybrid._kernels.task import OUT
from pyhybrid._runtime.modes import tracing


def softmax_over(pool: AnyPlan, repeat: AnyPlan, values: Tensor, log: bool) -> Tensor:
    """Return the softmax or its log. `pool` takes each entry to its group, and `repeat` takes it back."""
    if tracing() or not wants_gradient((values,)) or transformed((values,)):
        return _composed(pool, repeat, values, log)
    return _Softmax.apply(pool, repeat, values, log)


def _composed(pool: AnyPlan, repeat: AnyPlan, values: Tensor, log: bool) -> Tensor:
    peak = aggregate(pool, values.detach(), "max")
    total = reduce_message(pool, applying("shifted_exp", (1, OUT)), (values, peak))
    return reduce_message(repeat, applying("log_softmax" if log else "softmax", (OUT, 1, 1)), (values, peak, total))


class _Softmax(torch.autograd.Function):
    """Takes the gradient from the result, where the derivatives of the steps would compute each exponential again."""

    @staticmethod
    def forward(ctx: Any, pool: AnyPlan, repeat: AnyPlan, values: Tensor, log: bool) -> Tensor:
        out = _composed(pool, repeat, values, log)
        ctx.settings = pool, repeat, log
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        (pool, repeat, log), (out,), (upstream,) = ctx.settings, ctx.saved_tensors, upstreams
        if log:
            pooled = aggregate(pool, upstream)
        else:
            pooled = reduce_message(pool, applying("product", (1, 1)), (upstream, out))
        message = applying("log_softmax_gradient" if log else "softmax_gradient", (OUT, OUT, 1))
        return None, None, reduce_message(repeat, message, (upstream, out, pooled)), None
