"""The loops that visit a stream's terms, and the sinks that say what becomes of each.

After the header of `launch`, the block holds what the loop takes from it, and then what the sink does.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from pyhybrid._kernels.numba.accumulators import Accumulators
from pyhybrid._kernels.numba.row_loop import Parts, Term, balanced, entry_of
from pyhybrid._kernels.numba.simd import INT32, Buffer, Code, Lanes
from pyhybrid._kernels.task import OUT, SHARED

# A row of the second operand is searched, and not scanned, if it is this many times as long as the target's.
_SEARCH_FROM = 16
#: Between two parts of a list lie this many slots: for a vector written past the end.
GAP = 16


class Sink:
    """Each context is opened around the code for a part, a row of the target, or an entry of the first operand."""

    #: Whether it must be told which entry of the target a path ends in, or only the column.
    needs_entries = True
    #: How many candidates it takes at once, as vectors of int32, when it scans for those in a target.
    lanes = 1

    @contextlib.contextmanager
    def part(self, part: Lanes) -> Iterator[None]:
        """Surround a part."""
        yield

    @contextlib.contextmanager
    def row(self, loop: PathLoop, start: Lanes, stop: Lanes) -> Iterator[None]:
        """Surround a row, which has these positions in the target."""
        yield

    @contextlib.contextmanager
    def link(self, entry: Lanes) -> Iterator[None]:
        """Surround the paths that start with one entry."""
        yield

    def take(self, term: Term, counts: Lanes | None) -> None:
        """Take a term, whose `slot` is the path's column. If `counts` is given and false, it is only a candidate."""
        raise NotImplementedError


class IntoCopies(Sink):
    """Each part reduces into a whole result of its own, since any part may meet any row."""

    def __init__(self, body: Accumulators) -> None:
        self.body = body
        self.rows = body.code.next_integer()

    @contextlib.contextmanager
    def part(self, part: Lanes) -> Iterator[None]:
        """Clear the part's copy."""
        self.base = part * self.rows
        with self.body.code.loop(self.base, self.base + self.rows) as slot:
            self.body.keep(slot, self.body.start())
        yield

    def take(self, term: Term, counts: Lanes | None) -> None:
        """Update the row in memory."""
        slot = self.base + term.rows[self.body.task.role]
        self.body.keep(slot, self.body.after(self.body.recall(slot), term, counts))


class IntoTarget(Sink):
    """Reduces a row of the target in a thread's scratch, which has a slot for every column."""

    def __init__(self, body: Accumulators) -> None:
        self.body = body
        self.needs_entries = body.task.reads_own_rows

    @contextlib.contextmanager
    def row(self, loop: PathLoop, start: Lanes, stop: Lanes) -> Iterator[None]:
        """Clear the slots that the target has, and afterwards write them out."""
        body, self.base = self.body, loop.scratch
        with body.code.loop(start, stop) as position:
            body.keep(self.base + loop.target.keys.load(position), body.start())
        yield
        with body.code.loop(start, stop) as position:
            body.write(
                entry_of(loop.target.entries, position), body.recall(self.base + loop.target.keys.load(position))
            )

    def take(self, term: Term, counts: Lanes | None) -> None:
        """Update the column's slot. Those that the target lacks are never read."""
        slot = self.base + term.slot
        self.body.keep(slot, self.body.after(self.body.recall(slot), term, None))


class IntoFirst(Sink):
    """Reduces the paths of an entry of the first operand in registers."""

    def __init__(self, body: Accumulators) -> None:
        self.body = body

    @contextlib.contextmanager
    def link(self, entry: Lanes) -> Iterator[None]:
        """Write the entry's result after its paths."""
        self.state = [self.body.code.variable(lanes) for lanes in self.body.start()]
        yield
        self.body.write(entry, [variable.get() for variable in self.state])

    def take(self, term: Term, counts: Lanes | None) -> None:
        """Update the registers."""
        after = self.body.after([variable.get() for variable in self.state], term, counts)
        for variable, lanes in zip(self.state, after, strict=True):
            variable.set(lanes)


