"""Watches a user's function as it runs on one row for each term, and writes down what it does as a message.

This module decides what can be fused. `stand_ins` supplies the tensors that the function gets.
"""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid._engine.broadcast import common_shape
from pyhybrid._engine.formulas import SIMPLE_EXPONENTS, SPELLINGS, Spelling
from pyhybrid._engine.messages import Message, dtype_word
from pyhybrid._kernels.task import NUMBER, SHARED, Shape
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import tracing

T = TypeVar("T")
Function = Callable[..., object]
#: A longer function would take too long to compile.
MOST_STEPS = 200


class Call(NamedTuple):
    """A call of one of torch's functions."""

    function: Function
    arguments: Sequence[object]
    keywords: dict[str, object]

    def get(self, position: int, *names: str) -> object:
        """Return an argument, or None."""
        given = [self.keywords[name] for name in names if name in self.keywords]
        return [*self.arguments[position:], *given, None][0]


class Value(NamedTuple):
    """What is known of a tensor with one row for each term."""

    #: How the message's steps refer to it.
    word: str
    #: The shape of a row.
    shape: Shape
    #: That shape with 1 in the dims that no earlier sum has kept. Only those can be summed.
    kept: Shape
    dtype: torch.dtype


class Argument(NamedTuple):
    """One of the function's arguments: the rows of `values` in a role. Missing values are ones."""

    role: int
    values: Tensor | None
    #: Whether it is instead the number of each term's row.
    is_row_number: bool = False


class Refused(NamedTuple):
    """Why a call cannot be part of a message."""

    reason: str


def _named(*names: str) -> list[Function]:
    return [getattr(owner, name) for name in names for owner in (torch, Tensor, torch.linalg) if hasattr(owner, name)]


def _getters(*names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names]


#: What the functions that are not elementwise do.
_KINDS: dict[Function, str] = {
    function: kind
    for kind, functions in {
        "sum": _named("sum"),
        "mean": _named("mean"),
        "norm": _named("norm", "vector_norm"),
        "cast": _named("to", "float", "double", "half", "bfloat16", "bool", "long", "type_as"),
        "reshape": _named("view", "reshape"),
        "regroup": _named("unsqueeze", "squeeze", "flatten", "unflatten"),
        "index": _named("__getitem__") + [operator.getitem],
        "split": _named("chunk", "split"),
        "contiguous": _named("contiguous"),
        "dropout": list[Function]([F.dropout]),
        "size": _getters("shape") + _named("size", "numel", "__len__"),
        "query": _getters("dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_sparse", "is_nested")
        + _named(
            "dim", "ndimension", "is_floating_point", "is_complex", "new_zeros", "new_ones", "new_full", "new_tensor"
        ),
    }.items()
    for function in functions
    if callable(function)
}
_MEANINGS: tuple[Spelling | str | None, ...] = (*SPELLINGS.values(), *_KINDS.values(), None)
_PLACES = {function: place for place, function in enumerate((*SPELLINGS, *_KINDS))}


@private.constant_when_traced
def _place_of(function: Function) -> int:
    """Find a function's meaning. Dynamo's own look-up in a dict misses methods such as `__rsub__`."""
    return _PLACES.get(function, -1)


