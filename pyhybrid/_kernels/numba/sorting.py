"""Sorts and searches keys on the CPU."""

from typing import Any

import torch
from torch import Tensor

from pyhybrid._kernels.numba.buffers import length, prefetch
from pyhybrid._kernels.numba.launch import Kernel, empty, parts_for, share
from pyhybrid._kernels.tables import Groups, Runs
from pyhybrid._kernels.walk import index_dtype

# Fewer passes of the radix sort pay even where the counts outgrow the first-level cache.
_DIGIT_BITS = 18


@Kernel
def _count(part: int, parts: int, keys: Any, shift: int, mask: int, counts: Any, facts: Any) -> None:
    groups = length(counts) // parts
    for key in range(part * groups, (part + 1) * groups):
        counts[key] = 0
    start, stop = share(length(keys), part, parts)
    previous, falls = keys[start - 1] if start else 0, False
    for position in range(start, stop):
        key = keys[position]
        counts[part * groups + (key >> shift & mask)] += 1
        falls |= key < previous
        previous = key
    facts[1 + part] = falls


@Kernel
def _offsets(_part: int, _parts: int, counts: Any, pointers: Any, facts: Any) -> None:
    """Turn each part's counts into the positions at which it writes."""
    groups, parts = length(pointers) - 1, length(facts) - 1
    # With the parts outermost, all loops but the running sum are vectorised.
    for key in range(groups):
        pointers[key + 1] = counts[key]
    for part in range(1, parts):
        for key in range(groups):
            before = pointers[key + 1]
            pointers[key + 1] = before + counts[part * groups + key]
            counts[part * groups + key] = before
    pointers[0] = total = longest = 0
    for key in range(groups):
        count = pointers[key + 1]
        counts[key], longest = total, max(longest, count)
        total += count
        pointers[key + 1] = total
    for part in range(1, parts):
        for key in range(groups):
            counts[part * groups + key] += pointers[key]
    facts[0] = longest


