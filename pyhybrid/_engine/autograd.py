"""The row kernel as a differentiable operation.

A sum of products is linear in each role, so its gradient is the same operation with the roles
exchanged, to any order. A max or min has no derivative of its own: it gates that sum.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pyhybrid import _kernels as kernels
from pyhybrid._kernels import Kernels
from pyhybrid._kernels.coefficients import table_for
from pyhybrid._kernels.roles import LEFT, OUT, READS, RIGHT, rows_of
from pyhybrid._kernels.torch import rows as eager
from pyhybrid._kernels.walk import Leg, Operands, Task, Triple, accumulator
from pyhybrid._planning.plan import Plan, Shape
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import tracing, under_transform, untraced


class Form(NamedTuple):
    """The tensor of each role: its whole shape, and how one of its rows lines up with the others."""

    shapes: tuple[Shape, ...]
    legs: tuple[Leg, ...]
    #: The encoded coefficients of a product of vectors, which has four roles.
    table: str = ""


class Call(NamedTuple):
    """Everything about a run of the kernel but its tensors."""

    form: Form
    role: int
    reduction: str
    dtype: torch.dtype


@functools.lru_cache(maxsize=4096)
def _task(call: Call) -> Task:
    (shapes, legs, table), role, reduction, dtype = call
    rotated = tuple(legs[other] for other in (role, *READS[role])[: len(legs)])
    empty = 0 in shapes[role] or not all(map(all, legs))
    return Task(reduction, rotated, shapes[role], dtype, table_for(table, role) if table else None, empty)


#: `(call, operands, gate)` to the result. A gate is `(extremum, left, right)`.
Reducer = Callable[[Call, Operands, Triple | None], Tensor]


class AnyPlan(Protocol):
    """A plan, or its stand-in during tracing, which has a method `reduce` in place of walks."""

    shapes: tuple[Shape, Shape, Shape]
    device: torch.device

    def remember(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """Return what `build` derives from the plan."""


def reduce_terms(
    plan: Any, call: Call, operands: Operands, gate: Triple | None = None, backend: Kernels | None = None
) -> Tensor:
    """Reduce the operands' product over a plan's terms, differentiably. For `mul`, no factor may be zero."""
    if not isinstance(plan, Plan):
        return plan.reduce(call, operands, gate)
    if torch.compiler.is_dynamo_compiling():  # after a graph break
        return untraced(reduce_terms, plan, call, operands, gate, backend)
    if transformed(operands):
        return _composed(plan, call, operands, gate)
    backend = backend or kernels.kernels_for(plan.device)
    if wants_gradient(operands):
        return _Reduce.apply((plan, call, gate, backend), *operands)
    return run(backend, plan, call, operands, gate)


def wants_gradient(operands: Operands) -> bool:
    """Tell whether autograd is recording any operand."""
    for values in operands:
        if values is not None and values.requires_grad:
            return torch.is_grad_enabled()
    return False


def transformed(operands: Operands) -> bool:
    """Tell whether a transform is at work that cannot see into a kernel."""
    for values in operands:
        # The batches of `is_grads_batched` and of vectorised Jacobians have no storage.
        if values is not None and not private.has_storage(values):
            return True
    return under_transform()


def run(backend: Kernels, plan: Plan, call: Call, operands: Operands, gate: Triple | None) -> Tensor:
    """Run the kernel, outside autograd."""
    walk = plan.walk(rows_of(call.role))
    return kernels.reduce_rows(backend, walk, _task(call), operands, gate and _rotated(gate, call.role))


def _rotated(gate: Triple | None, role: int) -> Triple | None:
    return gate and (gate[role], gate[READS[role][0]], gate[READS[role][1]])


def save(ctx: Any, call: Call, operands: Operands, needs: Sequence[bool], gate: Triple | None, out: Tensor) -> None:
    """Keep what `gradients` needs, and no operand that it doesn't."""
    ctx.call = call
    ctx.dtypes = [
        values.dtype if need and values is not None else None for values, need in zip(operands, needs, strict=False)
    ]
    if call.reduction != "sum":
        ctx.save_for_backward(*operands, out)
    else:
        wanted = sum(dtype is not None for dtype in ctx.dtypes)
        kept = [
            values if wanted > (dtype is not None) else None for values, dtype in zip(operands, ctx.dtypes, strict=True)
        ]
        ctx.save_for_backward(*kept, *(gate or ()))


