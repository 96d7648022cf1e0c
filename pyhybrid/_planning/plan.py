"""The terms of a product, grouped by each role on first need."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.roles import OUT, READS
from pyhybrid._kernels.tables import Groups
from pyhybrid._kernels.torch import rows as eager
from pyhybrid._kernels.walk import Axis, Grid, Triple, Walk, index_dtype
from pyhybrid._runtime import memory
from pyhybrid._runtime.cache import once
from pyhybrid._runtime.modes import outside_modes

T = TypeVar("T")
Shape = tuple[int, ...]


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
    masks: Triple


class Plan:
    """Terms `(out, left, right)`, each naming a row of three tensors whose rows have `shapes`.

    `terms` holds one column for each role, and no third where there is one operand. Whoever makes a
    plan has checked that they are in range: the kernels don't. `by_output` is the grouping by the
    first column, where the terms come in that order.
    """

    __slots__ = ("_derived", "_layout", "_terms", "_walks", "calls", "device", "shapes")

    def __init__(
        self,
        shapes: tuple[Shape, Shape, Shape],
        terms: Sequence[Tensor],
        layout: Layout | None = None,
        by_output: Groups | None = None,
    ) -> None:
        self.shapes, self.device, self._layout = shapes, terms[0].device, layout
        dtype = index_dtype(max(map(math.prod, shapes)))
        self._terms = [column if column.dtype is dtype else column.to(dtype) for column in terms]
        self._walks: list[Walk | None] = [None] * 3
        self._derived: dict[Hashable, Any] = {}
        #: What the layers above found that operands of some shapes and dtypes need.
        self.calls: dict[Hashable, Any] = {}
        if by_output is not None:
            self._walks[OUT] = self._walk(OUT, by_output._replace(first=self._terms[1], second=self._terms[-1]))

    def remember(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return what the layers above derive from the plan, building it on first need."""
        return once(self._derived, key, build)

    def walk(self, role: int) -> Walk:
        """Return the terms grouped by the rows of `role`."""
        walk = self._walks[role]
        if walk is None:
            walk = self._walks[role] = outside_modes(self._group, role)
        return walk

    def listed(self) -> Tensor:
        """Return every term that the masks allow, as `[3, terms]`. Those of one output row are in a fixed order."""
        walk = self.walk(OUT)
        blocks = [torch.zeros(3, 0, dtype=torch.int64, device=self.device)]
        for block in eager.term_blocks(walk, 1 << 22) if walk.longest else ():
            blocks.append(torch.stack(block))
            size = sum(block.nbytes for block in blocks)
            memory.require(2 * size, self.device, "a list of the terms", "use the built-in product, which lists none")
        return torch.cat(blocks, 1)

    def _group(self, role: int) -> Walk:
        columns = [self._terms[other] for other in READS[role] if other < len(self._terms)]
        groups = math.prod(self.shapes[role])
        if self._layout is not None and groups:
            labels = [self._layout.labels[name] for name in self._layout.axes[role]]
            groups = 1 + sum((label.size - 1) * label.strides[role] for label in labels if label.listed)
        index = kernels_for(self.device).keys
        return self._walk(role, index.group(self._terms[role], groups, columns[0], columns[-1]))

    def _walk(self, role: int, groups: Groups) -> Walk:
        walk = Walk(role, math.prod(self.shapes[role]), *groups)
        if self._layout is not None:
            axes, labels, masks = self._layout
            first, second, _ = READS[role]

            def axis(label: Label) -> Axis:
                if label.listed:
                    return Axis(label.size, label.strides[role], 0, 0)
                return Axis(label.size, 0, label.strides[first], label.strides[second])

            outer = _merged([axis(labels[name]) for name in axes[role]])
            inner = _merged(
                [axis(label) for name, label in labels.items() if not label.listed and name not in axes[role]]
            )
            listed = any(label.listed for label in labels.values())
            span = math.prod(axis.size for axis in inner)
            walk.grid = Grid(outer, inner, (masks[role], masks[first], masks[second]), listed, span)
        return walk


def _merged(axes: list[Axis]) -> tuple[Axis, ...]:
    """Drop axes of size 1, and join neighbours that step as one."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1][1:] == tuple(stride * axis.size for stride in axis[1:]):
            merged[-1] = axis._replace(size=merged[-1].size * axis.size)
        elif axis.size != 1:
            merged.append(axis)
    return tuple(merged)
