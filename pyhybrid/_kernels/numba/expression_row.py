"""Writes the code that reduces expressions over one row's terms.

A row takes two kinds of sweep over its terms. In a *narrow* sweep the lanes are heads. It computes
what has one value a head, such as a dot product and its exponential, and keeps that for each term.
In a *wide* sweep the lanes are channels, and a block of them is reduced in registers.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from pyhybrid._kernels.expression import NARROW, Kind, Node, ordered
from pyhybrid._kernels.numba import elementary, machine_code
from pyhybrid._kernels.numba.complex_lanes import ComplexLanes
from pyhybrid._kernels.numba.row_loop import PIECE, Row, Term
from pyhybrid._kernels.numba.simd import BIT, DOUBLE, INT64, Buffer, Code, Extent, Lanes, element_of, sums
from pyhybrid._kernels.operations import OPERATIONS, Scope, spelled_out
from pyhybrid._kernels.task import NUMBER, SHARED, Leg, Task, neutral

# Half of the processor's vector registers hold running results.
_REGISTERS = 8
# A sum over channels keeps this many registers in flight.
_SUM_REGISTERS = 4
_SLOW = frozenset({"sum", "divide", "sqrt", "exp", "expm1", "log", "sin", "cos", "tanh", "erf"})


def lanes_for(dtype: torch.dtype) -> int:
    """Return how many values fit a register."""
    return machine_code.register_bytes() // dtype.itemsize


def extents_of(task: Task) -> tuple[Extent, ...]:
    """Return what a kernel knows of the heads, and of each axis."""
    lanes = lanes_for(task.dtype)
    return Extent.of(task.heads, max(lanes, _REGISTERS)), *[
        Extent.of(size, _REGISTERS * lanes) for size in task.channels
    ]


class _Place(NamedTuple):
    """The values that one vector holds: `length` channels of a head, or without a channel, so many heads."""

    head: Lanes
    channel: Lanes | None
    length: int


class ExpressionRow:
    """Takes a task's sizes, results and operands from the block, and writes a row's body."""

    def __init__(self, code: Code, task: Task) -> None:
        self.code = code
        self.task = task
        self.roots = spelled_out(task.roots, "llvm")
        self.lanes = lanes_for(task.dtype)
        self.head_extent, *self.extents = extents_of(task)
        self.heads = self._next_size(self.head_extent)
        self.channels = [self._next_size(extent) for extent in self.extents]
        self.results = [code.next_buffer(leg.dtype) for leg in task.results]
        self.operands = {number: self._next_operand(task.operands[number]) for number in task.reads}

        #: The results on each axis.
        self.by_axis: dict[int, list[int]] = {}
        for number, leg in enumerate(task.results):
            self.by_axis.setdefault(leg.axis, []).append(number)
        self.narrow_results = self.by_axis.pop(NARROW, [])
        wide_roots = [self.roots[number] for numbers in self.by_axis.values() for number in numbers]
        #: What the narrow sweep computes for the wide ones, as `[terms, heads]`.
        self.kept = {
            node: code.scratch(task.dtype_of(node.kind).to_real(), PIECE * self.lanes * self.parts(node.kind))
            for node in _worth_keeping(wide_roots)
        }

    def _next_size(self, extent: Extent) -> Lanes:
        size = self.code.next_integer()
        return self.code.integer(extent.known) if extent.is_small else size

    def _next_operand(self, leg: Leg) -> Buffer | Lanes:
        if leg.role != NUMBER:
            return self.code.next_buffer(leg.dtype)
        word = self.code.next_integer()
        return word.bits_as(DOUBLE) if leg.dtype.is_floating_point else word

    def __call__(self, row: Row) -> None:
        """Write the body."""
        if not (self.kept or self.narrow_results):
            self._wide_sweeps(row, self.code.integer(0), self.heads, self.head_extent)
            return
        for head, count in self.code.blocks(self.heads, self.head_extent, self.lanes):
            self._narrow_sweep(row, _Place(head, None, count))
            self._wide_sweeps(row, head, self.code.integer(count), Extent(count, True))

    def _narrow_sweep(self, row: Row, place: _Place) -> None:
        totals = [_Total(self, row, number, place) for number in self.narrow_results]
        with row.terms() as term:
            self._prefetch_coming(term, place)
            scope = _Heads(self, term, place)
            for node, kept in self.kept.items():
                kept.store(term.slot * (self.lanes * self.parts(node.kind)), scope.value(node))
            for total in totals:
                total.take(scope)
        for total in totals:
            total.write()

    def _wide_sweeps(self, row: Row, first_head: Lanes, heads: Lanes, extent: Extent) -> None:
        for axis, numbers in self.by_axis.items():
            registers = _floor_power_of_two(max(_REGISTERS // len(numbers), 1))
            channels = self.extents[axis]
            # Several heads share a sweep where one would leave registers idle.
            together = 1
            if channels.is_small:
                together = _floor_power_of_two(max(registers // -(-channels.known // self.lanes), 1))
            is_blocked = not channels.is_small or channels.known > registers * self.lanes
            for start, count in self.code.blocks(heads, extent, together):
                for channel, width in self.code.blocks(self.channels[axis], channels, registers * self.lanes):
                    places = [
                        (start + head, _Place(first_head + start + head, channel + offset, length))
                        for head in range(count)
                        for offset, length in self.runs(width)
                    ]
                    self._wide_sweep(row, numbers, places, width if is_blocked else 0)

    def _wide_sweep(self, row: Row, numbers: list[int], places: list[tuple[Lanes, _Place]], ahead: int) -> None:
        totals = [[_Total(self, row, number, place) for number in numbers] for _, place in places]
        with row.terms() as term:
            if ahead:
                self._prefetch(term, places[0][1], self.task.results[numbers[0]].axis, ahead)
            for (lane, place), some in zip(places, totals, strict=True):
                scope = _Channels(self, term, place, lane)
                for total in some:
                    total.take(scope)
        for some in totals:
            for total in some:
                total.write()

    def _prefetch(self, term: Term, place: _Place, axis: int, width: int) -> None:
        """Fetch each row's next block. Reading by blocks hides the order from the processor's own prefetcher."""
        for number, source in self.operands.items():
            leg = self.task.operands[number]
            if isinstance(source, Buffer) and leg.axis == axis and leg.role not in (self.task.role, SHARED):
                parts = 1 + leg.dtype.is_complex
                source.prefetch((self.index(leg, term.rows[leg.role], place) + width) * parts, width * parts)

    def _prefetch_coming(self, term: Term, place: _Place) -> None:
        """Fetch these heads of a later term's rows. A term takes too long for the processor to run ahead by itself."""
        for number, source in self.operands.items():
            leg = self.task.operands[number]
            if isinstance(source, Buffer) and leg.role in term.coming and self.extents[leg.axis].is_small:
                parts, width = (
                    1 + leg.dtype.is_complex,
                    self.extents[leg.axis].known * (place.length if leg.per_head else 1),
                )
                start = self.index(leg, term.coming[leg.role], place._replace(channel=self.code.integer(0)))
                source.prefetch(start * parts, width * parts)

    def runs(self, width: int) -> Iterator[tuple[int, int]]:
        """Cut a block of channels into registers, and yield the start and length of each."""
        return ((offset, min(self.lanes, width - offset)) for offset in range(0, width, self.lanes))

    def parts(self, kind: Kind) -> int:
        """Return how many lanes one value takes."""
        return 1 + self.task.dtype_of(kind).is_complex

    def index(self, leg: Leg, row: Lanes, place: _Place) -> Lanes:
        """Return the position in a tensor of a place's first value."""
        index = row * self.heads + place.head if leg.per_head else row
        if leg.axis == NARROW:
            return index
        assert place.channel is not None
        return index * self.channels[leg.axis] + place.channel

    def load(self, buffer: Buffer, index: Lanes, kind: Kind, count: int, is_one: bool = False) -> Lanes:
        """Load `count` values of a kind, or one value `count` times."""
        parts = self.parts(kind)
        element = BIT if kind is Kind.FLAG else element_of(self.task.dtype_of(kind).to_real())
        lanes = buffer.load(index * parts, element, parts * (1 if is_one else count))
        return self.typed(lanes.pick(list(range(parts)) * count) if is_one else lanes, kind)

    def spread(self, scalar: Lanes, kind: Kind, count: int) -> Lanes:
        """Return a real or integer scalar as `count` values of a kind."""
        return self.converted(scalar.repeated(count), kind)

    def converted(self, lanes: Lanes, kind: Kind) -> Lanes:
        """Return flags, integers or real floats as values of a kind."""
        if kind is Kind.FLAG:
            return ~lanes.equals(0)
        lanes = lanes.to(element_of(self.task.dtype_of(kind).to_real()))
        return ComplexLanes.of(lanes) if self.parts(kind) == 2 else lanes

    def constant(self, value: float, kind: Kind, count: int) -> Lanes:
        """Return a number as `count` values of a kind."""
        element = INT64 if kind is Kind.FLAG else element_of(self.task.dtype_of(kind).to_real())
        return self.converted(self.code.filled(element, count, value), kind)

    def typed(self, lanes: Lanes, kind: Kind) -> Lanes:
        """Mark lanes as pairs, if the kind is complex."""
        return ComplexLanes(lanes.builder, lanes.value) if self.parts(kind) == 2 else lanes

    def summed(self, vectors: list[Lanes], kind: Kind) -> Lanes:
        """Return one value for each vector: its sum."""
        if self.parts(kind) == 2:
            real, imaginary = zip(*[ComplexLanes(x.builder, x.value).parts for x in vectors], strict=True)
            return ComplexLanes.of(_sums(list(real)), _sums(list(imaginary)))
        return _sums(vectors)


