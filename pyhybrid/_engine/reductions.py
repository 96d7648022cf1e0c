"""Every reduction of a message, composed of the kernel's four: sum, max, min and product."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhybrid._engine.autograd import run, wants_gradient
from pyhybrid._engine.backward import plain_gradient, run_detached
from pyhybrid._engine.broadcast import spread
from pyhybrid._engine.formulas import finite_or_zero
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._kernels import expression, kernels_for
from pyhybrid._kernels.expression import Kind, Node, equal, real, where
from pyhybrid._kernels.task import OUT, Leg, Operands, Task, counting, kind_of, per_task
from pyhybrid._planning import journal
from pyhybrid._planning.plan import ListedPlan, Plan, plan_of_rows
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import tracing, under_transform, untraced
from pyhybrid._runtime.precision import widest_float
from pyhybrid.checks import InputError


def reduce(plan: AnyPlan, task: Task, operands: Operands, reduction: str, widen: bool) -> Tensor:
    """Reduce the message of a task that sums it. A second result is a score, whose softmax weighs the first."""
    result = task.results[0]
    size = math.prod(plan.shapes[OUT]) * task.width(result) * result.dtype.itemsize
    memory.require(size, plan.device, "the result", memory.TOO_DENSE)
    if len(task.results) > 1:
        return _attention(plan, task, operands)
    dtype = result.dtype
    if kind_of(dtype) is not Kind.REAL:
        if reduction in ("mean", "logsumexp", "var", "std"):
            dtype = torch.get_default_dtype()
        elif widen and reduction in ("sum", "mul"):
            dtype = torch.int64
    if reduction == "sum":
        return run(plan, task if dtype is result.dtype else _unrounded(task, "sum"), operands)[0]
    if dtype.is_complex and reduction not in ("mean", "mul", "any"):
        raise InputError(f"{reduction} needs real values, got {dtype}; take .abs() or .real first")
    out = _REDUCTIONS[reduction](plan, task, operands)
    return out if out.dtype is dtype else out.to(dtype)


def counts(plan: AnyPlan) -> Tensor:
    """Return the number of terms in each output row."""
    return plan.remember("counts", lambda: run(plan, counting(OUT), ())[0])


@per_task
def _unrounded(task: Task, reduction: str) -> Task:
    """Return a reduction whose result stays in the dtype in which it is computed."""
    result = task.results[0]._replace(dtype=task.accumulator(0))
    return dataclasses.replace(task, reduction=reduction, results=(result,))


def _averaged(plan: AnyPlan, sums: Tensor) -> Tensor:
    """Divide each row of fresh sums by its number of terms: in place, unless a transform's tangents may forbid that."""
    if sums.dtype is torch.int64:
        sums = sums.to(widest_float(plan.device))
    key = ("divisors", sums.dtype, sums.ndim)
    divisors = plan.remember(key, lambda: spread(counts(plan).clamp_min(1).to(sums.dtype), sums.ndim))
    return sums / divisors if under_transform() else sums.div_(divisors)


def _mean(plan: AnyPlan, task: Task, operands: Operands) -> Tensor:
    return _averaged(plan, run(plan, _unrounded(task, "sum"), operands)[0])


def _real_leg(task: Task, number: int = 0) -> Leg:
    return task.results[number]._replace(dtype=task.dtype)


@per_task
def _squared_deviations(task: Task) -> Task:
    wider, (mean,) = task.reading(_real_leg(task))
    change = task.roots[0] - mean
    return wider.writing("sum", (change * change, _real_leg(task)))


def _variance(plan: AnyPlan, task: Task, operands: Operands) -> Tensor:
    mean = _mean(plan, task, operands).to(task.dtype)
    return _averaged(plan, run(plan, _squared_deviations(task), (*operands, mean))[0])


def root_of(variance: Tensor) -> Tensor:
    """Return the square root. It has no derivative at 0, where torch's `std` gives a gradient of 0."""
    return torch.where(variance == 0, 0, variance.where(variance != 0, 1).sqrt())


@per_task
def _exponentials(task: Task) -> tuple[Task, Task]:
    """Return the tasks for the largest score, and for the sums of exponentials and of any values that they weigh."""
    score, leg = expression.cast(task.roots[-1], Kind.REAL), _real_leg(task, -1)
    wider, (peak,) = task.reading(leg)
    if len(task.roots) == 1:
        return task.writing("max", (score, leg)), wider.writing("sum", (real("exp", score - finite_or_zero(peak)), leg))
    # Scores of +inf share the weight.
    score = expression.apply("minimum", score, torch.finfo(task.dtype).max)
    weight = real("exp", score - finite_or_zero(peak))
    return task.writing("max", (score, leg)), wider.writing(
        "sum", (weight, leg), (weight * task.roots[0], _real_leg(task))
    )


def _logsumexp(plan: AnyPlan, task: Task, operands: Operands) -> Tensor:
    highest, sums = _exponentials(task)
    # The result does not depend on the shift, so no derivative needs to follow it.
    (peak,) = run_detached(highest, operands, functools.partial(run, plan))
    (total,) = run(plan, sums, (*operands, peak))
    # Without terms the peak is 0, and where all are -inf it is that.
    return torch.where(total == 0, peak, total.where(total != 0, 1).log() + peak.nan_to_num(0, 0, 0))


