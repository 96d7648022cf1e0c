"""torch has few operations for unsigned dtypes above 8 bits. To move such values, their bits are viewed as signed."""

import torch
from torch import Tensor

from pyhybrid._engine.aggregate import aggregate
from pyhybrid._planning.plan import ListedPlan
from pyhybrid._planning.selection import Spans
from pyhybrid._runtime.modes import outside_modes, tracing

#: The signed dtype of the same width.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_THREADED_FROM = 1 << 16


def as_signed(values: Tensor) -> Tensor:
    """View the bits of such values as signed."""
    return values.view(SIGNED[values.dtype])


def take_rows(values: Tensor, rows: Tensor | Spans) -> Tensor:
    """Return `values.index_select(0, rows)`, for any dtype. The rows are known to be in range."""
    if isinstance(rows, Spans):
        copied = rows.of_rows(values)
        if copied is not None:
            return copied
        rows = outside_modes(rows.listed, len(values))
    if values.dtype in SIGNED:
        return as_signed(values).index_select(0, rows).view(values.dtype)
    # torch gathers single values on one thread.
    if (
        values.ndim == 1
        and not tracing()
        and values.is_cpu
        and values.is_floating_point()
        and len(rows) >= _THREADED_FROM
    ):
        plan = outside_modes(ListedPlan, [(len(rows),), (len(values),)], [None, rows], len(rows), values.device)
        return aggregate(plan, values)
    # Its backward pass is far slower with int32.
    return values.index_select(0, rows.long() if values.requires_grad else rows)
