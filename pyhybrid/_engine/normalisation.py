"""Batch normalisation and an activation as expressions over `[rows, channels]`: two passes forward and two backward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid._engine import derivatives
from pyhybrid._engine.aggregate import lowered
from pyhybrid._engine.autograd import run, transformed
from pyhybrid._engine.fusion import recorded
from pyhybrid._engine.recording import Argument
from pyhybrid._kernels.task import OUT, SHARED, Leg, Task, accumulator, per_task, read
from pyhybrid._planning.plan import Plan, plan_of_rows
from pyhybrid._runtime.cache import memoized

Activation = Callable[[Tensor], Tensor]
# The operands of the forward task. Those of the activation, such as a slope, follow.
_ROWS, _MEAN, _SCALE, _BIAS = range(4)
_ROWS_OF_A_GUESS = 64


def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance."""
    # Sums of differences from a guess at the mean lose no digits, and take one pass.
    guess = rows[:_ROWS_OF_A_GUESS].mean(0, dtype=accumulator(rows.dtype))
    task = _moments(rows.dtype, rows.shape[1])
    sums, squares = run(plan_of_rows((len(rows),), rows.device), task, (rows, guess))
    shift = sums.div_(len(rows))
    return guess.add_(shift), squares.div_(len(rows)).addcmul_(shift, shift, value=-1).clamp_min_(0)


@memoized
def _moments(dtype: torch.dtype, channels: int) -> Task:
    row = Leg(OUT, dtype, (channels,), axis=1)
    shared = row._replace(role=SHARED, dtype=accumulator(dtype))
    change = read(0, row) - read(1, shared)
    return Task("sum", (change, change * change), (row, shared), (shared, shared), shared.dtype, 1, (1, channels))


def normalised(
    rows: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, activation: Activation
) -> Tensor:
    """Return the activation of normalised rows, given their `moments`. It must be one that can be fused."""
    plan, precision = plan_of_rows((len(rows),), rows.device), (variance + eps).rsqrt_()
    scale, shift = weight.detach() * precision, bias.detach()

    def function(x: Tensor) -> Tensor:
        return activation((x - mean) * scale + shift).to(rows.dtype)

    message, operands = recorded(plan, function, [Argument(OUT, rows)])
    setting = _Setting(plan, lowered(plan, message, operands).task, precision, eps, activation)
    return _Normalised.apply(setting, weight, bias, *operands)


class _Setting(NamedTuple):
    plan: Plan
    task: Task
    #: One over each channel's standard deviation.
    precision: Tensor
    eps: float
    activation: Activation


@per_task
def _gradient_of_rows(task: Task) -> Task:
    """Return the task for the rows' gradient: that for fixed statistics, less a line that the statistics add."""
    (direct,) = derivatives.passes(task, (_ROWS,))
    leg = task.operands[_MEAN]
    wider, (offset, slope) = direct.task.reading(leg, leg)
    change = read(_ROWS, task.operands[_ROWS]) - read(_MEAN, leg)
    return wider.writing("sum", (wider.roots[0] - (offset + slope * change), task.operands[_ROWS]))


class _Normalised(torch.autograd.Function):
    """Keeps only its input, where torch's modules would keep three tensors of that size."""

    @staticmethod
    def forward(ctx: Any, setting: _Setting, weight: Tensor, bias: Tensor, *operands: Tensor | float) -> Tensor:
        ctx.setting = setting
        ctx.numbers = [None if isinstance(operand, Tensor) else operand for operand in operands]
        ctx.save_for_backward(weight, bias, *[x if isinstance(x, Tensor) else None for x in operands])
        return run(setting.plan, setting.task, operands)[0]

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        plan, task, precision, _, _ = ctx.setting
        weight, bias, *saved = ctx.saved_tensors
        if torch.is_grad_enabled() or transformed(upstreams):
            return None, *_by_torch(ctx.setting, [weight, bias, *saved], upstreams[0])
        known = [number if x is None else x for x, number in zip(saved, ctx.numbers, strict=True)]
        known += [None, upstreams[0].contiguous()]
        learned = [number for number in range(_BIAS + 1, len(saved)) if ctx.needs_input_grad[3 + number]]
        (shared,) = derivatives.passes(task, (_SCALE, _BIAS, *learned))
        found = dict(zip(shared.targets, run(plan, shared.task, known), strict=True))
        by_scale, by_bias = found.pop(_SCALE), found.pop(_BIAS)
        share = known[_SCALE] / plan.count
        line = by_bias * share, by_scale * share * precision * precision
        found[_ROWS] = run(plan, _gradient_of_rows(task), [*known, *line])[0]
        return None, by_scale * precision, by_bias, *[found.get(number) for number in range(len(saved))]


def _by_torch(setting: _Setting, inputs: Sequence[Tensor | None], upstream: Tensor) -> list[Tensor | None]:
    """Return the gradients through torch's own functions, which have higher derivatives and can be batched."""
    weight, bias, rows = inputs[:3]
    assert rows is not None
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    with torch.enable_grad():
        out = setting.activation(F.batch_norm(rows, None, None, weight, bias, True, 0, setting.eps))
    found = iter(torch.autograd.grad(out, wanted, upstream, create_graph=torch.is_grad_enabled()))
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]
