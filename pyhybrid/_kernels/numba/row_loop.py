"""The one loop behind every product, reduction and gradient on the CPU: it finds each row's terms.

Any number of threads enter the function with one block of words, and claim parts of the rows until
none is left. After the header of `launch`, the block holds what `RowLoop` takes from it, in that
order, and then what the row's body does.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from pyhybrid._kernels.fused import roles_to_find
from pyhybrid._kernels.numba.simd import Buffer, Code, Lanes, Variable
from pyhybrid._kernels.task import SHARED
from pyhybrid._kernels.walk import Form

#: The most terms that are reduced in one go. Longer rows are cut into pieces.
PIECE = 512


class Items(enum.IntEnum):
    """What a kernel runs over."""

    ROWS = enum.auto()
    #: A list of the rows that have terms.
    OCCUPIED = enum.auto()
    #: A list of a row and a first candidate term for each piece. Each piece has a result of its own.
    PIECES = enum.auto()


class Term(NamedTuple):
    """A term, inside the loop over those of a row."""

    #: Its position among them.
    slot: Lanes
    #: The row that it names in each role.
    rows: dict[int, Lanes]


class Row(NamedTuple):
    """A row or piece to reduce."""

    #: The row of the results to write.
    target: Lanes
    #: Whether it is a whole row, and has no terms.
    is_empty: Lanes
    #: The number of its terms, which is at most that of a piece.
    length: Lanes
    #: Returns the term in a slot.
    term: Callable[[Lanes], Term]
    #: Returns the rows that a later slot names, also past its last, for the roles whose rows come in no order.
    coming: Callable[[Lanes], dict[int, Lanes]]


class Candidates(NamedTuple):
    """A row or piece, before any mask has been looked at but its own."""

    #: The row of the results to write, and its number in its role.
    target: Lanes
    number: Lanes
    #: The first listed term of its group.
    start: Lanes
    #: Which of the row's candidates to take.
    low: Lanes
    high: Lanes
    #: In a grid, its offset in each role that the loop finds.
    bases: list[Lanes]


class _Axis(NamedTuple):
    size: Lanes
    #: The stride in the groups, and then in each role.
    strides: list[Lanes]


class Parts:
    """Takes the header of `launch` from the block."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.next, self.done = code.next_word(), code.next_word()
        self.count = code.next_integer()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Lanes]:
        """Repeat a block for each part that this thread gets, in rising order, and then end the function."""
        code = self.code
        claimed = code.variable(code.increment(self.next))
        with code.while_below(claimed, self.count) as part:
            yield part
            code.increment(self.done)
            claimed.set(code.increment(self.next))
        code.builder.ret_void()


def balanced(code: Code, pointers: Buffer, count: Lanes, part: Lanes, parts: Lanes) -> Lanes:
    """Return the row at which a part starts, so that parts get equal numbers of rows plus terms."""
    goal = (count + pointers.load(count)) * part // parts
    low, high = code.variable(0), code.variable(count)
    with code.while_below(low, high) as lowest:
        middle = (lowest + high.get()) >> 1
        is_before = middle + pointers.load(middle) < goal
        low.set(is_before.select(middle + 1, lowest))
        high.set(is_before.select(high.get(), middle))
    return low.get()


