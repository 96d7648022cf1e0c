"""Caches what follows from structures on those structures."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from pyhybrid._planning import journal
from pyhybrid._planning.structures import AnyStructure, Full, Structure
from pyhybrid._runtime.cache import Cache
from pyhybrid._runtime.modes import outside_modes, tracing, untraced

_GENERATIONS = 8
#: The plans of small plain tensors, which have no structure to die with.
_PLAIN = Cache()


def derived[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, computed once for the structures among them. A tracer sees the function itself.

    The result travels with the structures, and a loader's workers learn to compute it. So the function must be a
    module's own, and the other arguments hashable. Pass a shape that follows from the structures as a `torch.Size`.
    """
    return function(*arguments) if tracing() else derived_for_real(function, *arguments)


def derived_for_real[T](function: Callable[..., T], *arguments: Any, known: T | None = None) -> T:
    """Like `derived`, also while tracing. `known` is the result, if the caller happens to have it."""
    if torch.compiler.is_dynamo_compiling():
        return untraced(functools.partial(derived_for_real, known=known), function, *arguments)
    key, structures = _split(function, arguments)
    if not structures:
        return _of_plain(key, functools.partial(function, *arguments), arguments)
    owner, *partners = structures
    entry = owner.cache.find(key, partners)
    if entry is not None:
        return entry.value
    value = known or outside_modes(owner.unpacked, key, partners, functools.partial(function, *arguments))
    for partner in partners:
        partner.is_partner = partner.is_partner or partner is not owner
    return _kept(key, structures, journal.note(value, derived_for_real, function, *arguments))


def cached_on[T](key: Hashable, structures: Sequence[AnyStructure | None], build: Callable[[], T]) -> T:
    """Return `build()`, computed once for these structures. It stays behind when they move, so it must be cheap."""
    if tracing():
        return build()
    key, objects = _split(key, structures)
    if not objects:
        return _of_plain(key, build, structures)
    entry = objects[0].cache.find(key, objects[1:])
    return _kept(key, objects, outside_modes(build)) if entry is None else entry.value


def _split(name: Hashable, arguments: Sequence[Any]) -> tuple[Hashable, list[Structure]]:
    """Return a key of all that counts by value, and the structures, which count by identity."""
    structures: list[Structure] = []
    parts: list[Hashable] = [name]
    for argument in arguments:
        if isinstance(argument, Structure):
            structures.append(argument)
            parts.append(True)
        else:
            parts.append(argument)
    return tuple(parts), structures


def _of_plain[T](key: Hashable, build: Callable[[], T], arguments: Sequence[Any]) -> T:
    is_small = math.prod([math.prod(one.shape) for one in arguments if isinstance(one, Full)]) <= 4096
    return _PLAIN.get(key, build) if is_small else outside_modes(build)


def _kept[T](key: Hashable, structures: list[Structure], value: T) -> T:
    """Cache a new value on the first of the structures that it follows from."""
    return structures[0].cache.add(key, structures[1:], value) if _is_young(value, structures) else value


def _is_young(value: Any, parents: Sequence[Structure]) -> bool:
    """Tell whether to cache the structures in `value`. A loop such as `X = X @ A` must not keep all its steps alive."""
    generation = 1 + max([parent.generation for parent in parents])
    young = True
    for part in value if isinstance(value, tuple) else (value,):
        if isinstance(part, Structure):
            young = generation <= _GENERATIONS
            part.generation = generation if young else 0
    return young


def built[T](build: Callable[[], T]) -> T:
    """Return `build()`, whose structures may be used outside the current mode or transform."""
    return build() if tracing() else outside_modes(build)
