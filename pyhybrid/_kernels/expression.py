"""Expressions: what a kernel computes for each term, as a graph of nodes.

A node has one value for each head and each channel of its `axis`. Axis 0 has a single channel, and
such a *narrow* node broadcasts against any other. `operations` says what each operation means.
"""

import enum
import weakref
from collections.abc import Callable, Iterable

NARROW = 0


class Kind(enum.IntEnum):
    """The type of a node's values, in order of promotion. `REAL` is a task's floating or complex dtype."""

    FLAG = 0
    INTEGER = 1
    REAL = 2


class Node:
    """One operation on other nodes. Equal nodes are one object, so shared work is done once."""

    __slots__ = ("__weakref__", "arguments", "axis", "datum", "kind", "operation")

    operation: str
    arguments: tuple[Node, ...]
    kind: Kind
    axis: int
    #: A constant's value, the operand of a `read`, the role of a `row`, or the axis of a `sum` or `size`.
    datum: float

    def __add__(self, other: Value) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Value) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Value) -> Node:
        return apply("subtract", self, other)

    def __rsub__(self, other: Value) -> Node:
        return apply("subtract", other, self)

    def __mul__(self, other: Value) -> Node:
        return apply("multiply", self, other)

    def __rmul__(self, other: Value) -> Node:
        return apply("multiply", other, self)

    def __truediv__(self, other: Value) -> Node:
        return real("divide", self, other)

    def __rtruediv__(self, other: Value) -> Node:
        return real("divide", other, self)

    def __neg__(self) -> Node:
        return apply("negate", self)

    def __abs__(self) -> Node:
        return apply("absolute", self)

    def __lt__(self, other: Value) -> Node:
        return _compared("less", self, other)

    def __le__(self, other: Value) -> Node:
        return _compared("at_most", self, other)

    def __gt__(self, other: Value) -> Node:
        return _compared("less", other, self)

    def __ge__(self, other: Value) -> Node:
        return _compared("at_most", other, self)

    def __and__(self, other: Node) -> Node:
        return _node("and", Kind.FLAG, cast(self, Kind.FLAG), cast(other, Kind.FLAG))

    def __or__(self, other: Node) -> Node:
        return _node("or", Kind.FLAG, cast(self, Kind.FLAG), cast(other, Kind.FLAG))

    def __invert__(self) -> Node:
        return self.arguments[0] if self.operation == "not" else _node("not", Kind.FLAG, cast(self, Kind.FLAG))

    def __repr__(self) -> str:
        return f"{self.operation}({', '.join(map(repr, self.arguments)) or self.datum})"


Value = Node | float
_NODES: weakref.WeakValueDictionary[tuple[object, ...], Node] = weakref.WeakValueDictionary()


def intern(operation: str, arguments: tuple[Node, ...], kind: Kind, axis: int, datum: float) -> Node:
    """Return the one node that has these fields."""
    node = Node()
    node.operation = operation
    node.arguments = arguments
    node.kind = kind
    node.axis = axis
    node.datum = datum
    # As text, NaN equals itself and the two zeros differ.
    return _NODES.setdefault((operation, arguments, kind, axis, repr(datum)), node)


def _node(operation: str, kind: Kind, *arguments: Node) -> Node:
    return intern(operation, arguments, kind, max(argument.axis for argument in arguments), 0)


def read(operand: int, kind: Kind, axis: int) -> Node:
    """Return the row of an operand that a term names."""
    return intern("read", (), kind, axis, operand)


def row(role: int) -> Node:
    """Return the number of a term's row in a role."""
    return intern("row", (), Kind.INTEGER, NARROW, role)


def size(axis: int) -> Node:
    """Return the number of channels on an axis."""
    return as_node(1) if axis == NARROW else intern("size", (), Kind.INTEGER, NARROW, axis)


def as_node(value: Value) -> Node:
    """Return a number as a constant, which becomes part of the kernel's code."""
    if isinstance(value, Node):
        return value
    kind = {bool: Kind.FLAG, int: Kind.INTEGER, float: Kind.REAL}[type(value)]
    return intern("constant", (), kind, NARROW, value)


def cast(value: Value, kind: Kind) -> Node:
    """Convert to a flag, or to a wider kind."""
    node = as_node(value)
    if node.kind is kind:
        return node
    if node.operation == "constant":
        return as_node((bool, int, float)[kind](node.datum))
    if kind is Kind.FLAG:
        return ~equal(node, 0)
    return _node("cast", kind, node)


def _promoted(values: Iterable[Value], least: Kind) -> list[Node]:
    nodes = [as_node(value) for value in values]
    kind = max(least, *[node.kind for node in nodes])
    return [cast(node, kind) for node in nodes]


def apply(operation: str, *values: Value) -> Node:
    """Apply an operation of numbers, in their common kind."""
    nodes = _promoted(values, Kind.INTEGER)
    return _node(operation, nodes[0].kind, *nodes)


def real(operation: str, *values: Value) -> Node:
    """Apply an operation that takes and gives reals."""
    return _node(operation, Kind.REAL, *_promoted(values, Kind.REAL))


def _compared(operation: str, x: Value, y: Value) -> Node:
    return _node(operation, Kind.FLAG, *_promoted((x, y), Kind.INTEGER))


def equal(x: Value, y: Value) -> Node:
    """Return `x == y`. The operator itself compares nodes."""
    return _compared("equal", x, y)


def is_nan(x: Node) -> Node:
    """Return whether `x` is NaN."""
    return ~equal(x, x)


def where(condition: Node, then: Value, otherwise: Value) -> Node:
    """Choose between two values. The one passed over reaches neither the result nor a gradient."""
    if condition.operation == "not":
        return where(~condition, otherwise, then)
    branches = _promoted((then, otherwise), Kind.INTEGER)
    return _node("where", branches[0].kind, condition, *branches)


def total(x: Node, axis: int) -> Node:
    """Sum over the channels of an axis."""
    (x,) = _promoted([x], Kind.INTEGER)
    if axis == NARROW:
        return x
    if x.axis == NARROW:
        return x * size(axis)
    return intern("sum", (x,), x.kind, NARROW, axis)


def ordered(roots: Iterable[Node], is_end: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """List the nodes under `roots`, each after its arguments. The arguments of an end are not followed."""
    found: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        node = stack[-1]
        missing = [] if node in found or is_end(node) else [one for one in node.arguments if one not in found]
        if missing:
            stack += missing[::-1]
        else:
            found[stack.pop()] = None
    return list(found)


def rewritten(roots: Iterable[Node], change: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Rebuild expressions from the leaves up, passing each node through `change`."""
    roots = tuple(roots)
    done: dict[Node, Node] = {}
    for node in ordered(roots):
        arguments = tuple(done[argument] for argument in node.arguments)
        done[node] = change(intern(node.operation, arguments, node.kind, node.axis, node.datum))
    return tuple(done[root] for root in roots)
