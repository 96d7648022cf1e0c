"""Writes the code that computes a task's expressions for one term, with heads or with channels as the lanes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from llvmlite import ir

from pyhybrid._kernels.expression import NARROW, Kind, Node, ordered
from pyhybrid._kernels.numba import elementary, machine_code
from pyhybrid._kernels.numba.complex_lanes import ComplexLanes
from pyhybrid._kernels.numba.row_loop import Term
from pyhybrid._kernels.numba.simd import BIT, DOUBLE, INT64, Buffer, Code, Extent, Lanes, element_of, sums
from pyhybrid._kernels.operations import OPERATIONS, Scope, spelled_out
from pyhybrid._kernels.task import NUMBER, Leg, Task

# Half of the processor's vector registers hold running results.
REGISTERS = 8
# A sum over channels keeps this many registers in flight.
_SUM_REGISTERS = 4
#: The operations that take many times as long as a load.
SLOW = frozenset({"sqrt", "exp", "expm1", "log", "sin", "cos", "tanh", "erf"})


def lanes_for(dtype: torch.dtype) -> int:
    """Return how many values fit a register."""
    return machine_code.register_bytes() // dtype.itemsize


def extents_of(task: Task) -> tuple[Extent, ...]:
    """Return what a kernel knows of the heads, and of each axis."""
    lanes = lanes_for(task.dtype)
    return Extent.of(task.heads, max(lanes, REGISTERS)), *[Extent.of(size, REGISTERS * lanes) for size in task.channels]


class Place(NamedTuple):
    """The values that one vector holds: `length` channels of a head, or without a channel, so many heads."""

    head: Lanes
    channel: Lanes | None
    length: int


class TaskCode:
    """Takes a task's sizes, results and operands from the block, and reads their values."""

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
        #: Values that were computed before, for each term and head, as `[terms, heads]`.
        self.kept: dict[Node, Buffer] = {}

    def _next_size(self, extent: Extent) -> Lanes:
        size = self.code.next_integer()
        return self.code.integer(extent.known) if extent.is_small else size

    def _next_operand(self, leg: Leg) -> Buffer | Lanes:
        if leg.role != NUMBER:
            return self.code.next_buffer(leg.dtype)
        word = self.code.next_integer()
        return word.bits_as(DOUBLE) if leg.dtype.is_floating_point else word

    def runs(self, width: int) -> Iterator[tuple[int, int]]:
        """Cut a block of channels into registers, and yield the start and length of each."""
        return ((offset, min(self.lanes, width - offset)) for offset in range(0, width, self.lanes))

    def parts(self, kind: Kind) -> int:
        """Return how many lanes one value takes."""
        return 1 + self.task.dtype_of(kind).is_complex

    def index(self, leg: Leg, row: Lanes, place: Place) -> Lanes:
        """Return the position in a tensor of a place's first value."""
        index = row * self.heads + place.head if leg.per_head else row
        if leg.axis == NARROW:
            return index
        assert place.channel is not None
        return index * self.channels[leg.axis] + place.channel

    def element_of(self, kind: Kind) -> ir.Type:
        """Return the type of a lane."""
        return BIT if kind is Kind.FLAG else element_of(self.task.dtype_of(kind).to_real())

    def load(self, buffer: Buffer, index: Lanes, kind: Kind, count: int, is_one: bool = False) -> Lanes:
        """Load `count` values of a kind, or one value `count` times."""
        parts = self.parts(kind)
        lanes = buffer.load(index * parts, self.element_of(kind), parts * (1 if is_one else count))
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


class Vector(Scope[Lanes]):
    """The values of one term at one place."""

    def __init__(self, body: TaskCode, term: Term, place: Place) -> None:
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


class Heads(Vector):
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
                    scope = Channels(body, self.term, Place(self.place.head + head, channel + offset, length), None)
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


class Channels(Vector):
    """Values of one head, a channel in each lane. In a wide sweep, `lane` is that head's in the narrow sweep."""

    def __init__(self, body: TaskCode, term: Term, place: Place, lane: Lanes | None) -> None:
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


def combined(reduction: str, total: Lanes, scope: Vector, root: Node) -> Lanes:
    """Take a term into a running result. NaN wins a max or min."""
    if reduction == "sum":
        return scope.added_to(total, root)
    return joined(reduction, total, scope.value(root))


def joined(reduction: str, total: Lanes, term: Lanes) -> Lanes:
    """Reduce two values."""
    if reduction == "sum":
        return total + term
    if reduction == "mul":
        return total * term
    best = (term > total if reduction == "max" else term < total).select(term, total)
    return term.equals(term).select(best, term)
