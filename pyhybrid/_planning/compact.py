"""The form in which the CPU keeps large patterns: int32 coordinates, with a sorted first dim compressed as in CSR."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.task import Shape
from pyhybrid._planning import keys
from pyhybrid._runtime import cache, memory

#: Smaller patterns keep their int64 coordinates. They would save little, and a compiled graph is made for one form.
FEWEST_ENTRIES = 1 << 16


def suits(entries: int, device: torch.device) -> bool:
    """Tell whether a pattern is kept compactly, if its coordinates allow."""
    return FEWEST_ENTRIES <= entries < 2**31 and device.type == "cpu" and kernels_for(device).streams


def fits(shape: Shape) -> bool:
    """Tell whether int32 holds all coordinates of a shape."""
    return max(shape, default=0) < 2**31


class Compact:
    """Coordinates in at least one of two forms. The others are made on first need.

    `stored` holds `[dims, entries]` coordinates whose rows are contiguous. With `pointers`, it lacks the first dim,
    whose position `n` has the entries from `pointers[n]` to `pointers[n + 1]`.
    """

    __slots__ = ("_derived", "pointers", "stored")

    def __init__(self, stored: Tensor, pointers: Tensor | None = None, narrow: Tensor | None = None) -> None:
        self.stored = stored
        self.pointers = pointers
        self._derived: dict[Hashable, Any] = {} if narrow is None else {torch.int32: narrow}

    @classmethod
    def of(cls, narrow: Tensor, size: int, is_grouped: bool) -> Compact:
        """Wrap all coordinates. Their first dim, of `size`, is compressed if it is sorted and not mostly empty."""
        if is_grouped and keys.is_compact(size, narrow.shape[1]):
            return cls(narrow[1:], kernels_for(narrow.device).keys.compress(narrow[0], size), narrow)
        return cls(narrow, None, narrow)

    def coordinates(self, dtype: torch.dtype) -> Tensor:
        """Return all coordinates, contiguously."""
        return cache.once(self._derived, dtype, lambda: self.expanded(dtype))

    def expanded(self, dtype: torch.dtype) -> Tensor:
        """Return a new tensor of all coordinates."""
        source = self._derived.get(torch.int32, self.stored)
        missing = int(source is self.stored and self.pointers is not None)
        out = memory.empty((missing + source.shape[0], source.shape[1]), dtype, source.device)
        out[missing:] = source
        if missing:
            kernels_for(source.device).keys.owners(self.pointers, out[0])
        return out


def private_copy(indices: Tensor) -> Tensor:
    """Return a copy of a user's indices, as int32 if they are to be kept compactly."""
    if suits(indices.shape[-1], indices.device) and indices.numel():
        narrow = kernels_for(indices.device).keys.narrowed(indices)
        if narrow is not None:
            return narrow
    return cache.plain_copy(indices)


def holds_the_same(indices: Tensor, copy: Tensor) -> bool:
    """Tell whether a user's indices still are what `private_copy` copied."""
    if indices.is_cpu and copy.is_cpu and copy.numel() >= FEWEST_ENTRIES and kernels_for(copy.device).streams:
        return indices.shape == copy.shape and kernels_for(copy.device).keys.equal(indices, copy)
    return cache.unchanged(indices, copy)
