"""What every route to a kernel does to differentiate it: save, and run the passes of `derivatives`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine import derivatives
from pyhybrid._kernels.task import Operands, Task
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import tracing, under_transform, untraced

#: Runs a task over the plan, differentiably.
Run = Callable[[Task, Operands], Sequence[Tensor]]


class Saved(NamedTuple):
    """What a backward pass keeps, apart from tensors."""

    task: Task
    #: The operands that need gradients.
    wanted: tuple[int, ...]
    #: For each operand and result, its value if it is a number.
    numbers: list[float | None]


def to_save(
    task: Task, operands: Operands, results: Sequence[Tensor], wanted: tuple[int, ...]
) -> tuple[Saved, list[Tensor | None]]:
    """Return what `gradients` needs, and of the operands and results only the tensors that it reads."""
    needed = derivatives.needed(task, wanted)
    tensors: list[Tensor | None] = []
    numbers: list[float | None] = []
    for position, value in enumerate((*operands, *results)):
        is_tensor = isinstance(value, Tensor)
        tensors.append(value if is_tensor and position in needed else None)  # type: ignore[arg-type]
        numbers.append(None if is_tensor else value)  # type: ignore[arg-type]
    return Saved(task, wanted, numbers), tensors


def gradients(
    saved: Saved, tensors: Sequence[Tensor | None], upstreams: Sequence[Tensor], run: Run
) -> list[Tensor | None]:
    """Return each operand's gradient."""
    if torch.compiler.is_dynamo_compiling():  # a backward pass after a graph break
        return untraced(gradients, saved, tensors, upstreams, run)
    task, known = saved.task, _known(saved, tensors)
    if task.dtype.is_complex:
        known = [value.conj() if isinstance(value, Tensor) else value for value in known]
    upstreams = [plain_gradient(upstream) for upstream in upstreams]
    if task.reduction in ("max", "min"):
        upstreams = [_shared(upstreams[0], _ties(task, known, run))]
    known += upstreams
    found: list[Tensor | None] = [None] * len(task.operands)
    for one in derivatives.passes(task, saved.wanted):
        for target, gradient in zip(one.targets, run(one.task, [known[n] for n in one.sources]), strict=True):
            found[target] = gradient
    return found


def tangents(
    saved: Saved, tensors: Sequence[Tensor | None], given: Sequence[Tensor | None], run: Run
) -> list[Tensor | None]:
    """Return how each result changes with the operands' `given` tangents.

    A gradient is linear in the upstream gradient. Its derivative by that is the forward derivative.
    """
    task, count = saved.task, len(saved.numbers)
    known = _known(saved, tensors) + [None] * len(task.results)
    found: list[Tensor | None] = [None] * len(task.results)
    for first in derivatives.passes(task, tuple(n for n in saved.wanted if given[n] is not None)):
        upstreams = tuple(n for n in first.task.reads if first.sources[n] >= count)
        inner = [known[n] for n in first.sources] + [None] * len(first.targets) + [given[n] for n in first.targets]
        for second in derivatives.passes(first.task, upstreams):
            for target, change in zip(
                second.targets, run(second.task, [inner[n] for n in second.sources]), strict=True
            ):
                result = first.sources[target] - count
                so_far = found[result]
                found[result] = change if so_far is None else so_far + change
    if task.reduction in ("max", "min") and found[0] is not None:
        return [found[0] / _ties(task, known[:count], run).clamp_min(1)]
    return found


def recomputed(saved: Saved, tensors: Sequence[Tensor | None], run: Run) -> Sequence[Tensor]:
    """Return an extremum once more, from what was saved."""
    return run_detached(saved.task, _known(saved, tensors)[:-1], run)


def _known(saved: Saved, tensors: Sequence[Tensor | None]) -> list[Tensor | float | None]:
    return [number if tensor is None else tensor for tensor, number in zip(tensors, saved.numbers, strict=True)]


def plain_gradient(upstream: Tensor) -> Tensor:
    """Return a gradient in plain memory. Autograd may send one in a sparse layout, or zeros that have none."""
    if private.is_symbolic_zero(upstream):
        return torch.zeros_like(upstream)
    # Under nested transforms, torch's `to_dense` of a strided tensor raises, or loses its tangent.
    return (upstream if upstream.layout is torch.strided else upstream.to_dense()).contiguous()


def _ties(task: Task, known: Operands, run: Run) -> Tensor:
    return run_detached(derivatives.ties(task), known, run)[0]


def run_detached(task: Task, operands: Operands, run: Run) -> Sequence[Tensor]:
    """Run a task whose results have no derivatives."""
    detached = list(operands)
    for number in task.reads:
        values = operands[number]
        # torch.export fails on a constant that is detached.
        if isinstance(values, Tensor) and (values.requires_grad or under_transform()):
            detached[number] = values.detach()
    return run(task, detached)


def _shared(upstream: Tensor, ties: Tensor) -> Tensor:
    """Divide a gradient among the terms that attained each extremum."""
    if torch.is_grad_enabled() or tracing() or under_transform() or not private.has_storage(upstream):
        return upstream / ties.clamp_min(1)
    return torch.div(upstream, ties, out=ties)  # No term reads the rows that have none.
