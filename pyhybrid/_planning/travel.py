"""Lets what was derived from a structure follow it: to a device, to pinned memory, or from a loader's worker.

It goes as a `Parcel`, whose tensors lie in one buffer, so that a move is one copy. An entry is unpacked when a call
first asks for it. All copies of a structure have one `lineage`, by which an entry finds its partners again, in
whatever order they were moved. Parcels are not checked, so they never enter a file.
"""

import io
import os
import pickle
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid._runtime import cache, footprint
from pyhybrid._runtime.cache import Cache

_ALIGNMENT = 16
#: Beyond the caches' budget, a structure takes along this many times its own size: a model's plans, but not the
#: leftovers of preparing a large graph.
_MOST_TIMES_ITS_SIZE = 16


class Unusable(Exception):
    """Raised while unpacking something that cannot serve where it has arrived."""


class Traveller:
    """What a structure needs for travelling."""

    #: Which of a batch's structures this is, or how it follows from them: a `journal.Origin`.
    origin: Any = None
    #: Whether an entry in another's cache depends on this one.
    is_partner = False
    _cache: Cache | None = None

    @property
    def device(self) -> torch.device:
        """Where the entries are."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """The size of the entries."""
        raise NotImplementedError

    @property
    def cache(self) -> Cache:
        """Plans and structures derived from this one."""
        if self._cache is None:
            self._cache = Cache()
        return self._cache

    @property
    def lineage(self) -> bytes:
        """A name that it shares with its copies, in any process."""
        return vars(self).get("_lineage") or vars(self).setdefault("_lineage", os.urandom(16))

    def forget(self) -> None:
        """Drop what was derived so far."""
        self._cache = None

    def belongings(self, with_plans: bool = True) -> Belongings:
        """Return what a copy is to `receive`."""
        if self._cache is None or not with_plans:
            return Belongings(self.lineage, self.origin, ())
        packer, room = _Packer(), cache.BUDGET + _MOST_TIMES_ITS_SIZE * self.nbytes
        for key, partners, value, size in self._cache.by_recent_use():
            # Such a key names a function of these structures alone. The rest is quick to derive from those results.
            if type(key) is tuple and key and isinstance(key[0], FunctionType) and size <= room:
                label = self._label(key, partners)
                if not any(label in parcel.texts for parcel in self._cache.parcels):
                    packer.add(label, value)
                    room -= size
        fresh = [packer.parcel(self.device)] if packer.texts else []
        return Belongings(self.lineage, self.origin, (*self._cache.parcels, *fresh))

    def receive(self, belongings: Belongings) -> None:
        """Become a copy of the structure that had these, which has the same entries."""
        self._lineage = belongings.lineage
        self.origin = belongings.origin
        if belongings.parcels:
            self.cache.parcels = belongings.parcels

    def unpacked(self, key: Hashable, partners: Sequence[Traveller], build: Callable[[], Any]) -> Any:
        """Return the cached value that came along for `key` and these partners, or else `build()`."""
        parcels = self.cache.parcels
        if parcels and all(partner.device == self.device for partner in partners):
            label = self._label(key, partners)
            for parcel in parcels:
                if label in parcel.texts:
                    try:
                        return _Unpacker(parcel, label).load()
                    except Unusable:
                        break
        return build()

    def _label(self, key: Hashable, partners: Sequence[Any]) -> Hashable:
        return _placeless(key, self.device), *[partner.lineage for partner in partners]


def _placeless(part: object, device: torch.device) -> object:
    if isinstance(part, tuple):
        return tuple([_placeless(item, device) for item in part])
    return "here" if isinstance(part, torch.device) and part == device else part


class Parcel(NamedTuple):
    """Cached values, pickled without their tensors and structures."""

    texts: dict[Hashable, bytes]
    buffer: Tensor
    structures: tuple[Any, ...]


class Belongings(NamedTuple):
    """All that a structure has beside its entries."""

    lineage: bytes
    origin: Any
    parcels: tuple[Parcel, ...]

    def moved(self, of_buffer: Callable[[Tensor], Tensor], of_structure: Callable[[Any], Any]) -> Belongings:
        """Return them in another place."""
        parcels = [
            Parcel(texts, of_buffer(buffer), tuple(map(of_structure, structures)))
            for texts, buffer, structures in self.parcels
        ]
        return self._replace(parcels=tuple(parcels))


class _Packer:
    def __init__(self) -> None:
        self.texts: dict[Hashable, bytes] = {}
        self._structures: list[Traveller] = []
        #: Each distinct tensor, and where it starts in the buffer.
        self._tensors: dict[Hashable, tuple[Tensor, int]] = {}
        self._size = 0

    def add(self, label: Hashable, value: object) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.packer = self
        pickler.dump(value)
        self.texts[label] = file.getvalue()

    def place_of(self, part: Tensor | Traveller) -> object:
        if isinstance(part, Traveller):
            self._structures.append(part)
            return len(self._structures) - 1
        identity = part.data_ptr(), part.dtype, part.shape, part.stride()
        if identity not in self._tensors:
            self._tensors[identity] = part, self._size
            self._size += -(-part.nbytes // _ALIGNMENT) * _ALIGNMENT
        start = self._tensors[identity][1]
        return start, start + part.nbytes, part.dtype, tuple(part.shape)

    def parcel(self, device: torch.device) -> Parcel:
        buffer = torch.zeros(self._size, dtype=torch.uint8, device=device)
        for tensor, start in self._tensors.values():
            _view(buffer, start, start + tensor.nbytes, tensor.dtype, tuple(tensor.shape)).copy_(tensor)
        return Parcel(self.texts, buffer, tuple(self._structures))


class _Pickler(pickle.Pickler):
    packer: _Packer

    def persistent_id(self, part: object) -> object:
        if isinstance(part, Tensor | Traveller):
            return self.packer.place_of(part)
        return "device" if isinstance(part, torch.device) else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: Parcel, label: Hashable) -> None:
        super().__init__(io.BytesIO(parcel.texts[label]))
        self._parcel = parcel
        self._views: dict[Hashable, Tensor] = {}
        footprint.count_by_views(parcel.buffer)

    def persistent_load(self, place: Any) -> object:
        if isinstance(place, int):
            return self._parcel.structures[place]
        if place == "device":
            return self._parcel.buffer.device
        if place not in self._views:
            self._views[place] = _view(self._parcel.buffer, *place)
        return self._views[place]


def _view(buffer: Tensor, start: int, stop: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    flat = buffer[start:stop].view(dtype)
    return flat if len(shape) == 1 else flat.view(shape)
