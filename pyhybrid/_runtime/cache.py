"""Caches whose entries die with the objects they describe, by reference counting alone."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyhybrid._runtime import private
from pyhybrid._runtime.modes import outside_modes, tracing, untraced, unwrapped

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def once(known: dict[Hashable, Any], key: Hashable, build: Callable[[], T]) -> T:
    """Return `known[key]`, building it on first need."""
    return known[key] if key in known else known.setdefault(key, outside_modes(build))


def memoized(function: F) -> F:
    """Cache a pure function of hashable arguments. A tracer sees the function itself."""
    cached = functools.lru_cache(maxsize=4096)(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return function(*arguments) if tracing() else cached(*arguments)

    return call  # type: ignore[return-value]


class Cache:
    """A mapping whose keys may name partner objects. An entry goes when one of its partners does.

    A value must not refer to its partners or to the cache's owner, or they would never be freed.
    """

    __slots__ = ("__weakref__", "entries")

    def __init__(self) -> None:
        self.entries: dict[Hashable, tuple[Any, list[weakref.ref[Any]]]] = {}

    def get(
        self, key: Hashable, build: Callable[[], T], *partners: object, keep: Callable[[T], bool] | None = None
    ) -> T:
        """Return the value for `key` and these very partners, building it on first need. `keep` may decline it."""
        if torch.compiler.is_dynamo_compiling():
            return untraced(functools.partial(self.get, keep=keep), key, build, *partners)
        key = (key, *map(id, partners)) if partners else (key,)
        entry = self.entries.get(key)
        if entry is None:
            value = outside_modes(build)
            if keep is not None and not keep(value):
                return value
            entry = self.entries.setdefault(key, (value, self.watch(key, *partners)))
        return entry[0]

    def find(self, key: Hashable, *partners: object) -> Any:
        """Return the value for `key` and these very partners, or None."""
        return self.entries.get((key, *map(id, partners)), (None,))[0]

    def watch(self, key: Hashable, *partners: object) -> list[weakref.ref[Any]]:
        """Return weak references that drop the entry under `key` when a partner dies."""
        forget = functools.partial(_forget, weakref.ref(self), key)
        return [weakref.ref(partner, forget) for partner in partners if partner is not None]


def _forget(owner: weakref.ref[Cache], key: Hashable, _: object) -> None:
    cache = owner()
    if cache is not None:
        cache.entries.pop(key, None)


_BY_TENSOR = Cache()
_USES_OF_A_TENSOR = 8


def from_tensor(source: Tensor, key: object, build: Callable[[Tensor], T], versioned: bool = True) -> T:
    """Return `build(private copy of source)`, reused while the user's tensor lives and is unchanged.

    Unless `versioned`, writes to it may not be counted, as with the buffers of a compiled graph.
    """
    source = unwrapped(source)
    uses = _BY_TENSOR.get(None, dict[object, Any], source)
    entry = uses.get(key)
    if entry is not None:
        copy, version, value = entry
        if unchanged(source, copy, version if versioned else None):
            return value
    copy = outside_modes(_copy, source)
    value = outside_modes(build, copy)
    if len(uses) >= _USES_OF_A_TENSOR:
        uses.clear()
    uses[key] = copy, version_of(source), value
    return value


def _copy(source: Tensor) -> Tensor:
    return source.clone(memory_format=torch.contiguous_format)


def version_of(tensor: Tensor) -> int | None:
    """Return the count of in-place writes, which tensors made under `inference_mode` don't keep."""
    return None if tensor.is_inference() else private.write_count(tensor)


def unchanged(source: Tensor, copy: Tensor, version: int | None) -> bool:
    """Tell whether `source` still holds what `copy` does.

    On the CPU the contents are compared, since writes through NumPy or `.data` leave no other trace.
    Elsewhere that would stall the device, so the version counter decides where there is one.
    """
    if source.shape != copy.shape or source.dtype is not copy.dtype or source.device != copy.device:
        return False
    if source.is_cpu or version is None:
        return outside_modes(_equal, source, copy)
    return private.write_count(source) == version


def _equal(source: Tensor, copy: Tensor) -> bool:
    if source.is_cpu and source.numel() > 2048:
        return bool((source.numpy() == copy.numpy()).all())  # vectorised, unlike torch.equal
    return torch.equal(source, copy)
