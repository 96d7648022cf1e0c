"""Reduces a message over a plan's terms. Every product, reduction and gather in the library comes through here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import messages, reductions, vectors
from pyhybrid._engine.broadcast import spread
from pyhybrid._engine.graphs import AnyPlan, DeferredPlan
from pyhybrid._engine.messages import Lowered, Message, applying
from pyhybrid._kernels.task import OUT, Shape
from pyhybrid._runtime.cache import memoized
from pyhybrid._runtime.modes import untraced
from pyhybrid.checks import InputError

_FIRST_OPERAND = (1,)


def aggregate(plan: AnyPlan, values: Tensor | None, reduction: str = "sum", widen: bool = False) -> Tensor:
    """Reduce the rows of a plan's only operand. Missing values are ones."""
    if values is None:
        return reduce_message(plan, applying("product", (), torch.get_default_dtype()), (), reduction)
    return reduce_message(plan, applying("product", _FIRST_OPERAND), (values,), reduction, widen)


def reduce_message(
    plan: AnyPlan, message: Message, operands: Sequence[Tensor | float], reduction: str = "sum", widen: bool = False
) -> Tensor:
    """Reduce a message over the terms of each output row. With `widen`, sums and products of integers are int64."""
    if torch.compiler.is_dynamo_compiling():
        if isinstance(plan, DeferredPlan):
            return plan.reduce_message(message, operands, reduction, widen)
        return untraced(reduce_message, plan, message, operands, reduction, widen)  # after a graph break
    found = lowered(plan, message, operands)
    return reductions.reduce(plan, found.task, found.arranged(operands, plan.shapes), reduction, widen)


def lowered(plan: AnyPlan, message: Message, operands: Sequence[Tensor | float]) -> Lowered:
    """Return a message's task for these operands."""
    shapes, dtypes = [], []
    for values, role in zip(operands, message.roles, strict=True):
        if isinstance(values, Tensor):
            shapes.append(_row_shape(values, plan.shapes[role] if role >= OUT else ()))
            dtypes.append(values.dtype)
        else:
            shapes.append(())
            dtypes.append(torch.float64 if isinstance(values, float) else torch.int64)
    return _lower(message, tuple(shapes), tuple(dtypes))


def _row_shape(values: Tensor, rows: Shape) -> Shape:
    shape = tuple(values.shape)
    if shape[: len(rows)] != rows:
        raise InputError(f"values have shape {list(shape)}, but their indices or mask need {list(rows)} first")
    return shape[len(rows) :]


@memoized
def _lower(message: Message, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]) -> Lowered:
    lower = vectors.lower if message.text.startswith(vectors.MARK) else messages.lower
    return lower(message, shapes, dtypes)


def counts(plan: AnyPlan) -> Tensor:
    """Return the number of terms in each output row."""
    if torch.compiler.is_dynamo_compiling():
        return reduce_message(plan, applying("product", (), torch.int64), ())
    return reductions.counts(plan)


def with_empty(plan: AnyPlan, out: Tensor, empty: complex) -> Tensor:
    """Give the rows without terms another value."""
    return torch.where(
        spread(counts(plan) > 0, out.ndim), out, out.new_full((), checks.storable(empty, out.dtype, "empty"))
    )


def is_integral(dtype: torch.dtype) -> bool:
    """Tell whether a dtype holds integers or booleans."""
    return not (dtype.is_floating_point or dtype.is_complex)
