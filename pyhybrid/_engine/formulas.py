"""The functions that a message may be made of, each written over the nodes of an expression.

A formula has the signature of torch's function, and is registered under that function's spellings.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid._kernels import expression, operations
from pyhybrid._kernels.expression import Kind, Node, Value, apply, as_node, cast, equal, is_nan, real, where

Formula = Callable[..., Node]


class Spelling(NamedTuple):
    """What one of torch's functions stands for."""

    name: str
    #: The names of its parameters: those that may be positional, all, and those without a default.
    positional: tuple[str, ...]
    parameters: tuple[str, ...]
    required: tuple[str, ...]
    in_place: bool = False
    #: Whether it acts on an integer's bits, and so is the formula only for booleans.
    is_bitwise: bool = False

    @staticmethod
    def of(name: str) -> Spelling:
        """Describe a formula."""
        parameters = inspect.signature(FORMULAS[name]).parameters.values()
        positional = tuple(one.name for one in parameters if one.kind is not one.KEYWORD_ONLY)
        required = tuple(one.name for one in parameters if one.default is one.empty)
        return Spelling(name, positional, tuple(one.name for one in parameters), required)

    def takes(self, names: list[str]) -> bool:
        """Tell whether a call with these arguments fits the formula."""
        return all(name in self.parameters for name in names) and all(name in names for name in self.required)


#: By the name that a message's text has for them.
FORMULAS: dict[str, Formula] = {}
SPELLINGS: dict[Callable[..., object], Spelling] = {}
#: Those that reduce the last axis. They take a node and its axis.
OVER_AXIS: dict[str, Callable[[Node, int], Node]] = {}


def define(name: str, formula: Formula, *aliases: str) -> None:
    """Register a formula for torch's functions and methods of that name or an alias, in place or not."""
    FORMULAS[name] = formula
    described = Spelling.of(name)
    for spelled in (name, *aliases):
        is_bitwise = name.startswith("logical") and not spelled.startswith("logical")
        in_place = "__i" + spelled[2:] if spelled.startswith("__") else spelled + "_"
        # Dynamo passes some operators on as the functions of `operator`.
        for owner in (torch, Tensor, F, torch.special, operator):
            for attribute in (spelled, in_place):
                function = getattr(owner, attribute, None)
                if inspect.isroutine(function):
                    SPELLINGS.setdefault(
                        function, described._replace(in_place=attribute == in_place, is_bitwise=is_bitwise)
                    )


def formula[T: Formula](*aliases: str) -> Callable[[T], T]:
    """Define a formula under its own name."""

    def decorate(function: T) -> T:
        define(function.__name__.lstrip("_"), function, *aliases)
        return function

    return decorate


# Arithmetic


def _scaled(value: Node, alpha: Node | None) -> Node:
    return value if alpha is None else alpha * value


define("add", lambda input, other, *, alpha=None: input + _scaled(other, alpha), "__add__", "__radd__")
define("sub", lambda input, other, *, alpha=None: input - _scaled(other, alpha), "subtract", "__sub__")
define("rsub", lambda input, other: other - input, "__rsub__")
define("mul", lambda input, other: input * other, "multiply", "__mul__", "__rmul__")
define("div", lambda input, other: input / other, "divide", "true_divide", "__truediv__")
define("rdiv", lambda input, other: other / input, "__rtruediv__", "__rdiv__")
define("neg", lambda input: -input, "negative", "__neg__")
define("abs", lambda input: abs(input), "absolute", "__abs__")
define("sign", lambda input: operations.sign(input), "sgn")
define("square", lambda input: input * input)
define("reciprocal", lambda input: 1 / input)
define("rsqrt", lambda input: 1 / real("sqrt", input))
define("ceil", lambda input: input if input.kind < Kind.REAL else -real("floor", -input))
define("floor", lambda input: input if input.kind < Kind.REAL else real("floor", input))
define("addcmul", lambda input, tensor1, tensor2, *, value=None: input + _scaled(tensor1 * tensor2, value))
define("lerp", lambda input, end, weight: input + weight * (end - input))
define("exp2", lambda input: real("exp", input * math.log(2)))
define("log2", lambda input: real("log", input) / math.log(2))
define("log10", lambda input: real("log", input) / math.log(10))
define("rpow", lambda input, other: real("power", other, input), "__rpow__")
define("clone", lambda input: input, "positive", "__pos__")
define("detach", lambda input: apply("detach", input))
define("expand_as", lambda input, other: input)
define("zeros_like", lambda input: as_node(0))
define("ones_like", lambda input: as_node(1))
define("full_like", lambda input, fill_value: fill_value)
for _name in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf"):
    define(_name, functools.partial(lambda operation, input: real(operation, input), _name))
