"""torch has few operations for unsigned dtypes above 8 bits. To move such values, their bits are viewed as signed."""

import torch
from torch import Tensor

#: The signed dtype of the same width.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def as_signed(values: Tensor) -> Tensor:
    """View the bits of such values as signed."""
    return values.view(SIGNED[values.dtype])


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return `values.index_select(0, rows)`, for any dtype."""
    if values.dtype in SIGNED:
        return as_signed(values).index_select(0, rows).view(values.dtype)
    return values.index_select(0, rows)
