"""The table of elementwise operations: each one's form in torch, LLVM and Triton, and its derivative.

Leaves, `sum` and `cast` depend on where a kernel keeps its values, so each back end writes those itself.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels.expression import Node, Value, equal, is_nan, ordered, real, rewritten, where


class Operation(NamedTuple):
    """A form of None means that the back end computes `composition` instead."""

    torch: Callable[..., Tensor] | None
    #: A method of `numba.simd.Lanes`, or a function of `numba.elementary`.
    llvm: str | None
    #: Source text, with a field for each argument.
    triton: str | None
    #: From the gradient of the result, the result and the arguments, to the gradient of each argument.
    derivative: Callable[..., tuple[Node, ...]] | None = None
    composition: Callable[..., Node] | None = None


def sign(x: Node) -> Node:
    """Return -1, 0 or 1."""
    return (x > 0) - (x < 0)


def _shares(gradient: Node, first_loses: Node, second_loses: Node, tie: Node) -> tuple[Node, Node]:
    """Give the gradient of an extremum of two to the winner, or half to each."""
    share = where(tie, gradient * 0.5, gradient)
    return where(first_loses, 0, share), where(second_loses, 0, share)


def _expm1(x: Node) -> Node:
    # Dividing by the logarithm cancels the rounding of the exponential.
    power = real("exp", x)
    near_zero = where(equal(power, 1), x, (power - 1) * x / real("log", power))
    return where(abs(x) < 1, near_zero, power - 1)


def _log1p(x: Node) -> Node:
    rounded = 1 + x
    return where(equal(rounded, 1) | equal(x, math.inf), x, real("log", rounded) * (x / (rounded - 1)))


def _tanh(x: Node) -> Node:
    growth = _expm1(2 * where(x > 20, 20, x))
    return growth / (growth + 2)


def _power(x: Node, y: Node) -> Node:
    magnitude = real("exp", y * real("log", abs(x)))
    magnitude = where(equal(y, 0) | equal(abs(x), 1), 1, magnitude)
    half = y * 0.5
    if_negative = where(equal(real("floor", half), half), magnitude, -magnitude)
    is_whole = equal(real("floor", y), y)
    return where(x < 0, where(is_whole, if_negative, where(x > -math.inf, math.nan, magnitude)), magnitude)


def _power_derivative(gradient: Node, out: Node, x: Node, y: Node) -> tuple[Node, Node]:
    by_base = where(equal(y, 0), 0, gradient * y * real("power", x, y - 1))
    return by_base, where(equal(x, 0) & (y >= 0), 0, gradient * out * real("log", x))


def _extremum(x: Node, y: Node, first_wins: Node) -> Node:
    return where(first_wins | is_nan(x), x, y)


def _bell(x: Node) -> Value:
    return 2 / math.sqrt(math.pi) * real("exp", -(x * x))


# A max finds its terms again by comparing them with the result, so a form must give the same bits wherever in a
# tensor a value stands. torch's sigmoid and pow don't.
OPERATIONS = {
    "add": Operation(operator.add, "__add__", "{} + {}", lambda g, out, x, y: (g, g)),
    "subtract": Operation(operator.sub, "__sub__", "{} - {}", lambda g, out, x, y: (g, -g)),
    "multiply": Operation(operator.mul, "__mul__", "{} * {}", lambda g, out, x, y: (g * y, g * x)),
    "divide": Operation(operator.truediv, "__truediv__", "{} / {}", lambda g, out, x, y: (g / y, -(g / y) * out)),
    "negate": Operation(operator.neg, "__neg__", "-{}", lambda g, out, x: (-g,)),
    "absolute": Operation(torch.abs, "__abs__", "tl.abs({})", lambda g, out, x: (g * sign(x),)),
    "maximum": Operation(
        torch.maximum,
        None,
        None,
        lambda g, out, x, y: _shares(g, x < y, y < x, equal(x, y)),
        lambda x, y: _extremum(x, y, x > y),
    ),
    "minimum": Operation(
        torch.minimum,
        None,
        None,
        lambda g, out, x, y: _shares(g, x > y, y > x, equal(x, y)),
        lambda x, y: _extremum(x, y, x < y),
    ),
    # `_engine.derivatives` sends a gradient down the chosen branch alone.
    "where": Operation(torch.where, "select", "tl.where({}, {}, {})"),
    "detach": Operation(None, None, None, None, lambda x: x),
    "less": Operation(operator.lt, "__lt__", "{} < {}"),
    "at_most": Operation(operator.le, "__le__", "{} <= {}"),
    "equal": Operation(operator.eq, "equals", "{} == {}"),
    "and": Operation(operator.and_, "__and__", "{} & {}"),
    "or": Operation(operator.or_, "__or__", "{} | {}"),
    "not": Operation(operator.invert, "__invert__", "{} == 0"),
    "floor": Operation(torch.floor, "floor", "tl.floor({})"),
    "sqrt": Operation(torch.sqrt, "sqrt", "tl.sqrt({})", lambda g, out, x: (g / (2 * out),)),
    "exp": Operation(torch.exp, "exp", "tl.exp({})", lambda g, out, x: (g * out,)),
    "expm1": Operation(torch.expm1, "expm1", None, lambda g, out, x: (g * (out + 1),), _expm1),
    "log": Operation(torch.log, "log", "tl.log({})", lambda g, out, x: (g / x,)),
    "log1p": Operation(torch.log1p, None, None, lambda g, out, x: (g / (1 + x),), _log1p),
    "sin": Operation(torch.sin, "sin", "tl.sin({})", lambda g, out, x: (g * real("cos", x),)),
    "cos": Operation(torch.cos, "cos", "tl.cos({})", lambda g, out, x: (-(g * real("sin", x)),)),
    "tanh": Operation(torch.tanh, "tanh", None, lambda g, out, x: (g * (1 - out * out),), _tanh),
    "erf": Operation(torch.erf, "erf", "tl.erf({})", lambda g, out, x: (g * _bell(x),)),
    "sigmoid": Operation(
        None, None, None, lambda g, out, x: (g * (out * (1 - out)),), lambda x: 1 / (1 + real("exp", -x))
    ),
    "power": Operation(None, None, None, _power_derivative, _power),
}


def spelled_out(roots: Iterable[Node], form: Literal["torch", "llvm", "triton"]) -> tuple[Node, ...]:
    """Replace the operations that lack a form by their compositions."""

    def composed(node: Node) -> Node:
        operation = OPERATIONS.get(node.operation)
        if operation is None or operation.composition is None or getattr(operation, form) is not None:
            return node
        return operation.composition(*node.arguments)

    return rewritten(roots, composed)


class Scope[V]:
    """Computes each node once, for some part of a kernel's terms, heads and channels. Back ends subclass it."""

    def __init__(self) -> None:
        self.values: dict[Node, V] = {}

    def value(self, root: Node) -> V:
        """Return a node's value."""
        for node in ordered([root], lambda node: node in self.values or self.is_given(node)):
            if node in self.values:
                continue
            if self.is_given(node):
                self.values[node] = self.given(node)
            else:
                self.values[node] = self.computed(node, [self.values[argument] for argument in node.arguments])
        return self.values[root]

    def is_given(self, node: Node) -> bool:
        """Tell whether a node's value comes from outside the scope, as those of leaves do."""
        return not node.arguments

    def given(self, node: Node) -> V:
        """Return such a value."""
        raise NotImplementedError

    def computed(self, node: Node, arguments: list[V]) -> V:
        """Apply a node's operation."""
        raise NotImplementedError
