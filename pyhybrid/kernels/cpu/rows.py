"""Prepares and launches the row loop."""

import functools

import torch
from torch import Tensor

from pyhybrid.kernels import fused
from pyhybrid.kernels.cpu.launch import Kernel, parts_for
from pyhybrid.kernels.cpu.row_loop import PIECE, Variant, row_kernel
from pyhybrid.kernels.walk import OUT, Leg, Task, Triple, Walk, accumulator

_NO_GATE = (None, None, None)
# Four 64-byte registers hide the latency of an addition, and leave AVX2 and NEON enough of theirs.
_BLOCK_BYTES = 256
# Operands past this size no longer stay in a core's own cache.
_LOOKAHEAD_BYTES = 1 << 22


def reduce_rows(walk: Walk, task: Task, first: Tensor | None, second: Tensor | None, gate: Triple | None) -> Tensor:
    """Reduce each row's terms; see `pyhybrid.kernels.reduce_rows`."""
    dtype = accumulator(task.dtype)
    first, second = fused.flat(first, dtype), fused.flat(second, dtype)
    gates = _NO_GATE if gate is None else [fused.flat(values, dtype) for values in gate]
    if walk.grid is None:
        terms = walk.first.shape[0]
        lookahead = max(0 if first is None else first.nbytes, 0 if second is None else second.nbytes) > _LOOKAHEAD_BYTES
    else:
        terms, lookahead = walk.rows * walk.most_candidates, False
    forward = gate is not None and walk.role == OUT
    kernel, sizes, cost = _specialise(task.reduction, dtype, task.legs, forward, lookahead)

    def launch(out: Tensor, pieces: Tensor | None, count: int) -> None:
        parts = parts_for(cost * (count + terms if pieces is None else count * PIECE), 8)
        lists = walk.pointers, walk.first, walk.second, pieces, count
        kernel(parts, out, first, second, *gates, *lists, *fused.geometry(walk), *sizes)

    out = fused.run(launch, reduce_rows, walk, task, dtype, PIECE)
    return out if dtype is task.dtype else out.to(task.dtype)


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
