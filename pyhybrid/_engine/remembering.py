"""Caches what follows from structures on those structures."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from pyhybrid._planning import journal
from pyhybrid._planning.structures import AnyStructure, Full, Structure
from pyhybrid._runtime.cache import Cache
from pyhybrid._runtime.modes import outside_modes, tracing, untraced

T = TypeVar("T")

_GENERATIONS = 8
#: The plans of small plain tensors, which have no structure to die with.
_PLAIN = Cache()


def derived(function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, computed once for the structures among them. A tracer sees the function itself.

    The result travels with the structures, and a loader's workers learn to compute it. So the function must be a
    module's own, and the other arguments hashable. Pass a shape that follows from the structures as a `torch.Size`.
    """
    return function(*arguments) if tracing() else derived_for_real(function, *arguments)


def derived_for_real(function: Callable[..., T], *arguments: Any, known: T | None = None) -> T:
    """Like `derived`, also while tracing. `known` is the result, if the caller happens to have it."""
    if torch.compiler.is_dynamo_compiling():
        return untraced(functools.partial(derived_for_real, known=known), function, *arguments)

    def build(key: Hashable, structures: list[Structure]) -> T:
        if not structures:
            return function(*arguments)
        value = known or structures[0].unpacked(key, structures[1:], lambda: function(*arguments))
        for partner in structures[1:]:
            partner.is_partner = partner.is_partner or partner is not structures[0]
        return journal.note(value, derived_for_real, function, *arguments)

    return _cached(function, arguments, build)


def cached_on(key: Hashable, structures: Sequence[AnyStructure | None], build: Callable[[], T]) -> T:
    """Return `build()`, computed once for these structures. It stays behind when they move, so it must be cheap."""
    return build() if tracing() else _cached(None, (key, *structures), lambda *_: build())


def _cached(name: Hashable, arguments: Sequence[Any], build: Callable[[Hashable, list[Structure]], T]) -> T:
    """Cache on the first structure that is an object. All else counts by value."""
    objects: list[Structure] = []
    parts: list[Hashable] = [name]
    for argument in arguments:
        if isinstance(argument, Structure):
            objects.append(argument)
            parts.append(True)
        else:
            parts.append(argument)
    key = tuple(parts)
    if objects:
        cache, partners = objects[0].cache, objects[1:]
        entry = cache.find(key, partners)
        if entry is not None:
            return entry.value
        return cache.get(key, lambda: build(key, objects), *partners, keep=lambda value: _is_young(value, objects))
    small = math.prod([math.prod(one.shape) for one in arguments if isinstance(one, Full)]) <= 4096
    return _PLAIN.get(key, lambda: build(key, objects)) if small else outside_modes(build, key, objects)


def _is_young(value: Any, parents: Sequence[Structure]) -> bool:
    """Tell whether to cache the structures in `value`. A loop such as `X = X @ A` must not keep all its steps alive."""
    generation = 1 + max([parent.generation for parent in parents])
    young = True
    for part in value if isinstance(value, tuple) else (value,):
        if isinstance(part, Structure):
            young = generation <= _GENERATIONS
            part.generation = generation if young else 0
    return young


def built(build: Callable[[], T]) -> T:
    """Return `build()`, whose structures may be used outside the current mode or transform."""
    return build() if tracing() else outside_modes(build)
