"""A task over a plan as a differentiable operation, in eager code and under `torch.func`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyhybrid._engine import backward, batching
from pyhybrid._engine.graphs import AnyPlan, DeferredPlan
from pyhybrid._kernels import Kernels, choice, kernels_for, reduce_rows
from pyhybrid._kernels.expression import Kind
from pyhybrid._kernels.task import NUMBER, Operands, Task, kind_of
from pyhybrid._kernels.torch import rows as in_torch
from pyhybrid._planning.plan import Plan
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import tracing, under_transform


def run(plan: AnyPlan, task: Task, operands: Operands, backend: Kernels | None = None) -> Sequence[Tensor]:
    """Return a task's results, differentiably. For `mul`, no term may be zero."""
    if isinstance(plan, DeferredPlan):
        return plan.run(task, operands)
    backend = backend or kernels_for(plan.device)
    is_recorded, is_transformed = False, under_transform()
    for number in task.reads:
        values = operands[number]
        if isinstance(values, Tensor):
            is_recorded = is_recorded or values.requires_grad
            is_transformed = is_transformed or not private.has_storage(values)
    if not is_transformed and not (is_recorded and torch.is_grad_enabled()):
        return reduce_rows(backend, plan.terms_for(task, backend), task, operands)
    if len(task.reads) < len(operands):
        operands = [values if number in task.reads else None for number, values in enumerate(operands)]
    if not is_transformed:
        return _apply_reduce(_Call(plan, task, backend), *operands)
    if any(isinstance(values, Tensor) and private.is_opaque_to_functions(values) for values in operands):
        return in_torch.reduce_rows(plan.walk(task.role), task, operands)
    # A tracer sees no kernel, so it gets torch's own operations.
    return _Transformable.apply(_Call(plan, task, choice.plain_torch() if tracing() else backend), *operands)


def wants_gradient(operands: Operands) -> bool:
    """Tell whether autograd is recording any operand."""
    for values in operands:
        if isinstance(values, Tensor) and values.requires_grad:
            return torch.is_grad_enabled()
    return False


def transformed(tensors: Sequence[Tensor]) -> bool:
    """Tell whether a transform is at work. The batches of `is_grads_batched` show by having no storage."""
    return under_transform() or not all(map(private.has_storage, tensors))


class _Call:
    """A run's settings. Being no container, it passes through `torch.func` whole."""

    def __init__(self, plan: Plan, task: Task, backend: Kernels) -> None:
        self.plan = plan
        self.task = task
        self.backend = backend

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        return tuple(reduce_rows(self.backend, self.plan.terms_for(self.task, self.backend), self.task, operands))

    @property
    def again(self) -> backward.Run:
        """Runs another task on the same plan and back end."""
        return functools.partial(run, self.plan, backend=self.backend)


class _Reduce(torch.autograd.Function):
    """The form that is cheapest to call."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *operands: Tensor | float | None) -> tuple[Tensor, ...]:
        results = call.forward(operands)
        wanted = tuple([number for number, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed])
        ctx.call = call
        ctx.saved, tensors = backward.to_save(call.task, operands, results, wanted)
        ctx.save_for_backward(*tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        call, tensors = ctx.call, ctx.saved_tensors
        is_extremum = call.task.reduction in ("max", "min")
        if is_extremum and not tracing() and private.is_opaque_to_functions(upstreams[0]):
            # torch's operators will compare each term with the extremum, so that must have their bits.
            call = _Call(call.plan, call.task, choice.plain_torch())
            tensors = (*tensors[:-1], *backward.recomputed(ctx.saved, tensors, call.again))
        return None, *backward.gradients(ctx.saved, tensors, upstreams, call.again)


_apply_reduce = private.direct_apply(_Reduce)


class _BatchInfo(NamedTuple):
    batch_size: int


class _Transformable(torch.autograd.Function):
    """The form that `torch.func` and forward mode need."""

    @staticmethod
    def forward(call: _Call, *operands: Tensor | float | None) -> tuple[Tensor, ...]:
        return call.forward(operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call, *operands = inputs
        legs = call.task.operands
        reals = tuple(n for n in call.task.reads if legs[n].role != NUMBER and kind_of(legs[n].dtype) is Kind.REAL)
        ctx.call = call
        ctx.saved, tensors = backward.to_save(call.task, operands, output, reals)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.shapes = [out.shape for out in output]

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved._replace(wanted=tuple(n for n in ctx.saved.wanted if ctx.needs_input_grad[1 + n]))
        return None, *backward.gradients(saved, ctx.saved_tensors, upstreams, ctx.call.again)

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        # torch turns forward mode off in here, which would hide this step from an outer `jvp`.
        with private.forward_mode_enabled():
            primals = [
                None if values is None else forward_ad.unpack_dual(values).primal for values in ctx.saved_tensors
            ]
            found = backward.tangents(ctx.saved, primals, given, ctx.call.again)
        for number, leg in enumerate(ctx.call.task.results):
            if found[number] is None and kind_of(leg.dtype) is Kind.REAL:
                found[number] = torch.zeros(ctx.shapes[number], dtype=leg.dtype, device=ctx.call.plan.device)
        return tuple(found)

    @staticmethod
    def vmap(
        info: _BatchInfo, dims: tuple[int | None, ...], call: _Call, *operands: Tensor | float | None
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        results = batching.over_batch(call.task, operands, dims[1:], info.batch_size, call.plan.shapes, call.again)
        return tuple(results), (0,) * len(results)