define("sigmoid", lambda input: real("sigmoid", input), "expit")

#: A power with one of these exponents is written out, so the exponent becomes part of the kernel.
SIMPLE_EXPONENTS = (0.5, -0.5, *range(-8, 9))


@formula("__pow__")
def _pow(input: Node, exponent: Value) -> Node:
    if isinstance(exponent, Node):
        return real("power", input, exponent)
    if exponent < 0:
        return 1 / _pow(input, -exponent)
    if exponent == 0.5:
        return real("sqrt", input)
    if exponent <= 1:
        return input if exponent else as_node(1)
    return _pow(input, exponent // 2) * _pow(input, exponent - exponent // 2)


@formula()
def _logaddexp(input: Node, other: Node) -> Node:
    larger = apply("detach", apply("maximum", input, other))
    shift = finite_or_zero(larger)
    return shift + real("log", real("exp", input - shift) + real("exp", other - shift))


# Comparisons and choices

define("lt", lambda input, other: input < other, "less", "__lt__")
define("le", lambda input, other: input <= other, "less_equal", "__le__")
define("gt", lambda input, other: input > other, "greater", "__gt__")
define("ge", lambda input, other: input >= other, "greater_equal", "__ge__")
define("eq", lambda input, other: equal(input, other), "__eq__")
define("ne", lambda input, other: ~equal(input, other), "not_equal", "__ne__")
define("isnan", lambda input: is_nan(input))
define("isinf", lambda input: equal(abs(input), math.inf))
define("isfinite", lambda input: abs(input) < math.inf)
define("logical_and", lambda input, other: input & other, "bitwise_and", "__and__", "__rand__")
define("logical_or", lambda input, other: input | other, "bitwise_or", "__or__", "__ror__")
define("logical_xor", lambda input, other: (input | other) & ~(input & other), "bitwise_xor", "__xor__", "__rxor__")
define("logical_not", lambda input: ~input, "bitwise_not", "__invert__")
define("maximum", lambda input, other: apply("maximum", input, other), "max")
define("minimum", lambda input, other: apply("minimum", input, other), "min")
define("masked_fill", lambda input, mask, value: where(mask, value, input))
define("keep_where", lambda input, condition, other: where(condition, input, other))
SPELLINGS[Tensor.where] = Spelling.of("keep_where")
define("where", lambda condition, input, other: where(condition, input, other))


@formula("clip")
def _clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    if min is not None:
        input = where((input < min) | is_nan(min), min, input)
    if max is not None:
        input = where((input > max) | is_nan(max), max, input)
    return input


define("clamp_min", lambda input, min: _clamp(input, min))
define("clamp_max", lambda input, max: _clamp(input, None, max))

# Activations


@formula()
def _relu(input: Node) -> Node:
    return where(input <= 0, 0, input)


@formula()
def _leaky_relu(input: Node, negative_slope: Value = 0.01) -> Node:
    return where(input > 0, input, input * negative_slope)


@formula()
def _hardtanh(input: Node, min_val: Value = -1, max_val: Value = 1) -> Node:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


@formula()
def _elu(input: Node, alpha: Value = 1) -> Node:
    return where(input > 0, input, alpha * real("expm1", input))


@formula()
def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = input + 0.044715 * input * input * input
        return input * real("sigmoid", math.sqrt(8 / math.pi) * cubic)
    return 0.5 * input * (1 + real("erf", input * math.sqrt(0.5)))


@formula()
def _softplus(input: Node, beta: Value | None = None, threshold: Value = 20) -> Node:
    scaled = input if beta is None else input * beta
    soft = real("log1p", real("exp", scaled))
    return where(scaled > threshold, input, soft if beta is None else soft / beta)


@formula()
def _logsigmoid(input: Node) -> Node:
    is_negative = input < 0
    return where(is_negative, input, 0) - real("log1p", real("exp", where(is_negative, input, -input)))


define("prelu", lambda input, weight: _leaky_relu(input, weight))
define("relu6", lambda input: _hardtanh(input, 0, 6))
define("threshold", lambda input, threshold, value: where(input <= threshold, value, input))
define("celu", lambda input, alpha=1: where(input > 0, input, alpha * real("expm1", input / alpha)))
define("selu", lambda input: 1.0507009873554805 * _elu(input, 1.6732632423543772))
define("silu", lambda input: input * real("sigmoid", input))
define("mish", lambda input: input * real("tanh", _softplus(input, None, 40)))
define("softsign", lambda input: input / (1 + abs(input)))
define("tanhshrink", lambda input: input - real("tanh", input))
define("hardsigmoid", lambda input: _hardtanh(input + 3, 0, 6) / 6)
define("hardswish", lambda input: input * _hardtanh(input + 3, 0, 6) / 6)
define("hardshrink", lambda input, lambd=0.5: where(abs(input) <= lambd, 0, input))
define("softshrink", lambda input, lambd=0.5: where(abs(input) <= lambd, 0, input - operations.sign(input) * lambd))

# Over the last axis


def _norm(x: Node, axis: int) -> Node:
    # Where the root has no derivative, torch gives a gradient of 0.
    squares = expression.total(x * x, axis)
    return where(equal(squares, 0), 0, real("sqrt", squares))


OVER_AXIS["sum"] = expression.total
OVER_AXIS["mean"] = lambda x, axis: expression.total(x, axis) / expression.size(axis)
OVER_AXIS["norm"] = _norm

# The library's own


def finite_or_zero(x: Node) -> Node:
    """Return what to subtract before an exponential, given the largest exponent."""
    return where(abs(x) < math.inf, x, 0)


def attains(x: Node, extremum: Node) -> Node:
    """Tell whether a term is one of those that a max or min came from."""
    return equal(x, extremum) | is_nan(x) if x.kind is Kind.REAL else equal(x, extremum)


def _softmax(x: Node, peak: Node, total: Node) -> Node:
    return where(equal(total, 0), 0, real("exp", x - finite_or_zero(peak)) / total)


def _log_softmax(x: Node, peak: Node, total: Node) -> Node:
    return x - finite_or_zero(peak) - real("log", where(equal(total, 0), 1, total))


FORMULAS["product"] = lambda *factors: functools.reduce(Node.__mul__, factors) if factors else as_node(1)
FORMULAS["rank_if_attained"] = lambda x, rank, extremum: where(attains(x, extremum), cast(rank, Kind.INTEGER), 0)
FORMULAS["shifted_exp"] = lambda x, peak: real("exp", x - finite_or_zero(peak))
FORMULAS["squared_error"] = lambda x, target: (x - target) * (x - target)
FORMULAS["absolute_error"] = lambda x, target: abs(x - target)
FORMULAS["softmax"] = _softmax
FORMULAS["log_softmax"] = _log_softmax
FORMULAS["softmax_gradient"] = lambda upstream, out, pooled: out * (upstream - pooled)
FORMULAS["log_softmax_gradient"] = lambda upstream, out, pooled: upstream - real("exp", out) * pooled
