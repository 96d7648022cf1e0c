"""Calls compiled loops on tensors."""

import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import torch
from numba.extending import register_jitable
from torch import Tensor

from pyhybrid._kernels import threads
from pyhybrid._kernels.numba.buffers import length
from pyhybrid._kernels.numba.compiler import compile_loop
from pyhybrid._runtime import memory

CPU = torch.device("cpu")
#: Whether kernels check their bounds.
CHECKED = bool(numba.config.BOUNDSCHECK)
# Work is counted in steps of about a nanosecond. Waking a thread costs a few thousand.
_WORK_FOR_A_THREAD = 10_000
_MOST_FIXED_PARTS = 16


def parts_for(work: int, per_thread: int = 1) -> int:
    """Return how many parts to cut `work` into."""
    if work < 2 * _WORK_FOR_A_THREAD:
        return 1
    count = threads.available()
    return 1 if count == 1 else min(count * per_thread, work // _WORK_FOR_A_THREAD)


def fixed_parts(most: int) -> int:
    """Return a power of two for cuts that decide the bits of a result, and so must not depend on the threads."""
    return 1 << (max(min(most, _MOST_FIXED_PARTS), 1).bit_length() - 1)


@register_jitable(_nrt=False, error_model="numpy")
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """Return where a part's equal share of `count` items starts and stops."""
    return count * part // parts, count * (part + 1) // parts


@register_jitable(_nrt=False, error_model="numpy")
def balanced(pointers: Any, part: int, parts: int) -> int:
    """Return the group at which a part starts, so that parts get equal numbers of groups plus entries."""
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
def first_at_least(keys: Any, low: int, high: int, key: int) -> int:
    """Return the first position in the sorted `keys[low:high]` that holds at least `key`, or else `high`."""
    size = high - low
    while size > 1:
        half = size >> 1
        low += half * (keys[low + half - 1] < key)
        size -= half
    return low + (size > 0 and keys[low] < key)


def empty(shape: int | tuple[int, ...], dtype: torch.dtype = torch.int64) -> Tensor:
    """Allocate on the CPU, whatever the default device is."""
    return memory.empty(shape, dtype, CPU)


class Kernel:
    """A loop `(part, parts, *arguments)`, compiled for each combination of dtypes that it meets.

    Arguments are contiguous CPU tensors, ints and None. Parts may run at once, in any order.
    """

    def __init__(self, loop: Callable[..., None]) -> None:
        self.loop = loop
        self._variants: dict[tuple[object, ...], _Variant] = {}

    def __call__(self, parts: int, *arguments: Tensor | int | None) -> None:
        """Run the loop on all parts."""
        words, kinds = array("q", (0, 0, parts)), list[object]()
        for argument in arguments:
            if argument is None:
                kinds.append(None)
            elif isinstance(argument, int):
                kinds.append(int)
                words.append(argument)
            else:
                if flaw := memory.flaw_for_kernels(argument):
                    raise RuntimeError(f"the kernel {self.loop.__name__} cannot use a tensor that {flaw}")
                kinds.append(argument.dtype)
                words.extend((argument.data_ptr(), argument.numel()))
        run(self._function(tuple(kinds)), words, self.loop.__name__)

    def _function(self, kinds: tuple[object, ...]) -> Callable[[int], None]:
        variant = self._variants.get(kinds)
        if variant is None:
            compiled = compile_loop(self.loop, kinds)
            assert compiled.address is not None
            variant = self._variants.setdefault(kinds, _Variant(threads.Function(compiled.address), compiled))
        return variant.function


class _Variant(NamedTuple):
    function: Callable[[int], None]
    #: Holds the function's memory.
    owner: object


def pack(words: array[int], arguments: Sequence[Tensor | float | None]) -> None:
    """Add arguments to the block of a kernel written in `simd`. Those that are None take no word."""
    for argument in arguments:
        if argument is None:
            continue
        if isinstance(argument, int):
            words.append(argument)
        elif isinstance(argument, float):
            words.frombytes(struct.pack("d", argument))
        else:
            words.append(argument.data_ptr())
            if CHECKED:
                words.append(argument.numel() * (1 + argument.is_complex()))


def run(function: Callable[[int], None], block: array[int], name: str, most_threads: int | None = None) -> None:
    """Run all parts. The block starts with the next part to claim, the number of parts done, and that of all."""
    parts = block[2]
    if parts == 1:
        function(block.buffer_info()[0])
    else:
        threads.run(function, block.buffer_info()[0], min(parts, most_threads or threads.available()))
    if block[1] != parts:
        raise RuntimeError(f"{name} stopped on an error, such as an index out of bounds")
