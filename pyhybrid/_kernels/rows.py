"""The way into the row kernel, for every back end."""

import torch
from torch import Tensor

from pyhybrid._kernels import (
    fused,
    gemm,  # threads notes the process before any fork
)
from pyhybrid._kernels.choice import Kernels
from pyhybrid._kernels.walk import Operands, Task, Triple, Walk


def reduce_rows(kernels: Kernels, walk: Walk, task: Task, operands: Operands, gate: Triple | None = None) -> Tensor:
    """Return, for each row of the walk, the sum, max, min or product of `first[i] * second[j]` over its terms.

    A row without terms gives 0, or 1 for a product. NaN propagates. With a table of coefficients,
    that says how vectors are multiplied, and the reduction is a sum.

    A `gate` holds a tensor for the written role, for `first` and for `second`: an extremum in the
    output's place, and the two operands that it came from. Only the terms that attained it count,
    channel by channel.
    """
    if not walk.longest or task.empty:
        return torch.full(task.shape, int(task.reduction == "mul"), dtype=task.dtype, device=walk.pointers.device)
    if walk.grid is not None and gate is None and task.table is None:
        first, second = operands
        if first is not None and second is not None and gemm.suits(walk, task, kernels.fused):
            out = gemm.reduce_rows(walk, task, first, second, getattr(kernels.rows, "contiguous", fused.flat))
            if out is not None:
                return out
    return kernels.rows.reduce_rows(walk, task, operands, gate)
