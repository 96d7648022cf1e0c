"""Calls of torch's functions inside a user's message: what each means, and which arguments keep it from being fused."""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid._engine.formulas import SIMPLE_EXPONENTS, SPELLINGS, Spelling
from pyhybrid._runtime import private

Function = Callable[..., object]


class Call(NamedTuple):
    """A call of one of torch's functions."""

    function: Function
    arguments: Sequence[object]
    keywords: dict[str, object]

    def get(self, position: int, *names: str) -> object:
        """Return an argument, or None."""
        given = [self.keywords[name] for name in names if name in self.keywords]
        return [*self.arguments[position:], *given, None][0]

    @property
    def given(self) -> list[object]:
        """All arguments."""
        return [*self.arguments, *self.keywords.values()]

    @property
    def meaning(self) -> Spelling | str | None:
        """An elementwise function's spelling, what another one does, or None if it is never fused."""
        return _MEANINGS[_place_of(self.function)]

    @property
    def is_in_place(self) -> bool:
        """Whether it writes to its first argument."""
        meaning = self.meaning
        return (isinstance(meaning, Spelling) and meaning.in_place) or bool(self.keywords.get("inplace"))

    def mapped(self, change: Callable[[object], object]) -> Call:
        """Return the call with each argument changed."""
        keywords = {key: change(thing) for key, thing in self.keywords.items()}
        return Call(self.function, [change(thing) for thing in self.arguments], keywords)

    def run(self) -> object:
        """Make the call."""
        return self.function(*self.arguments, **self.keywords)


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


_NUMBERS = (numbers.Real, torch.SymInt, torch.SymFloat)


def simple_exponent(thing: object) -> float | None:
    """Return an exponent as a constant, if it is one of those whose power is written out."""
    found = [exponent for exponent in SIMPLE_EXPONENTS if type(thing) in (int, float) and thing == exponent]
    return found[0] if found else None


def _is_floating(thing: object) -> bool:
    return thing.dtype.is_floating_point if isinstance(thing, Tensor) else isinstance(thing, float | torch.SymFloat)


def refusal_of(spelling: Spelling, given: list[object], captured: list[object], ndim: int) -> Refused | None:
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
        return None if name == "pow" and simple_exponent(given[1]) is not None else Refused("is not fused on integers")
    if name in ("masked_fill", "full_like", "hardtanh", "threshold") and not _is_floating(given[0]):
        return Refused("rounds to integers") if any(map(_is_floating, given)) else None
    return None


def row_index(key: object, ndim: int) -> tuple[object, ...] | None:
    """Return the index for one row of `ndim` dims, unless a key picks among the terms or holds tensors."""
    items = key if isinstance(key, tuple) else (key,)
    if not items or not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        return None
    if items[0] is ...:
        return items if len([item for item in items[1:] if item is not None]) <= ndim else None
    return items[1:] if items[0] == slice(None) else None
