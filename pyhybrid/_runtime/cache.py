"""The three ways to compute something once, and the budget that bounds what they keep.

- `memoized`: a pure function of small, hashable arguments.
- `Cache.get`: a value that describes some objects, and dies with them by reference counting alone.
  `from_tensor` is the same for a user's tensor, which may also be written to.
- `once`: a part of such a value that is built later, such as a plan's walk.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from pyhybrid._runtime import private
from pyhybrid._runtime.footprint import Footprint
from pyhybrid._runtime.modes import capturing, outside_modes, tracing, untraced, unwrapped

#: The bytes that the caches may keep, whatever the size of the inputs.
BUDGET = 64 << 20
#: Beyond that, there is room for this many times the largest plan: a model needs about ten for each graph.
_PLANS_OF_A_MODEL = 16
#: A loop over more index tensors than this goes through a data set, and is not one model's step.
_TENSORS_OF_A_MODEL = 16


def once[T](known: dict[Hashable, Any], key: Hashable, build: Callable[[], T]) -> T:
    """Return `known[key]`, building it on first need. If a cached value holds `known`, it is charged for the growth."""
    if key in known:
        return known[key]
    value = known.setdefault(key, outside_modes(build))
    outside_modes(_LEDGER.charge_holder, known, value)
    return value


def memoized[F: Callable[..., Any]](function: F) -> F:
    """Cache a pure function of hashable arguments. A tracer sees the function itself."""
    cached = functools.lru_cache(maxsize=4096)(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return function(*arguments) if tracing() else cached(*arguments)

    return call  # type: ignore[return-value]


class _Entry:
    """A cached value, and what the ledger knows of it."""

    __slots__ = ("__weakref__", "footprint", "is_captured", "last_use", "on_trial", "partners", "value")

    def __init__(self, value: Any, partners: list[weakref.ref[Any]]) -> None:
        self.value = value
        self.partners = partners
        self.footprint = Footprint()
        self.last_use = _LEDGER.clock
        #: Whether it hangs on a user's tensor that has not yet been seen to come back.
        self.on_trial = False
        #: Whether a CUDA graph holds the value's addresses. Then it goes only with its owner or a partner.
        self.is_captured = capturing()

    def is_current(self) -> bool:
        """Tell whether all partners live, so that the ids in the key are still theirs.

        Their callbacks alone don't ensure that: Python swallows an interrupt that arrives in one.
        """
        for partner in self.partners:  # noqa: SIM110  (`all` would triple the cost of a hit)
            if partner() is None:
                return False
        return True


class Cache:
    """A mapping whose keys may name partner objects. An entry goes when one of its partners does, or to save memory.

    A value must not refer to its partners or to the cache's owner, or only the budget would free them.
    """

    __slots__ = ("__weakref__", "entries", "parcels")
    #: Each entry is charged for itself.
    MEASURED = ()

    def __init__(self) -> None:
        self.entries: dict[Hashable, _Entry] = {}
        #: Values that came from another place, packed. The budget leaves them alone, as their turn is yet to come.
        self.parcels: tuple[Any, ...] = ()
        _LEDGER.caches[id(self)] = self

    def get[T](self, key: Hashable, build: Callable[[], T], *partners: object) -> T:
        """Return the value for `key` and these very partners, building it on first need."""
        if torch.compiler.is_dynamo_compiling():
            return untraced(self.get, key, build, *partners)
        entry = self.find(key, partners)
        return self.add(key, partners, outside_modes(build)) if entry is None else entry.value

    def add[T](self, key: Hashable, partners: Sequence[object], value: T) -> T:
        """Store a value that was missing. If another thread was faster, both go on with its value."""
        return (self.find(key, partners) or self.store(key, partners, value)).value

    def find(self, key: Hashable, partners: Sequence[object]) -> _Entry | None:
        """Return the entry for `key` and these very partners, if there is one, and note its use."""
        entry = self.entries.get((key, *map(id, partners)) if partners else (key,))
        if entry is None or (partners and not entry.is_current()):
            return None
        entry.last_use = _LEDGER.clock
        if capturing():
            entry.is_captured = True
        return entry

    def by_recent_use(self) -> Iterator[tuple[Hashable, list[Any], Any, int]]:
        """Yield each entry's key, partners, value and size."""
        for key, entry in sorted(self.entries.copy().items(), key=lambda item: -item[1].last_use):
            partners = [partner() for partner in entry.partners]
            if all(partner is not None for partner in partners):
                yield cast(tuple[Hashable], key)[0], partners, entry.value, entry.footprint.nbytes

    def store(self, key: Hashable, partners: Sequence[object], value: object) -> _Entry:
        """Add an entry, or replace it."""
        key = (key, *map(id, partners))
        forget = functools.partial(_forget, weakref.ref(self), key)
        entry = _Entry(value, [weakref.ref(partner, forget) for partner in partners if partner is not None])
        self.entries[key] = entry
        outside_modes(_LEDGER.charge, entry, value)
        return entry


