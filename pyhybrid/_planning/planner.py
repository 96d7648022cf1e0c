"""Builds the plan of an equation such as `ik,kj->ij` over any mix of structures.

Sparse operands and targets are joined into a list of terms. Masked and plain ones add no terms of
their own: their rows follow from the coordinates, and the kernel walks their other axes.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.task import OUT
from pyhybrid._planning import joins, keys, paths
from pyhybrid._planning.joins import Table
from pyhybrid._planning.plan import Label, Layout, ListedPlan, Plan, Rows
from pyhybrid._planning.structures import AnyStructure, Mask, Pattern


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
    """Return the plan for the structures of a target and its operands, whose sizes agree.

    Without a target, sparse operands have all of the result's labels, and its pattern is returned too.
    """
    roles = roles_of(equation)
    sizes = label_sizes(roles, structures)
    target, source = structures[OUT], structures[1]
    assert source is not None
    by_paths = paths.build(roles, structures, sizes)
    if by_paths is not None:
        return by_paths
    terms = _Terms(roles, structures, sizes, source.device)
    derived = terms.derive_target() if target is None else None
    present = [structure for structure in (target or derived, *structures[1:]) if structure is not None]
    shapes = [structure.rows for structure in present]
    strides = {
        role: dict(zip(roles[role], keys.strides_of(structure.rows), strict=True))
        for role, structure in enumerate(present)
        if not isinstance(structure, Pattern)
    }

    labels: dict[str, Label] = {}
    axes = list[Sequence[str]](roles)
    columns: list[Tensor | None] = []
    for role in range(len(roles)):
        if role in strides:
            for label in roles[role]:
                steps = tuple(strides.get(other, {}).get(label, 0) for other in range(len(roles)))
                labels[label] = Label(sizes[label], steps, terms.lists(label))
        else:
            axes[role] = [f"entries of {role}"]
            labels[axes[role][0]] = Label(shapes[role][0], (1,) * len(roles), True)
        columns.append(terms.offsets(strides[role]) if role in strides else terms.entries(role))
    if not all(label.size for label in labels.values()):
        return ListedPlan(shapes, [keys.positions(0, source.device)] * len(roles), 0, source.device), derived
    masks = tuple(structure.tensor.view(-1) if isinstance(structure, Mask) else None for structure in present)
    is_listed = all(label.listed or label.size == 1 for label in labels.values())
    layout = None if is_listed and all(mask is None for mask in masks) else Layout(axes, labels, masks)
    grouped = terms.grouped(roles, present, layout is None)
    return ListedPlan(shapes, columns, terms.count, source.device, layout, grouped), derived


class _Terms:
    """The join of the sparse structures. Where there is none, it has a single term."""

    def __init__(
        self, roles: list[str], structures: Sequence[AnyStructure | None], sizes: dict[str, int], device: torch.device
    ) -> None:
        self._out = roles[OUT]
        self._sizes = sizes
        self._device = device
        #: The labels of the only operand, if its entries are sorted and distinct.
        self._source = roles[1] if len(roles) == 2 and getattr(structures[1], "canonical", False) else None
        self._tables: list[Table] = []
        self._on_diagonal: list[Tensor | None] = []
        #: Each sparse role's table. A pattern under the same labels matches itself entry by entry, so is one table.
        self._table_of: dict[int, int] = {}
        numbers: dict[tuple[int, str], int] = {}
        for role, structure in enumerate(structures):
            if isinstance(structure, Pattern):
                self._table_of[role] = numbers.setdefault((id(structure), roles[role]), len(numbers))
                if len(numbers) > len(self._tables):
                    table, on_diagonal = _table(structure, roles[role])
                    self._tables.append(table)
                    self._on_diagonal.append(on_diagonal)

        self._labels = {label for table in self._tables for label in table.columns}
        self.by_output: Rows | None = None
        #: For each table, each term's position in it; None stands for 0, 1, ...
        self._found: Sequence[Tensor | None] = [None] * len(self._tables)
        if len(self._tables) == 3 and OUT in self._table_of:
            owners, groups = joins.triples(self._tables[0], self._tables[1], self._tables[2], sizes)
            self._found = [owners, groups.first, groups.second]
            if self._on_diagonal[0] is None:
                self.by_output = Rows(groups.pointers, groups.longest)
        elif len(self._tables) > 1:
            cost = joins.cost_with_new_pattern(len(self._out)) if structures[OUT] is None else joins.LISTING
            self._found = joins.matches(self._tables, sizes, cost)
        self.count = 1
        if self._tables:
            self.count = self._tables[0].entries if self._found[0] is None else self._found[0].shape[0]
        #: Each term's entry of a result whose pattern is derived.
        self._owners: Tensor | None = None

    def entries(self, role: int) -> Tensor | None:
        """Return each term's entry in a sparse role, or None if they are all its entries in order."""
        if role not in self._table_of:
            return self._owners
        found, on_diagonal = self._found[self._table_of[role]], self._on_diagonal[self._table_of[role]]
        if on_diagonal is None:
            return found
        return on_diagonal if found is None else on_diagonal.index_select(0, found)

    def grouped(self, roles: list[str], structures: list[AnyStructure], is_plain: bool) -> dict[int, Rows | None]:
        """Return the roles whose rows come in order, as `ListedPlan` takes them."""
        if self.by_output is not None:
            return {OUT: self.by_output}
        if len(self._tables) != 1 or self._found[0] is not None or not (is_plain and self.count):
            return {}
        sparse = next(iter(self._table_of))
        labels, pattern = roles[sparse], structures[sparse]
        assert isinstance(pattern, Pattern)
        found: dict[int, Rows | None] = {}
        for role, structure in enumerate(structures):
            own = "".join([label for label in roles[role] if self.lists(label)])
            if isinstance(structure, Pattern) or not labels.startswith(own) or self._on_diagonal[0] is not None:
                continue
            if pattern.has_pointers and own == labels[:1] and math.prod(structure.shape) == pattern.shape[0]:
                found[role] = Rows.of(cast(Tensor, pattern.pointers()))
            elif pattern.canonical or not own:
                found[role] = None
        return found

    def lists(self, label: str) -> bool:
        """Tell whether the terms have a coordinate for `label`."""
        return label in self._labels

    def column(self, label: str) -> Tensor:
        """Return each term's coordinate, which is 0 on a new axis."""
        for table, found in zip(self._tables, self._found, strict=True):
            if label in table.columns:
                return table.columns[label] if found is None else table.columns[label].index_select(0, found)
        return torch.zeros(self.count, dtype=torch.int64, device=self._device)

    def offsets(self, strides: dict[str, int]) -> Tensor | None:
        """Return the row of a masked or plain tensor at which each term starts. The only term starts at row 0."""
        if not self._tables:
            return None
        total = None
        for label, stride in reversed(strides.items()):
            if not self.lists(label):
                continue
            column = self.column(label)
            if total is None:
                total = column if stride == 1 else column.long() * stride
            else:
                total = total.long().add(column, alpha=stride)
        return self.column("") if total is None else total

    def derive_target(self) -> Pattern:
        """Return the pattern of the result, and order the terms by its entries."""
        shape = tuple(self._sizes[label] for label in self._out)
        if self._only_filters() and self._found[0] is not None:
            return Pattern.around(keys.reordered(list(self._tables[0].columns.values()), self._found[0]), shape)
        columns = [self.column(label) for label in self._out]
        if self._source is not None and sorted(self._source) == sorted(self._out) and self._source != self._out:
            return self._permuted(self._source, columns, shape)
        coordinates, runs = keys.distinct(columns, shape, self.count, self._device)
        order = runs.groups.first
        self._found = [order if found is None else found.index_select(0, order) for found in self._found]
        if runs.groups.longest != 1:
            self._owners = runs.owners
            self.by_output = Rows(runs.groups.pointers, runs.groups.longest)
        return Pattern.around(coordinates, shape)

    def _only_filters(self) -> bool:
        """Tell whether the result's entries are some of the first table's, in their order, with one term each."""
        if len(self._tables) < 2 or not self._out or "".join(self._tables[0].columns) != self._out:
            return False
        return all(table.is_canonical and set(table.columns) <= set(self._out) for table in self._tables)

    def _permuted(self, labels: str, columns: list[Tensor], shape: tuple[int, ...]) -> Pattern:
        """Reorder the dims of sorted, distinct entries. Trailing dims that keep their order need no sorting."""
        places = [labels.index(label) for label in self._out]
        count = max(dim for dim in range(1, len(places)) if places[dim - 1] > places[dim])
        if count == 1 and keys.is_compact(shape[0], self.count):
            # The counting sort leaves the first dim compressed, and carries the second along.
            numbers = keys.positions(self.count, self._device)
            pointers, second, order, _ = kernels_for(self._device).keys.group(columns[0], shape[0], columns[1], numbers)
            self._found = [order]
            later_dims = torch.cat([second[None], keys.reordered(columns[2:], order)]) if columns[2:] else second[None]
            return Pattern.around(later_dims, shape, pointers)
        order = keys.order(columns[:count], shape[:count])
        self._found = [order]
        return Pattern.around(keys.reordered(columns, order), shape)


def _table(pattern: Pattern, labels: str) -> tuple[Table, Tensor | None]:
    """Return a pattern's entries by label. If a label repeats, only those on the diagonal, and which they are."""
    columns: dict[str, Tensor] = {}
    keep = None
    for label, column in zip(labels, pattern.narrow.unbind(), strict=True):
        if label in columns:
            keep = columns[label] == column if keep is None else keep & (columns[label] == column)
        columns.setdefault(label, column)
    if keep is None:
        return Table(columns, pattern.rows[0], pattern.device, pattern.canonical), None
    entries = keep.nonzero()[:, 0]
    return Table({label: column[entries] for label, column in columns.items()}, len(entries), pattern.device), entries