class IntoList(Sink):
    """Lists each part's terms while there is room, and counts them. All parts give up once one passes a limit."""

    def __init__(self, code: Code, in_vectors: bool) -> None:
        self.code = code
        self.lanes = GAP if in_vectors else 1
        self.limit = code.next_integer()
        self.starts, self.counts = code.next_buffer(torch.int64), code.next_buffer(torch.int64)
        self.overflow = code.next_buffer(torch.int64)
        self.columns = [code.next_buffer(torch.int32) for _ in range(3)]

    @contextlib.contextmanager
    def part(self, part: Lanes) -> Iterator[None]:
        """Report the part's count."""
        self.base, self.count = self.starts.load(part), self.code.variable(0)
        self.room = self.starts.load(part + 1) - self.base - GAP
        yield
        self.counts.store(part, self.count.get())

    @contextlib.contextmanager
    def row(self, loop: PathLoop, start: Lanes, stop: Lanes) -> Iterator[None]:
        """Skip the row if some part has too many terms."""
        zero = self.code.integer(0)
        with self.code.when(self.overflow.load(zero).equals(0), likely=True):
            yield
            with self.code.when(self.count.get() > self.limit, likely=False):
                self.overflow.store(zero, zero + 1)

    def take(self, term: Term, counts: Lanes | None) -> None:
        """Write every candidate, and move on after those that count. A branch would be mispredicted."""
        count = self.count.get()
        for role, column in enumerate(self.columns):
            rows = term.rows[role]
            column.store(
                self.base + count.at_most(self.room), rows.compressed(counts) if counts and counts.count else rows
            )
        self.count.set(count + (1 if counts is None else counts.how_many()))


