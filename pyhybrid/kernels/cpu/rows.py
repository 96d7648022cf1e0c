"""Prepares and launches the row loop."""

import functools

import torch
from torch import Tensor

from pyhybrid.kernels.cpu.launch import CPU, Kernel, empty, parts_for
from pyhybrid.kernels.cpu.row_loop import PIECE, Variant, row_kernel
from pyhybrid.kernels.pieces import axis_table, finish_long_rows, long_rows
from pyhybrid.kernels.walk import OUT, Leg, Task, Triple, Walk, accumulator

_NO_GATE = (None, None, None)
_NO_GRID = (None, None, 1, None, None, None)
# Four 64-byte registers hide the latency of an addition, and leave AVX2 and NEON enough of theirs.
_BLOCK_BYTES = 256
# Operands past this size no longer stay in a core's own cache.
_LOOKAHEAD_BYTES = 1 << 22


def reduce_rows(walk: Walk, task: Task, first: Tensor | None, second: Tensor | None, gate: Triple | None) -> Tensor:
    """Reduce each row's terms; see `pyhybrid.kernels.reduce_rows`."""
    dtype = accumulator(task.dtype)
    first, second = _flat(first, dtype), _flat(second, dtype)
    gates = _NO_GATE if gate is None else [_flat(values, dtype) for values in gate]
    grid, terms = walk.grid, walk.first.shape[0]
    if grid is None:
        geometry, longest = _NO_GRID, walk.longest
        largest = max(0 if first is None else first.nbytes, 0 if second is None else second.nbytes)
    else:
        if "cpu" not in walk.derived:
            walk.derived["cpu"] = (axis_table(grid.outer, CPU), axis_table(grid.inner, CPU), grid.span, *grid.masks)
        geometry, largest = walk.derived["cpu"], 0
        longest = walk.longest * geometry[2]
        terms = walk.rows * longest
    forward = gate is not None and walk.role == OUT
    kernel, sizes, cost = _specialise(task.reduction, dtype, task.legs, forward, largest > _LOOKAHEAD_BYTES)

    def launch(out: Tensor, pieces: Tensor | None, count: int, work: int) -> Tensor:
        lists = walk.pointers, walk.first, walk.second
        kernel(parts_for(work * cost, 8), out, first, second, *gates, *lists, pieces, count, *geometry, *sizes)
        return out

    out = launch(empty(task.shape, dtype), None, walk.rows, walk.rows + terms)
    if longest > PIECE:
        cut = long_rows(walk, PIECE)
        count = len(cut.pieces)
        partial = empty((count, *task.legs[0]), dtype)
        finish_long_rows(reduce_rows, walk, task, cut, launch(partial, cut.pieces, count, count * PIECE), out)
    return out if dtype is task.dtype else out.to(task.dtype)


def _flat(values: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return a tensor whose memory holds exactly these values, in order."""
    if values is None:
        return None
    if values.dtype is not dtype:
        values = values.to(dtype, memory_format=torch.contiguous_format)
    # Conjugation and negation may be only flags, and a zero gradient may have no memory at all.
    if values.is_conj() or values.is_neg() or not values.data_ptr():
        return empty(values.shape, dtype).copy_(values)
    return values.contiguous()


@functools.lru_cache(maxsize=1024)
def _specialise(
    reduction: str, dtype: torch.dtype, legs: tuple[Leg, Leg, Leg], forward: bool, lookahead: bool
) -> tuple[Kernel, tuple[int, ...], int]:
    """Return the kernel, its size arguments, and the work that one term takes."""
    heads, channels = max(leg.heads for leg in legs), max(leg.channels for leg in legs)
    width = 1
    if channels > 1:
        width = min(max(1 << (channels - 1).bit_length(), 32 // dtype.itemsize), _BLOCK_BYTES // dtype.itemsize)
    own, first, second = (leg.channels < channels for leg in legs)
    single = heads == 1 and channels <= width
    variant = Variant(reduction, dtype, width, channels % width > 0, single, (own, first, second), forward, lookahead)
    cost = heads * (1 + channels * dtype.itemsize // 64)
    return row_kernel(variant), (*(leg.heads for leg in legs), channels), cost
