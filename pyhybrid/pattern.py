"""Structures say which entries a tensor has. Tensors that share one share its plans."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid import cache, checks
from pyhybrid.checks import InputError
from pyhybrid.kernels import kernels_for
from pyhybrid.plan import Shape


class Structure:
    """The entries of a sparse or masked tensor, held in a tensor that nobody else can write to."""

    def __init__(self, tensor: Tensor, shape: Shape) -> None:
        self.tensor, self.shape = tensor, shape
        self._cache: cache.Cache | None = None
        self._shown: tuple[Tensor, int | None] | None = None

    @property
    def device(self) -> torch.device:
        """Where the entries are."""
        return self.tensor.device

    @property
    def rows(self) -> Shape:
        """The leading shape of the values."""
        raise NotImplementedError

    @property
    def cache(self) -> cache.Cache:
        """Plans and structures derived from this one."""
        if self._cache is None:
            self._cache = cache.Cache()
        return self._cache

    def shown(self) -> Tensor:
        """Return a copy of `tensor` for users. One that they wrote to is replaced."""
        if torch.compiler.is_compiling():
            return self.tensor.clone()
        shown = self._shown
        if shown is None or shown[0]._version != shown[1]:
            copy = cache.lasting(self.tensor.clone)
            shown = self._shown = copy, copy._version
            _SHOWN_BY[id(copy)] = self
        return shown[0]

    def to(self, device: torch.device, non_blocking: bool = False) -> Any:
        """Return the same entries on `device`."""
        if device == self.device:
            return self
        # Kernels trust a structure at once, so a copy to the host must have arrived.
        non_blocking = non_blocking and device.type != "cpu"
        return self.cache.get(device, lambda: self.holding(self.tensor.to(device, non_blocking=non_blocking)))

    def holding(self, tensor: Tensor) -> Any:
        """Return the structure for a copy of `tensor`."""
        return type(self)(tensor, self.shape)


_SHOWN_BY: "weakref.WeakValueDictionary[int, Structure]" = weakref.WeakValueDictionary()


def _origin(tensor: Tensor) -> Structure | None:
    """Return the structure that handed out `tensor`, if it still has the same contents."""
    structure = _SHOWN_BY.get(id(tensor))
    shown = structure and structure._shown
    if structure and shown and shown[0] is tensor and cache.unchanged(tensor, structure.tensor, shown[1]):
        return structure
    return None


class Pattern(Structure):
    """Coordinates `[dims, entries]`, all within `shape`.

    A sparse tensor's are `canonical`: sorted and distinct. Others describe raw input.
    """

    def __init__(self, tensor: Tensor, shape: Shape, canonical: bool = True) -> None:
        super().__init__(tensor, shape)
        self.canonical = canonical

    @property
    def rows(self) -> Shape:
        """The number of entries, as a shape."""
        return (self.tensor.shape[1],)

    @classmethod
    def of(cls, indices: Tensor, shape: Shape | None, argument: str) -> "Pattern":
        """Return the pattern of a user's indices: the same object, while they are unchanged.

        One dim may be given as a vector.
        """
        origin = _origin(indices)
        if isinstance(origin, Pattern) and origin.shape == shape:
            return origin
        return cache.from_tensor(indices, (cls, shape), lambda copy: cls.checked(copy, shape, argument))

    @classmethod
    def checked(cls, indices: Tensor, shape: Shape | None, argument: str) -> "Pattern":
        """Validate indices, which are not copied. Without a shape, the smallest that holds them is taken."""
        coordinates = (indices[None] if indices.ndim == 1 else indices).long().contiguous()
        dims, entries = coordinates.shape
        if not dims or not entries:
            return cls(coordinates, (0,) * dims if shape is None else shape, entries <= 1)
        lows, highs, canonical = kernels_for(coordinates.device).index.survey(coordinates)
        if shape is None:
            shape = tuple(min(high + 1, 2**63 - 1) for high in highs)
        for dim in range(dims):
            axis = "the result" if indices.ndim == 1 else f"row {dim}'s dim"
            checks.in_range(lows[dim], highs[dim], shape[dim], argument, axis)
        return cls(coordinates, shape, canonical)


class Mask(Structure):
    """A contiguous boolean tensor that is True at the valid entries."""

    @property
    def rows(self) -> Shape:
        """The mask's shape."""
        return self.shape

    @classmethod
    def of(cls, mask: Any, argument: str) -> "Mask":
        """Return the structure of a user's mask: the same object, while it is unchanged."""
        mask = checks.tensor(mask, argument)
        if mask.dtype is not torch.bool:
            raise InputError(f"{argument} has dtype {mask.dtype}; pass booleans, True where an entry is valid")
        origin = _origin(mask)
        if isinstance(origin, Mask):
            return origin
        # A boolean made by viewing bytes may hold more than 0 and 1, and the kernels count with it.
        return cache.from_tensor(mask, cls, lambda copy: cls.around(copy.view(torch.uint8).bool()))

    @classmethod
    def around(cls, mask: Tensor) -> "Mask":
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
