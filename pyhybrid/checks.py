"""Validation of arguments, and the wording of the errors."""

import numbers
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Dims = int | Iterable[int] | None

#: The reductions that are no fold of their terms, and that give floats.
STATISTICS = ("logsumexp", "var", "std")
REDUCTIONS = ("sum", "mean", "max", "min", "mul", "any", *STATISTICS)
_ALIASES = {"add": "sum", "prod": "mul", "amax": "max", "amin": "min"}
_LARGEST_SIZE = 2**63 - 1
#: torch can convert these, and do little else with them.
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


class InputError(ValueError, AssertionError):
    """An argument has a bad value, shape or type. No kernel has run on it."""


class IndexingError(InputError, IndexError):
    """What is between square brackets does not fit the tensor."""


def reduction(name: str, argument: str) -> str:
    """Return the canonical name of a reduction."""
    if name in REDUCTIONS:
        return name
    if isinstance(name, str) and name in _ALIASES:
        return _ALIASES[name]
    raise InputError(f"{argument} is {name!r}; use one of {', '.join(REDUCTIONS)}")


def instance[T](value: Any, kind: type[T], argument: str) -> T:
    """Return `value` if it is a `kind`."""
    if not isinstance(value, kind):
        raise InputError(f"{argument} must be a {kind.__name__}, got a {type(value).__name__}")
    return value


def function(value: Any, argument: str) -> None:
    """Check that `value` can be called."""
    if not callable(value):
        raise InputError(f"{argument} must be a function, got {value!r}")


def integer(value: Any, argument: str) -> int:
    """Return a Python int for anything that can serve as an index."""
    if isinstance(value, bool):
        raise InputError(f"{argument} must be an integer, got {value}")
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{argument} must be an integer, got {value!r}") from None


def size(value: Any, argument: str) -> int:
    """Return the length of an axis."""
    length = integer(value, argument)
    if not 0 <= length <= _LARGEST_SIZE:
        raise InputError(f"{argument} is {length}; a size must lie between 0 and 2**63 - 1")
    return length


def sizes(values: Any, argument: str) -> tuple[int, ...]:
    """Return a shape as a tuple."""
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise InputError(f"{argument} must be a sequence of sizes, got {values!r}")
    return tuple(size(value, f"a size in {argument}") for value in values)


def dim(value: Any, ndim: int, argument: str, structural: int | None = None) -> int:
    """Return a dim counted from the front. With `structural`, it must be among that many leading dims."""
    given = value if type(value) is int else integer(value, argument)
    if not -ndim <= given < ndim:
        valid = f"use {-ndim} to {ndim - 1}" if ndim else "it has none to choose from"
        raise InputError(f"{argument} is {given}, out of range for a tensor with {ndim} dims; {valid}")
    # On a recompile, Dynamo may have made either number symbolic, and such dims cannot be sorted. So pin it.
    position = operator.index(given % ndim)
    if structural is not None and position >= structural:
        raise InputError(
            f"{argument} is {given}, which is a dense dim; choose one of the first {structural} dims "
            "(negative dims count from the end of the whole shape)"
        )
    return position


def dims(values: Any, ndim: int, argument: str, structural: int | None = None) -> tuple[int, ...]:
    """Return one dim or several as a tuple without repeats, in the order given."""
    if isinstance(values, int) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        return (dim(values, ndim, argument, structural),)
    positions = tuple(dim(value, ndim, argument, structural) for value in values)
    if len(set(positions)) != len(positions):
        raise InputError(f"{argument} is {list(positions)}, which repeats a dim; name each once")
    return positions


def slice_bounds(item: slice, length: int) -> tuple[int, int, int]:
    """Return the start, stop and positive step of a slice, within an axis of `length`."""
    try:
        start, stop, step = item.indices(length)
    except (TypeError, ValueError) as error:
        raise IndexingError(f"{item} cannot index: {error}") from None
    if step < 0:
        raise IndexingError(f"{item} has a negative step, which must be given as a Python int")
    return start, max(start, stop), step


def either(dims: Dims, dim: Dims) -> Dims:
    """Merge the keywords `dims` and `dim`."""
    if dims is not None and dim is not None:
        raise InputError(f"got both dims={dims} and dim={dim}; they mean the same, so pass one")
    return dim if dims is None else dims


