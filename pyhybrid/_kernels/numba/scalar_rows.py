"""Writes the code for rows of a single value, where the lanes are terms.

A row of a few terms is then one masked step, and its end is no branch that could be mispredicted.
"""

import torch

from pyhybrid._kernels.expression import Node
from pyhybrid._kernels.numba import machine_code
from pyhybrid._kernels.numba.row_loop import Row, RowLoop, Term
from pyhybrid._kernels.numba.simd import INT32, INT64, Buffer, Code, Lanes, element_of
from pyhybrid._kernels.numba.task_code import Place, TaskCode, Vector, combined, joined
from pyhybrid._kernels.task import SHARED, Task, neutral
from pyhybrid._kernels.walk import Form


def suits(task: Task, form: Form) -> bool:
    """Tell whether a task's rows are single values, and the processor has masks for every load."""
    is_scalar = bool(task.roots) and task.heads == max(task.channels) == 1 and not task.dtype.is_complex
    return is_scalar and form.axes is None and machine_code.has_feature("avx512bw")


class ScalarRows(TaskCode):
    """Finishes a row loop."""

    def __init__(self, code: Code, task: Task, loop: RowLoop) -> None:
        super().__init__(code, task)
        self.loop = loop
        # A gather costs as much for a masked lane as for any other.
        if loop.pointers is not None and any(column is not None for column in loop.columns.values()):
            self.lanes = min(self.lanes, 8)

    def emit(self) -> None:
        """Write the rest of the function."""
        if self.loop.pointers is None and self.loop.listing is None:
            self.loop.emit_runs(self._one_term_each)
        else:
            self.loop.emit(self._row)

    def _one_term_each(self, begin: Lanes, end: Lanes) -> None:
        """Compute rows that are their own terms, so that a lane is a row too."""
        with self.code.loop(begin, end, self.lanes) as first:
            scope = _Terms(self, first, end, None)
            for out, root in zip(self.results, self.roots, strict=True):
                out.store(first, scope.value(root), scope.mask)

    def _row(self, row: Row) -> None:
        code, reduction = self.code, self.task.reduction
        starts = [neutral(reduction, self.task.accumulator(number)) for number in range(len(self.roots))]
        totals = [
            code.variable(self.constant(start, root.kind, self.lanes))
            for start, root in zip(starts, self.roots, strict=True)
        ]
        with code.loop(*row.span, self.lanes) as first:
            scope = _Terms(self, first, row.span[1], row.number)
            for total, root in zip(totals, self.roots, strict=True):
                total.set(scope.mask.select(combined(reduction, total.get(), scope, root), total.get()))
        for out, total in zip(self.results, totals, strict=True):
            lanes = total.get()
            while lanes.count and lanes.count > 2:
                half = lanes.count // 2
                lanes = joined(reduction, lanes.pick(range(half)), lanes.pick(range(half, 2 * half)))
            result = joined(reduction, lanes.lane(0), lanes.lane(1))
            out.store(row.target, row.is_empty.select(0, result) if reduction in ("max", "min") else result)


class _Terms(Vector):
    """The values of the terms from `first` on. Those from `stop` on are masked."""

    def __init__(self, body: ScalarRows, first: Lanes, stop: Lanes, row: Lanes | None) -> None:
        zero = body.code.integer(0)
        rows = {SHARED: zero} if row is None else {SHARED: zero, body.task.role: row}
        super().__init__(body, Term(zero, rows, {}), Place(zero, zero, body.lanes))
        self.columns: dict[int, Buffer | None] = body.loop.columns
        self.first = first
        self.mask = body.code.counting(INT32, body.lanes) < (stop - first).to(INT32).repeated(body.lanes)

    def _rows(self, role: int) -> Lanes:
        column, count = self.columns.get(role), self.place.length
        if column is None:
            return self.first.repeated(count) + self.body.code.counting(INT64, count)
        return column.load(self.first, element_of(column.dtype), count, self.mask)

    def given(self, node: Node) -> Lanes:
        body, number = self.body, int(node.datum) if node.operation in ("read", "row") else 0
        if node.operation == "row" and number not in self.term.rows:
            return self._rows(number).to(INT64)
        if node.operation != "read":
            return super().given(node)
        source, role = body.operands[number], body.task.operands[number].role
        if isinstance(source, Lanes):
            return super().given(node)
        element, count = body.element_of(node.kind), self.place.length
        if role in self.term.rows:
            return source.load(self.term.rows[role], element).repeated(count)
        if self.columns.get(role) is None:
            return source.load(self.first, element, count, self.mask)
        return source.gather(self._rows(role), element, self.mask)

    def computed(self, node: Node, arguments: list[Lanes]) -> Lanes:
        return arguments[0] if node.operation == "sum" else super().computed(node, arguments)
