"""The indices, values and shapes of matrices that are given by their diagonals or by compressed rows."""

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


def of_compressed_rows(pointers: Any, columns: Any, shape: Sequence[int] | None) -> tuple[Tensor, Sequence[int]]:
    """Return the indices and the shape of a matrix in CSR form."""
    starts = checks.indices(pointers, "crow_indices", ("rows + 1",)).long()
    columns = checks.indices(columns, "col_indices", ("nnz",)).long()
    checks.same_device(starts.device, columns.device, "crow_indices and col_indices")
    counts = starts.diff()
    if not len(starts) or starts[0] != 0 or starts[-1] != len(columns) or (counts < 0).any():
        raise InputError(f"crow_indices must rise from 0 to the number of entries, {len(columns)}")
    if shape is None:
        shape = (len(counts), max(int(columns.max()) + 1, 0) if len(columns) else 0)
    elif checks.sizes(shape, "shape")[:1] != (len(counts),):
        raise InputError(f"shape is {list(shape)}, but crow_indices describes {len(counts)} rows")
    return torch.stack([torch.repeat_interleave(counts, output_size=len(columns)), columns]), shape