def holds(dtype: torch.dtype, value: Any) -> bool:
    """Tell whether a number can be stored in `dtype`, up to the rounding of floats."""
    if isinstance(value, complex):
        return dtype.is_complex
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(value) < float("inf")
    if dtype is torch.bool:
        return value in (0, 1)
    return bool(torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value))


def storable(value: Any, dtype: torch.dtype, argument: str) -> Any:
    """Return a Python number that `dtype` can hold."""
    if getattr(value, "ndim", None) == 0:
        value = tensor(value, argument).item()
    if not isinstance(value, numbers.Number) or not holds(dtype, value):
        raise InputError(f"{argument} is {value!r}; it must be a number that {dtype} can hold")
    return value


def carries_mask(value: object) -> bool:
    """Tell whether a value is one of NumPy's or torch's masked arrays."""
    return type(value) is not Tensor and isinstance(value, (np.ma.MaskedArray, torch.masked.MaskedTensor))


def _holds_mask(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_holds_mask(item) for item in value if not isinstance(item, (int, float)))
    return carries_mask(value)


def tensor(value: Any, argument: str) -> Tensor:
    """Return a strided tensor with memory of its own, for any tensor, a NumPy array or nested lists."""
    if type(value) is not Tensor:
        value = _as_tensor(value, argument)
    if value.layout is not torch.strided or value.is_nested:
        raise InputError(_layout_message(value, argument))
    return value


def _as_tensor(value: Any, argument: str) -> Tensor:
    if _holds_mask(value):
        raise InputError(
            f"{argument} holds a numpy.ma or torch.masked array, whose mask would be lost here; "
            "MaskedTensor(array) keeps it, and .fill_masked(value) on that gives a plain tensor"
        )
    if isinstance(value, Tensor):
        return value if torch.compiler.is_compiling() else _with_own_memory(value)
    if hasattr(value, "_structure"):
        raise InputError(
            f"{argument} must be a plain tensor, got a {type(value).__name__}; "
            "if its missing entries should count as zeros, call .to_dense() on it"
        )
    try:
        # torch refuses negative strides, and shares memory with any other array.
        return torch.as_tensor(value.copy() if hasattr(value, "strides") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{argument} must be a tensor, an array or nested lists of numbers, got a {type(value).__name__} ({error})"
        ) from None


def _with_own_memory(value: Tensor) -> Tensor:
    """Copy a subclass that only wraps other tensors, such as PyG's `EdgeIndex`: a kernel would find no data in it."""
    wraps = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if not wraps or value.layout is not torch.strided:
        return value
    plain = torch.empty(value.shape, dtype=value.dtype, device=value.device)
    plain.copy_(value)
    return plain


def _layout_message(value: Tensor, argument: str) -> str:
    if value.is_nested:
        return f"{argument} is a nested tensor; convert it with MaskedTensor.from_list(nested.unbind())"
    return (
        f"{argument} has layout {value.layout}; call .to_dense() on it, "
        "or convert it with SparseTensor.from_torch_sparse_coo(x.to_sparse_coo())"
    )


def indices(value: Any, argument: str, layout: tuple[str, ...]) -> Tensor:
    """Return an integer tensor with one dim for each name in `layout`."""
    index = tensor(value, argument)
    if index.is_floating_point() or index.is_complex() or index.dtype is torch.bool:
        if index.numel():
            # `.long()` would turn a mask into the indices 0 and 1.
            way = (
                "; .nonzero() finds where a mask is True" if index.dtype is torch.bool else ", for example with .long()"
            )
            raise InputError(f"{argument} has dtype {index.dtype}; pass integers{way}")
        index = index.long()
    elif index.dtype in _WIDE_UNSIGNED:
        index = index.long()
    if index.ndim != len(layout):
        raise InputError(f"{argument} has shape {list(index.shape)}; it must be [{', '.join(layout)}]")
    return index


def in_range(low: int, high: int, length: int, argument: str, axis: str) -> None:
    """Check that indices whose extremes are `low` and `high` fit an axis."""
    if low < 0:
        raise InputError(f"{argument} holds {low} for {axis}; indices count from 0 and cannot be negative")
    if high >= length:
        raise InputError(f"{argument} holds {high}, out of range for {axis}, of size {length}; it must be smaller")


def same_device(first: torch.device, second: torch.device, names: str) -> None:
    """Check that two things live on one device."""
    if first != second:
        raise InputError(f"{names} are on different devices, {first} and {second}; move one with .to(device)")
