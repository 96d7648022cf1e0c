"""Writes the code for rows of a single value, where the lanes are a row's terms, or else neighbouring rows.

A row of a few terms is then one masked step, and its end is no branch that could be mispredicted.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from pyhybrid._kernels.expression import Node, ordered
from pyhybrid._kernels.numba import machine_code
from pyhybrid._kernels.numba.row_loop import Candidates, Items, RowLoop, Term, entry_of, locate
from pyhybrid._kernels.numba.simd import BIT, INT32, INT64, Buffer, Code, Lanes, Variable, element_of
from pyhybrid._kernels.numba.task_code import SLOW, Place, TaskCode, Vector, combined, joined
from pyhybrid._kernels.task import SHARED, Task, neutral, per_task
from pyhybrid._kernels.walk import Axis, Walk


class Direction(NamedTuple):
    """What the lanes run along."""

    along_rows: bool
    #: In a grid, how far one lane moves in each role: 0 or 1.
    strides: tuple[int, ...] = ()


@per_task
def _lanes_pay(task: Task, is_regular: bool) -> bool:
    """With AVX2 alone, masks and gathers cost so much that they pay only on regular axes, or for slow operations."""
    if machine_code.has_feature("avx512bw"):
        return True
    is_slow = any(node.operation in SLOW for node in ordered(task.roots))
    return machine_code.has_feature("avx2") and (is_regular or is_slow)


def direction_of(walk: Walk, task: Task) -> Direction | None:
    """Return how to spread a walk over the lanes, if there is a way that pays."""
    grid = walk.grid
    if not _lanes_pay(task, grid is not None):
        return None
    if grid is None:
        # With a few terms in most rows, a step for each beats a masked step and a sum over its lanes for each row.
        return Direction(walk.longest <= 3 or (walk.longest <= 32 and walk.terms <= 2 * walk.rows))

    def is_contiguous(axis: Axis) -> bool:
        return axis.size >= 4 and not axis.group and max(axis.strides) <= 1

    if not grid.listed and len(grid.inner) == 1 and is_contiguous(grid.inner[0]):
        return Direction(False, grid.inner[0].strides)
    return Direction(True, grid.outer[-1].strides) if grid.outer and is_contiguous(grid.outer[-1]) else None


class _Access(NamedTuple):
    """The rows that the lanes name in a role: one for all, a run from one on, or a vector of any."""

    rows: Lanes
    is_run: bool = False

    def load(self, buffer: Buffer, element: ir.Type, mask: Lanes) -> Lanes:
        count = mask.count or 1
        if self.rows.count:
            return buffer.gather(self.rows, element, mask)
        if self.is_run:
            return buffer.load(self.rows, element, count, mask)
        return buffer.load(self.rows, element).repeated(count)


class ScalarRows(TaskCode):
    """Finishes a row loop."""

    def __init__(self, code: Code, task: Task, loop: RowLoop, direction: Direction) -> None:
        super().__init__(code, task)
        self.loop = loop
        self.direction = direction
        # A gather costs as much for a masked lane as for any other.
        if loop.form.axes is None and loop.pointers is not None and any(loop.columns.values()):
            self.lanes = min(self.lanes, 8)

    def emit(self) -> None:
        """Write the rest of the function."""
        if not self.direction.along_rows or self.loop.items is not Items.ROWS:
            self.loop.emit_candidates(self._along_terms)
        else:
            self.loop.emit_runs(self._along_listed_rows if self.loop.form.axes is None else self._along_regular_rows)

    def _first(self, count: Lanes) -> Lanes:
        """Return the mask of so many lanes, or of all."""
        return self.code.counting(INT32, self.lanes) < count.at_most(self.lanes).to(INT32).repeated(self.lanes)

    def _allowed(self, accesses: dict[int, _Access], mask: Lanes) -> Lanes:
        for role, access in accesses.items():
            if role in self.loop.masks:
                mask = mask & access.load(self.loop.masks[role], BIT, mask)
        return mask

    def _through_columns(self, terms: _Access, mask: Lanes) -> dict[int, _Access]:
        return {
            role: terms if column is None else _Access(terms.load(column, element_of(column.dtype), mask))
            for role, column in self.loop.columns.items()
        }

    def _along_terms(self, row: Candidates) -> None:
        totals = _Totals(self)
        with self.code.loop(row.low, row.high, self.lanes) as first:
            mask = self._first(row.high - first)
            if self.loop.form.axes is None:
                accesses = self._through_columns(_Access(row.start + first, is_run=True), mask)
            else:
                strides = [self.direction.strides[role] for role in self.loop.roles]
                places = zip(self.loop.roles, row.bases, strides, strict=True)
                accesses = {role: _Access(base + first * stride, bool(stride)) for role, base, stride in places}
                mask = self._allowed(accesses, mask)
            totals.take({**accesses, self.task.role: _Access(row.number)}, mask)
        is_empty = ~totals.reached.get().any() & int(self.loop.items is not Items.PIECES)
        totals.write(row.target, is_empty, None, lambda lanes: _across(self.task.reduction, lanes))

    def _along_listed_rows(self, begin: Lanes, end: Lanes) -> None:
        code, pointers = self.code, self.loop.pointers
        with code.loop(begin, end, self.lanes) as first:
            own, rows = _Access(first, is_run=True), self._first(end - first)
            if pointers is None:
                scope = _Scope(self, {**self._through_columns(own, rows), self.task.role: own}, rows)
                for out, root in zip(self.results, self.roots, strict=True):
                    out.store(first, scope.value(root), rows)
            else:
                starts, stops = (pointers.load(first + n, element_of(pointers.dtype), self.lanes, rows) for n in (0, 1))
                totals, terms = _Totals(self), code.variable(starts)
                with code.repeat_while(lambda: (terms.get() < stops).any()):
                    mask = terms.get() < stops
                    totals.take({**self._through_columns(_Access(terms.get()), mask), self.task.role: own}, mask)
                    terms.set(terms.get() + 1)
                totals.write(first, ~totals.reached.get(), rows)

    def _along_regular_rows(self, begin: Lanes, end: Lanes) -> None:
        code, loop = self.code, self.loop
        position, size = code.variable(begin), loop.outer[-1].size
        with code.while_below(position, end) as first:
            count = (size - first % size).at_most(end - first).at_most(self.lanes)
            group, *bases = locate(loop.outer, first, 1 + len(loop.roles))[0]
            start, stop = entry_of(loop.pointers, group), entry_of(loop.pointers, group + 1)
            own, rows = {self.task.role: _Access(first, is_run=True)}, self._first(count)
            totals, wanted = _Totals(self), self._allowed(own, rows)
            # Long rows are left to their pieces.
            with code.when(wanted.any() & ((stop - start) * loop.span <= loop.piece)), code.loop(start, stop) as term:
                listed = [entry_of(loop.columns[role], term) if loop.form.listed else 0 for role in loop.roles]
                with loop.inner_positions([base + row for base, row in zip(bases, listed, strict=True)]) as places:
                    pairs = zip(loop.roles, places, strict=True)
                    accesses = {role: _Access(place, bool(self.direction.strides[role])) for role, place in pairs}
                    totals.take(accesses | own, self._allowed(accesses, wanted))
            totals.write(first, ~totals.reached.get(), rows)
            position.set(first + count)


def _across(reduction: str, lanes: Lanes) -> Lanes:
    """Reduce the lanes to a scalar."""
    while lanes.count and lanes.count > 2:
        half = lanes.count // 2
        lanes = joined(reduction, lanes.pick(range(half)), lanes.pick(range(half, 2 * half)))
    return joined(reduction, lanes.lane(0), lanes.lane(1))


class _Totals:
    """The running results of each lane."""

    def __init__(self, body: ScalarRows) -> None:
        self.body = body
        self.reduction = body.task.reduction
        self.variables: list[Variable] = []
        for number, root in enumerate(body.roots):
            start = neutral(self.reduction, body.task.accumulator(number))
            self.variables.append(body.code.variable(body.constant(start, root.kind, body.lanes)))
        self.reached = body.code.variable(body.code.filled(BIT, body.lanes, 0))

    def take(self, accesses: dict[int, _Access], mask: Lanes) -> None:
        scope = _Scope(self.body, accesses, mask)
        for total, root in zip(self.variables, self.body.roots, strict=True):
            total.set(mask.select(combined(self.reduction, total.get(), scope, root), total.get()))
        self.reached.set(self.reached.get() | mask)

    def write(
        self, row: Lanes, is_empty: Lanes, mask: Lanes | None, finish: Callable[[Lanes], Lanes] = lambda lanes: lanes
    ) -> None:
        for out, total in zip(self.body.results, self.variables, strict=True):
            result = finish(total.get())
            out.store(row, is_empty.select(0, result) if self.reduction in ("max", "min") else result, mask)


class _Scope(Vector):
    """The values of one term in each lane that a mask allows."""

    def __init__(self, body: ScalarRows, accesses: dict[int, _Access], mask: Lanes) -> None:
        zero = body.code.integer(0)
        super().__init__(body, Term(zero, {}), Place(zero, zero, body.lanes))
        self.accesses = {**accesses, SHARED: _Access(zero)}
        self.mask = mask

    def given(self, node: Node) -> Lanes:
        body, count = self.body, self.place.length
        if node.operation == "row":
            rows, is_run = self.accesses[int(node.datum)]
            rows = rows.to(INT64) if rows.count else rows.repeated(count)
            return rows + body.code.counting(INT64, count) if is_run else rows
        source = body.operands[int(node.datum)] if node.operation == "read" else None
        if not isinstance(source, Buffer):
            return super().given(node)
        access = self.accesses[body.task.operands[int(node.datum)].role]
        return access.load(source, body.element_of(node.kind), self.mask)

    def computed(self, node: Node, arguments: list[Lanes]) -> Lanes:
        return arguments[0] if node.operation == "sum" else super().computed(node, arguments)
