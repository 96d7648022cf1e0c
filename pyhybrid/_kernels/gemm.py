"""Hands large, well-filled products of masked or plain operands to a batched matrix product."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyhybrid._kernels.walk import Grid, Task, Walk, accumulator
from pyhybrid._runtime import private

#: Returns a tensor in row-major order.
Copy = Callable[[Tensor], Tensor]


def suits(walk: Walk, task: Task, by_fused_rows: bool) -> bool:
    """Tell whether a reduction of two operands is better done as a matrix product."""
    grid = walk.grid
    if (
        grid is None
        or grid.listed
        or task.reduction != "sum"
        or not (task.dtype.is_floating_point or task.dtype.is_complex)
    ):
        return False
    if not all(axis.first or axis.second for axis in grid.outer + grid.inner):
        return False
    if not by_fused_rows:
        return True
    fills = _fills(walk, grid)
    if not walk.pointers.is_cpu and fills[1] * fills[2] < 1:
        return False  # Checking that zeros can stand in for the padding would wait for the device.
    rows = math.prod(axis.size for axis in grid.outer if not axis.second)
    columns = math.prod(axis.size for axis in grid.outer if not axis.first)
    channels = max(math.prod(leg) for leg in task.legs)
    # Nanoseconds for one candidate term, all channels together. Moving channels to the front is paid by the element.
    moves = (1 / rows + 1 / columns + 1 / grid.span) * (1.0 if channels > 1 else 0.3)
    by_gemm = channels * (0.008 + moves) + 50_000 / (walk.rows * grid.span)
    by_rows = 0.3 + math.sqrt(math.prod(fills)) * (0.2 + channels * 0.03)
    return by_gemm < by_rows


def _fills(walk: Walk, grid: Grid) -> list[float]:
    """Return the share of each mask that is True."""
    return walk.remember(
        "fills", lambda: [1.0 if mask is None else int(mask.count_nonzero()) / len(mask) for mask in grid.masks]
    )


def reduce_rows(walk: Walk, task: Task, first: Tensor, second: Tensor, contiguous: Copy) -> Tensor | None:
    """Return the sum of products, or None if zeros cannot stand in for the padding."""
    grid = walk.grid
    assert grid is not None
    dtype, own_leg, fills = accumulator(task.dtype), task.legs[0], _fills(walk, grid)
    outer, count = len(grid.outer), len(grid.outer) + len(grid.inner)
    x, y = (
        _unfold(grid, task, side, values.to(dtype), fills[side], contiguous)
        for side, values in ((1, first), (2, second))
    )
    kept = [*range(outer), *(count + n for n in range(2) if own_leg[n] > 1)]
    with torch.autocast(first.device.type, enabled=False):
        out = torch.einsum(*x, *y, kept)
    # A zero that stands for padding turns an infinity into NaN.
    if fills[1] * fills[2] < 1 and not out.sum().isfinite():
        return None
    # Unlike a view, this result may be written in place after an autograd function returns it.
    result = private.untracked_view(contiguous(out).to(task.dtype), task.shape)
    if grid.masks[0] is not None and fills[0] < 1:
        result.view(walk.rows, -1).masked_fill_(~grid.masks[0][:, None], 0)
    return result


def _unfold(
    grid: Grid, task: Task, side: int, values: Tensor, fill: float, contiguous: Copy
) -> tuple[Tensor, list[int]]:
    """Return an operand with zeros for padding and a dim for each axis that it varies along, and those axes."""
    leg, mask = task.legs[side], grid.masks[side]
    width = math.prod(leg)
    values = values.reshape(-1, width)
    values = (values if mask is None or fill == 1 else values.where(mask[:, None], 0)).contiguous()
    axes = [(axis.size, axis[side + 1] * width) for axis in grid.outer + grid.inner]
    axes += [(leg.heads, leg.channels), (leg.channels, 1)]
    labels = [label for label, (size, stride) in enumerate(axes) if stride and size > 1]
    # Batch axes go first, as the matrix product wants them. Left to einsum, this copy is several times slower.
    batch = [n for n, axis in enumerate(grid.outer) if axis.first and axis.second] + [len(axes) - 2, len(axes) - 1]
    labels.sort(key=lambda label: (0, 0) if label in batch else (1, -axes[label][1]))
    return contiguous(values.as_strided([axes[n][0] for n in labels], [axes[n][1] for n in labels])), labels