class ListLoop:
    """Visits listed terms. `columns` has the dtype of each role's list that is needed, or None if it counts up."""

    def __init__(self, code: Code, columns: dict[int, torch.dtype | None]) -> None:
        self.code = code
        self.parts = Parts(code)
        self.count = code.next_integer()
        self.columns = {role: None if dtype is None else code.next_buffer(dtype) for role, dtype in columns.items()}

    def emit(self, sink: Sink) -> None:
        """Finish the function."""
        with self.parts.claimed() as part, sink.part(part):
            begin, end = (self.count * edge // self.parts.count for edge in (part, part + 1))
            with self.code.loop(begin, end) as term:
                rows = {role: entry_of(column, term) for role, column in self.columns.items()}
                sink.take(Term(term, {SHARED: self.code.integer(0), **rows}), None)


class PathForm(NamedTuple):
    """All that the code depends on in `Paths`."""

    is_restricted: bool
    first_role: int
    #: For the target and each operand, whether its entries are listed.
    reordered: tuple[bool, ...]


class _Matrix(NamedTuple):
    pointers: Buffer
    keys: Buffer
    entries: Buffer | None

    def span(self, row: Lanes) -> tuple[Lanes, Lanes]:
        return self.pointers.load(row), self.pointers.load(row + 1)


class PathLoop:
    """Visits the paths of a product row by row, as in Gustavson's algorithm."""

    def __init__(self, code: Code, form: PathForm) -> None:
        self.code = code
        self.form = form
        self.parts = Parts(code)
        thread = code.increment(code.next_word())
        self.rows, self.columns = code.next_integer(), code.next_integer()
        #: Where this thread's slots for the columns start.
        self.scratch = thread * self.columns
        self.work = code.next_buffer(torch.int64)
        self.target, self.first, self.second = map(self._next_matrix, form.reordered)
        self.last_link = self.first.pointers.load(self.rows) - 1
        #: For each column, its position in the last row of the target that had it. A thread takes rows in order.
        self.positions = code.next_buffer(torch.int32)

    def _next_matrix(self, is_reordered: bool) -> _Matrix:
        pointers, keys = self.code.next_buffer(torch.int32), self.code.next_buffer(torch.int32)
        return _Matrix(pointers, keys, self.code.next_buffer(torch.int32) if is_reordered else None)

    def emit(self, sink: Sink) -> None:
        """Finish the function."""
        code = self.code
        if sink.needs_entries and self.form.is_restricted:
            with code.loop(self.scratch, self.scratch + self.columns) as slot:
                self.positions.store(slot, code.integer(-1))
        with self.parts.claimed() as part, sink.part(part):
            begin, end = (balanced(code, self.work, self.rows, edge, self.parts.count) for edge in (part, part + 1))
            with code.loop(begin, end) as row:
                start, stop = self.target.span(row)
                with sink.row(self, start, stop):
                    self._row(row, start, stop, sink)

    def _row(self, row: Lanes, start: Lanes, stop: Lanes, sink: Sink) -> None:
        code = self.code
        if sink.needs_entries:
            with code.loop(start, stop) as position:
                self.positions.store(self.scratch + self.target.keys.load(position), position)
        with code.loop(*self.first.span(row)) as link:
            self._prefetch(link)
            entry = entry_of(self.first.entries, link)
            low, high = self.second.span(self.first.keys.load(link))
            with sink.link(entry):
                if self.form.is_restricted:
                    is_hub = high - low > (stop - start) * _SEARCH_FROM
                    with code.when(is_hub, likely=False):
                        self._search(entry, low, high, start, stop, sink)
                    high = is_hub.select(low, high)
                scan = self._scan_in_vectors if self.form.is_restricted and sink.lanes > 1 else self._scan
                scan(entry, low, high, start, sink)

    def _prefetch(self, link: Lanes) -> None:
        """Fetch the rows of later links. The end of each row is mispredicted, so the processor does not run ahead."""
        near, far = (self.first.keys.load((link + distance).at_most(self.last_link)) for distance in (6, 12))
        self.second.pointers.prefetch(far, 1)
        self.second.keys.prefetch(self.second.pointers.load(near), 32)

    def _scan(self, entry: Lanes, low: Lanes, high: Lanes, start: Lanes, sink: Sink) -> None:
        """Follow every step from `low` to `high`, and look its column up in the target."""
        with self.code.loop(low, high) as step:
            column, position, counts = self.second.keys.load(step), start, None
            if sink.needs_entries:
                position = self.positions.load(self.scratch + column)
                if self.form.is_restricted:
                    position, counts = position.at_least(start), position >= start
            sink.take(self._term(column, position, entry, step), counts)

    def _scan_in_vectors(self, entry: Lanes, low: Lanes, high: Lanes, start: Lanes, sink: Sink) -> None:
        """Do what `_scan` does, so that a short row is a single step."""
        code, lanes = self.code, sink.lanes

        def spread(number: Lanes) -> Lanes:
            return number.to(INT32).repeated(lanes)

        with code.loop(low, high, lanes) as first:
            steps = spread(first) + code.counting(INT32, lanes)
            counts = code.counting(INT32, lanes) < spread(high - first)
            columns = self.second.keys.load(first, INT32, lanes, counts)
            positions = self.positions.after(self.scratch).gather(columns, INT32, counts)
            counts = counts & (positions >= spread(start))
            ends = [
                found if matrix.entries is None else matrix.entries.gather(found, INT32, counts)
                for matrix, found in ((self.target, positions), (self.second, steps))
            ]
            sink.take(self._term_of(columns, ends[0], spread(entry), ends[1]), counts)

    def _search(self, entry: Lanes, low: Lanes, high: Lanes, start: Lanes, stop: Lanes, sink: Sink) -> None:
        """Look each column of the target up among the steps, so that a hub costs little."""
        code, keys = self.code, self.second.keys
        with code.loop(start, stop) as position:
            column = self.target.keys.load(position)
            step, size = code.variable(low), code.variable(high - low)
            with code.while_below(code.variable(1), size):
                half = size.get() >> 1
                step.set((keys.load(step.get() + half) <= column).select(step.get() + half, step.get()))
                size.set(size.get() - half)
            with code.when(keys.load(step.get()).equals(column)):
                sink.take(self._term(column, position, entry, step.get()), None)

    def _term(self, column: Lanes, position: Lanes, entry: Lanes, step: Lanes) -> Term:
        return self._term_of(
            column, entry_of(self.target.entries, position), entry, entry_of(self.second.entries, step)
        )

    def _term_of(self, column: Lanes, target: Lanes, first: Lanes, second: Lanes) -> Term:
        role = self.form.first_role
        return Term(column, {SHARED: self.code.integer(0), OUT: target, role: first, 3 - role: second})
