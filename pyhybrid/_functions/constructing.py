"""The indices, values and shapes of a matrix that is given by its diagonals."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions import diagonals
from pyhybrid._tensor.interop import Parts
from pyhybrid.checks import InputError


def of_diagonals(given: Any, offsets: int | Sequence[int], shape: Sequence[int] | None) -> Parts:
    """Return the parts of a matrix with one diagonal, or with one for each of several offsets."""
    listed = checks.tensor(offsets, "offsets")
    places = checks.indices(listed.reshape(-1), "offsets", ("diagonals",)).tolist()
    values = [checks.tensor(part, "a diagonal") for part in (given if listed.ndim else [given])]
    if not places or len(values) != len(places) or len(set(places)) != len(places):
        raise InputError(f"offsets is {places}, for {len(values)} diagonals; give each diagonal an offset of its own")
    if shape is None:
        sides = [len(part) + abs(offset) for part, offset in zip(values, places, strict=True) if part.ndim]
        if not sides:
            raise InputError("the diagonals are numbers, so pass a shape")
        shape = (sides[0], sides[0])
    sizes = checks.sizes(shape, "shape")
    if len(sizes) != 2:
        raise InputError(f"shape is {list(sizes)}; give the numbers of rows and columns")

    # Numbers and lists go where the tensors are.
    device = next((part.device for part in values if not part.is_cpu), values[0].device)
    rows = [_along_diagonal(part.to(device), offset, sizes) for part, offset in zip(values, places, strict=True)]
    if any(part.shape[1:] != rows[0].shape[1:] for part in rows):
        raise InputError(f"the diagonals have the dense shapes {[list(part.shape[1:]) for part in rows]}; use one")
    indices = torch.cat([diagonals.coordinates_of(sizes, offset, device) for offset in places], 1)
    return indices, torch.cat(rows), sizes


def _along_diagonal(values: Tensor, offset: int, shape: tuple[int, ...]) -> Tensor:
    length = diagonals.length_of(shape, offset)
    if values.ndim and len(values) not in (1, length):
        raise InputError(f"diagonal {offset} has {len(values)} values, but in the shape {list(shape)} it has {length}")
    return values.expand(length, *values.shape[1:])
