"""Tells a loader's workers which plans the model needs, so that a device never stops to build one.

A batch's structures know their names. When something is derived from them on a device, the steps that led to it are
noted as a `Request`. The journal lies in shared memory, and whoever collates the next batch follows it on the CPU.
A request only fills caches, so one that is stale or wrong costs time and changes no result.
"""

import contextlib
import math
import operator
import os
import pickle
import struct
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

import torch

from pyhybrid._planning.plan import Plan
from pyhybrid._planning.structures import Full, Structure

#: One that was not among so many needs is forgotten, when another is added.
_MEMORY = 512
_BYTES = 1 << 16
#: The checksum and the length of what follows.
_HEADER = struct.Struct("II")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Request:
    """A call whose arguments are constants, `_Sizes` or requests. Without a function, the name of a structure."""

    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]
    #: What the caller had checked of its structures. Those of another batch must be as alike.
    outline: _Outline | None = None


@dataclass(frozen=True)
class _Outline:
    """The kinds of some structures, and which of their sizes are equal or 1."""

    kinds: tuple[tuple[type, int], ...]
    #: For each dim, the first place of its size in `_sizes_in`.
    ties: tuple[int, ...]

    @staticmethod
    def of(arguments: Sequence[object]) -> _Outline:
        sizes = _sizes_in(arguments)
        kinds = [(type(part), len(part.shape)) for part in arguments if isinstance(part, Structure)]
        return _Outline(tuple(kinds), tuple(map(sizes.index, sizes)))

    def fits(self, arguments: Sequence[object]) -> bool:
        sizes = _sizes_in(arguments)
        return _Outline.of(arguments).kinds == self.kinds and sizes == [sizes[tie] for tie in self.ties]


def _sizes_in(arguments: Sequence[object]) -> list[int]:
    return [1, *[size for part in arguments if isinstance(part, Structure) for size in part.shape]]


@dataclass(frozen=True)
class _Sizes:
    """A shape, or a plain tensor's structure. A size is a constant, or the product of a range of `_sizes_in`."""

    sizes: tuple[int | range, ...]
    is_structure: bool

    @staticmethod
    def of(shaped: Full | torch.Size, arguments: Sequence[object]) -> _Sizes:
        known, runs = _sizes_in(arguments), dict[int, range]()
        for length in range(1, len(known)):
            for start in range(len(known) - length + 1):
                runs.setdefault(math.prod(known[start : start + length]), range(start, start + length))
        shape = shaped.shape if isinstance(shaped, Full) else shaped
        return _Sizes(tuple([runs.get(size, size) for size in shape]), shape is not shaped)

    def among(self, arguments: Sequence[object]) -> Full | torch.Size:
        known = _sizes_in(arguments)
        shape = [size if isinstance(size, int) else math.prod([known[n] for n in size]) for size in self.sizes]
        return Full(tuple(shape), _CPU) if self.is_structure else torch.Size(shape)


class Origin(NamedTuple):
    """The name of a journal, and how a structure or a plan follows from a batch."""

    journal: bytes
    request: Request

    def then(self, function: Callable[..., Any], *constants: object) -> Origin:
        """Return the origin of `function(this, *constants)`."""
        return Origin(self.journal, Request(function, (self.request, *constants)))


_JOURNALS: weakref.WeakValueDictionary[bytes, Journal] = weakref.WeakValueDictionary()


class Journal:
    """The requests for the batches of one collate function. It can be pickled only for a process that is starting."""

    def __init__(self, name: bytes | None = None, memory: Any = None) -> None:
        self._name = name or os.urandom(16)
        self._memory = RawArray("B", _BYTES) if memory is None else memory
        self._header = bytes(_HEADER.size)
        self._requests: list[Request] = []
        #: When this process last needed each request, by its count of needs. The latest come last.
        self._last_needed: dict[Request, int] = {}
        self._needs = 0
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
        self._needs += 1
        is_repeated = self._last_needed.pop(request, None) is not None
        self._last_needed[request] = self._needs
        oldest, need = next(iter(self._last_needed.items()))
        if need <= self._needs - _MEMORY:
            del self._last_needed[oldest]
        if not is_repeated or request in self.requests():
            return
        text = pickle.dumps([*[known for known in self.requests() if known in self._last_needed], request])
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
            # This batch may lack a field or edges, or have other sizes. If the model makes the call, it gets any error.
            with contextlib.suppress(Exception):
                for plan in _parts(_result(request, done)):
                    if isinstance(plan, Plan):
                        for role in range(len(plan.shapes)):
                            plan.walk(role)


def _result(request: Request, done: dict[Request, Any]) -> Any:
    if request not in done and request.function is not None:
        given = [_result(part, done) if isinstance(part, Request) else part for part in request.arguments]
        if request.outline is not None and not request.outline.fits(given):
            raise LookupError(request)
        done[request] = request.function(*[part.among(given) if isinstance(part, _Sizes) else part for part in given])
    return done[request]


def _parts(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def note[T](value: T, function: Callable[..., Any], *arguments: object) -> T:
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

    origin = Origin(name, Request(function, tuple(map(described, arguments)), _Outline.of(arguments)))
    _JOURNALS[name].add(origin.request)
    for number, part in enumerate(_parts(value)):
        if isinstance(part, Structure | Plan) and part.origin is None:
            part.origin = origin if part is value else origin.then(operator.getitem, number)
    return value