@Kernel
def _place(
    part: int, parts: int, keys: Any, shift: int, mask: int, offsets: Any,
    first: Any, second: Any, firsts: Any, seconds: Any,
) -> None:  # fmt: skip
    base = part * (length(offsets) // parts)
    start, stop = share(length(keys), part, parts)
    is_scattered = length(offsets) // parts > 4096 and length(keys) > 1 << 18
    for position in range(start, stop):
        if is_scattered:
            coming = offsets[base + (keys[min(position + 16, stop - 1)] >> shift & mask)]
            prefetch(firsts, coming)
            if seconds is not None:
                prefetch(seconds, coming)
        slot = base + (keys[position] >> shift & mask)
        target = offsets[slot]
        offsets[slot] = target + 1
        firsts[target] = first[position]
        if seconds is not None:
            seconds[target] = second[position]


def group(keys: Tensor, groups: int, first: Tensor, second: Tensor, shift: int = 0, mask: int = -1) -> Groups:
    """Order two columns by `keys >> shift & mask`, which are below `groups`, stably, with a counting sort.

    If the whole keys are in order, so are the columns.
    """
    count = keys.shape[0]
    if first.shape != keys.shape or second.shape != keys.shape:
        raise RuntimeError(f"columns of {first.shape[0]} and {second.shape[0]} rows cannot be ordered by {count} keys")
    one_column = second is first
    keys, first = keys.contiguous(), first.contiguous()
    second = first if one_column else second.contiguous()
    # Each part counts for itself, which pays only while those counts are smaller than the keys.
    parts = max(1, min(parts_for(count), count // max(groups, 1)))
    dtype = index_dtype(count)
    counts, pointers, facts = empty(parts * groups, dtype), empty(groups + 1, dtype), empty(parts + 1)
    _count(parts, keys, shift, mask, counts, facts)
    _offsets(1, counts, pointers, facts)
    longest, *falls = facts.tolist()
    if not any(falls):
        return Groups(pointers, first, second, longest)
    firsts = empty(count, first.dtype)
    seconds = None if one_column else empty(count, second.dtype)
    _place(parts, keys, shift, mask, counts, first, second, firsts, seconds)
    return Groups(pointers, firsts, firsts if seconds is None else seconds, longest)


@Kernel
def _runs(_part: int, _parts: int, keys: Any, distinct: Any, owners: Any, pointers: Any, facts: Any) -> None:
    runs, previous = 0, -1
    for position in range(length(keys)):
        key = keys[position]
        distinct[runs], pointers[runs] = key, position
        runs += key != previous
        owners[position] = runs - 1
        previous = key
    pointers[runs] = length(keys)
    longest = 0
    for run in range(runs):
        longest = max(longest, pointers[run + 1] - pointers[run])
    facts[0], facts[1] = runs, longest


def sort_runs(keys: Tensor, bound: int) -> Runs:
    """Sort keys below `bound`, stably, and find the runs of equal ones."""
    count = keys.shape[0]
    dtype, bits = index_dtype(count), max(bound - 1, 1).bit_length()
    if count < 8192:
        keys, order = keys.contiguous().sort(stable=True)
        order = order.to(dtype)
    else:
        # A radix sort. NumPy's SIMD sort is about as fast, but on AMD's Zen 4 it takes five times as long.
        keys, order = keys.contiguous(), torch.arange(count, dtype=dtype, device=keys.device)
        passes = -(-bits // min(_DIGIT_BITS, count.bit_length()))
        width = -(-bits // passes)
        for shift in range(0, bits, width):
            _, moved, order, _ = group(keys, 1 << width, keys, order, shift, (1 << width) - 1)
            if moved is keys:
                break
            keys = moved
    distinct, owners, pointers, facts = empty(count), empty(count, dtype), empty(count + 1, dtype), empty(2)
    _runs(1, keys, distinct, owners, pointers, facts)
    runs, longest = facts.tolist()
    return Runs(distinct[:runs], owners, Groups(pointers[: runs + 1], order, order, longest))


@Kernel
def _merge(
    _part: int, _parts: int, first: Any, second: Any, keys: Any,
    first_pointers: Any, second_pointers: Any, first_places: Any, second_places: Any, count: Any,
) -> None:  # fmt: skip
    i = j = place = 0
    while i < length(first) and j < length(second):
        left, right = first[i], second[j]
        keys[place], first_pointers[place], second_pointers[place] = min(left, right), i, j
        first_places[i] = second_places[j] = place
        i += left <= right
        j += right <= left
        place += 1
    for rest in range(i, length(first)):
        keys[place], first_pointers[place], second_pointers[place], first_places[rest] = first[rest], rest, j, place
        place += 1
    for rest in range(j, length(second)):
        keys[place], first_pointers[place], second_pointers[place], second_places[rest] = (
            second[rest],
            length(first),
            rest,
            place,
        )
        place += 1
    first_pointers[place], second_pointers[place], count[0] = length(first), length(second), place


def merge(first: Tensor, second: Tensor) -> tuple[Tensor, list[Groups]]:
    """Join two lists of sorted, distinct keys."""
    most, count = len(first) + len(second), empty(1)
    dtype, keys = index_dtype(most), empty(most)
    pointers, places = [empty(most + 1, dtype) for _ in range(2)], [empty(len(own), dtype) for own in (first, second)]
    _merge(1, first.contiguous(), second.contiguous(), keys, *pointers, *places, count)
    total = int(count)
    return keys[:total], [
        Groups(own[: total + 1], at, at, min(len(at), 1)) for own, at in zip(pointers, places, strict=True)
    ]


@Kernel
def _lookup(part: int, parts: int, keys: Any, queries: Any, found: Any) -> None:
    count, at = length(keys), 0
    start, stop = share(length(queries), part, parts)
    for position in range(start, stop):
        query = queries[position]
        # Sorted queries are usually answered just past the last one.
        low, size = at, min(8, count - at)
        if query < keys[low] or query > keys[low + size - 1]:
            low, size = 0, count
        while size > 1:
            half = size >> 1
            low += half * (keys[low + half] <= query)
            size -= half
        at = low
        found[position] = low if keys[low] == query else -1


def lookup(keys: Tensor, queries: Tensor) -> Tensor:
    """Return each query's position among sorted, distinct keys, of which there is at least one, or -1."""
    found = empty(queries.shape[0])
    _lookup(parts_for(10 * queries.shape[0], 4), keys.contiguous(), queries.contiguous(), found)
    return found
