"""Reduces one row's terms channel by channel."""

import functools
from typing import Any, NamedTuple

import torch

from pyhybrid._kernels.numba.compiler import numba_type
from pyhybrid._kernels.numba.lanes import Lanes, begin, fold, prefetch, read, where_attained, write, write_sum
from pyhybrid._kernels.numba.launch import Kernel
from pyhybrid._kernels.numba.row_loop import row_kernel
from pyhybrid._kernels.walk import Leg

# Half of the processor's vector registers.
_BLOCK_BYTES = 512 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 256


class _Variant(NamedTuple):
    reduction: str
    dtype: torch.dtype
    #: Channels in a block of lanes.
    width: int
    #: Whether the channels don't fill a whole number of blocks.
    ragged: bool
    #: Whether a row is one head of one block.
    single: bool
    #: Which of the three legs have one value for all channels.
    narrow: tuple[bool, ...]
    #: Whether the gate's extremum belongs to the written role, rather than to `first`.
    forward: bool


@functools.lru_cache(maxsize=1024)
def specialise(
    reduction: str, dtype: torch.dtype, legs: tuple[Leg, ...], forward: bool
) -> tuple[Kernel, tuple[int, ...], int]:
    """Return the kernel, its last arguments, and the work that one term takes."""
    heads, channels = max(leg.heads for leg in legs), max(leg.channels for leg in legs)
    width = 1
    if channels > 1:
        width = min(max(1 << (channels - 1).bit_length(), 32 // dtype.itemsize), _BLOCK_BYTES // dtype.itemsize)
    narrow = tuple(leg.channels < channels for leg in legs)
    single = heads == 1 and channels <= width
    kernel = _kernel(_Variant(reduction, dtype, width, channels % width > 0, single, narrow, forward))
    return kernel, (*(leg.heads for leg in legs), channels), heads * (1 + channels * dtype.itemsize // 64)


@functools.cache
def _kernel(variant: _Variant) -> Kernel:
    kind = Lanes(numba_type(variant.dtype), variant.width, variant.ragged, variant.reduction)
    _, _, width, ragged, single, (own_narrow, first_narrow, second_narrow), forward = variant

    def reduce_row(
        row: int, item: int, empty: bool, firsts: Any, seconds: Any, start: int, stop: int, payload: Any
    ) -> None:
        out, first, second, own_gate, first_gate, second_gate, own_heads, first_heads, second_heads, channels = payload
        if single:
            own_heads = first_heads = second_heads = 1
            if not ragged:
                channels = width
        own_width = 1 if own_narrow else channels
        first_width = 1 if first_narrow else channels
        second_width = 1 if second_narrow else channels
        summed_heads = max(first_heads, second_heads) if own_heads == 1 else 1

        for own_head in range(own_heads):
            own = (row * own_heads + own_head) * own_width
            target = (item * own_heads + own_head) * own_width
            total = begin(kind, empty)
            for channel in range(0, width if single else channels, width):
                live = min(width, channels - channel)
                own_value = read(total, own_gate, own, channel, live, own_narrow)
                for head in range(own_head, own_head + summed_heads):
                    first_head = head if first_heads > 1 else 0
                    second_head = head if second_heads > 1 else 0
                    for term in range(start, stop):
                        i = (firsts[term] * first_heads + first_head) * first_width
                        j = (seconds[term] * second_heads + second_head) * second_width
                        x = read(total, first, i, channel, live, first_narrow)
                        y = read(total, second, j, channel, live, second_narrow)
                        # Reading each row a block at a time hides its order from the processor's own prefetcher.
                        if not (single or first_narrow):
                            prefetch(total, first, i + channel + width)
                        if not (single or second_narrow):
                            prefetch(total, second, j + channel + width)
                        folded = fold(total, x, y)
                        first_value = read(total, first_gate, i, channel, live, first_narrow)
                        second_value = read(total, second_gate, j, channel, live, second_narrow)
                        if forward:
                            total = where_attained(own_value, first_value, second_value, folded, total)
                        else:
                            total = where_attained(first_value, own_value, second_value, folded, total)
                if not own_narrow:
                    write(out, target + channel, live, total)
                    total = begin(kind, empty)
            if own_narrow:
                write_sum(out, target, total)

    return row_kernel(reduce_row, variant)
