"""Finds the entries of a sparse product row by row, without listing its terms.

A row of the result is a set of columns, held as one bit each. Neighbouring columns of the second operand share a word,
so clustered graphs take far fewer steps than they have terms.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from pyhybrid._kernels.numba.buffers import INT64, address, length
from pyhybrid._kernels.numba.launch import CPU, Kernel, balanced, empty, parts_for
from pyhybrid._kernels.stream import Adjacency


@intrinsic
def _lowest_bit(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, values: builder.cttz(
        values[0], ir.IntType(1)(1)
    )


@intrinsic
def _bit_count(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, values: builder.ctpop(values[0])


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


@Kernel
def _count_columns(
    part: int, parts: int, work: Any, pointers: Any, links: Any, starts: Any, ends: Any, words: Any, masks: Any,
    scratch: Any, counts: Any,
) -> None:  # fmt: skip
    """Beside each word of the scratch stands the row that wrote it last, so nothing needs clearing."""
    base = part * (length(scratch) // parts)
    for row in range(balanced(work, part, parts), balanced(work, part + 1, parts)):
        count = 0
        for position in range(pointers[row], pointers[row + 1]):
            for step in range(starts[links[position]], ends[links[position]]):
                slot, mask = base + 2 * words[step], masks[step]
                seen = scratch[slot] & -(scratch[slot + 1] == row + 1)
                count += _bit_count(mask & ~seen)
                scratch[slot], scratch[slot + 1] = seen | mask, row + 1
        counts[row + 1] = count


@Kernel
def _list_columns(
    part: int, parts: int, work: Any, pointers: Any, links: Any, starts: Any, ends: Any, words: Any, masks: Any,
    bits: Any, used_words: Any, used_blocks: Any, offsets: Any, columns: Any,
) -> None:  # fmt: skip
    """Two levels of flags say which words, and which blocks of 64 words, hold any bit."""
    regions = length(used_blocks) // 64 // parts
    base = part * regions * 4096
    for row in range(balanced(work, part, parts), balanced(work, part + 1, parts)):
        slot = offsets[row]
        if slot == offsets[row + 1]:
            continue
        for position in range(pointers[row], pointers[row + 1]):
            for step in range(starts[links[position]], ends[links[position]]):
                word = base + words[step]
                bits[word] |= masks[step]
                used_words[word] = used_blocks[word >> 6] = 1
        for region in range(part * regions, (part + 1) * regions):
            blocks = _take_flags(used_blocks, region)
            while blocks:
                block = 64 * region + _lowest_bit(blocks)
                blocks &= blocks - 1
                found = _take_flags(used_words, block)
                while found:
                    word = 64 * block + _lowest_bit(found)
                    found &= found - 1
                    mask, bits[word] = bits[word], 0
                    while mask:
                        columns[slot] = 64 * (word - base) + _lowest_bit(mask)
                        mask &= mask - 1
                        slot += 1


def reached(
    first: Adjacency, second: Adjacency, size: int, work: Tensor, require: Callable[[int], None]
) -> Adjacency | None:
    """Return the entries of a product that has `size` columns, unless they are too many for int32.

    `require` is told the number of entries, and raises if they will not fit.
    """
    entries, paths = second.keys.shape[0], int(work[-1])
    ends, words, masks = empty(second.pointers.shape[0], torch.int32), empty(entries, torch.int32), empty(entries)
    _pack(parts_for(entries + 4 * len(ends)), second.pointers, second.keys, ends, words, masks)
    operands = work, first.pointers, first.keys, second.pointers, ends, words, masks

    regions = (size >> 18) + 1
    # Each part has a scratch of its own, which must not dwarf the work.
    parts = max(1, min(parts_for(paths, 4), paths // (1024 * regions)))
    offsets = empty(work.shape[0])
    _count_columns(
        parts, *operands, torch.zeros(parts * (2 * (size >> 6) + 16), dtype=torch.int64, device=CPU), offsets
    )
    total = int(_summed(offsets)[-1])
    require(total)
    if total >= 2**31:
        return None
    bits = torch.zeros(parts * regions * 4096, dtype=torch.int64, device=CPU)
    flags = [torch.zeros(parts * regions * count, dtype=torch.uint8, device=CPU) for count in (4096, 64)]
    columns = empty(total, torch.int32)
    _list_columns(parts, *operands, bits, *flags, offsets, columns)
    return Adjacency(offsets.int(), columns)
