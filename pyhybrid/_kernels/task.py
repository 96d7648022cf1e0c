"""What a back end is told to compute. A `Walk` tells it over which terms."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels import expression
from pyhybrid._kernels.expression import NARROW, Kind, Node

Shape = tuple[int, ...]

#: The role of a product's result. Its operands have the roles from 1 on.
OUT = 0
#: The role of a tensor with one row, which every term reads, and that of a Python number.
SHARED = -1
NUMBER = -2

#: One for each of a task's legs. Those that it does not read may be None.
Operands = Sequence[Tensor | float | None]


class Leg(NamedTuple):
    """How a task sees a tensor: as rows of a role, each `[heads, channels]`."""

    role: int
    dtype: torch.dtype
    #: The shape of a row.
    shape: Shape = ()
    #: Whether a row has values for each head. If not, an operand serves all heads, and a result sums over them.
    per_head: bool = False
    axis: int = NARROW
    #: In a product of vectors, a row is `[channels, components]`, or if `planar`, `[components, channels]`.
    components: int = 1
    planar: bool = False


class Coefficients(NamedTuple):
    """A product of vectors: an entry adds its value times a component of each operand to one of the result."""

    #: For each entry, the result's component and then each operand's. Sorted and distinct.
    components: tuple[tuple[int, ...], ...]
    values: tuple[float, ...]

    def magnitudes(self) -> list[float]:
        """Return the distinct sizes of the values, but 1. A kernel takes them as arguments."""
        return list(dict.fromkeys(abs(value) for value in self.values if abs(value) != 1))

    def outline(self) -> tuple[Entry, ...]:
        """Return what a kernel is compiled for, so that tables that differ only in their magnitudes share one."""
        numbers = {magnitude: number for number, magnitude in enumerate(self.magnitudes())}
        entries = zip(self.components, self.values, strict=True)
        return tuple(Entry(components, value < 0, numbers.get(abs(value))) for components, value in entries)


class Entry(NamedTuple):
    """A coefficient, as a kernel knows it."""

    components: tuple[int, ...]
    is_negative: bool
    #: Its number among the magnitudes, or None for 1.
    magnitude: int | None


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Reduce, over each row's terms, a message of the operands' rows. It holds nothing of a plan's size.

    The results have one role, and either all or none of them are per head. In a sum, `SHARED` ones may follow.
    """

    #: `"sum"`, `"max"`, `"min"` or `"mul"`. Only a sum may run over heads, or take `Coefficients`.
    reduction: str
    #: One expression for each result, or the coefficients of the only one.
    message: tuple[Node, ...] | Coefficients
    operands: tuple[Leg, ...]
    results: tuple[Leg, ...]
    #: The dtype in which reals are computed.
    dtype: torch.dtype = torch.float32
    heads: int = 1
    #: The size of each axis.
    channels: tuple[int, ...] = (1,)
    #: What follows from the task alone: its derivatives, and its compiled kernels.
    derived: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    MEASURED: ClassVar[tuple[str, ...]] = ()

    @functools.cached_property
    def role(self) -> int:
        """The role whose rows are written."""
        return self.results[0].role

    @property
    def roots(self) -> tuple[Node, ...]:
        """The expressions, of which a product of vectors has none."""
        return () if isinstance(self.message, Coefficients) else self.message

    @functools.cached_property
    def reads(self) -> tuple[int, ...]:
        """The numbers of the operands that the message depends on."""
        if isinstance(self.message, Coefficients):
            return tuple(range(len(self.operands)))
        return tuple(sorted({int(node.datum) for node in expression.ordered(self.roots) if node.operation == "read"}))

    @functools.cached_property
    def tensors_read(self) -> tuple[tuple[int, Leg, int], ...]:
        """The number, leg and width of those of them that are tensors."""
        legs = [(number, self.operands[number]) for number in self.reads]
        return tuple([(number, leg, self.width(leg)) for number, leg in legs if leg.role != NUMBER])

    @functools.cached_property
    def roles(self) -> tuple[int, ...]:
        """The roles, other than its own, whose rows it must know for each term."""
        return tuple(sorted(self._roles_named - {self.role, SHARED, NUMBER}))

    @property
    def reads_own_rows(self) -> bool:
        """Whether the message depends on the row that is written."""
        return self.role in self._roles_named

    @property
    def _roles_named(self) -> set[int]:
        named = {int(node.datum) for node in expression.ordered(self.roots) if node.operation == "row"}
        return named | {self.operands[number].role for number in self.reads}

    @functools.cached_property
    def factors(self) -> tuple[int, ...] | None:
        """The operands, if the task is a plain sum of their product, perhaps over the channels too."""
        if self.reduction != "sum" or len(self.roots) != 1 or self.roots[0].axis != self.results[0].axis:
            return None
        (node,) = self.roots
        if node.operation == "sum":
            (node,) = node.arguments
        leaves = node.arguments if node.operation == "multiply" else (node,)
        if any(leaf.operation != "read" or self.operands[int(leaf.datum)].role in (SHARED, NUMBER) for leaf in leaves):
            return None
        return tuple(int(leaf.datum) for leaf in leaves)

    @functools.cached_property
    def is_scalar(self) -> bool:
        """Whether it is of expressions over rows of one real value."""
        return bool(self.roots) and self.heads == max(self.channels) == 1 and not self.dtype.is_complex

    @functools.cached_property
    def has_riders(self) -> bool:
        """Whether `SHARED` results follow those of another role."""
        return self.results[-1].role != self.role

    def width(self, leg: Leg) -> int:
        """Return the number of values in a row."""
        return (self.heads if leg.per_head else 1) * self.channels[leg.axis] * leg.components

    def dtype_of(self, kind: Kind) -> torch.dtype:
        """Return the dtype in which values of a kind are computed."""
        if kind is Kind.REAL:
            return self.dtype
        return torch.int64 if kind is Kind.INTEGER else torch.bool

    def accumulator(self, result: int) -> torch.dtype:
        """Return the dtype in which a result is reduced."""
        return self.dtype_of(self.roots[result].kind) if self.roots else self.dtype

    def reading(self, *legs: Leg) -> tuple[Task, list[Node]]:
        """Return the task with further operands, and the nodes that read them."""
        nodes = [read(len(self.operands) + number, leg) for number, leg in enumerate(legs)]
        return dataclasses.replace(self, operands=self.operands + legs), nodes

    def writing(self, reduction: str, *results: tuple[Node, Leg]) -> Task:
        """Return a task with the same operands, and other expressions."""
        roots = tuple(expression.cast(root, max(root.kind, Kind.INTEGER)) for root, _ in results)
        return dataclasses.replace(self, reduction=reduction, message=roots, results=tuple(leg for _, leg in results))