def _sums(vectors: list[Lanes]) -> Lanes:
    return sums([lanes.padded(1 << ((lanes.count or 1) - 1).bit_length()) for lanes in vectors])


def _floor_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _worth_keeping(wide_roots: list[Node]) -> list[Node]:
    """Return the narrow nodes that wide results use, and that are slow to compute."""
    slow: set[Node] = set()
    for node in ordered(wide_roots):
        if node.operation in _SLOW or not slow.isdisjoint(node.arguments):
            slow.add(node)
    reached = ordered(wide_roots, lambda node: node.axis == NARROW)
    return [node for node in reached if node.axis == NARROW and node in slow]


class _Total:
    """A running result at one place."""

    def __init__(self, body: ExpressionRow, row: Row, number: int, place: _Place) -> None:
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

    def take(self, scope: "_Vector") -> None:
        """Take in a term. NaN wins a max or min."""
        before = self._value()
        if self.reduction == "sum":
            self.variable.set(scope.added_to(before, self.root))
            return
        term = scope.value(self.root)
        if self.reduction == "mul":
            self.variable.set(before * term)
            return
        best = (term > before if self.reduction == "max" else term < before).select(term, before)
        self.variable.set(term.equals(term).select(best, term))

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


class _Vector(Scope[Lanes]):
    """The values of one term at one place."""

    def __init__(self, body: ExpressionRow, term: Term, place: _Place) -> None:
        super().__init__()
        self.body = body
        self.term = term
        self.place = place

    def added_to(self, total: Lanes, node: Node) -> Lanes:
        """Return `total` plus a node's value."""
        if node.operation == "multiply" and not self.is_given(node):
            first, second = node.arguments
            return self.value(first).times_plus(self.value(second), total)
        return total + self.value(node)

    def given(self, node: Node) -> Lanes:
        body, count, number = self.body, self.place.length, node.datum
        if node.operation == "constant":
            return body.constant(number, node.kind, count)
        if node.operation == "row":
            return body.spread(self.term.rows[int(number)], node.kind, count)
        if node.operation == "size":
            return body.spread(body.channels[int(number)], node.kind, count)
        leg, source = body.task.operands[int(number)], body.operands[int(number)]
        if isinstance(source, Lanes):
            return body.spread(source, node.kind, count)
        varies = leg.per_head if self.place.channel is None else leg.axis != NARROW
        return body.load(source, body.index(leg, self.term.rows[leg.role], self.place), node.kind, count, not varies)

    def computed(self, node: Node, arguments: list[Lanes]) -> Lanes:
        first, *others = arguments
        if node.operation == "cast":
            return self.body.converted(first, node.kind)
        if node.operation == "where" and isinstance(others[0], ComplexLanes):
            return others[0].where(first, others[1])
        name = OPERATIONS[node.operation].llvm
        assert name is not None
        return getattr(first, name)(*others) if hasattr(first, name) else getattr(elementary, name)(first)


