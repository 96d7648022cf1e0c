"""The terms of a product, grouped by each role on first need."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.task import OUT, SHARED, Shape
from pyhybrid._kernels.torch.rows import term_blocks
from pyhybrid._kernels.walk import Axis, Grid, Walk, index_dtype
from pyhybrid._planning import keys
from pyhybrid._runtime import memory
from pyhybrid._runtime.cache import once

T = TypeVar("T")
_FUSE = "use a product that is fused, which lists none"


class Label(NamedTuple):
    """An axis of a masked or plain tensor in a product, or the entry axis of a sparse one."""

    size: int
    #: How many rows one step moves in each role.
    strides: tuple[int, ...]
    #: Whether the listed terms hold the position. Otherwise each is repeated along the axis.
    listed: bool


class Layout(NamedTuple):
    """How listed terms spread over masked or plain tensors."""

    #: Each role's axes, in order.
    axes: Sequence[Sequence[str]]
    labels: dict[str, Label]
    #: Each role's flat mask, or None.
    masks: tuple[Tensor | None, ...]


class Rows(NamedTuple):
    """Where the terms of each row start, and the most that one has."""

    pointers: Tensor | None
    longest: int


class Plan:
    """A list of `count` terms, each naming a row of the result and of every operand. Their rows have `shapes`.

    `terms` holds one column for each role, or None if term `t` names row `t` of all of that role's rows.
    Whoever makes a plan has checked that they are in range: the kernels don't. `by_output` is given where
    the terms come in the order of the first column.
    """

    __slots__ = ("_derived", "_layout", "_terms", "count", "device", "shapes")

    def __init__(
        self,
        shapes: Sequence[Shape],
        terms: Sequence[Tensor | None],
        count: int,
        device: torch.device,
        layout: Layout | None = None,
        by_output: Rows | None = None,
    ) -> None:
        self.shapes = tuple(shapes)
        self.count = count
        self.device = device
        self._layout = layout
        dtype = index_dtype(max(map(math.prod, shapes)))
        self._terms = tuple(None if column is None else column.to(dtype).contiguous() for column in terms)
        self._derived: dict[Hashable, Any] = {}
        if by_output is not None:
            self._derived[OUT] = self._walk(OUT, by_output, self._terms)

    def remember(self, key: str | tuple[Hashable, ...], build: Callable[[], T]) -> T:
        """Return what the layers above derive from the plan, building it on first need."""
        return once(self._derived, key, build)

    def walk(self, role: int) -> Walk:
        """Return the terms grouped by the rows of `role`."""
        return self._derived.get(role) or once(self._derived, role, lambda: self._group(role))

    @property
    def lists_all_terms(self) -> bool:
        """Whether `count` is the number of terms, since no regular axis repeats them and no mask drops any."""
        return self._layout is None

    def listed(self) -> Tensor:
        """Return every term that the masks allow, as `[roles, terms]`. A plain list keeps its order."""
        if self._layout is None:
            positions = keys.positions(self.count, self.device)
            memory.require(12 * len(self.shapes) * self.count, self.device, "a list of the terms", _FUSE)
            return torch.stack([positions if column is None else column for column in self._terms]).long()
        walk, roles = self.walk(OUT), len(self.shapes)
        blocks = [torch.zeros(roles, 0, dtype=torch.int64, device=self.device)]
        for block in term_blocks(walk, 1 << 22) if walk.longest else ():
            blocks.append(torch.stack(block[:roles]))
            size = sum(block.nbytes for block in blocks)
            memory.require(2 * size, self.device, "a list of the terms", _FUSE)
        return torch.cat(blocks, 1)

    def _group(self, role: int) -> Walk:
        if role == SHARED:
            pointers = torch.arange(2, dtype=index_dtype(self.count), device=self.device) * self.count
            return self._walk(role, Rows(pointers, self.count), self._terms)
        owners = self._terms[role]
        if owners is None:
            return self._walk(role, Rows(None, min(self.count, 1)), self._terms)
        groups = math.prod(self.shapes[role])
        if self._layout is not None and groups:
            labels = [self._layout.labels[name] for name in self._layout.axes[role]]
            groups = 1 + sum((label.size - 1) * label.strides[role] for label in labels if label.listed)

        # The sort carries two columns along. Any more follow the terms' numbers.
        others = [other for other in range(len(self._terms)) if other != role]
        stored = {other: column for other in others if (column := self._terms[other]) is not None}
        carried = list(stored.values())
        if len(carried) > 2 or len(carried) < max(len(others), 1):
            carried = [*carried[: len(carried) == 1], keys.positions(self.count, self.device)]
        found = kernels_for(self.device).keys.group(owners, groups, carried[0], carried[-1])
        rows = Rows(found.pointers, found.longest)
        if found.first is carried[0]:
            return self._walk(role, rows, self._terms)

        def in_order(column: Tensor | None) -> Tensor:
            if column is None or column is carried[-1]:
                return found.second
            return found.first if column is carried[0] else column.index_select(0, found.second)

        columns = [None if other == role else in_order(column) for other, column in enumerate(self._terms)]
        return self._walk(role, rows, tuple(columns))

    def _walk(self, role: int, rows: Rows, columns: tuple[Tensor | None, ...]) -> Walk:
        grid = None if self._layout is None else _grid(self._layout, role)
        return Walk(role, (*self.shapes, ()), self.device, self.count, rows.pointers, columns, rows.longest, grid)


def _grid(layout: Layout, role: int) -> Grid:
    def axis(label: Label) -> Axis:
        if label.listed:
            return Axis(label.size, label.strides[role], (0,) * len(label.strides))
        return Axis(label.size, 0, tuple(stride * (other != role) for other, stride in enumerate(label.strides)))

    own = () if role == SHARED else layout.axes[role]
    outer = [axis(layout.labels[name]) for name in own]
    inner = [axis(label) for name, label in layout.labels.items() if not label.listed and name not in own]
    return Grid(_merged(outer), _merged(inner), layout.masks, any(label.listed for label in layout.labels.values()))


def _merged(axes: list[Axis]) -> tuple[Axis, ...]:
    """Drop axes of size 1, and join neighbours that step as one."""
    merged: list[Axis] = []
    for axis in axes:
        whole = [stride * axis.size for stride in (axis.group, *axis.strides)]
        if merged and [merged[-1].group, *merged[-1].strides] == whole:
            merged[-1] = axis._replace(size=merged[-1].size * axis.size)
        elif axis.size != 1:
            merged.append(axis)
    return tuple(merged)