class Recording:
    """The steps so far. A subclass says which tensors are the terms' rows, and what calls on them return."""

    def __init__(self, rows: Sequence[Shape], device: torch.device) -> None:
        self.rows = rows
        self.device = device
        self.steps: list[str] = []
        self.operands: list[Tensor | float] = []
        self.roles: list[int] = []
        #: What stopped the recording.
        self.reason: str | None = None
        self._has_views = False
        self._follows_gradients = torch.is_grad_enabled()

    def value_of(self, thing: object) -> Value | None:
        """Return what is known of a tensor, if it has one row for each term."""
        raise NotImplementedError

    def count(self, is_asked: bool) -> int:
        """Return the number of terms. Unless a call asks for that or names it, another may do."""
        raise NotImplementedError

    def attempt(self, call: Call, count: int | None = None) -> object:
        """Return a result like that of the call, in dtype and shape of a row; given a `count`, from that many rows."""
        raise NotImplementedError

    def publish(self, call: Call, result: object, values: Sequence[Value]) -> object:
        """Return what the function gets from a call, given what `attempt` returned."""
        raise NotImplementedError

    def overwrite(self, call: Call, value: Value) -> object:
        """Note what a call wrote into its first argument, and return that."""
        raise NotImplementedError

    def obstacle(self) -> Refused | None:
        """Say why no call can be recorded at this point, if that is so."""
        raise NotImplementedError

    def stop(self, reason: str) -> None:
        """Give up fusing. From here on, the terms' rows are real."""
        self.reason = reason

    def listed(self, things: T) -> T:
        """Return arguments or results with the terms' real rows in them, after a stop."""
        return things

    def message(self, results: Sequence[Value]) -> Message:
        """Return the message with these results."""
        last = " ".join(["result", *[value.word for value in results]])
        return Message(";".join([*self.steps, last]), tuple(self.roles))

    def leaf(self, argument: Argument) -> Value:
        """Describe one of the function's arguments."""
        if argument.is_row_number:
            return self._step(["row", f"#{argument.role}"], (), (), torch.int64)
        if argument.values is None:
            return self._step(["product"], (), (), torch.get_default_dtype())
        shape = tuple(argument.values.shape[len(self.rows[argument.role]) :])
        return Value(self._operand(argument.values, argument.role), shape, (1,) * len(shape), argument.values.dtype)

    def handle(self, call: Call) -> object:
        """Record a call if it can be fused, and otherwise stop and run it."""
        if self.reason is None and self._touches([*call.arguments, *call.keywords.values()]):
            found = self.obstacle() or self._recorded(call)
            if not isinstance(found, Refused):
                return found[0]
            self.stop(f"{getattr(call.function, '__name__', 'a function')} {found.reason}")
        arguments, keywords = self.listed((call.arguments, call.keywords)) if self.reason else call[1:]
        return call.function(*arguments, **keywords)

    def _touches(self, things: Sequence[object]) -> bool:
        for thing in things:
            if self._touches(thing) if isinstance(thing, list | tuple) else self.value_of(thing) is not None:
                return True
        return False

    def _operand(self, values: Tensor | float, role: int) -> str:
        self.operands.append(values)
        self.roles.append(role)
        return f"a{len(self.operands) - 1}"

    def _step(self, words: list[str], shape: Shape, kept: Shape, dtype: torch.dtype) -> Value:
        self.steps.append(" ".join([*words, dtype_word(dtype)]))
        if self._follows_gradients and not torch.is_grad_enabled():
            self.steps.append(f"detach {len(self.steps) - 1}")
        return Value(str(len(self.steps) - 1), shape, kept, dtype)

    def _recorded(self, call: Call) -> list[object] | Refused:
        meaning, first = _MEANINGS[_place_of(call.function)], self.value_of(call.get(0, "input"))
        if len(self.steps) > MOST_STEPS:
            return Refused(f"comes after {MOST_STEPS} other operations")
        if isinstance(meaning, Spelling):
            return self._elementwise(call, meaning)
        if meaning is None or first is None:
            return Refused("is not an operation that can be fused")
        if meaning == "cast":
            return self._cast(call, first)
        if self._touches([*call.arguments[1:], *[x for key, x in call.keywords.items() if key != "input"]]):
            return Refused("is not fused with these arguments")
        if meaning in ("size", "query"):
            return [self.attempt(call, self.count(True) if meaning == "size" else None)]
        if meaning == "dropout" and call.get(1, "p") and call.get(2, "training"):
            return Refused("draws a random number for each term")
        if meaning in ("contiguous", "dropout"):
            return [call.get(0, "input")]
        if meaning in ("reshape", "regroup", "index"):
            return self._rearranged(call, first, meaning)
        return self._split(call, first) if meaning == "split" else self._over_axis(call, first, meaning)

    def _elementwise(self, call: Call, spelling: Spelling) -> list[object] | Refused:
        keywords = {key: thing for key, thing in call.keywords.items() if thing is not None and key != "inplace"}
        named = [*spelling.positional[: len(call.arguments)], *keywords]
        if len(call.arguments) > len(spelling.positional) or not spelling.takes(named):
            return Refused("is not fused with these arguments")
        given = [*call.arguments, *keywords.values()]
        terms = [value for value in map(self.value_of, given) if value is not None]
        ndim = max([len(value.shape) for value in terms], default=0)
        in_place = spelling.in_place or bool(call.keywords.get("inplace"))
        target = self.value_of(call.get(0, "input"))
        if in_place and (target is None or self._has_views or len(target.shape) < ndim):
            return Refused("writes to a tensor that others may see")
        refusal = _refusal(spelling, given, [thing for thing in given if self.value_of(thing) is None], ndim)
        if refusal is not None:
            return refusal

        # Rows broadcast with each other, never with the axis of terms.
        arguments = [self._with_dims(thing, ndim) for thing in call.arguments]
        call = Call(call.function, arguments, {key: self._with_dims(x, ndim) for key, x in call.keywords.items()})
        result = self.attempt(call)
        assert isinstance(result, Tensor)
        words = [spelling.name]
        for name, thing in zip(named, given, strict=True):
            is_simple = name == "exponent" and _is_simple_exponent(thing)
            words.append(f"{name}=" + (f"#{thing!r}" if is_simple else self._word(thing, ndim)))
        kept = common_shape((1,) * ndim, *[value.kept for value in terms])
        value = self._step(words, tuple(result.shape[1:]), kept, result.dtype)
        self._has_views = self._has_views or spelling.name == "detach"
        return [self.overwrite(call, value) if in_place else self.publish(call, result, [value])]

    def _with_dims(self, thing: object, ndim: int) -> object:
        value = self.value_of(thing)
        if value is None or len(value.shape) == ndim:
            return thing
        return self.handle(Call(Tensor.__getitem__, (thing, (slice(None),) + (None,) * (ndim - len(value.shape))), {}))

    def _word(self, thing: object, ndim: int) -> str:
        """Return how a step refers to an argument. Numbers and captured tensors become operands."""
        value = self.value_of(thing)
        if value is not None:
            return value.word
        if thing is None or isinstance(thing, str):
            return f"#{thing!r}"
        if isinstance(thing, Tensor):
            captured = thing[0] if thing.ndim > ndim else thing
            # The function may go on to write to a buffer.
            return self._operand(captured.to(self.device, copy=not captured.requires_grad), SHARED)
        number: float = thing  # type: ignore[assignment]
        is_float = not isinstance(thing, numbers.Integral | torch.SymInt)
        if not tracing():
            return self._operand(float(number) if is_float else int(number), NUMBER)
        # As a tensor, a number may change without a new graph.
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        return self._operand(
            torch.ones((), dtype=dtype if is_float else torch.int64, device=self.device) * number, SHARED
        )

    def _cast(self, call: Call, value: Value) -> list[object] | Refused:
        result = self.attempt(call)
        assert isinstance(result, Tensor)
        widens = result.dtype.is_floating_point or (result.dtype is torch.int64 and not value.dtype.is_floating_point)
        if result.device != self.device or not (widens or result.dtype in (torch.bool, value.dtype)):
            return Refused("changes the device, or rounds to integers")
        if result.dtype is value.dtype and not call.keywords.get("copy"):
            return [call.arguments[0]]
        return [self.publish(call, result, [self._step(["clone", value.word], value.shape, value.kept, result.dtype)])]

    def _over_axis(self, call: Call, value: Value, name: str) -> list[object] | Refused:
        dim = call.get(2 if name == "norm" else 1, "dim", "axis")
        dims = list(dim) if isinstance(dim, list | tuple) else [dim]
        if not value.shape or dims not in ([-1], [len(value.shape)]):
            return Refused("is fused only over the last axis of a row")
        if value.kept[-1] != 1:
            return Refused("runs over an axis that an earlier sum has kept")
        if name == "norm" and call.get(1, "p", "ord") not in (None, 2, "fro"):
            return Refused("is fused only as the Euclidean norm")
        if call.keywords.get("out") is not None or call.keywords.get("dtype") is not None:
            return Refused("is not fused with these arguments")
        result = self.attempt(call)
        assert isinstance(result, Tensor)
        shape = (*value.shape[:-1], 1)
        value = self._step([name, value.word], shape, shape, result.dtype)
        return [self.publish(call, result, [self._viewed(value, tuple(result.shape[1:]))])]

    def _viewed(self, value: Value, shape: Shape) -> Value:
        """Add or drop dims of size 1."""
        if len(shape) == len(value.shape) and shape == value.shape:
            return value
        remaining = [kept for kept, size in zip(value.kept, value.shape, strict=True) if size != 1]
        kept = tuple([1 if size == 1 else remaining.pop(0) for size in shape])
        letters = "".join(["." if size == 1 else "x" for size in shape])
        return self._step(["view", value.word, f"#{letters!r}"], shape, kept, value.dtype)

    def _rearranged(self, call: Call, value: Value, meaning: str) -> list[object] | Refused:
        index = _row_index(call.arguments[1], len(value.shape)) if meaning == "index" else ()
        if index is None:
            return Refused("picks among the terms")
        count = self.count(meaning == "reshape")
        result = self.attempt(call, count)
        assert isinstance(result, Tensor)
        if not result.ndim or result.dtype is not value.dtype or not private.is_surely(result.shape[0] == count):
            return Refused("changes the axis of terms")
        shape = tuple(result.shape[1:])
        is_whole = all(item is None or item is ... or item == slice(None) for item in index)
        if is_whole and [size for size in shape if size != 1] == [size for size in value.shape if size != 1]:
            self._has_views = True
            return [self.publish(call, result, [self._viewed(value, shape)])]
        if not value.word.startswith("a"):
            return Refused("is fused only on the function's own arguments, unless it adds or drops dims of size 1")
        return [self.publish(call, result, [self._part(value, index, shape)])]

    def _split(self, call: Call, value: Value) -> list[object] | Refused:
        dim = call.get(2, "dim")
        if not isinstance(dim, int) or dim % (1 + len(value.shape)) == 0 or not value.word.startswith("a"):
            return Refused("is fused only along the rows of the function's own arguments")
        dim, start, parts = dim % (1 + len(value.shape)), 0, []
        results = self.attempt(call)
        assert isinstance(results, tuple | list)
        for result in results:
            stop = start + result.shape[dim]
            parts.append(self._part(value, (slice(None),) * (dim - 1) + (slice(start, stop),), tuple(result.shape[1:])))
            start = stop
        return [self.publish(call, results, parts)]

    def _part(self, value: Value, index: tuple[object, ...], shape: Shape) -> Value:
        """Index and reshape the rows of an operand, before the terms read them."""
        values, role = self.operands[int(value.word[1:])], self.roles[int(value.word[1:])]
        assert isinstance(values, Tensor)
        self._has_views = True
        part = values[(slice(None),) * len(self.rows[role]) + index]  # type: ignore[index]
        return self.leaf(Argument(role, part.reshape(self.rows[role] + shape)))


