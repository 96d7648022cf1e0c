"""Calls compiled loops on tensors."""

from array import array
from collections.abc import Callable, Hashable
from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from pyhybrid import memory
from pyhybrid.kernels import threads
from pyhybrid.kernels.cpu.compiler import compile_loop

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
        self._loop, self._constants = loop, constants
        self._variants: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def __call__(self, parts: int, *arguments: Tensor | int | None) -> None:
        """Run the loop on all parts."""
        words = [0, 0, parts]
        kinds: list[Any] = []
        for argument in arguments:
            if argument is None:
                kinds.append(None)
            elif isinstance(argument, int):
                kinds.append(int)
                words.append(argument)
            elif argument.is_contiguous():
                kinds.append(argument.dtype)
                words += argument.data_ptr(), argument.numel()
            else:
                raise RuntimeError(f"{self._loop.__name__} got a strided tensor")
        key = tuple(kinds)
        variant = self._variants.get(key)
        if variant is None:
            compiled = compile_loop(self._loop, self._constants, key)
            variant = self._variants.setdefault(key, (threads.Function(compiled.address), compiled))
        block = array("q", words)
        if parts == 1:
            variant[0](block.buffer_info()[0])
        else:
            threads.run(variant[0], block.buffer_info()[0], min(parts, threads.available()))
        if block[1] != parts:
            raise RuntimeError(f"{self._loop.__name__} stopped on an error, which Numba printed above")