def gradients(ctx: Any, upstream: Tensor, reduce: Reducer) -> list[Tensor | None]:
    """Return the gradient for each operand."""
    form, role, reduction, _ = ctx.call
    saved, count = ctx.saved_tensors, len(ctx.dtypes)
    operands, rest = saved[:count], saved[count:]
    gate: Any = tuple(rest) or None
    # Autograd may send a gradient in a sparse layout, or one of zeros that has no memory.
    upstream = torch.zeros_like(upstream) if private.is_symbolic_zero(upstream) else upstream.to_dense()
    if reduction == "mul":
        upstream, gate = upstream * rest[0].conj(), None
    elif reduction != "sum":
        gate = _detached((rest[0], *operands))
        upstream = _shared(upstream, reduce(ctx.call._replace(reduction="sum"), (None, None), gate))
    known: dict[int, Tensor | None] = {role: upstream.contiguous()}
    for other, values in zip(READS[role], operands, strict=False):
        known[other] = None if values is None or reduction == "mul" else values.conj()
    results: list[Tensor | None] = []
    for own_role, own, dtype in zip(READS[role], operands, ctx.dtypes, strict=False):
        gradient = None
        if dtype is not None:
            read = [known[other] for other in READS[own_role][:count]]
            gradient = reduce(Call(form, own_role, "sum", dtype), read, gate)
            if reduction == "mul":  # A NaN that is in no term, such as padding, stays out of the gradient.
                gradient = gradient / torch.where(own.isnan() & (gradient == 0), 1, own.conj())
        results.append(gradient)
    return results


def _detached(tensors: Operands) -> Any:
    return tuple(None if values is None else values.detach() for values in tensors)


def _shared(upstream: Tensor, ties: Tensor) -> Tensor:
    """Divide a gradient among the terms that attained each extremum."""
    if torch.is_grad_enabled() or tracing() or transformed([upstream]):
        return upstream / ties.clamp_min(1)
    return torch.div(upstream, ties, out=ties)  # No term reads the rows that have none.


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setting: tuple[Plan, Call, Any, Kernels], *operands: Tensor | None) -> Tensor:
        ctx.plan, call, gate, ctx.backend = setting
        out = run(ctx.backend, ctx.plan, call, operands, gate)
        save(ctx, call, operands, ctx.needs_input_grad[1:], gate, out)
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return None, *gradients(ctx, upstream[0], functools.partial(reduce_terms, ctx.plan, backend=ctx.backend))


def _composed(plan: Plan, call: Call, operands: Operands, gate: Triple | None) -> Tensor:
    """Compute the same from torch's own operations, for transforms that can't see into a kernel."""

    def reduce(call: Call, operands: Operands, gate: Triple | None = None) -> Tensor:
        return eager.reduce_rows(plan.walk(rows_of(call.role)), _task(call), operands, _rotated(gate, call.role))

    if call.reduction == "sum" or gate is not None or accumulator(call.dtype) is torch.int64:
        return reduce(call, operands, gate)
    # torch differentiates its own extrema and products wrongly or not at all, so take the value from
    # them and the derivative from a sum.
    constants = _detached(operands)
    out, total = reduce(call, constants), call._replace(reduction="sum")
    if call.reduction == "mul":
        for role, values in zip((LEFT, RIGHT), operands, strict=True):
            if values is not None:
                growth = torch.where(values.isfinite(), values / values.detach(), 1).log()
                out = out * reduce(total, (growth, None) if role == LEFT else (None, growth)).exp()
        return out
    gate = (out, constants[0], constants[1])
    mean = reduce(total, operands, gate) / reduce(total._replace(role=OUT), (None, None), gate).clamp_min(1)
    return torch.where(out.isfinite(), out + (mean - mean.detach()), mean)