def per_task[T](function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of a task and hashable arguments on that task."""

    @functools.wraps(function)
    def call(task: Task, *arguments: Hashable) -> T:
        key = (function, *arguments)
        if key not in task.derived:
            task.derived[key] = function(task, *arguments)
        return task.derived[key]

    return call


def read(number: int, leg: Leg) -> Node:
    """Return the node that reads an operand."""
    return expression.read(number, kind_of(leg.dtype), leg.axis)


def kind_of(dtype: torch.dtype) -> Kind:
    """Return the kind of a dtype's values."""
    if dtype is torch.bool:
        return Kind.FLAG
    return Kind.REAL if dtype.is_floating_point or dtype.is_complex else Kind.INTEGER


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are multiplied and reduced."""
    if dtype.is_floating_point:
        return torch.float64 if dtype is torch.float64 else torch.float32
    if dtype.is_complex:
        return torch.complex128 if dtype is torch.complex128 else torch.complex64
    return torch.int64


def neutral(reduction: str, dtype: torch.dtype) -> float:
    """Return the value that a reduction in an accumulator's dtype starts from."""
    if reduction == "max":
        return -(2**63) if dtype is torch.int64 else -math.inf
    if reduction == "min":
        return 2**63 - 1 if dtype is torch.int64 else math.inf
    return 1 if reduction == "mul" else 0


@functools.cache
def counting(role: int) -> Task:
    """Return the task that counts the terms of each row."""
    return Task("sum", (expression.as_node(1),), (), (Leg(role, torch.int64),))
