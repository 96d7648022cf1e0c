"""A plan's terms, grouped by the role whose rows a kernel writes."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels.task import Shape
from pyhybrid._runtime.cache import once


class Axis(NamedTuple):
    """A regular axis of masked or plain tensors, and how far one step along it moves."""

    size: int
    #: In the groups of listed terms.
    group: int
    #: In the rows of each role. It is 0 for the written one.
    strides: tuple[int, ...]


class Grid(NamedTuple):
    """The regular part of a walk, for products with masked or plain operands.

    Rows are the positions of the `outer` axes. Each picks a group of listed terms, and repeats
    them at every position of the `inner` axes. A term counts where the masks of all roles allow it.
    """

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    #: For each role, its flat mask or None.
    masks: tuple[Tensor | None, ...]
    #: False where no operand is sparse, and the list is a single term at row 0 of every role.
    listed: bool

    @property
    def span(self) -> int:
        """The number of positions on the inner axes."""
        return math.prod(axis.size for axis in self.inner)


class Form(NamedTuple):
    """All that a kernel's code depends on in a walk. A dtype of None stands for a list that is not stored."""

    pointers: torch.dtype | None
    columns: tuple[torch.dtype | None, ...]
    #: The roles that have masks.
    masked: tuple[int, ...] = ()
    #: The numbers of outer and inner axes, if there is a grid.
    axes: tuple[int, int] | None = None
    listed: bool = True


@dataclass(eq=False)
class Walk:
    """Group `g` holds the terms `pointers[g]` to `pointers[g + 1]`. Without a grid, the groups are the rows.

    Every index is known to be in range. A list that would count 0, 1, 2 and so on is None.
    """

    role: int
    #: The shape of each role's rows, and last that of `SHARED`.
    shapes: tuple[Shape, ...]
    device: torch.device
    terms: int
    pointers: Tensor | None
    #: For each role, the row that each term names. That of the written role is never read.
    columns: tuple[Tensor | None, ...]
    #: The most terms in one group.
    longest: int
    grid: Grid | None = None
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    MEASURED: ClassVar[tuple[str, ...]] = ("pointers", "columns", "_derived")

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of rows in each role."""
        return tuple(math.prod(shape) for shape in self.shapes)

    @functools.cached_property
    def rows(self) -> int:
        """The number of rows to write."""
        return self.sizes[self.role]

    @functools.cached_property
    def most_candidates(self) -> int:
        """The most terms in one row, before the masks."""
        return self.longest if self.grid is None else self.longest * self.grid.span

    @property
    def candidates(self) -> int:
        """The number of terms in all rows, before the masks."""
        if self.grid is None:
            return self.terms
        return self.terms * self.grid.span * math.prod(axis.size for axis in self.grid.outer if not axis.group)

    def candidates_by_row(self) -> Tensor:
        """Return that number for each row."""
        lengths = self.starts().diff().long()
        if self.grid is None:
            return lengths
        outer = self.grid.outer
        lengths = lengths.as_strided([axis.size for axis in outer], [axis.group for axis in outer])
        return lengths.flatten() * self.grid.span

    @functools.cached_property
    def form(self) -> Form:
        """What a kernel must be compiled for."""
        pointers, *columns = [None if part is None else part.dtype for part in (self.pointers, *self.columns)]
        if self.grid is None:
            return Form(pointers, tuple(columns))
        masked = tuple(role for role, mask in enumerate(self.grid.masks) if mask is not None)
        return Form(pointers, tuple(columns), masked, (len(self.grid.outer), len(self.grid.inner)), self.grid.listed)

    def __reduce__(self) -> tuple[Any, ...]:
        # What a back end derives may hold addresses.
        return Walk, tuple(getattr(self, field.name) for field in fields(self) if field.init)

    def remember[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Return what a back end derives from the walk, building it on first need."""
        return once(self._derived, key, build)

    def starts(self) -> Tensor:
        """Return the pointers, stored or not."""
        return self._counting() if self.pointers is None else self.pointers

    def column(self, role: int) -> Tensor:
        """Return a column, stored or not."""
        column = self.columns[role]
        return self._counting()[:-1] if column is None else column

    def _counting(self) -> Tensor:
        dtype = index_dtype(self.terms)
        return self.remember("counting", lambda: torch.arange(self.terms + 1, dtype=dtype, device=self.device))


def index_dtype(largest: int) -> torch.dtype:
    """Return the narrowest dtype that the kernels take for indices up to `largest`."""
    return torch.int32 if largest < 2**31 else torch.int64
