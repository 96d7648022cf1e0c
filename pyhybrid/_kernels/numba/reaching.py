"""Finds the entries of a sparse product row by row, without listing its terms.

A row of the result is a set of columns, each marked by a byte. Where neighbouring columns are common, as in clustered
graphs, the marks are bits, and one step sets up to 64 of them.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from pyhybrid._kernels.numba.bits import bit_count
from pyhybrid._kernels.numba.buffers import INT64, address, length, prefetch
from pyhybrid._kernels.numba.launch import CPU, Kernel, balanced, empty, parts_for
from pyhybrid._kernels.stream import Adjacency

# Up to this many paths, room for as many entries is cheaper than counting those first.
_ROOM_WITHOUT_COUNTING = 1 << 22


@intrinsic
def _lowest_bit(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, values: builder.cttz(
        values[0], ir.IntType(1)(1)
    )


@intrinsic
def _take_flags(_: Any, flags: Any, block: Any) -> Any:
    """Clear a block of 64 bytes, and return a bit for each that was set."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 64)
        first = builder.mul(values[1], INT64(64))
        pointer = builder.bitcast(address(context, builder, values[0], first), vector.as_pointer())
        are_set = builder.icmp_unsigned("!=", builder.load(pointer, align=1), vector(None))
        builder.store(vector(None), pointer, align=1)
        return builder.bitcast(are_set, INT64)

    return types.int64(flags, types.int64), emit


@Kernel
def _count_paths(
    part: int, parts: int, pointers: Any, links: Any, second: Any, target: Any, counts: Any, fewest: Any
) -> None:
    least = 0
    for row in range(balanced(pointers, part, parts), balanced(pointers, part + 1, parts)):
        limit = 1 << 62 if target is None else target[row + 1] - target[row]
        total = longest = 0
        for position in range(pointers[row], pointers[row + 1]):
            steps = min(second[links[position] + 1] - second[links[position]], limit)
            total += steps
            longest = max(longest, steps)
        counts[row + 1] = total
        least += longest
    fewest[part] = least


def path_counts(first: Adjacency, second: Adjacency, target: Adjacency | None) -> tuple[Tensor, int]:
    """Return `Paths.work`, and without a target the fewest entries that the product can have."""
    parts = parts_for(first.keys.shape[0] + 4 * first.pointers.shape[0])
    work, fewest = empty(first.pointers.shape[0]), empty(parts)
    _count_paths(parts, first.pointers, first.keys, second.pointers, target and target.pointers, work, fewest)
    return _summed(work), sum(fewest.tolist())


def _summed(counts: Tensor) -> Tensor:
    """Turn the counts from position 1 on into pointers."""
    counts.numpy()[0] = 0
    return counts.cumsum_(0)


@Kernel
def _pack(part: int, parts: int, pointers: Any, keys: Any, ends: Any, words: Any, masks: Any) -> None:
    """Write each row's columns as words with masks, from its own start up to `ends[row]`."""
    for row in range(balanced(pointers, part, parts), balanced(pointers, part + 1, parts)):
        slot, previous, mask = pointers[row] - 1, -1, 0
        for position in range(pointers[row], pointers[row + 1]):
            word = keys[position] >> 6
            slot += word != previous
            mask = (mask if word == previous else 0) | 1 << (keys[position] & 63)
            words[slot], masks[slot] = word, mask
            previous = word
        ends[row] = slot + 1


@register_jitable(_nrt=False, error_model="numpy")
def _list_bits(columns: Any, slot: int, start: int, mask: int) -> int:
    """Write the columns of a mask that has some, and return the next slot. The first two take no branch."""
    rest = mask & (mask - 1)
    columns[slot + (rest != 0)] = start + _lowest_bit(rest | 1 << 63)
    columns[slot] = start + _lowest_bit(mask)
    slot += 1 + (rest != 0)
    rest &= rest - 1
    while rest:
        columns[slot] = start + _lowest_bit(rest)
        rest &= rest - 1
        slot += 1
    return slot


