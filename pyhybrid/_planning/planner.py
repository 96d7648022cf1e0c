"""Builds the plan of an equation such as `ik,kj->ij` over any mix of structures.

Sparse operands and targets are joined into a list of terms. Masked and plain ones add no terms of
their own: their rows follow from the coordinates, and the kernel walks their other axes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyhybrid._kernels.roles import OUT
from pyhybrid._kernels.tables import Groups
from pyhybrid._planning import joins, keys
from pyhybrid._planning.joins import Table
from pyhybrid._planning.plan import Label, Layout, Plan
from pyhybrid._planning.structures import AnyStructure, Mask, Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.memory import TOO_DENSE


def roles_of(equation: str) -> list[str]:
    """Return the labels of the output and of each operand."""
    operands, out = equation.split("->")
    return [out, *operands.split(",")]


def label_sizes(roles: Sequence[str], structures: Sequence[AnyStructure | None]) -> dict[str, int]:
    """Return each label's size. A diagonal is as long as its shortest dim, and a new axis has size 1."""
    sizes: dict[str, int] = {}
    for labels, structure in zip(roles, structures, strict=True):
        if structure is not None:
            for label, size in zip(labels, structure.shape, strict=True):
                sizes[label] = min(size, sizes[label]) if label in sizes else size
    for label in roles[OUT]:
        sizes.setdefault(label, 1)
    return sizes


def build(equation: str, structures: Sequence[AnyStructure | None]) -> tuple[Plan, Pattern | None]:
    """Return the plan for the structures `(target, left[, right])`, whose sizes agree.

    Without a target, the operands are sparse, and the pattern of the result is returned too.
    """
    roles = roles_of(equation)
    sizes = label_sizes(roles, structures)
    target, source = structures[OUT], structures[1]
    assert source is not None
    device = source.device
    if target is not None:
        memory.require(8 * math.prod(target.rows), device, "the result", TOO_DENSE)
    terms = _Terms(roles, structures, sizes, device)
    derived = terms.derive_target() if target is None else None
    present = [structure or derived for structure in structures]
    shapes = [structure.rows for structure in present if structure is not None] + [()]
    grids = [role for role in range(len(roles)) if role not in terms.rows]

    labels, axes, masks = {}, list[Sequence[str]](roles), list[Tensor | None]([None] * 3)
    strides = {role: dict(zip(roles[role], keys.strides_of(shapes[role]), strict=True)) for role in grids}
    columns = dict(terms.rows)
    for role, structure in enumerate(present):
        if role in grids:
            for label in roles[role]:
                steps = tuple(strides.get(other, {}).get(label, 0) for other in range(3))
                labels[label] = Label(sizes[label], steps, terms.lists(label))
            columns[role] = terms.offsets(strides[role])
            masks[role] = structure.tensor.view(-1) if isinstance(structure, Mask) else None
        else:
            axes[role] = [f"entries of {role}"]
            labels[axes[role][0]] = Label(shapes[role][0], (1, 1, 1), True)
    ordered = [columns[role] for role in range(len(roles))]
    rows = (shapes[0], shapes[1], shapes[2])
    if not all(label.size for label in labels.values()):
        return Plan(rows, [column[:0] for column in ordered]), derived
    if all(label.listed or label.size == 1 for label in labels.values()) and all(mask is None for mask in masks):
        return Plan(rows, ordered, None, terms.by_output), derived
    return Plan(rows, ordered, Layout(axes, labels, (masks[0], masks[1], masks[2])), terms.by_output), derived


