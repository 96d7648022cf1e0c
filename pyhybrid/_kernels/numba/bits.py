"""Multiplies boolean matrices as bits, 64 terms in a step."""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from pyhybrid._kernels.numba.buffers import length
from pyhybrid._kernels.numba.launch import Kernel, empty, parts_for, share
from pyhybrid._kernels.numba.transposing import contiguous


@intrinsic
def bit_count(_: Any, bits: Any) -> Any:
    """Return how many bits of a word are set."""
    return types.int64(types.int64), lambda context, builder, signature, values: builder.ctpop(values[0])


@Kernel
def _count_common(part: int, parts: int, left: Any, right: Any, rows: int, columns: int, words: int, out: Any) -> None:
    start, stop = share(length(out) // columns, part, parts)
    for row in range(start, stop):
        first_column = row // rows * columns
        for column in range(columns):
            common = 0
            for word in range(words):
                common += bit_count(left[row * words + word] & right[(first_column + column) * words + word])
            out[row * columns + column] = common


def _packed(flags: Tensor) -> Tensor:
    """Return the last dim as the bits of int64 words."""
    octets = np.packbits(contiguous(flags).numpy(), -1)
    words = np.zeros((*octets.shape[:-1], -(-octets.shape[-1] // 8)), np.int64)
    words.view(np.uint8)[..., : octets.shape[-1]] = octets
    return torch.from_numpy(words)


def common_flags(left: Tensor, right: Tensor) -> Tensor:
    """Count where both are True, for each row of `[batch, rows, k]` and each of `[batch, columns, k]`."""
    first, second = _packed(left), _packed(right)
    (batch, rows, words), columns = first.shape, second.shape[1]
    out = empty((batch, rows, columns))
    _count_common(parts_for(out.numel() * words // 2), first, second, rows, columns, words, out)
    return out