_NUMBERS = (numbers.Real, torch.SymInt, torch.SymFloat)


def _is_simple_exponent(thing: object) -> bool:
    return type(thing) in (int, float) and thing in SIMPLE_EXPONENTS


def _is_floating(thing: object) -> bool:
    return thing.dtype.is_floating_point if isinstance(thing, Tensor) else isinstance(thing, float | torch.SymFloat)


def _refusal(spelling: Spelling, given: list[object], captured: list[object], ndim: int) -> Refused | None:
    """Check an elementwise call's arguments, of which the terms' rows have `ndim` dims."""
    for thing in captured:
        if not isinstance(thing, Tensor):
            if not (thing is None or isinstance(thing, (str, *_NUMBERS))):
                return Refused(f"got a {type(thing).__name__}")
        elif thing.is_complex() or thing.layout is not torch.strided:
            return Refused("got a complex or sparse tensor")
        elif thing.ndim > ndim + 1 or (thing.ndim > ndim and not private.is_surely(thing.shape[0] == 1)):
            return Refused("got a tensor that has the axis of terms, and is none of the function's arguments")
    name, tensors = spelling.name, [thing for thing in given if isinstance(thing, Tensor)]
    if name in ("maximum", "minimum") and len(tensors) < 2:
        return Refused("is fused only between two tensors")
    if spelling.is_bitwise and any(thing.dtype is not torch.bool for thing in tensors):
        return Refused("is fused only on booleans")
    if name == "prelu" and (ndim > 1 and tensors[-1].numel() > 1 or not ndim):  # noqa: RUF021
        return Refused("is fused only with its weights along the last axis")
    if name in ("pow", "rpow") and not any(map(_is_floating, given)):
        return None if name == "pow" and _is_simple_exponent(given[1]) else Refused("is not fused on integers")
    if name in ("masked_fill", "full_like", "hardtanh", "threshold") and not _is_floating(given[0]):
        return Refused("rounds to integers") if any(map(_is_floating, given)) else None
    return None


def _row_index(key: object, ndim: int) -> tuple[object, ...] | None:
    """Return the index for one row of `ndim` dims, unless a key picks among the terms or holds tensors."""
    items = key if isinstance(key, tuple) else (key,)
    if not items or not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        return None
    if items[0] is ...:
        return items if len([item for item in items[1:] if item is not None]) <= ndim else None
    return items[1:] if items[0] == slice(None) else None
