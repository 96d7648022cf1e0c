"""Calls compiled loops on tensors."""

from array import array
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from pyhybrid._kernels import threads
from pyhybrid._kernels.numba.compiler import compile_loop
from pyhybrid._runtime import memory

CPU = torch.device("cpu")
# Work is counted in steps of about a nanosecond. Waking a thread costs a few thousand.
_WORK_FOR_A_THREAD = 10_000


def parts_for(work: int, per_thread: int = 1) -> int:
    """Return how many parts to cut `work` into."""
    if work < 2 * _WORK_FOR_A_THREAD:
        return 1
    count = threads.available()
    return 1 if count == 1 else min(count * per_thread, work // _WORK_FOR_A_THREAD)


@register_jitable(_nrt=False, error_model="numpy")
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """Return where a part's equal share of `count` items starts and stops."""
    return count * part // parts, count * (part + 1) // parts


def empty(shape: int | tuple[int, ...], dtype: torch.dtype = torch.int64) -> Tensor:
    """Allocate on the CPU, whatever the default device is."""
    return memory.empty(shape, dtype, CPU)


class Kernel:
    """A loop `(part, parts, *arguments)`, compiled for each combination of dtypes that it meets.

    Arguments are contiguous CPU tensors, ints and None. Parts may run at once, in any order.
    """

    def __init__(self, loop: Callable[..., None], constants: Hashable = None) -> None:
        self.loop, self._constants = loop, constants
        self._variants: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def __call__(self, parts: int, *arguments: Tensor | int | None) -> None:
        """Run the loop on all parts."""
        Launch(self, parts, arguments)()

    def compiled(self, kinds: tuple[Any, ...]) -> Any:
        """Return the C function for arguments of these dtypes."""
        variant = self._variants.get(kinds)
        if variant is None:
            compiled = compile_loop(self.loop, self._constants, kinds)
            assert compiled.address is not None
            variant = self._variants.setdefault(kinds, (threads.Function(compiled.address), compiled))
        return variant[0]


class Launch:
    """A kernel and its packed arguments. It can run again with other tensors of the same sizes at the places `open`.

    It holds addresses only, so the caller keeps the other tensors alive and in place.
    """

    __slots__ = ("_function", "_name", "_slots", "_words")

    def __init__(self, kernel: Kernel, parts: int, arguments: Sequence[Any], open: Container[int] = ()) -> None:
        words, self._slots = [0, 0, parts], []
        kinds: list[Any] = []
        for place, argument in enumerate(arguments):
            if argument is None:
                kinds.append(None)
            elif isinstance(argument, int):
                kinds.append(int)
                words.append(argument)
            else:
                if flaw := memory.flaw_for_kernels(argument):
                    raise RuntimeError(f"the kernel {kernel.loop.__name__} cannot use a tensor that {flaw}")
                if place in open:
                    self._slots.append(len(words))
                kinds.append(argument.dtype)
                words += argument.data_ptr(), argument.numel()
        self._function, self._name, self._words = kernel.compiled(tuple(kinds)), kernel.loop.__name__, array("q", words)

    def __call__(self, *tensors: Tensor) -> None:
        """Run all parts."""
        block = self._words[:]
        for slot, tensor in zip(self._slots, tensors, strict=False):
            block[slot] = tensor.data_ptr()
        parts = block[2]
        if parts == 1:
            self._function(block.buffer_info()[0])
        else:
            threads.run(self._function, block.buffer_info()[0], min(parts, threads.available()))
        if block[1] != parts:
            raise RuntimeError(f"{self._name} stopped on an error, which Numba printed above")
