"""Batch normalisation and ReLU in one, on `[rows, channels]`: two passes forward and two backward.

Sums are taken over blocks of a fixed number of rows, so they don't depend on the thread count.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyhybrid._kernels.numba.buffers import length
from pyhybrid._kernels.numba.launch import Kernel, empty, parts_for, share

_BLOCK = 64
# A plain 0 would make the arithmetic float64.
_ZERO = np.float32(0)


@Kernel
def _moments(part: int, parts: int, x: Any, channels: int, sums: Any, squares: Any) -> None:
    """Write each block's mean, and its sum of squared differences from that."""
    rows = length(x) // channels
    first, last = share(length(sums) // channels, part, parts)
    for block in range(first, last):
        at, start, stop = block * channels, block * _BLOCK, min((block + 1) * _BLOCK, rows)
        for c in range(channels):
            sums[at + c] = squares[at + c] = 0
        for row in range(start, stop):
            for c in range(channels):
                sums[at + c] += x[row * channels + c]
        for c in range(channels):
            sums[at + c] /= stop - start
        for row in range(start, stop):
            for c in range(channels):
                change = x[row * channels + c] - sums[at + c]
                squares[at + c] += change * change


@Kernel
def _apply(part: int, parts: int, x: Any, mean: Any, scale: Any, bias: Any, out: Any) -> None:
    channels = length(mean)
    first, last = share(length(x) // channels, part, parts)
    for row in range(first, last):
        for c in range(channels):
            value = (x[row * channels + c] - mean[c]) * scale[c] + bias[c]
            out[row * channels + c] = _ZERO if value < 0 else value


@Kernel
def _correlate(part: int, parts: int, x: Any, mean: Any, scale: Any, bias: Any, upstream: Any, sums: Any) -> None:
    """Write each block's sums of the gradient that ReLU lets through, and of that times the centred input."""
    channels = length(mean)
    rows = length(x) // channels
    first, last = share(length(sums) // channels // 2, part, parts)
    for block in range(first, last):
        at = 2 * block * channels
        for c in range(2 * channels):
            sums[at + c] = 0
        for row in range(block * _BLOCK, min((block + 1) * _BLOCK, rows)):
            for c in range(channels):
                change, gradient = x[row * channels + c] - mean[c], upstream[row * channels + c]
                gradient = _ZERO if change * scale[c] + bias[c] <= 0 else gradient
                sums[at + c] += gradient
                sums[at + channels + c] += gradient * change


@Kernel
def _pull(part: int, parts: int, x: Any, mean: Any, scale: Any, bias: Any, upstream: Any, line: Any, out: Any) -> None:
    channels = length(mean)
    first, last = share(length(x) // channels, part, parts)
    for row in range(first, last):
        for c in range(channels):
            change, gradient = x[row * channels + c] - mean[c], upstream[row * channels + c]
            gradient = _ZERO if change * scale[c] + bias[c] <= 0 else gradient
            out[row * channels + c] = (gradient - line[c] - change * line[channels + c]) * scale[c]


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance."""
    (rows, channels), blocks = x.shape, -(-len(x) // _BLOCK)
    means, squares = empty((2, blocks, channels), x.dtype)
    _moments(parts_for(x.numel() // 4), x, channels, means, squares)
    shares = x.new_full((blocks, 1), _BLOCK / rows)
    shares[-1] = (rows - (blocks - 1) * _BLOCK) / rows
    mean = (shares * means).sum(0)
    return mean, (shares * (means - mean).square_()).sum(0) + squares.sum(0) / rows


def forward(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Return `relu((x - mean) * scale + bias)`."""
    out = empty(x.shape, x.dtype)
    _apply(parts_for(x.numel() // 4), x, mean, scale, bias, out)
    return out


def backward(
    x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor, precision: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients for the input, the weight and the bias. `precision` is one over the standard deviation."""
    parts, out = parts_for(x.numel() // 4), empty(x.shape, x.dtype)
    sums = empty((-(-len(x) // _BLOCK), 2, x.shape[1]), x.dtype)
    _correlate(parts, x, mean, scale, bias, upstream, sums)
    plain, centred = sums.sum(0)
    _pull(parts, x, mean, scale, bias, upstream, torch.stack([plain, centred * precision * precision]) / len(x), out)
    return out, centred * precision, plain
