"""Prepares and launches the row loop."""

import operator

import torch
from torch import Tensor

from pyhybrid._kernels import choice, fused, threads
from pyhybrid._kernels.numba import channel_row, vector_row
from pyhybrid._kernels.numba.launch import CPU, Launch, parts_for
from pyhybrid._kernels.numba.row_loop import PIECE
from pyhybrid._kernels.roles import OUT
from pyhybrid._kernels.walk import Operands, Task, Triple, Walk, accumulator
from pyhybrid._runtime import memory

_NO_GATE = (None, None, None)


def reduce_rows(walk: Walk, task: Task, operands: Operands, gate: Triple | None) -> Tensor:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    if walk.grid is None and gate is None and task.table is None:
        for side, x in enumerate(operands):
            if x is not None and not x.is_contiguous() and fused.reads_few(walk, task.legs[1 + side], x):
                walk, operands = fused.gathered(walk, side, operands)
    given = [fused.flat(x) for x in (*operands, *(gate or ())) if x is not None]
    key = (task, *[x is None or x.dtype for x in (*operands, *(gate or ()))], threads.available())
    if known := walk.launches.get(key):
        out = memory.empty(task.shape, task.dtype, CPU)
        known[0](*known[1], out.zero_() if known[2] else out, *given)
        return out

    dtype = accumulator(task.dtype)
    # The loop itself converts bfloat16.
    native = (dtype, torch.bfloat16) if dtype is torch.float32 else (dtype,)
    flat = iter(given)
    tensors = [x if x is None else fused.flat(next(flat), None if x.dtype in native else dtype) for x in operands]
    if task.table is None:
        tensors += _NO_GATE if gate is None else [x if x is None else fused.flat(next(flat), dtype) for x in gate]
        kernel, sizes, cost = channel_row.specialise(task.reduction, dtype, task.legs, bool(gate) and walk.role == OUT)
    elif dtype.is_floating_point and len(task.table.values) <= vector_row.MOST_ENTRIES:
        kernel, sizes, cost = vector_row.specialise(task.table, dtype, task.legs)
    else:
        return choice.after("numba", walk.pointers.device).rows.reduce_rows(walk, task, operands, gate)
    terms = walk.first.shape[0] if walk.grid is None else walk.rows * walk.most_candidates

    def launch(out: Tensor, pieces: Tensor | None, count: int) -> None:
        occupied = None
        if pieces is None and walk.grid is None and task.reduction != "mul" and count > 2 * terms + 1000:
            # Most rows are empty. One fill is faster than a store for each, behind a branch that cannot be predicted.
            occupied = walk.remember("occupied", lambda: walk.pointers.diff().nonzero()[:, 0].contiguous())
            out, count = out.zero_(), occupied.shape[0]
        parts = parts_for(cost * (count + terms if pieces is None else count * PIECE), 8)
        fixed = walk.pointers, walk.first, walk.second, pieces, count, occupied, *fused.geometry(walk)
        # Sharing a tensor with another process moves its memory. Only the int32 lists are the walk's own.
        shared = [n for n, x in enumerate(fixed) if isinstance(x, Tensor) and x.dtype is not torch.int32]
        places = {*shared, *range(len(fixed), len(fixed) + 1 + len(tensors))}
        prepared = Launch(kernel, parts, (*fixed, out, *tensors, *sizes), places)
        prepared()
        present = [x for x in tensors if x is not None]
        if walk.most_candidates <= PIECE and out.dtype is task.dtype and all(map(operator.is_, present, given)):
            walk.launches[key] = prepared, [fixed[n] for n in shared], occupied is not None, sizes

    out = fused.run(launch, reduce_rows, walk, task, task.dtype if task.dtype in native else dtype, PIECE)
    return out if out.dtype is task.dtype else out.to(task.dtype)
