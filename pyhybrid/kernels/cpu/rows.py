"""Prepares and launches the row loop."""

import torch
from torch import Tensor

from pyhybrid.kernels import choice, fused
from pyhybrid.kernels.cpu import channel_row, vector_row
from pyhybrid.kernels.cpu.launch import parts_for
from pyhybrid.kernels.cpu.row_loop import PIECE
from pyhybrid.kernels.roles import OUT
from pyhybrid.kernels.walk import Operands, Task, Triple, Walk, accumulator

_NO_GATE = (None, None, None)


def reduce_rows(walk: Walk, task: Task, operands: Operands, gate: Triple | None) -> Tensor:
    """Reduce each row's terms; see `pyhybrid.kernels.reduce_rows`."""
    dtype = accumulator(task.dtype)
    # The loop itself converts bfloat16.
    native = (dtype, torch.bfloat16) if dtype is torch.float32 else (dtype,)
    tensors = [None if x is None else fused.flat(x, None if x.dtype in native else dtype) for x in operands]
    if task.table is None:
        tensors += _NO_GATE if gate is None else [None if x is None else fused.flat(x, dtype) for x in gate]
        kernel, sizes, cost = channel_row.specialise(task.reduction, dtype, task.legs, bool(gate) and walk.role == OUT)
    elif dtype.is_floating_point and len(task.table.values) <= vector_row.MOST_ENTRIES:
        kernel, sizes, cost = vector_row.specialise(task.table, dtype, task.legs)
    else:
        return choice.after("numba", walk.pointers.device).rows.reduce_rows(walk, task, operands, gate)
    terms = walk.first.shape[0] if walk.grid is None else walk.rows * walk.most_candidates

    def launch(out: Tensor, pieces: Tensor | None, count: int) -> None:
        parts = parts_for(cost * (count + terms if pieces is None else count * PIECE), 8)
        lists = walk.pointers, walk.first, walk.second, pieces, count
        kernel(parts, *lists, *fused.geometry(walk), out, *tensors, *sizes)

    out = fused.run(launch, reduce_rows, walk, task, task.dtype if task.dtype in native else dtype, PIECE)
    return out if out.dtype is task.dtype else out.to(task.dtype)