@Kernel
def _reach(
    part: int, parts: int, work: Any, pointers: Any, links: Any, starts: Any, ends: Any, keys: Any, masks: Any,
    marks: Any, used_words: Any, used_blocks: Any, offsets: Any, counts: Any, columns: Any, spans: Any,
) -> None:  # fmt: skip
    """Count each row's columns. Given `offsets`, list each part's from that of its first row on, as `spans` will say.

    Two levels of flags say which words of 64 columns, and which blocks of 64 words, hold any mark.
    """
    regions = length(used_blocks) // 64 // parts
    base, last = part * regions * 4096, length(links) - 1
    begin, end = balanced(work, part, parts), balanced(work, part + 1, parts)
    slot = spans[2 * part] = 0 if offsets is None else offsets[begin]
    for row in range(begin, end):
        for position in range(pointers[row], pointers[row + 1]):
            prefetch(keys, starts[links[min(position + 8, last)]])
            for step in range(starts[links[position]], ends[links[position]]):
                if masks is None:
                    word = base + (keys[step] >> 6)
                    marks[64 * base + keys[step]] = 1
                else:
                    word = base + keys[step]
                    marks[word] |= masks[step]
                used_words[word] = used_blocks[word >> 6] = 1
        first = slot
        for region in range(part * regions, (part + 1) * regions if work[row + 1] > work[row] else 0):
            blocks = _take_flags(used_blocks, region)
            while blocks:
                block = 64 * region + _lowest_bit(blocks)
                blocks &= blocks - 1
                found = _take_flags(used_words, block)
                while found:
                    word = 64 * block + _lowest_bit(found)
                    found &= found - 1
                    if masks is None:
                        mask = _take_flags(marks, word)
                    else:
                        mask, marks[word] = marks[word], 0
                    if columns is None:
                        slot += bit_count(mask)
                    else:
                        slot = _list_bits(columns, slot, 64 * (word - base), mask)
        counts[row + 1] = slot - first
    spans[2 * part + 1] = slot


def _steps(second: Adjacency) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return where each row's steps start and end, and their columns, or if that saves many, words and masks."""
    entries, rows = second.keys.shape[0], second.pointers.shape[0] - 1
    ends, words, masks = empty(rows, torch.int32), empty(entries, torch.int32), empty(entries)
    _pack(parts_for(entries + 4 * rows), second.pointers, second.keys, ends, words, masks)
    if 2 * int((ends - second.pointers[:-1]).sum()) < entries:
        return second.pointers, ends, words, masks
    return second.pointers, second.pointers[1:], second.keys, None


def reached(
    first: Adjacency, second: Adjacency, size: int, work: Tensor, require: Callable[[int], None]
) -> Adjacency | None:
    """Return the entries of a product that has `size` columns, unless they are too many for int32.

    `require` is told their number if it may be large, and raises if they will not fit.
    """
    steps, paths, regions = _steps(second), int(work[-1]), (size >> 18) + 1
    marks = (1 << 18, torch.uint8) if steps[-1] is None else (4096, torch.int64)
    # Each part has marks of its own, which must not dwarf the work.
    parts = max(1, min(parts_for(paths, 2), paths // (regions << 13)))
    scratch = [
        empty(parts * regions * count, dtype).zero_()
        for count, dtype in (marks, (4096, torch.uint8), (64, torch.uint8))
    ]
    arguments, spans = (work, first.pointers, first.keys, *steps, *scratch), empty((parts, 2))
    offsets, counts = work, empty(work.shape[0])
    if paths > _ROOM_WITHOUT_COUNTING:
        offsets = empty(work.shape[0])
        _reach(parts, *arguments, None, offsets, None, spans)
        require(int(_summed(offsets)[-1]))
        if offsets[-1] >= 2**31:
            return None
    # Of the room for all paths, only the pages that are written cost anything. Huge ones would be few and far between.
    columns = torch.empty(int(offsets[-1]), dtype=torch.int32, device=CPU)
    _reach(parts, *arguments, offsets, counts, columns, spans)
    total = int(_summed(counts)[-1])
    if total < len(columns):
        columns = torch.cat([columns[start:stop] for start, stop in spans.tolist()], out=empty(total, torch.int32))
    return Adjacency(counts.int(), columns)
