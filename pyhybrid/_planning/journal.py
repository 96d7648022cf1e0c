"""Tells a loader's workers which plans the model needs, so that a device never stops to build one.

A batch's structures know their names. When something is derived from them on a device, the steps that led to it are
noted as a `Request`. The journal lies in shared memory, and whoever collates the next batch follows it on the CPU.
A request only fills caches, so one that is stale or wrong costs time and changes no result.
"""

import contextlib
import operator
import os
import pickle
import struct
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple, TypeVar

import torch

from pyhybrid._planning.plan import Plan
from pyhybrid._planning.structures import Full, Structure
from pyhybrid.checks import InputError

T = TypeVar("T")

#: A model makes about ten requests.
_MOST_REQUESTS = 256
_BYTES = 1 << 16
#: The checksum and the length of what follows.
_HEADER = struct.Struct("II")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Request:
    """A call whose arguments are constants, `_Sizes` or requests. Without a function, the name of a structure."""

    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class _Sizes:
    """A shape, or a plain tensor's structure. A size that another argument has is that one's number and dim."""

    sizes: tuple[int | tuple[int, int], ...]
    is_structure: bool

    @staticmethod
    def of(shaped: Full | torch.Size, arguments: Sequence[object]) -> "_Sizes":
        places: dict[int, tuple[int, int]] = {}
        for number, argument in enumerate(arguments):
            for dim, size in enumerate(argument.shape if isinstance(argument, Structure) else ()):
                places.setdefault(size, (number, dim))
        shape = shaped.shape if isinstance(shaped, Full) else shaped
        return _Sizes(tuple([size if size == 1 else places.get(size, size) for size in shape]), shape is not shaped)

    def among(self, arguments: Sequence[Any]) -> Full | torch.Size:
        shape = [size if isinstance(size, int) else arguments[size[0]].shape[size[1]] for size in self.sizes]
        return Full(tuple(shape), _CPU) if self.is_structure else torch.Size(shape)


class Origin(NamedTuple):
    """The name of a journal, and how a structure or a plan follows from a batch."""

    journal: bytes
    request: Request

    def then(self, function: Callable[..., Any], *constants: object) -> "Origin":
        """Return the origin of `function(this, *constants)`."""
        return Origin(self.journal, Request(function, (self.request, *constants)))


_JOURNALS: "weakref.WeakValueDictionary[bytes, Journal]" = weakref.WeakValueDictionary()


class Journal:
    """The requests for the batches of one collate function. It can be pickled only for a process that is starting."""

    def __init__(self, name: bytes | None = None, memory: Any = None) -> None:
        self._name = name or os.urandom(16)
        self._memory = RawArray("B", _BYTES) if memory is None else memory
        self._header = bytes(_HEADER.size)
        self._requests: list[Request] = []
        self._seen_once: set[Request] = set()
        _JOURNALS[self._name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Journal, (self._name, self._memory)

    def requests(self) -> list[Request]:
        """Return those that any process has added. Text that is still being written fails its checksum."""
        memory = memoryview(self._memory).cast("B")
        header = bytes(memory[: _HEADER.size])
        if header != self._header:
            checksum, length = _HEADER.unpack(header)
            text = bytes(memory[_HEADER.size :][:length])
            if text and zlib.crc32(text) == checksum:
                self._header, self._requests = header, pickle.loads(text)
        return self._requests

    def add(self, request: Request) -> None:
        """Note a request. It counts from the second time, so a look at one batch burdens no other."""
        known = self.requests()
        if request in known or len(known) >= _MOST_REQUESTS:
            return
        if request not in self._seen_once:
            if len(self._seen_once) >= 4 * _MOST_REQUESTS:
                self._seen_once.clear()
            self._seen_once.add(request)
            return
        text = pickle.dumps([*known, request])
        text = _HEADER.pack(zlib.crc32(text), len(text)) + text
        if len(text) <= _BYTES:
            memoryview(self._memory).cast("B")[: len(text)] = text

    def prepare(self, structures: Mapping[str, Structure]) -> None:
        """Name a new batch's structures and, if they are on the CPU, derive from them all that was requested."""
        done: dict[Request, Any] = {}
        for name, structure in reversed(list(structures.items())):
            request = Request(None, (name,))
            structure.origin = Origin(self._name, request)
            if structure.device == _CPU:
                done[request] = structure
        for request in self.requests():
            # This batch may lack a field or have other sizes. If the model does make the call, it gets the error.
            with contextlib.suppress(LookupError, InputError, MemoryError):
                for plan in _parts(_result(request, done)):
                    if isinstance(plan, Plan):
                        for role in range(len(plan.shapes)):
                            plan.walk(role)


def _result(request: Request, done: dict[Request, Any]) -> Any:
    if request not in done and request.function is not None:
        given = [_result(part, done) if isinstance(part, Request) else part for part in request.arguments]
        done[request] = request.function(*[part.among(given) if isinstance(part, _Sizes) else part for part in given])
    return done[request]


def _parts(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def note(value: T, function: Callable[..., Any], *arguments: object) -> T:
    """Note that a device needed `function(*arguments)`, if that follows from a batch alone. Return its `value`."""
    sources = [part for part in arguments if isinstance(part, Structure | Plan)]
    if any(source.origin is None for source in sources) or sources[0].device == _CPU:
        return value
    name = sources[0].origin.journal
    if name not in _JOURNALS or any(source.origin.journal != name for source in sources):
        return value

    def described(part: object) -> object:
        if isinstance(part, Structure | Plan):
            return part.origin.request
        return _Sizes.of(part, arguments) if isinstance(part, Full | torch.Size) else part

    origin = Origin(name, Request(function, tuple(map(described, arguments))))
    _JOURNALS[name].add(origin.request)
    for number, part in enumerate(_parts(value)):
        if isinstance(part, Structure | Plan) and part.origin is None:
            part.origin = origin if part is value else origin.then(operator.getitem, number)
    return value
