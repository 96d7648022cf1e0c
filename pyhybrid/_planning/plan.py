"""The terms of a product, grouped by each role on first need."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels import Kernels, kernels_for
from pyhybrid._kernels.stream import Stream, can_stream
from pyhybrid._kernels.task import OUT, SHARED, Shape, Task
from pyhybrid._kernels.torch.rows import term_blocks
from pyhybrid._kernels.walk import Axis, Grid, Walk, index_dtype
from pyhybrid._planning import keys
from pyhybrid._runtime import memory
from pyhybrid._runtime.cache import Cache, once

#: Fewer terms are sorted in less time than a stream takes to set up in a few calls.
FEWEST_TO_STREAM = 1 << 16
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
    """Where the terms of each row start, and the most that one has, if that is known."""

    pointers: Tensor | None
    longest: int | None

    @classmethod
    def of(cls, pointers: Tensor) -> Rows:
        """Describe at least one row."""
        return cls(pointers, int(pointers.diff().max()))


class Derived(dict[Hashable, Any]):
    """What follows from a plan. Floats stay behind when it travels: they are cheap, and some devices lack float64."""

    def __reduce__(self) -> tuple[Any, ...]:
        items = self.copy().items()
        return Derived, ([item for item in items if not (isinstance(item[1], Tensor) and item[1].is_floating_point())],)


class Plan:
    """The terms of a product, each naming a row of the result and of every operand. Their rows have `shapes`.

    Whoever makes a plan has checked that they are in range: the kernels don't.
    """

    __slots__ = ("_derived", "count", "device", "origin", "shapes")

    def __init__(self, shapes: Sequence[Shape], count: int, device: torch.device) -> None:
        self.shapes = tuple(shapes)
        self.count = count
        self.device = device
        #: How it follows from a batch, if it does: a `journal.Origin`.
        self.origin: Any = None
        self._derived = Derived()

    def remember[T](self, key: str | tuple[Hashable, ...], build: Callable[[], T]) -> T:
        """Return what the layers above derive from the plan, building it on first need."""
        return once(self._derived, key, build)

    def terms_for(self, task: Task, backend: Kernels) -> Walk | Stream:
        """Choose a task's route. Earlier calls have no say, so a first call and a later one give the same bits."""
        if self.count >= FEWEST_TO_STREAM and backend.streams and can_stream(task):
            return self.stream(task.role) or self.walk(task.role)
        return self.walk(task.role)

    @property
    def lists_all_terms(self) -> bool:
        """Whether `count` is the number of terms."""
        return False

    def walk(self, role: int) -> Walk:
        """Return the terms grouped by the rows of `role`."""
        raise NotImplementedError

    def stream(self, role: int) -> Stream | None:
        """Return the terms as they come, if grouping them by `role` would take a sort."""
        raise NotImplementedError

    def listed(self) -> Tensor:
        """Return every term that the masks allow, as `[roles, terms]`."""
        raise NotImplementedError


class ListedPlan(Plan):
    """A list of `count` terms.

    `terms` holds one column for each role, or None if term `t` names row `t` of all of that role's rows.
    `grouped` has the roles whose columns are known to be sorted, with their `Rows` if those are known too.
    Unless it `narrows` them, the columns are not copied, and must be contiguous int32 or int64.
    """

    __slots__ = ("_grouped", "_layout", "_terms")
    MEASURED = ("_terms", "_masks", "_derived")

    def __init__(
        self,
        shapes: Sequence[Shape],
        terms: Sequence[Tensor | None],
        count: int,
        device: torch.device,
        layout: Layout | None = None,
        grouped: dict[int, Rows | None] | None = None,
        narrows: bool = True,
    ) -> None:
        super().__init__(shapes, count, device)
        self._layout = layout
        dtype = index_dtype(max(map(math.prod, shapes)))
        self._terms = tuple(
            [column.to(dtype).contiguous() if narrows and column is not None else column for column in terms]
        )
        self._grouped = tuple(grouped or ())
        for role, rows in (grouped or {}).items():
            if rows is not None:
                self._derived[role] = self._walk(role, rows, self._terms)

    @property
    def _masks(self) -> tuple[Tensor | None, ...]:
        return () if self._layout is None else self._layout.masks

    def walk(self, role: int) -> Walk:
        """Return the terms grouped by the rows of `role`."""
        return self._derived.get(role) or once(self._derived, role, lambda: self._group(role))

    def stream(self, role: int) -> Stream | None:
        """Return the terms as they come, if grouping them by `role` would take a sort."""
        if self._layout is not None or role == SHARED or role in self._grouped or self._terms[role] is None:
            return None
        # A stream writes each row several times, so most should have terms.
        if math.prod(self.shapes[role]) > self.count:
            return None
        return Stream(role, (*self.shapes, ()), self.device, self.count, self._terms)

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
        # The sort carries two columns along. Any more follow the terms' numbers.
        others = [other for other in range(len(self._terms)) if other != role]
        stored = {other: column for other in others if (column := self._terms[other]) is not None}
        carried = list(stored.values())
        if len(carried) > 2 or len(carried) < max(len(others), 1):
            carried = [*carried[: len(carried) == 1], keys.positions(self.count, self.device)]
        found = kernels_for(self.device).keys.group(owners, self._groups(role), carried[0], carried[-1])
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
        longest = self.remember("longest", self._longest)[role] if rows.longest is None else rows.longest
        return Walk(role, (*self.shapes, ()), self.device, self.count, rows.pointers, columns, longest, grid)

    def _longest(self) -> dict[int, int]:
        """Return the most terms that name one row, for all roles at once. So a GPU is waited for only once."""
        stored = {role: column for role, column in enumerate(self._terms) if column is not None}
        if self.count <= 1:
            return dict.fromkeys(stored, self.count)
        ones = torch.ones((), dtype=index_dtype(self.count), device=self.device).expand(self.count)
        most = [ones.new_zeros(self._groups(role)).index_add_(0, column, ones).max() for role, column in stored.items()]
        return dict(zip(stored, torch.stack(most).tolist(), strict=True))

    def _groups(self, role: int) -> int:
        """Return a bound above a role's column."""
        rows = math.prod(self.shapes[role])
        if self._layout is None or not rows:
            return rows
        labels = [self._layout.labels[name] for name in self._layout.axes[role]]
        return 1 + sum((label.size - 1) * label.strides[role] for label in labels if label.listed)


_OF_ROWS = Cache()


def plan_of_rows(shape: Shape, device: torch.device) -> Plan:
    """Return the plan with one term for each row of its only role."""
    return _OF_ROWS.get((shape, device), lambda: ListedPlan([shape], [None], math.prod(shape), device))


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
