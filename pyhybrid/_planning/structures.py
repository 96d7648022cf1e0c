"""Structures say which entries a tensor has. Tensors that share one share its plans."""

import functools
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyhybrid import checks
from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.task import Shape
from pyhybrid._planning import compact, keys
from pyhybrid._planning.compact import Compact
from pyhybrid._planning.travel import Belongings, Traveller
from pyhybrid._runtime import cache, private
from pyhybrid._runtime.modes import deferring, outside_modes, tracing, untraced, unwrapped
from pyhybrid.checks import InputError


class _ExpandedOnRead:
    """Stands in for `tensor` in a compact pattern, until that is first read."""

    def __get__(self, pattern: Any, owner: type) -> Any:
        if pattern is None:
            return self
        if torch.compiler.is_dynamo_compiling():
            return torch.ops.pyhybrid.coordinates(pattern.compact.stored, pattern.compact.pointers)
        pattern.tensor = pattern.compact.coordinates(torch.int64)
        _OWNERS[id(pattern.tensor)] = pattern
        return pattern.tensor


class Structure(Traveller):
    """The entries of a sparse or masked tensor, held in a tensor that nobody else can write to."""

    #: How many structures lie in the chain of caches that keeps this one alive.
    generation = 0
    tensor: Tensor = _ExpandedOnRead()  # type: ignore[assignment]
    #: The form in which a large pattern was made, if it is that.
    compact: Compact | None = None
    _kept: Structure | None = None

    def __init__(self, entries: Tensor | Compact, shape: Shape) -> None:
        if isinstance(entries, Compact):
            self.compact = entries
        else:
            self.tensor = entries
        self.shape = shape
        #: The length of `rows`.
        self.row_dims = len(shape) if isinstance(self, Mask) else 1
        #: The copy that users' copies share on the CPU. Sharing `tensor` itself would move it under the kernels.
        self._spare: Tensor | None = None
        if not tracing():
            _OWNERS[id(self._held)] = self

    @property
    def _held(self) -> Tensor:
        """A tensor that exists in any form, on the right device, and for a pattern with a column for each entry."""
        return self.tensor if self.compact is None else self.compact.stored

    @property
    def device(self) -> torch.device:
        """Where the entries are."""
        return self._held.device

    @property
    def rows(self) -> Shape:
        """The leading shape of the values."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """The size of the entries."""
        return self._held.nbytes

    def public_copy(self) -> Tensor:
        """Return a copy of `tensor` for users. On the CPU it costs nothing until they write to it."""
        if tracing():
            return self.tensor.clone()
        return outside_modes(self._public_copy)

    def _public_copy(self) -> Tensor:
        if self._held.is_cpu:
            if self._spare is None:
                # Made shareable before any other thread can see it.
                self._spare = private.lazy_clone(self.new_copy())
            copy = private.lazy_clone(self._spare)
        else:
            copy = self.tensor.clone()
        _PUBLIC[copy] = weakref.ref(self)
        return copy

    def new_copy(self) -> Tensor:
        """Return a copy of `tensor` that shares nothing."""
        if self.compact is None or tracing():
            return self.tensor.clone()
        return self.compact.expanded(torch.int64)

    def to(self, device: torch.device, non_blocking: bool = False) -> Any:
        """Return the same entries on `device`. Plans follow, but not to the CPU, which rarely has a use for them."""
        if device == self.device:
            return self
        # Kernels trust a structure at once, so a copy to the host must have arrived.
        non_blocking = non_blocking and device.type != "cpu"
        if tracing():
            return type(self)(self.tensor.to(device), self.shape)
        with_plans = device.type not in ("cpu", "meta")
        return self._copied(device, lambda tensor: tensor.to(device, non_blocking=non_blocking), with_plans)

    def pinned(self) -> Any:
        """Return the same entries, and their plans, in page-locked memory."""
        return self._copied("pinned", lambda tensor: tensor.pin_memory(), True)

    def record_stream(self, stream: torch.Stream) -> None:
        """Tell the allocator that another stream uses the entries, and the plans that came with them."""
        self.tensor.record_stream(stream)
        for parcel in self.cache.parcels:
            for part in (parcel.buffer, *parcel.structures):
                part.record_stream(stream)

    def _copied(self, place: object, copy: Callable[[Tensor], Tensor], with_plans: bool) -> Any:
        def build() -> Structure:
            other = self._like(copy(self.tensor))
            other.receive(self.belongings(with_plans).moved(copy, lambda part: part._copied(place, copy, True)))
            # An operand that has yet to move keeps a plan only while this one lives.
            if self.is_partner and with_plans:
                other._kept = self._kept or self
                other.is_partner = True
            return other

        # Tensors that share a structure share its copy too, but a data set must not keep GPU memory alive.
        copies = self.cache.get("copies", weakref.WeakValueDictionary[object, Structure])
        return copies.get(place) or copies.setdefault(place, outside_modes(build))

    def _like(self, tensor: Tensor) -> Structure:
        return type(self)(tensor, self.shape)

    def copy_for_graph(self) -> Tensor:
        """Return a copy of `tensor` for a compiled graph to own, which `restored` will recognise."""
        copy = self.tensor.clone()
        _LENT[copy] = self
        return copy

    @classmethod
    def restored(cls, tensor: Tensor, shape: Shape, canonical: bool) -> Any:
        """Return the structure of a tensor that came through a graph: the one it belongs to, or a validated new one."""
        owner = _OWNERS.get(id(tensor))
        if isinstance(owner, cls) and owner.tensor is tensor and owner.shape == shape:
            return owner
        lender = _LENT.get(tensor)
        if isinstance(lender, cls) and lender.shape == shape and cache.unchanged(tensor, lender.tensor):
            return lender
        structure = cache.from_tensor(tensor, (cls, shape), lambda copy: cls.checked(copy, shape, "indices"))
        if canonical and not getattr(structure, "canonical", True):
            raise InputError("the graph was traced for sorted, distinct indices, and got others")
        return structure

    @classmethod
    def checked(cls, tensor: Tensor, shape: Any, argument: str) -> Any:
        """Return the structure of a tensor, which is validated but not copied."""
        raise NotImplementedError


#: The structure that each private tensor belongs to, by the tensor's id. Check that it has that very tensor.
_OWNERS: weakref.WeakValueDictionary[int, Structure] = weakref.WeakValueDictionary()
#: The structure behind each copy that a compiled graph owns.
_LENT = WeakIdKeyDictionary()
#: A weak reference to the structure behind each copy that a user got.
_PUBLIC = WeakIdKeyDictionary()


def _giver(tensor: Tensor) -> Structure | None:
    """Return the structure that handed out `tensor`, if it still has the same contents."""
    reference = _PUBLIC.get(tensor)
    structure = reference and reference()
    if structure is None:
        return None
    spare = structure._spare
    if spare is not None and private.shares_lazily(tensor, spare):
        alike = tensor.shape == spare.shape and tensor.stride() == spare.stride() and tensor.dtype is spare.dtype
        return structure if alike else None
    return structure if cache.unchanged(tensor, structure.tensor) else None


class Pattern(Structure):
    """Coordinates `[dims, entries]`, all within `shape`.

    A sparse tensor's are `canonical`: sorted and distinct. Others describe raw input.
    """

    def __init__(self, entries: Tensor | Compact, shape: Shape, canonical: bool = True) -> None:
        super().__init__(entries, shape)
        self.canonical = canonical

    def _like(self, tensor: Tensor) -> Pattern:
        return Pattern(tensor, self.shape, self.canonical)

    @classmethod
    def around(cls, stored: Tensor, shape: Shape, pointers: Tensor | None = None) -> Pattern:
        """Wrap canonical coordinates that nobody can write to, given in any index dtype as `Compact` takes them."""
        is_compact = bool(shape) and compact.suits(stored.shape[1], stored.device) and compact.fits(shape)
        if pointers is None:
            if is_compact:
                return cls(Compact.of(stored.int().contiguous(), shape[0], is_grouped=True), shape)
            return cls(stored.long().contiguous(), shape)
        if is_compact and keys.is_compact(shape[0], stored.shape[1]):
            return cls(Compact(stored.int(), pointers.int()), shape)
        return cls(Compact(stored, pointers).expanded(torch.int64), shape)

    @staticmethod
    def coordinates_for_graph(stored: Tensor, pointers: Tensor | None) -> Tensor:
        """Return the coordinates of a compact pattern whose parts came through a graph."""
        owner = _OWNERS.get(id(stored))
        if owner is not None and owner._held is stored:
            return owner.copy_for_graph()
        if pointers is None:
            return stored.to(torch.int64, copy=True)
        # They may come from a file, so torch checks them.
        return torch.cat([torch.repeat_interleave(pointers.diff().long())[None], stored])

    @property
    def narrow(self) -> Tensor:
        """The coordinates in the narrowest dtype at hand."""
        return self.tensor if self.compact is None else self.compact.coordinates(torch.int32)

    @property
    def later_dims(self) -> Tensor:
        """Those of all dims but the first. Each row is contiguous."""
        return self._held if self.has_pointers else self._held[1:]

    @property
    def has_pointers(self) -> bool:
        """Whether `pointers` costs nothing."""
        return self.compact is not None and self.compact.pointers is not None

    def pointers(self) -> Tensor | None:
        """Return where each position of the first dim starts, unless that is unsorted or mostly empty."""
        if self.compact is not None and self.compact.pointers is not None:
            return self.compact.pointers
        if not (self.canonical and self.shape and keys.is_compact(self.shape[0], self.rows[0])):
            return None
        return kernels_for(self.device).keys.compress(self._held[0], self.shape[0])

    @property
    def rows(self) -> Shape:
        """The number of entries, as a shape."""
        return (self._held.shape[1],)

    @classmethod
    def of(cls, indices: Tensor, shape: Shape | None, argument: str, likely: Sequence[Pattern] = ()) -> Pattern:
        """Return the pattern of a user's indices: the same object, while they are unchanged.

        One dim may be given as a vector. A `likely` pattern that has them spares their copy, and brings its plans.
        """
        if deferring() and shape is not None:
            return cls.checked(indices, shape, argument)
        if tracing():
            return untraced(cls.of, indices, shape, argument)
        origin = _giver(indices)
        if not isinstance(origin, Pattern):
            for known in dict.fromkeys(likely):
                if known.shape == shape and outside_modes(known._is_given_by, unwrapped(indices)):
                    return known
            build = functools.partial(cls.checked, shape=shape, argument=argument)
            return cache.from_tensor(indices, (cls, shape), build, compact.private_copy, compact.holds_the_same)
        if origin.shape == shape:
            return origin
        resized = origin.cache.get(("resized", shape), lambda: cls.checked(origin.narrow.detach(), shape, argument))
        return origin if resized.shape == origin.shape else resized

    def _is_given_by(self, indices: Tensor) -> bool:
        # Off the CPU, each comparison would be one more wait.
        return indices.is_cpu and indices.shape[1:] == self.rows and compact.holds_the_same(indices, self.narrow)

    @classmethod
    def checked(cls, tensor: Tensor, shape: Shape | None, argument: str) -> Pattern:
        """Validate indices, which are not copied. Without a shape, the smallest that holds them is taken."""
        if deferring():
            # The operators validate them when the graph runs, and find the sizes given as -1.
            coordinates = tensor[None] if tensor.ndim == 1 else tensor
            return cls(coordinates, (-1,) * coordinates.shape[0] if shape is None else shape, canonical=False)
        return outside_modes(cls._surveyed, unwrapped(tensor), None if shape and shape[0] < 0 else shape, argument)

    @classmethod
    def _surveyed(cls, indices: Tensor, shape: Shape | None, argument: str) -> Pattern:
        coordinates = (indices[None] if indices.ndim == 1 else indices).contiguous()
        is_narrow = coordinates.dtype is torch.int32 and compact.suits(coordinates.shape[1], coordinates.device)
        if not (is_narrow and len(coordinates) and compact.fits(shape or ())):
            coordinates = coordinates.long()
        if shape is not None and len(shape) != coordinates.shape[0]:
            raise InputError(f"{argument} has {coordinates.shape[0]} rows, for a shape of {len(shape)} dims")
        if coordinates.is_meta and shape is not None:
            return cls(coordinates, shape)
        dims, entries = coordinates.shape
        if not dims or not entries:
            return cls(coordinates, (0,) * dims if shape is None else shape, entries <= 1)
        lows, highs, canonical, grouped = kernels_for(coordinates.device).keys.survey(coordinates)
        if shape is None:
            shape = tuple(min(high + 1, 2**63 - 1) for high in highs)
        for dim in range(dims):
            axis = "the result" if indices.ndim == 1 else f"row {dim}'s dim"
            checks.in_range(lows[dim], highs[dim], shape[dim], argument, axis)
        if coordinates.dtype is torch.int64 or not compact.fits(shape):
            return cls(coordinates.long(), shape, canonical)
        return cls(Compact.of(coordinates, shape[0], grouped), shape, canonical)


class Mask(Structure):
    """A contiguous boolean tensor that is True at the valid entries."""

    @property
    def rows(self) -> Shape:
        """The mask's shape."""
        return self.shape

    @classmethod
    def of(cls, mask: Any, argument: str) -> Mask:
        """Return the structure of a user's mask: the same object, while it is unchanged."""
        mask = checks.tensor(mask, argument)
        if mask.dtype is not torch.bool:
            raise InputError(f"{argument} has dtype {mask.dtype}; pass booleans, True where an entry is valid")
        if deferring():
            return cls.around(mask.clone())
        if tracing():
            return untraced(cls.of, mask, argument)
        origin = _giver(mask)
        if isinstance(origin, Mask):
            return origin
        shape = tuple(mask.shape)
        return cache.from_tensor(mask, (cls, shape), lambda copy: cls.checked(copy, shape, argument))

    @classmethod
    def checked(cls, tensor: Tensor, shape: Shape, argument: str) -> Mask:
        """Validate a mask."""
        if tensor.dtype is not torch.bool or tensor.shape != shape:
            raise InputError(f"a mask of shape {list(shape)} was expected, not {tensor.dtype} {list(tensor.shape)}")
        # A boolean made by viewing bytes may hold more than 0 and 1, and the kernels count with it.
        return cls.around(tensor.view(torch.uint8).bool())

    @classmethod
    def around(cls, mask: Tensor) -> Mask:
        """Wrap a mask that nobody else holds."""
        return cls(mask.contiguous(), tuple(mask.shape))


class Full(NamedTuple):
    """The structure of a plain tensor's leading dims: every entry."""

    shape: Shape
    device: torch.device

    @property
    def rows(self) -> Shape:
        """The same as the shape."""
        return self.shape


AnyStructure = Pattern | Mask | Full


def _for_another_process(structure: Structure) -> tuple[Any, ...]:
    """Pickle a structure in a parcel. torch moves what it sends to shared memory, so that must be a copy."""
    blank = type(structure), structure.shape, getattr(structure, "canonical", True)
    return _from_another_process, (*blank, outside_modes(structure.new_copy), outside_modes(structure.belongings))


def _from_another_process(kind: type, shape: Shape, canonical: bool, tensor: Tensor, belongings: Belongings) -> Any:
    structure = Mask(tensor, shape) if kind is Mask else Pattern(tensor, shape, canonical)
    structure.receive(belongings)
    return structure


ForkingPickler.register(Pattern, _for_another_process)
ForkingPickler.register(Mask, _for_another_process)