class _Heads(_Vector):
    """Narrow values, a head in each lane."""

    def is_given(self, node: Node) -> bool:
        return not node.arguments or node.operation == "sum"

    def given(self, node: Node) -> Lanes:
        return self._sum(node) if node.operation == "sum" else super().given(node)

    def _sum(self, node: Node) -> Lanes:
        """Sum each head's channels, in an order that depends on their number alone."""
        body, (summand,), axis = self.body, node.arguments, int(node.datum)
        # These are computed before the loop over channels opens, so that they can be used after it.
        below = ordered([summand], lambda one: one.axis == NARROW)
        narrow = {one: self.value(one) for one in below if one.axis == NARROW and one.arguments}
        extent = body.extents[axis]
        lanes = min(body.lanes, extent.known) if extent.is_small else body.lanes
        registers = min(_SUM_REGISTERS, -(-extent.known // lanes)) if extent.is_small else _SUM_REGISTERS
        zeros = body.constant(0, node.kind, lanes)
        totals = [[body.code.variable(zeros) for _ in range(registers)] for _ in range(self.place.length)]
        parts = body.parts(node.kind)
        for channel, width in body.code.blocks(body.channels[axis], extent, _SUM_REGISTERS * body.lanes):
            for head, some in enumerate(totals):
                for total, (offset, length) in zip(some, body.runs(width), strict=False):
                    scope = _Channels(body, self.term, _Place(self.place.head + head, channel + offset, length), None)
                    for one, values in narrow.items():
                        picks = [head * body.parts(one.kind) + part for part in range(body.parts(one.kind))]
                        scope.values[one] = body.typed(values.pick(picks * length), one.kind)
                    before = body.typed(total.get(), node.kind)
                    if length == lanes:
                        total.set(scope.added_to(before, summand))
                    else:
                        total.set(before + scope.value(summand).padded(lanes * parts))
        heads = [sum((total.get() for total in some[1:]), some[0].get()) for some in totals]
        return body.summed(heads, node.kind)


class _Channels(_Vector):
    """Values of one head, a channel in each lane. In a wide sweep, `lane` is that head's in the narrow sweep."""

    def __init__(self, body: ExpressionRow, term: Term, place: _Place, lane: Lanes | None) -> None:
        super().__init__(body, term, place)
        self.lane = lane

    def is_given(self, node: Node) -> bool:
        return not node.arguments or node in self.body.kept

    def given(self, node: Node) -> Lanes:
        if not node.arguments:
            return super().given(node)
        assert self.lane is not None
        index = self.term.slot * self.body.lanes + self.lane
        return self.body.load(self.body.kept[node], index, node.kind, self.place.length, is_one=True)
