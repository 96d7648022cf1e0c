"""What a back end is told: which terms each row reduces, and how the channels line up."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pyhybrid._kernels.coefficients import Table
from pyhybrid._runtime.cache import once

T = TypeVar("T")

Triple = tuple[Tensor | None, Tensor | None, Tensor | None]
#: `first` and `second`, and in a product of vectors `third`. A missing one counts as ones.
Operands = Sequence[Tensor | None]


class Axis(NamedTuple):
    """A regular axis, and how far one step along it moves in the groups and in each operand."""

    size: int
    group: int
    first: int
    second: int


class Grid(NamedTuple):
    """The regular part of a walk, for products with masked or plain operands.

    Rows are the positions of the `outer` axes. Each picks a group of listed terms, and repeats
    them at every position of the `inner` axes. A term counts where all three masks allow it.
    """

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    #: Flat masks of the written role, of `first` and of `second`.
    masks: Triple
    #: False where no operand is sparse, and the list is the single term (0, 0).
    listed: bool
    #: The number of positions on the inner axes.
    span: int


@dataclass(eq=False, slots=True)
class Walk:
    """A plan's terms, grouped by the role to be written.

    Group `g` holds the terms `pointers[g]` to `pointers[g + 1]`, which read the rows `first[t]` and
    `second[t]`. Without a grid, the groups are the rows. Every index is known to be in range.
    """

    role: int
    rows: int
    pointers: Tensor
    first: Tensor
    second: Tensor
    #: The most terms in one group.
    longest: int
    grid: Grid | None = None
    #: Kernel calls that a back end has prepared, and can repeat.
    launches: dict[Hashable, Any] = field(default_factory=dict)
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def most_candidates(self) -> int:
        """The most terms in one row, before the masks."""
        return self.longest if self.grid is None else self.longest * self.grid.span

    def remember(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return what a back end derives from the walk, building it on first need."""
        return once(self._derived, key, build)


class Leg(NamedTuple):
    """One row of a role, seen as `[heads, channels]`.

    An operand repeats along an axis of size 1, and the written role sums over it. In a product of
    vectors, the heads are the components.
    """

    heads: int
    channels: int


class Task(NamedTuple):
    """One run of the row kernel. `legs` are those of the written role and of each operand."""

    reduction: str
    legs: tuple[Leg, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    table: Table | None = None
    #: Whether there is nothing to write, or nothing to read.
    empty: bool = False


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are multiplied and reduced."""
    if dtype.is_floating_point:
        return torch.float64 if dtype is torch.float64 else torch.float32
    if dtype.is_complex:
        return torch.complex128 if dtype is torch.complex128 else torch.complex64
    return torch.int64


def neutral(reduction: str, floating: bool) -> float:
    """Return the value that a reduction starts from."""
    if reduction == "max":
        return -math.inf if floating else -(2**63)
    if reduction == "min":
        return math.inf if floating else 2**63 - 1
    return 1 if reduction == "mul" else 0


def index_dtype(largest: int) -> torch.dtype:
    """Return the narrowest dtype that the kernels take for indices up to `largest`."""
    return torch.int32 if largest < 2**31 else torch.int64
