"""The one loop behind every product, reduction and gradient on the CPU."""

import functools
from typing import Any, NamedTuple

import torch
from numba.extending import register_jitable

from pyhybrid.kernels.cpu.buffers import get_or, length, prefetch, scratch
from pyhybrid.kernels.cpu.compiler import numba_type
from pyhybrid.kernels.cpu.lanes import Lanes, begin, fold, read, where_attained, write, write_sum
from pyhybrid.kernels.cpu.launch import Kernel, share

#: The most terms that are reduced in one go. Longer rows are cut into pieces.
PIECE = 512
_PREFETCH_DISTANCE = 16


class Variant(NamedTuple):
    """What the loop is specialised for, beyond its arguments' dtypes."""

    reduction: str
    dtype: torch.dtype
    #: Channels in a block of lanes.
    width: int
    #: Whether the channels don't fill a whole number of blocks.
    ragged: bool
    #: Whether a row is one head of one block.
    single: bool
    #: Which of the three legs have one value for all channels.
    narrow: tuple[bool, bool, bool]
    #: Whether the gate's extremum belongs to the written role, rather than to `first`.
    forward: bool
    #: Whether to fetch the operands' rows ahead of their use.
    lookahead: bool


@register_jitable(_nrt=False, error_model="numpy")
def _balanced(pointers: Any, part: int, parts: int) -> int:
    """Return the row at which a part starts, so that parts get equal numbers of rows plus terms."""
    low, high = 0, length(pointers) - 1
    goal = (high + pointers[high]) * part // parts
    while low < high:
        middle = (low + high) >> 1
        if middle + pointers[middle] < goal:
            low = middle + 1
        else:
            high = middle
    return low


@register_jitable(_nrt=False, error_model="numpy")
def _locate(axes: Any, position: int) -> tuple[int, int, int, int]:
    """Return the offsets of a flat position on a table of axes, and the steps left along the last one."""
    group = first = second = 0
    remaining = axes[length(axes) - 4] - position % axes[length(axes) - 4]
    for axis in range(length(axes) - 4, -1, -4):
        step = position % axes[axis]
        position //= axes[axis]
        group += step * axes[axis + 1]
        first += step * axes[axis + 2]
        second += step * axes[axis + 3]
    return group, first, second, remaining


@functools.cache
def row_kernel(variant: Variant) -> Kernel:
    """Return the kernel for a variant."""
    kind = Lanes(numba_type(variant.dtype), variant.width, variant.ragged, variant.reduction)
    width, ragged, single, forward = variant.width, variant.ragged, variant.single, variant.forward
    own_narrow, first_narrow, second_narrow = variant.narrow
    lookahead, line = variant.lookahead, 64 // variant.dtype.itemsize

    # fmt: off
    def reduce_rows(
        part: int, parts: int, out: Any, first: Any, second: Any, own_gate: Any, first_gate: Any, second_gate: Any,
        pointers: Any, first_rows: Any, second_rows: Any, pieces: Any, count: int,
        outer: Any, inner: Any, span: int, own_mask: Any, first_mask: Any, second_mask: Any,
        own_heads: int, first_heads: int, second_heads: int, channels: int,
    ) -> None:
        # fmt: on
        if single:
            own_heads = first_heads = second_heads = 1
            if not ragged:
                channels = width
        own_width = 1 if own_narrow else channels
        first_width = 1 if first_narrow else channels
        second_width = 1 if second_narrow else channels
        summed_heads = max(first_heads, second_heads) if own_heads == 1 else 1
        last_term = length(first_rows) - 1

        if outer is None and pieces is None:
            begin_item, end_item = _balanced(pointers, part, parts), _balanced(pointers, part + 1, parts)
        else:
            begin_item, end_item = share(count, part, parts)
        firsts, seconds = first_rows, second_rows
        if outer is not None:
            firsts, seconds = scratch(PIECE, first_rows), scratch(PIECE, second_rows)
        group = first_base = second_base = steps_left = 0

        for item in range(begin_item, end_item):
            row = get_or(pieces, 2 * item, item)
            if outer is None:
                group = row
            elif pieces is not None or steps_left <= 1:
                group, first_base, second_base, steps_left = _locate(outer, row)
            else:
                group += outer[length(outer) - 3]
                first_base += outer[length(outer) - 2]
                second_base += outer[length(outer) - 1]
                steps_left -= 1

            # Choose the candidates `low` to `high` among the row's.
            start = pointers[group]
            low, high = get_or(pieces, 2 * item + 1, 0), pointers[group + 1] - start
            if outer is not None:
                high *= span * get_or(own_mask, row, 1)
            if pieces is not None:
                high = min(high, low + PIECE)
            elif high > PIECE:
                continue

            if outer is None:
                start, stop = start + low, start + high
            else:
                # List the candidates that the masks allow, without a branch that could be mispredicted.
                stop = 0
                while low < high:
                    term, i, j, run = start + low, 0, 0, 1
                    if span > 1:
                        term = start + low // span
                        _, i, j, run = _locate(inner, low % span)
                        run = min(run, high - low)
                    i += first_base + first_rows[term]
                    j += second_base + second_rows[term]
                    for _ in range(run):
                        firsts[stop], seconds[stop] = i, j
                        stop += get_or(first_mask, i, 1) & get_or(second_mask, j, 1)
                        i += inner[length(inner) - 2]
                        j += inner[length(inner) - 1]
                    low += run
                start = 0

            for own_head in range(own_heads):
                own = (row * own_heads + own_head) * own_width
                target = (item * own_heads + own_head) * own_width
                total = begin(kind, pieces is None and start == stop)
                for channel in range(0, width if single else channels, width):
                    live = min(width, channels - channel)
                    for head in range(own_head, own_head + summed_heads):
                        first_head = head if first_heads > 1 else 0
                        second_head = head if second_heads > 1 else 0
                        for term in range(start, stop):
                            if lookahead:
                                ahead = min(term + _PREFETCH_DISTANCE, last_term)
                                for offset in range(0, width, line):
                                    if not first_narrow:
                                        i = (firsts[ahead] * first_heads + first_head) * first_width
                                        prefetch(first, i + channel + offset)
                                    if not second_narrow:
                                        j = (seconds[ahead] * second_heads + second_head) * second_width
                                        prefetch(second, j + channel + offset)
                            i = (firsts[term] * first_heads + first_head) * first_width
                            j = (seconds[term] * second_heads + second_head) * second_width
                            x = read(total, first, i, channel, live, first_narrow)
                            y = read(total, second, j, channel, live, second_narrow)
                            folded = fold(total, x, y)
                            own_value = read(total, own_gate, own, channel, live, own_narrow)
                            first_value = read(total, first_gate, i, channel, live, first_narrow)
                            second_value = read(total, second_gate, j, channel, live, second_narrow)
                            if forward:
                                total = where_attained(own_value, first_value, second_value, folded, total)
                            else:
                                total = where_attained(first_value, own_value, second_value, folded, total)
                    if not own_narrow:
                        write(out, target + channel, live, total)
                        total = begin(kind, pieces is None and start == stop)
                if own_narrow:
                    write_sum(out, target, total)

    return Kernel(reduce_rows, variant)