def _forget(owner: weakref.ref[Cache], key: Hashable, _: object) -> None:
    cache = owner()
    if cache is not None:
        cache.entries.pop(key, None)


class _Place(NamedTuple):
    """Where an entry is. Holding this keeps nothing alive, so evicting one entry frees those that hung on it."""

    last_use: int
    cache: weakref.ref[Cache]
    key: Hashable
    entry: weakref.ref[_Entry]


class _Ledger:
    """Counts the bytes of all entries, and evicts some when they are too many."""

    def __init__(self) -> None:
        #: Advances with each charge.
        self.clock = 0
        self.caches: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()
        #: The users' tensors whose entries were evicted last.
        self.dismissed: collections.deque[weakref.ref[Tensor]] = collections.deque(maxlen=_TENSORS_OF_A_MODEL)
        #: The entry that each dict is part of. An entry keeps its dicts alive, so their ids stay theirs.
        self._holders: weakref.WeakValueDictionary[int, _Entry] = weakref.WeakValueDictionary()
        self._growth = 0

    def charge(self, entry: _Entry, value: object) -> None:
        """Count `value` as part of `entry`."""
        footprint = entry.footprint
        known_dicts = len(footprint.dicts)
        self._growth += footprint.add(value)
        for identity in list(footprint.dicts)[known_dicts:]:
            self._holders[identity] = entry
        self.clock += 1
        entry.last_use = self.clock
        # A trim visits every entry, so it waits until enough was built to pay for that.
        if self._growth > BUDGET // 8:
            self._growth = 0
            self._trim()

    def charge_holder(self, known: dict[Hashable, Any], value: object) -> None:
        """Count `value` as part of the entry that holds the dict `known`, if any does."""
        entry = self._holders.get(id(known))
        if entry is not None:
            self.charge(entry, value)

    def live_caches(self) -> list[Cache]:
        """Return all caches. Other threads may add some meanwhile."""
        return [cache for reference in self.caches.valuerefs() if (cache := reference()) is not None]

    def entries(self) -> list[_Entry]:
        """Return the entries of all caches."""
        return [entry for cache in self.live_caches() for entry in list(cache.entries.values())]

    def nbytes(self) -> int:
        """Return the size of all entries."""
        return sum([entry.footprint.nbytes for entry in self.entries()])

    def _trim(self) -> None:
        if self.nbytes() <= BUDGET:
            return
        self._evict(BUDGET, on_trial=True)
        self._evict(BUDGET + _PLANS_OF_A_MODEL * self._largest_plan(), on_trial=False)

    def _largest_plan(self) -> int:
        """Return the size of the largest entry that can grow, as plans do and mere patterns don't."""
        sizes = [entry.footprint.nbytes for entry in self.entries() if entry.footprint.dicts]
        return max(sizes, default=0)

    def _evict(self, limit: int, on_trial: bool) -> None:
        """Drop the least recently used entries, of all or of those on trial, until the rest take `limit` bytes."""
        places = self._places(on_trial)
        while places and (excess := self.nbytes() - limit) > 0:
            # Entries that hang on an evicted one go too, so count again before dropping more than a quarter.
            for _ in range(len(places) // 4 + 1):
                if excess > 0:
                    excess -= self._drop(places.pop())

    def _places(self, on_trial: bool) -> list[_Place]:
        """List the entries that may go, the least recently used last. The one being charged stays."""
        places = [
            _Place(entry.last_use, weakref.ref(cache), key, weakref.ref(entry))
            for cache in self.live_caches()
            for key, entry in cache.entries.copy().items()
            if not entry.is_captured and (entry.on_trial or (not on_trial and entry.last_use < self.clock))
        ]
        return sorted(places, key=lambda place: place.last_use, reverse=True)

    def _drop(self, place: _Place) -> int:
        cache, entry = place.cache(), place.entry()
        if cache is None or entry is None:
            return 0
        cache.entries.pop(place.key, None)
        if entry.on_trial:
            self.dismissed.extend(entry.partners)
        return entry.footprint.nbytes


_LEDGER = _Ledger()


def clear_caches() -> None:
    """Free every cached plan and derived pattern. Tensors stay valid, and calls rebuild what they need.

    The caches bound their own size, so this is for when memory is wanted at once, such as between two models.
    Compiled kernels stay loaded, and so do the plans that a CUDA graph has captured.

    >>> A = SparseTensor([[0, 1], [1, 0]], [1.0, 2.0])
    >>> square = A @ A
    >>> clear_caches()
    >>> square.values
    tensor([2., 2.])
    """
    for cache in _LEDGER.live_caches():
        cache.entries = {key: entry for key, entry in cache.entries.copy().items() if entry.is_captured}
        cache.parcels = ()
    _LEDGER.dismissed.clear()


class _Snapshot[T](NamedTuple):
    """A user's tensor as it was, and what was built from it."""

    copy: Tensor
    value: T


_BY_TENSOR = Cache()


def plain_copy(source: Tensor) -> Tensor:
    """Return a contiguous copy."""
    return source.clone(memory_format=torch.contiguous_format)


def unchanged(source: Tensor, copy: Tensor) -> bool:
    """Tell whether `source` still holds what `copy` does.

    The contents are compared, though that waits for a GPU: writes through NumPy, `.data` or a collective leave no
    other trace.
    """
    if source.shape != copy.shape or source.dtype is not copy.dtype or source.device != copy.device:
        return False
    return source.is_meta or outside_modes(_equal, source, copy)


def _equal(source: Tensor, copy: Tensor) -> bool:
    if source.is_cpu and source.numel() > 2048:
        return bool((source.numpy() == copy.numpy()).all())  # vectorised, unlike torch.equal
    if source.is_cuda and capturing():
        # Nothing can wait here, and a replay would go on with the old plans, so each replay checks.
        private.assert_async((source == copy).all(), "indices or a mask were changed after a CUDA graph's warm-up")
        return True
    return torch.equal(source, copy)


def from_tensor[T](
    source: Tensor,
    key: object,
    build: Callable[[Tensor], T],
    copier: Callable[[Tensor], Tensor] = plain_copy,
    is_unchanged: Callable[[Tensor, Tensor], bool] = unchanged,
) -> T:
    """Return `build(private copy of source)`, reused while the user's tensor lives and is unchanged.

    Users keep index tensors long after the call, and whole data sets of them. So what hangs on one is the first
    to go once the caches pass their budget, unless that already happened and the tensor came back soon after.
    """
    if torch.compiler.is_dynamo_compiling():
        return untraced(from_tensor, source, key, build, copier, is_unchanged)
    source = unwrapped(source)
    entry = _BY_TENSOR.find(key, (source,))
    if entry is not None:
        copy, value = entry.value
        if outside_modes(is_unchanged, source, copy):
            return value
    came_back = any(dismissed() is source for dismissed in list(_LEDGER.dismissed))
    copy = outside_modes(copier, source)
    value = outside_modes(build, copy)
    entry = _BY_TENSOR.store(key, (source,), _Snapshot(copy, value))
    entry.on_trial = not came_back
    return value