class _Terms:
    """The join of the sparse structures. Where there is none, it has a single term."""

    def __init__(
        self, roles: list[str], structures: Sequence[AnyStructure | None], sizes: dict[str, int], device: torch.device
    ) -> None:
        self._out, self._sizes, self._device = roles[OUT], sizes, device
        self._tables: dict[int, Table] = {}
        self._on_diagonal: dict[int, Tensor | None] = {}
        for role, structure in enumerate(structures):
            if isinstance(structure, Pattern):
                self._tables[role], self._on_diagonal[role] = _table(structure, roles[role])
        self.by_output: Groups | None = None
        #: The labels of the only operand, if its entries are sorted and distinct.
        self._source = roles[1] if len(roles) == 2 and getattr(structures[1], "canonical", False) else None
        tables, found = list(self._tables.values()), list[Tensor | None]()
        # One pattern under the same labels matches itself entry by entry.
        if len({(id(structures[role]), roles[role]) for role in self._tables}) == 1:
            found = [None] * len(tables)
        elif len(tables) == 2:
            cost = joins.cost_with_new_pattern(len(roles[OUT])) if structures[OUT] is None else joins.LISTING
            found = [*joins.pairs(tables[0], tables[1], sizes, cost)]
        elif len(tables) == 3:
            owners, self.by_output = joins.triples(tables[0], tables[1], tables[2], sizes)
            found = [owners, self.by_output.first, self.by_output.second]
        self.count = 1 if not found else tables[0].entries if found[0] is None else found[0].shape[0]
        #: For each sparse role, each term's position in the table; None stands for 0, 1, ...
        self._found = dict(zip(self._tables, found, strict=True))
        #: For each sparse role, each term's entry.
        self.rows: dict[int, Tensor] = {}
        for role, positions in self._found.items():
            rows = keys.positions(self.count, device) if positions is None else positions
            entries = self._on_diagonal[role]
            self.rows[role] = rows if entries is None else entries.index_select(0, rows)

    def lists(self, label: str) -> bool:
        """Tell whether the terms have a coordinate for `label`."""
        return any(label in table.columns for table in self._tables.values())

    def column(self, label: str) -> Tensor:
        """Return each term's coordinate, which is 0 on a new axis."""
        for role, table in self._tables.items():
            if label in table.columns:
                found = self._found[role]
                return table.columns[label] if found is None else table.columns[label].index_select(0, found)
        return torch.zeros(self.count, dtype=torch.int64, device=self._device)

    def offsets(self, strides: dict[str, int]) -> Tensor:
        """Return the row of a masked or plain tensor at which each term starts."""
        total = None
        for label, stride in reversed(strides.items()):
            if self.lists(label):
                column = self.column(label)
                total = (
                    (column if stride == 1 else column * stride) if total is None else total.add(column, alpha=stride)
                )
        return self.column("") if total is None else total

    def derive_target(self) -> Pattern:
        """Return the pattern of the result, and order the terms by its entries."""
        shape = tuple(self._sizes[label] for label in self._out)
        columns = [self.column(label) for label in self._out]
        if self._source is not None and sorted(self._source) == sorted(self._out) and self._source != self._out:
            return self._permuted(self._source, columns, shape)
        coordinates, runs = keys.distinct(columns, shape, self.count, self._device)
        order = runs.groups.first
        for role, rows in self.rows.items():
            plain = self._found[role] is None and self._on_diagonal[role] is None
            self.rows[role] = order if plain else rows.index_select(0, order)
        self.rows[OUT], self.by_output = runs.owners, runs.groups
        return Pattern(coordinates, shape)

    def _permuted(self, labels: str, columns: list[Tensor], shape: tuple[int, ...]) -> Pattern:
        """Reorder the dims of sorted, distinct entries. Trailing dims that keep their order need no sorting."""
        places = [labels.index(label) for label in self._out]
        count = max(dim for dim in range(1, len(places)) if places[dim - 1] > places[dim])
        order, steps = keys.order(columns[:count], shape[:count]), keys.positions(self.count + 1, self._device)
        self.rows = {OUT: steps[:-1], 1: order}
        self.by_output = Groups(steps, order, order, min(self.count, 1))
        return Pattern(keys.reordered(columns, order), shape)


def _table(pattern: Pattern, labels: str) -> tuple[Table, Tensor | None]:
    """Return a pattern's entries by label. If a label repeats, only those on the diagonal, and which they are."""
    columns: dict[str, Tensor] = {}
    keep = None
    for label, column in zip(labels, pattern.tensor.unbind(), strict=True):
        if label in columns:
            keep = columns[label] == column if keep is None else keep & (columns[label] == column)
        columns.setdefault(label, column)
    if keep is None:
        return Table(columns, pattern.tensor.shape[1], pattern.device), None
    entries = keep.nonzero()[:, 0]
    return Table({label: column[entries] for label, column in columns.items()}, len(entries), pattern.device), entries
