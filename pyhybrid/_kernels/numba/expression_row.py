"""Writes the code that reduces expressions over one row's terms.

A row takes two kinds of sweep over its terms. In a *narrow* sweep the lanes are heads. It computes
what has one value a head, such as a dot product and its exponential, and keeps that for each term.
In a *wide* sweep the lanes are channels, and a block of them is reduced in registers.
"""

from pyhybrid._kernels.expression import NARROW, Node, ordered
from pyhybrid._kernels.numba.row_loop import PIECE, Row, Term
from pyhybrid._kernels.numba.simd import Buffer, Code, Extent, Lanes
from pyhybrid._kernels.numba.task_code import (
    REGISTERS,
    SLOW,
    Channels,
    Heads,
    Place,
    TaskCode,
    Vector,
    combined,
    joined,
)
from pyhybrid._kernels.task import SHARED, Task, neutral

#: How many terms ahead a narrow sweep fetches rows, and how many bytes a wide one, whose terms take less time.
_TERMS_AHEAD, _BYTES_AHEAD = 4, 4096
_CACHE_LINE = 64
#: The running results that a long row of single values takes turns on, so that no addition waits for the last.
CHAINS = 4


class ExpressionRow(TaskCode):
    """Writes a row's body. Its narrow sweep has `chains` running results of each kind."""

    def __init__(self, code: Code, task: Task, chains: int = 1) -> None:
        super().__init__(code, task)
        self.chains = chains
        #: The results on each axis.
        self.by_axis: dict[int, list[int]] = {}
        for number, leg in enumerate(task.results):
            self.by_axis.setdefault(leg.axis, []).append(number)
        self.narrow_results = self.by_axis.pop(NARROW, [])
        wide_roots = [self.roots[number] for numbers in self.by_axis.values() for number in numbers]
        # The narrow sweep computes these for the wide ones.
        self.kept = {
            node: code.scratch(task.dtype_of(node.kind).to_real(), PIECE * self.lanes * self.parts(node.kind))
            for node in _worth_keeping(wide_roots)
        }

    def __call__(self, row: Row) -> None:
        """Write the body."""
        if not (self.kept or self.narrow_results):
            self._wide_sweeps(row, self.code.integer(0), self.heads, self.head_extent)
            return
        for head, count in self.code.blocks(self.heads, self.head_extent, self.lanes):
            self._narrow_sweep(row, Place(head, None, count))
            self._wide_sweeps(row, head, self.code.integer(count), Extent(count, True))

    def _narrow_sweep(self, row: Row, place: Place) -> None:
        chains = [[_Total(self, row, number, place) for number in self.narrow_results] for _ in range(self.chains)]
        totals, done = chains[0], self.code.integer(0)
        if self.chains > 1:
            done = row.length - row.length % self.chains
            with self.code.loop(0, done, self.chains) as slot:
                for step, chain in enumerate(chains):
                    self._narrow_term(row, slot + step, place, chain)
        with self.code.loop(done, row.length) as slot:
            self._narrow_term(row, slot, place, totals)
        for total, *others in zip(*chains, strict=True):
            for other in others:
                total.merge(other)
            total.write()

    def _narrow_term(self, row: Row, slot: Lanes, place: Place, totals: list[_Total]) -> None:
        if not self.task.is_scalar:
            self._prefetch_coming(row.coming(slot + _TERMS_AHEAD), place)
        scope = Heads(self, row.term(slot), place)
        for node, kept in self.kept.items():
            kept.store(slot * (self.lanes * self.parts(node.kind)), scope.value(node))
        for total in totals:
            total.take(scope)

    def _wide_sweeps(self, row: Row, first_head: Lanes, heads: Lanes, extent: Extent) -> None:
        for axis, numbers in self.by_axis.items():
            registers = _floor_power_of_two(max(REGISTERS // len(numbers), 1))
            channels = self.extents[axis]
            # Several heads share a sweep where one would leave registers idle.
            together = 1
            if channels.is_small:
                together = _floor_power_of_two(max(registers // -(-channels.known // self.lanes), 1))
            is_blocked = not channels.is_small or channels.known > registers * self.lanes
            for start, count in self.code.blocks(heads, extent, together):
                for channel, width in self.code.blocks(self.channels[axis], channels, registers * self.lanes):
                    places = [
                        (lane, Place(head, channel + offset, length))
                        for lane, head in [(start + step, first_head + start + step) for step in range(count)]
                        for offset, length in self.runs(width)
                    ]
                    self._wide_sweep(row, numbers, places, width if is_blocked else 0)

    def _wide_sweep(self, row: Row, numbers: list[int], places: list[tuple[Lanes, Place]], ahead: int) -> None:
        totals = [[_Total(self, row, number, place) for number in numbers] for _, place in places]
        axis = self.task.results[numbers[0]].axis
        with self.code.loop(0, row.length) as slot:
            term = row.term(slot)
            if ahead:
                self._prefetch(term, places[0][1], axis, ahead)
            if not (self.kept or self.narrow_results):
                self._prefetch_block(row, slot, [place for _, place in places], axis)
            for (lane, place), some in zip(places, totals, strict=True):
                scope = Channels(self, term, place, lane)
                for total in some:
                    total.take(scope)
        for some in totals:
            for total in some:
                total.write()

    def _prefetch(self, term: Term, place: Place, axis: int, width: int) -> None:
        """Fetch each row's next block. Reading by blocks hides the order from the processor's own prefetcher."""
        for number, source in self.operands.items():
            leg = self.task.operands[number]
            if isinstance(source, Buffer) and leg.axis == axis and leg.role not in (self.task.role, SHARED):
                parts = 1 + leg.dtype.is_complex
                source.prefetch((self.index(leg, term.rows[leg.role], place) + width) * parts, width * parts)

    def _prefetch_block(self, row: Row, slot: Lanes, places: list[Place], axis: int) -> None:
        """Fetch a sweep's places in a later term's rows. Rows end too soon for the processor to run ahead by itself."""
        for number, source in self.operands.items():
            leg = self.task.operands[number]
            width = sum(place.length for place in places if leg.per_head or place.head is places[0].head)
            size = width * leg.dtype.itemsize
            if isinstance(source, Buffer) and leg.axis == axis and size >= _CACHE_LINE:
                coming, parts = row.coming(slot + min(_BYTES_AHEAD // size, 16)), 1 + leg.dtype.is_complex
                if leg.role in coming:
                    source.prefetch(self.index(leg, coming[leg.role], places[0]) * parts, width * parts)

    def _prefetch_coming(self, coming: dict[int, Lanes], place: Place) -> None:
        """Fetch these heads of a later term's rows. A term takes too long for the processor to run ahead by itself."""
        for number, source in self.operands.items():
            leg = self.task.operands[number]
            if isinstance(source, Buffer) and leg.role in coming and self.extents[leg.axis].is_small:
                parts, width = (
                    1 + leg.dtype.is_complex,
                    self.extents[leg.axis].known * (place.length if leg.per_head else 1),
                )
                start = self.index(leg, coming[leg.role], place._replace(channel=self.code.integer(0)))
                source.prefetch(start * parts, width * parts)


def _floor_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _worth_keeping(wide_roots: list[Node]) -> list[Node]:
    """Return the narrow nodes that wide results use, and that are slow to compute."""
    slow: set[Node] = set()
    for node in ordered(wide_roots):
        if node.operation in SLOW or node.operation in ("sum", "divide") or not slow.isdisjoint(node.arguments):
            slow.add(node)
    reached = ordered(wide_roots, lambda node: node.axis == NARROW)
    return [node for node in reached if node.axis == NARROW and node in slow]


class _Total:
    """A running result at one place."""

    def __init__(self, body: ExpressionRow, row: Row, number: int, place: Place) -> None:
        self.body = body
        self.row = row
        self.number = number
        self.place = place
        self.root = body.roots[number]
        self.reduction = body.task.reduction
        start = body.constant(neutral(self.reduction, body.task.accumulator(number)), self.root.kind, place.length)
        self.variable = body.code.variable(start)

    def _value(self) -> Lanes:
        return self.body.typed(self.variable.get(), self.root.kind)

    def take(self, scope: Vector) -> None:
        """Take in a term."""
        self.variable.set(combined(self.reduction, self._value(), scope, self.root))

    def merge(self, other: _Total) -> None:
        """Take in the terms of another running result."""
        self.variable.set(joined(self.reduction, self._value(), other._value()))

    def write(self) -> None:
        """Store the result."""
        body, place, kind = self.body, self.place, self.root.kind
        leg, buffer, total = body.task.results[self.number], body.results[self.number], self._value()
        index = body.index(leg, self.row.target, place)
        if self.reduction in ("max", "min"):
            total = self.row.is_empty.select(0, total)
        if not leg.per_head and body.task.heads > 1:
            if place.channel is None:
                total = body.summed([total], kind)
            so_far = body.load(buffer, index, kind, 1 if place.channel is None else place.length)
            total = place.head.equals(0).select(total, so_far + total)
        buffer.store(index * body.parts(kind), total)