def _attention(plan: AnyPlan, task: Task, operands: Operands) -> Tensor:
    if task.dtype.is_complex:
        raise InputError(f"a softmax needs real scores and products, got {task.dtype}")
    highest, sums = _exponentials(task)
    (peak,) = run_detached(highest, operands, functools.partial(run, plan))
    total, weighted = run(plan, sums, (*operands, peak))
    total = total.where(total != 0, 1)
    out = weighted / total if tracing() or under_transform() else _Normalise.apply(sums, weighted, total)
    dtype = torch.promote_types(task.results[0].dtype, task.results[1].dtype)
    return out.to(dtype if dtype.is_floating_point else torch.get_default_dtype())


class _Normalise(torch.autograd.Function):
    """Keeps the quotient, where torch's division would keep the dividend beside it."""

    @staticmethod
    def forward(ctx: Any, sums: Task, weighted: Tensor, total: Tensor) -> Tensor:
        quotient, ctx.gradients = _quotient(sums)
        rows = weighted.shape[: weighted.ndim - len(quotient.results[0].shape)]
        ctx.plan = plan_of_rows(tuple(rows), weighted.device)
        ctx.backend = kernels_for(weighted.device)
        (out,) = run(ctx.plan, quotient, (weighted, total), ctx.backend)
        ctx.save_for_backward(out, total)
        return out

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        operands = (*ctx.saved_tensors, plain_gradient(upstreams[0]))
        if torch.compiler.is_dynamo_compiling():  # a backward pass after a graph break
            return None, *untraced(run, ctx.plan, ctx.gradients, operands, ctx.backend)
        return None, *run(ctx.plan, ctx.gradients, operands, ctx.backend)


@per_task
def _quotient(sums: Task) -> tuple[Task, Task]:
    """Return the tasks that divide the weighted sums by the totals, and that give both gradients from the quotient."""
    of_total, of_weighted = sums.results
    task, (value, total) = dataclasses.replace(sums, operands=()).reading(of_weighted, of_total)
    wider, (upstream,) = task.reading(of_weighted)
    gradient = upstream * (1 / total)
    change = gradient * value
    if of_total.axis != of_weighted.axis:
        change = expression.total(change, of_weighted.axis)
    return task.writing("sum", (value / total, of_weighted)), wider.writing(
        "sum", (gradient, of_weighted), (-change, of_total)
    )


@per_task
def _around_zeros(task: Task) -> tuple[Task, Task]:
    """Return the tasks for the product of the terms that are not zero, and for the count and sums of those that are."""
    (term,), leg = task.roots, _real_leg(task)
    is_zero = equal(term, 0)
    sums = [(where(is_zero, value, 0), leg) for value in (expression.as_node(1.0), term, term * term)]
    return task.writing("mul", (where(is_zero, 1, term), leg)), task.writing("sum", *sums)


def _product(plan: AnyPlan, task: Task, operands: Operands) -> Tensor:
    """Multiply the terms, with derivatives up to the second that are right where some are zero."""
    if task.roots[0].kind is not Kind.REAL or not (wants_gradient(operands) or under_transform()):
        return run(plan, _unrounded(task, "mul"), operands)[0]
    nonzero, zeros = _around_zeros(task)
    count, linear, squares = run(plan, zeros, operands)
    # The product of the zero terms, as a polynomial in them. From three on, both its derivatives vanish.
    polynomial = torch.where(count == 1, linear, torch.where(count == 2, (linear * linear - squares) / 2, 0))
    return run(plan, nonzero, operands)[0] * torch.where(count == 0, 1, polynomial)


def first_terms(plan: Plan) -> Plan:
    """Return the plan of each row's first term, in the order of the first operand's rows, then the second's."""

    def build() -> Plan:
        owners = (counts(plan).flatten() > 0).nonzero()[:, 0]
        lowest: list[Tensor] = []
        for role in range(1, len(plan.shapes)):
            lowest.append(run(plan, _lowest_row(role), lowest)[0])
        return ListedPlan(plan.shapes, [owners, *[rows.flatten()[owners] for rows in lowest]], len(owners), plan.device)

    return journal.note(plan.remember("first terms", build), first_terms, plan)


@functools.cache
def _lowest_row(role: int) -> Task:
    """Return the task that finds the lowest row in a role, among the terms that have the lowest in those before it."""
    leg = Leg(OUT, torch.int64)
    task, earlier = counting(OUT).reading(*[leg] * (role - 1))
    row: Node = expression.row(role)
    for other, lowest in enumerate(earlier, 1):
        row = where(equal(expression.row(other), lowest), row, 2**63 - 1)
    return task.writing("min", (row, leg))


def _any(plan: AnyPlan, task: Task, operands: Operands) -> Tensor:
    return run(first_terms(plan) if isinstance(plan, Plan) else plan.first_terms(), task, operands)[0]


_REDUCTIONS: dict[str, Callable[[AnyPlan, Task, Operands], Tensor]] = {
    "mean": _mean,
    "max": lambda plan, task, operands: run(plan, _unrounded(task, "max"), operands)[0],
    "min": lambda plan, task, operands: run(plan, _unrounded(task, "min"), operands)[0],
    "mul": _product,
    "any": _any,
    "logsumexp": _logsumexp,
    "var": _variance,
    "std": lambda plan, task, operands: root_of(_variance(plan, task, operands)),
}
