"""Copies a batch of transposed matrices tile by tile, which torch does element by element."""

from typing import Any

from torch import Tensor

from pyhybrid._kernels import fused
from pyhybrid._kernels.numba.buffers import length
from pyhybrid._kernels.numba.launch import Kernel, empty, parts_for, share

_TILE = 16


@Kernel
def _transpose(part: int, parts: int, source: Any, rows: int, columns: int, out: Any) -> None:
    down, across = (rows + _TILE - 1) // _TILE, (columns + _TILE - 1) // _TILE
    first, last = share(length(out) // (rows * columns) * down * across, part, parts)
    for tile in range(first, last):
        base, place = tile // (down * across) * rows * columns, tile % (down * across)
        # Finishing the shorter side first keeps few streams open.
        top, left = (place % down, place // down) if down < across else (place // across, place % across)
        for row in range(top * _TILE, min(top * _TILE + _TILE, rows)):
            for column in range(left * _TILE, min(left * _TILE + _TILE, columns)):
                out[base + row * columns + column] = source[base + column * rows + row]


def contiguous(values: Tensor) -> Tensor:
    """Return real or complex values in row-major order."""
    axes = [(size, stride) for size, stride in zip(values.shape, values.stride(), strict=True) if size > 1]
    for dim in range(len(axes) - 1, 0, -1):
        if axes[dim - 1][1] == axes[dim][0] * axes[dim][1]:
            axes[dim - 1 : dim + 1] = [(axes[dim - 1][0] * axes[dim][0], axes[dim][1])]
    if len(axes) not in (2, 3) or values.is_conj() or values.is_neg() or values.numel() < 1 << 14:
        return fused.flat(values)
    (batch, step), (rows, row_step), (columns, column_step) = [(1, 0), *axes][-3:]
    if (row_step, column_step) != (1, rows) or (batch > 1 and step != rows * columns):
        return fused.flat(values)
    out = empty(values.shape, values.dtype)
    _transpose(parts_for(out.numel()), values.as_strided((out.numel(),), (1,)), rows, columns, out)
    return out