class RowLoop:
    """Writes the loop for walks of one form."""

    def __init__(self, code: Code, form: Form, role: int, roles: tuple[int, ...], items: Items, piece: int) -> None:
        self.code = code
        self.form = form
        self.role = role
        self.read = roles
        self.roles = roles_to_find(form, role, roles)
        self.items = items
        self.piece = piece

        self.parts = Parts(code)
        self.count = code.next_integer()
        self.last_term = code.next_integer() - 1
        self.span = code.integer(1)
        self.outer: list[_Axis] = []
        self.inner: list[_Axis] = []
        if form.axes is not None:
            self.span = code.next_integer()
            self.outer, self.inner = ([self._next_axis() for _ in range(count)] for count in form.axes)
        self.listing = self._next_list(None if items is Items.ROWS else torch.int64)
        self.pointers = self._next_list(form.pointers)
        self.columns = {other: self._next_list(form.columns[other]) for other in self.roles}
        self.masks = {other: code.next_buffer(torch.bool) for other in form.masked}

    def _next_axis(self) -> _Axis:
        return _Axis(self.code.next_integer(), [self.code.next_integer() for _ in range(1 + len(self.roles))])

    def _next_list(self, dtype: torch.dtype | None) -> Buffer | None:
        return None if dtype is None else self.code.next_buffer(dtype)

    def emit(self, body: Callable[[Row], None]) -> None:
        """Finish the function, with `body` writing the code for a row."""
        self.emit_candidates(lambda candidates: body(self._row_of(candidates)))

    def emit_candidates(self, body: Callable[[Candidates], None]) -> None:
        """Do the same for a body that finds the terms by itself."""

        def rows(begin: Lanes, end: Lanes) -> None:
            cursor = _Cursor(self.code, self.outer, 1 + len(self.roles))
            with self.code.loop(begin, end) as item:
                self._item(item, cursor, body)

        self.emit_runs(rows)

    def emit_runs(self, body: Callable[[Lanes, Lanes], None]) -> None:
        """Finish the function, with `body` writing the code for a part's first item up to its end."""
        with self.parts.claimed() as part:
            body(self._first_item(part), self._first_item(part + 1))

    def _first_item(self, part: Lanes) -> Lanes:
        """Return where a part starts. Where it can be known, parts get equal work."""
        if self.pointers is None or self.form.axes is not None or self.items is not Items.ROWS:
            return self.count * part // self.parts.count
        return balanced(self.code, self.pointers, self.count, part, self.parts.count)

    def _item(self, item: Lanes, cursor: _Cursor, body: Callable[[Candidates], None]) -> None:
        code, in_pieces = self.code, self.items is Items.PIECES
        row, low = item, code.integer(0)
        if self.listing is not None:
            row = self.listing.load(item * 2 if in_pieces else item)
            low = self.listing.load(item * 2 + 1) if in_pieces else low
        group, bases = row, []
        if self.form.axes is not None:
            group, *bases = locate(self.outer, row, cursor.count)[0] if in_pieces else cursor.advance(row)

        # Choose the candidates `low` to `high` among the row's.
        start = entry_of(self.pointers, group)
        high = (entry_of(self.pointers, group + 1) - start) * self.span
        if self.role in self.masks:
            high = high * self.masks[self.role].load(row)
        if in_pieces:
            high = high.at_most(low + self.piece)
        with code.when(high - low <= self.piece, likely=True):
            body(Candidates(item if in_pieces else row, row, start, low, high, bases))

    def _row_of(self, candidates: Candidates) -> Row:
        code, (target, row, start, low, high, bases) = self.code, candidates
        lists, first, stop = self.columns, start + low, start + high
        if self.form.axes is not None:
            lists, stop = self._allowed(start, low, high, bases)
            first = code.integer(0)

        def term(slot: Lanes) -> Term:
            rows = {other: entry_of(lists[other], first + slot) for other in self.read}
            return Term(slot, {self.role: row, SHARED: code.integer(0), **rows})

        def coming(slot: Lanes) -> dict[int, Lanes]:
            position = (first + slot).at_most(self.last_term)
            columns = {other: self.columns[other] for other in self.read if self.form.axes is None}
            return {other: column.load(position) for other, column in columns.items() if column is not None}

        return Row(target, first.equals(stop) & int(self.items is not Items.PIECES), stop - first, term, coming)

    @contextlib.contextmanager
    def inner_positions(self, offsets: list[Lanes]) -> Iterator[list[Lanes]]:
        """Repeat a block at each position of the inner axes, with these offsets in the roles moved there."""
        with contextlib.ExitStack() as loops:
            for axis in self.inner:
                step = loops.enter_context(self.code.loop(0, axis.size))
                offsets = [offset + step * stride for offset, stride in zip(offsets, axis.strides[1:], strict=True)]
            yield offsets

    def _allowed(
        self, start: Lanes, low: Lanes, high: Lanes, bases: list[Lanes]
    ) -> tuple[dict[int, Buffer | None], Lanes]:
        """List the candidates that the masks allow, without a branch that could be mispredicted."""
        code = self.code
        lists = {other: code.scratch(torch.int64, PIECE) for other in self.read}
        found, position = code.variable(0), code.variable(low)
        with code.while_below(position, high) as candidate:
            # Take a run of candidates along the last inner axis.
            offsets, listed = locate(self.inner, candidate, 1 + len(self.roles))
            run, strides = code.integer(1), offsets
            if self.inner:
                last = self.inner[-1]
                run, strides = (last.size - candidate % last.size).at_most(high - candidate), last.strides
            rows = {}
            for other, base, offset in zip(self.roles, bases, offsets[1:], strict=True):
                column = entry_of(self.columns[other], start + listed) if self.form.listed else 0
                rows[other] = base + offset + column
            with code.loop(0, run) as step:
                slot, allowed = found.get(), code.integer(1)
                for other, stride in zip(self.roles, strides[1:], strict=True):
                    row = rows[other] + step * stride
                    if other in lists:
                        lists[other].store(slot, row)
                    if other in self.masks:
                        allowed = allowed & self.masks[other].load(row)
                found.set(slot + allowed)
            position.set(candidate + run)
        return {**lists}, found.get()


def entry_of(numbers: Buffer | None, position: Lanes) -> Lanes:
    """Read a list. One that is not stored counts up from 0."""
    return position if numbers is None else numbers.load(position)


def locate(axes: list[_Axis], position: Lanes, count: int) -> tuple[list[Lanes], Lanes]:
    """Return the `count` offsets of a flat position on some axes, and what is left over for a further axis."""
    offsets = [position.like(0)] * count
    for axis in reversed(axes):
        step, position = position % axis.size, position // axis.size
        offsets = [offset + step * stride for offset, stride in zip(offsets, axis.strides, strict=True)]
    return offsets, position


class _Cursor:
    """Locates consecutive rows on the outer axes, and divides only at the end of the last axis."""

    def __init__(self, code: Code, axes: list[_Axis], count: int) -> None:
        self.code = code
        self.axes = axes
        self.count = count
        self.steps_left = code.variable(0)
        self.offsets: list[Variable] = [code.variable(0) for _ in range(count)]

    def advance(self, row: Lanes) -> list[Lanes]:
        """Return the offsets of the row after the last one."""
        if not self.axes:
            return [offset.get() for offset in self.offsets]
        last = self.axes[-1]
        with self.code.when(self.steps_left.get().equals(0), likely=False):
            for offset, value in zip(self.offsets, locate(self.axes, row, self.count)[0], strict=True):
                offset.set(value)
            self.steps_left.set(last.size - row % last.size)
        values = [offset.get() for offset in self.offsets]
        for offset, value, stride in zip(self.offsets, values, last.strides, strict=True):
            offset.set(value + stride)
        self.steps_left.set(self.steps_left.get() - 1)
        return values
