"""Prepares and launches the row loop. Nothing here waits for the device once a walk has been used."""

import bisect
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyhybrid._kernels import choice, fused
from pyhybrid._kernels.coefficients import Table
from pyhybrid._kernels.roles import OUT
from pyhybrid._kernels.triton import row_loop
from pyhybrid._kernels.walk import Leg, Operands, Task, Triple, Walk, accumulator, neutral

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
#: A tile takes as many steps as its longest row, so rows are cut shorter than on the CPU.
PIECE = 128
# Four warps, with 16 bytes of float32 for each thread to load at a step.
_TILE = 512
_WIDEST = 128
_ACCUMULATORS = {torch.float32: tl.float32, torch.float64: tl.float64, torch.int64: tl.int64}


def reduce_rows(walk: Walk, task: Task, operands: Operands, gate: Triple | None) -> Tensor:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    device, grid = walk.pointers.device, walk.grid
    counting = task.dtype is torch.int64 and all(values is None for values in operands) and gate is None
    if task.dtype not in DTYPES and not counting:
        return choice.after("triton", device).rows.reduce_rows(walk, task, operands, gate)
    table, given = task.table, (*operands, None)[:3] + (gate or (None, None, None))
    tensors = [None if values is None else fused.flat(values) for values in given]
    tensors += (
        (None, None, None) if table is None else _on_device(table, task.legs[0].heads, accumulator(task.dtype), device)
    )
    outer, inner, span, *masks = fused.geometry(walk)
    sizes, constants, programs = _specialise(task.reduction, accumulator(task.dtype), task.legs)
    shape = {
        "forward": gate is not None and walk.role == OUT,
        "outer_axes": 0 if outer is None else len(outer),
        "inner_axes": 0 if inner is None else len(inner),
        "listed": grid is None or grid.listed,
        "planar": -1 if table is None else table.planar,
        "source": 0 if table is None else table.source,
    }

    def launch(out: Tensor, pieces: Tensor | None, count: int) -> None:
        lists = walk.pointers, walk.first, walk.second, pieces, count
        tiles = triton.cdiv(count, constants["tile_rows"])
        with torch.cuda.device(device if device.type == "cuda" else -1):
            row_loop.reduce_rows[(tiles * programs,)](
                out, *tensors, *lists, outer, inner if span > 1 else None, span, *masks, *sizes, **constants, **shape
            )

    return fused.run(launch, reduce_rows, walk, task, task.dtype, PIECE)


@functools.lru_cache(maxsize=1024)
def _on_device(table: Table, size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return where the entries of each written component start, their components, and their values."""
    starts = [bisect.bisect_left(table.components, (own,)) for own in range(size + 1)]
    lists = (starts, torch.int32), (table.components or [0], torch.int32), (table.values or [0], dtype)
    starts_there, components, values = (torch.tensor(data, dtype=kind, device=device) for data, kind in lists)
    return starts_there, components, values


@functools.lru_cache(maxsize=1024)
def _specialise(
    reduction: str, dtype: torch.dtype, legs: tuple[Leg, ...]
) -> tuple[tuple[int, ...], dict[str, Any], int]:
    """Return the kernel's size arguments, its constants, and the number of programs for one tile of rows."""
    channels, legs = max(leg.channels for leg in legs), (*legs, Leg(1, 1))[:4]
    width = min(triton.next_power_of_2(channels), _WIDEST)
    own, first, second, third = (leg.channels < channels for leg in legs)
    constants = {
        "reduction": reduction,
        "start_value": neutral(reduction, dtype.is_floating_point),
        "dtype": _ACCUMULATORS[dtype],
        "own_narrow": own,
        "first_narrow": first,
        "second_narrow": second,
        "third_narrow": third,
        "piece": PIECE,
        "tile_rows": min(_TILE // width, 128),
        "tile_channels": width,
    }
    programs = legs[0].heads * (1 if own else triton.cdiv(channels, width))
    return (*(leg.heads for leg in legs), channels), constants, programs
