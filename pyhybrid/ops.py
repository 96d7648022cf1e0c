"""The row kernel as a differentiable operation.

A sum of products is linear in each role, so its gradient is the same operation with the roles
exchanged, to any order. A max or min has no derivative of its own: it gates that sum.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pyhybrid import kernels
from pyhybrid.kernels import Kernels, eager
from pyhybrid.kernels.walk import LEFT, OTHERS, OUT, RIGHT, Leg, Task, Triple, accumulator
from pyhybrid.modes import under_transform, untraced
from pyhybrid.plan import Plan, Shape


class Form(NamedTuple):
    """The tensor of each role: its whole shape, and how one of its rows lines up with the others."""

    shapes: tuple[Shape, Shape, Shape]
    legs: tuple[Leg, Leg, Leg]


class Call(NamedTuple):
    """Everything about a run of the kernel but its tensors."""

    form: Form
    role: int
    reduction: str
    dtype: torch.dtype

    def task(self) -> Task:
        """Return the call as a back end sees it."""
        (shapes, legs), role, reduction, dtype = self
        first, second = OTHERS[role]
        return Task(reduction, (legs[role], legs[first], legs[second]), shapes[role], dtype)


#: `(call, first, second, gate)` to the result. A gate is `(extremum, left, right)`.
Reducer = Callable[[Call, Tensor | None, Tensor | None, Triple | None], Tensor]


class AnyPlan(Protocol):
    """A plan, or its stand-in during tracing, which has a method `reduce` in place of walks."""

    shapes: tuple[Shape, Shape, Shape]
    device: torch.device

    def remember(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """Return what `build` derives from the plan."""


def reduce_terms(
    plan: Any,
    call: Call,
    first: Tensor | None,
    second: Tensor | None,
    gate: Triple | None = None,
    backend: Kernels | None = None,
) -> Tensor:
    """Reduce `first * second` over a plan's terms, differentiably. For `mul`, no factor may be zero."""
    if not isinstance(plan, Plan):
        return plan.reduce(call, first, second, gate)
    if torch.compiler.is_dynamo_compiling():  # after a graph break
        return untraced(reduce_terms, plan, call, first, second, gate, backend)
    if _transformed(first) or _transformed(second):
        return _composed(plan, call, first, second, gate)
    backend = backend or kernels.kernels_for(plan.device)
    if wants_gradient(first, second):
        return _Reduce.apply(first, second, plan, call, gate, backend)
    return run(backend, plan, call, first, second, gate)


def wants_gradient(first: Tensor | None, second: Tensor | None) -> bool:
    """Tell whether autograd is recording either operand."""
    needed = (first is not None and first.requires_grad) or (second is not None and second.requires_grad)
    return needed and torch.is_grad_enabled()


def _transformed(values: Tensor | None) -> bool:
    # The batches of `is_grads_batched` and of vectorised Jacobians have no storage.
    return under_transform() or (values is not None and not torch._C._has_storage(values))


def run(
    backend: Kernels, plan: Plan, call: Call, first: Tensor | None, second: Tensor | None, gate: Triple | None
) -> Tensor:
    """Run the kernel, outside autograd."""
    return kernels.reduce_rows(backend, plan.walk(call.role), call.task(), first, second, _rotated(gate, call.role))


def _rotated(gate: Triple | None, role: int) -> Triple | None:
    return gate and (gate[role], gate[OTHERS[role][0]], gate[OTHERS[role][1]])


def save(ctx: Any, call: Call, first: Tensor | None, second: Tensor | None, gate: Triple | None, out: Tensor) -> None:
    """Keep what `gradients` needs, and no operand that it doesn't."""
    ctx.call, ctx.dtypes = call, [None if values is None else values.dtype for values in (first, second)]
    if call.reduction != "sum":
        ctx.save_for_backward(first, second, out)
    else:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(first if needs[1] else None, second if needs[0] else None, *(gate or ()))


def gradients(ctx: Any, upstream: Tensor, reduce: Reducer) -> list[Tensor | None]:
    """Return the gradients for `first` and `second`."""
    form, role, reduction, _ = ctx.call
    first, second, *rest = ctx.saved_tensors
    gate: Any = tuple(rest) or None
    # Autograd may send a gradient in a sparse layout, or one of zeros that has no memory.
    upstream = torch.zeros_like(upstream) if upstream._is_zerotensor() else upstream.to_dense().contiguous()
    if reduction == "mul":
        upstream, gate = upstream * rest[0].conj(), None
    elif reduction != "sum":
        gate = _detached((rest[0], first, second))
        upstream = upstream / _ties(reduce, ctx.call, gate)
    results: list[Tensor | None] = []
    for side, (own, other) in enumerate(((first, second), (second, first))):
        if not ctx.needs_input_grad[side]:
            results.append(None)
            continue
        other = None if other is None or reduction == "mul" else other.conj()
        x, y = (upstream, other) if role < OTHERS[role][1 - side] else (other, upstream)
        gradient = reduce(Call(form, OTHERS[role][side], "sum", ctx.dtypes[side]), x, y, gate)
        if reduction == "mul":  # A NaN that is in no term, such as padding, stays out of the gradient.
            gradient = gradient / torch.where(own.isnan() & (gradient == 0), 1, own.conj())
        results.append(gradient)
    return results


def _detached(tensors: Sequence[Tensor | None]) -> Any:
    return tuple(None if values is None else values.detach() for values in tensors)


def _ties(reduce: Reducer, call: Call, gate: Triple) -> Tensor:
    """Count the terms that attained each extremum; an empty group counts as one, to be divided by."""
    return reduce(call._replace(reduction="sum"), None, None, gate).clamp_min_(1)


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Tensor | None, second: Tensor | None, plan: Plan, call: Call, gate: Any, backend: Kernels
    ) -> Tensor:
        out = run(backend, plan, call, first, second, gate)
        ctx.plan, ctx.backend = plan, backend
        save(ctx, call, first, second, gate, out)
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        def reduce(call: Call, first: Tensor | None, second: Tensor | None, gate: Triple | None) -> Tensor:
            return reduce_terms(ctx.plan, call, first, second, gate, ctx.backend)

        return *gradients(ctx, upstream[0], reduce), None, None, None, None


def _composed(plan: Plan, call: Call, first: Tensor | None, second: Tensor | None, gate: Triple | None) -> Tensor:
    """Compute the same from torch's own operations, for transforms that can't see into a kernel."""

    def reduce(call: Call, first: Tensor | None, second: Tensor | None, gate: Triple | None) -> Tensor:
        return eager.reduce_rows(plan.walk(call.role), call.task(), first, second, _rotated(gate, call.role))

    if call.reduction == "sum" or accumulator(call.dtype) is torch.int64:
        return reduce(call, first, second, gate)
    # torch differentiates its own extrema and products wrongly or not at all, so take the value from
    # them and the derivative from a sum.
    x, y = _detached((first, second))
    out, total = reduce(call, x, y, None), call._replace(reduction="sum")
    if call.reduction == "mul":
        for role, values in ((LEFT, first), (RIGHT, second)):
            if values is not None:
                growth = torch.where(values.isfinite(), values / values.detach(), 1).log()
                out = (
                    out * reduce(total, growth if role == LEFT else None, growth if role == RIGHT else None, None).exp()
                )
        return out
    gate = (out, x, y)
    mean = reduce(total, first, second, gate) / reduce(total._replace(role=OUT), None, None, gate).clamp_min(1)
    return torch.where(out.isfinite(), out + (mean - mean.detach()), mean)
