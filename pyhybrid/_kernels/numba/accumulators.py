"""Writes the code that takes one term into the running results of its row, for the loops of `stream_loops`."""

from typing import NamedTuple

import torch

from pyhybrid._kernels.expression import NARROW, Node
from pyhybrid._kernels.numba.row_loop import Term
from pyhybrid._kernels.numba.simd import Buffer, Code, Lanes, element_of
from pyhybrid._kernels.numba.task_code import Channels, Heads, Place, TaskCode, Vector, combined
from pyhybrid._kernels.task import Task, neutral

#: One vector for each of `cells_of`.
State = list[Lanes]


class Cell(NamedTuple):
    """A part of what is kept for a row."""

    dtype: torch.dtype
    width: int
    start: float


def cells_of(task: Task) -> list[Cell]:
    """Return a cell for each result, and for an extremum one more that says whether the row has a term.

    Sums are kept in float64, since a stream cannot cut long rows into pieces.
    """
    cells = []
    for number, leg in enumerate(task.results):
        dtype = task.accumulator(number)
        if task.reduction == "sum" and dtype.is_floating_point:
            dtype = torch.float64
        cells.append(Cell(dtype, task.width(leg), neutral(task.reduction, dtype)))
    return [*cells, Cell(torch.uint8, 1, 0)] if task.reduction in ("max", "min") else cells


class Accumulators(TaskCode):
    """Takes from the block what `TaskCode` does, and then an array for each cell."""

    def __init__(self, code: Code, task: Task) -> None:
        super().__init__(code, task)
        self.cells = cells_of(task)
        self.arrays: list[Buffer] = [code.next_buffer(cell.dtype) for cell in self.cells]

    def start(self) -> State:
        """Return the state of a row without terms."""
        return [self.code.filled(element_of(cell.dtype), cell.width, cell.start) for cell in self.cells]

    def recall(self, slot: Lanes) -> State:
        """Read a state from the arrays."""
        pairs = zip(self.arrays, self.cells, strict=True)
        return [array.load(slot * cell.width, element_of(cell.dtype), cell.width) for array, cell in pairs]

    def keep(self, slot: Lanes, state: State) -> None:
        """Write a state to the arrays."""
        for array, cell, lanes in zip(self.arrays, self.cells, state, strict=True):
            array.store(slot * cell.width, lanes)

    def after(self, state: State, term: Term, counts: Lanes | None) -> State:
        """Return the state with one more term, unless a flag says that it does not count."""
        zero = self.code.integer(0)
        narrow = Heads(self, term, Place(zero, None, 1))
        scopes: dict[int, Vector] = {NARROW: narrow}
        new = []
        for total, root, leg in zip(state, self.roots, self.task.results, strict=False):
            if leg.axis not in scopes:
                scopes[leg.axis] = _WholeRow(narrow, Place(zero, zero, self.task.channels[leg.axis]))
            scope = scopes[leg.axis]
            if self.task.reduction == "sum":
                value = scope.value(root).to(total.element)
                # Leaving the total out of the choice keeps the chain from one term to the next short.
                new.append(total + (value if counts is None else counts.repeated(value.count or 1).select(value, 0)))
            else:
                value = combined(self.task.reduction, total, scope, root)
                new.append(value if counts is None else counts.repeated(value.count or 1).select(value, total))
        for flag in state[len(new) :]:
            new.append(flag.like(1) if counts is None else flag | counts.repeated(1).to(flag.element))
        return new

    def write(self, row: Lanes, state: State) -> None:
        """Store a row of the results."""
        for out, cell, total in zip(self.results, self.cells, state, strict=False):
            if len(state) > len(self.results):
                total = state[-1].equals(0).repeated(cell.width).select(0, total)
            out.store(row * cell.width, total)


class _WholeRow(Channels):
    """All channels of a row in one vector."""

    def __init__(self, narrow: Heads, place: Place) -> None:
        super().__init__(narrow.body, narrow.term, place, None)
        self.narrow = narrow

    def is_given(self, node: Node) -> bool:
        return not node.arguments or node.axis == NARROW

    def given(self, node: Node) -> Lanes:
        return self.narrow.value(node).repeated(self.place.length) if node.arguments else super().given(node)
