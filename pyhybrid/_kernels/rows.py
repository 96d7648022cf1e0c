"""The one way into the row kernel, on every back end. Kernels check no bounds, so operands are checked here."""

import functools

import torch
from torch import Tensor

from pyhybrid._kernels import gemm, riders
from pyhybrid._kernels.choice import Kernels
from pyhybrid._kernels.stream import Stream
from pyhybrid._kernels.task import Operands, Task
from pyhybrid._kernels.walk import Walk
from pyhybrid._runtime import memory, private
from pyhybrid._runtime.modes import untraced
from pyhybrid.checks import InputError, same_device


def reduce_rows(kernels: Kernels, walk: Walk | Stream, task: Task, operands: Operands) -> list[Tensor]:
    """Return the task's results: for each row of the walk, the reduction of the message over its terms.

    A row without terms gives 0, or 1 for a product. NaN propagates.
    """
    if kernels.fused and torch.compiler.is_dynamo_compiling():  # after a graph break
        return untraced(reduce_rows, kernels, walk, task, operands)
    if task.has_riders:
        return riders.reduce_rows(functools.partial(reduce_rows, kernels), walk, task, operands)
    _check(walk, task, operands)
    if isinstance(walk, Stream):
        return kernels.rows.reduce_stream(walk, task, operands)
    if not (walk.longest and walk.rows and task.heads and all(task.channels)):
        return _without_values(walk, task, operands)
    if walk.grid is not None:
        if gemm.suits(walk, task, kernels.fused):
            out = gemm.reduce_rows(walk, task, operands, kernels)
        else:
            out = gemm.counts(walk, task, kernels)
        if out is not None:
            return [out]
    return kernels.rows.reduce_rows(walk, task, operands)


def _check(walk: Walk | Stream, task: Task, operands: Operands) -> None:
    """Refuse operands that are not what the task was made for, as after an assignment to their `.data`."""
    for number, leg, width in task.tensors_read:
        values = operands[number]
        assert isinstance(values, Tensor)
        if values.numel() != walk.sizes[leg.role] * width or values.dtype is not leg.dtype:
            raise InputError(
                f"values of shape {list(values.shape)} and dtype {values.dtype} do not fit their indices or mask, "
                f"which need {[*walk.shapes[leg.role], *leg.shape]} and {leg.dtype}; were they changed in place?"
            )
        if values.device != walk.device:
            same_device(values.device, walk.device, "the values and their indices or mask")
        if memory.exceeds_storage(values) and not private.is_symbolic_zero(values):
            raise InputError(f"values of shape {list(values.shape)} have lost their memory, which was resized or freed")


def _without_values(walk: Walk, task: Task, operands: Operands) -> list[Tensor]:
    """Return the results where there are no terms, or where some axis has no channels."""
    rows = walk.shapes[task.role]
    if walk.longest and walk.rows and any(task.width(leg) for leg in task.results) and task.roots:
        from pyhybrid._kernels.torch.rows import reduce_rows  # A sum over no channels is 0, and the rest goes on.

        return reduce_rows(walk, task, operands)
    value = int(task.reduction == "mul")
    return [torch.full(rows + leg.shape, value, dtype=leg.dtype, device=walk.device) for leg in task.results]
