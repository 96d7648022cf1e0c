"""What a fill value stands for: the absent entries of each cell that it covers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, counts, is_integral
from pyhybrid._engine.autograd import wants_gradient
from pyhybrid._engine.broadcast import spread, trimmed
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._kernels.task import Shape
from pyhybrid._planning.equations import letters, narrowed
from pyhybrid._planning.structures import Full, Pattern
from pyhybrid._runtime.modes import tracing, under_transform
from pyhybrid._runtime.precision import widest_float
from pyhybrid._tensor.base import Hybrid
from pyhybrid.checks import InputError

#: A dense intermediate may always have this many elements.
_SMALL = 1 << 24


def is_small(shape: Sequence[int], *inputs: Tensor | None) -> bool:
    """Tell whether a dense intermediate is small, or no larger than the inputs."""
    return math.prod(shape) <= _SMALL + sum([part.numel() for part in inputs if part is not None])


def require_small(shape: Sequence[int], *inputs: Tensor | None) -> None:
    """Refuse to make a sparse tensor dense unasked."""
    if not is_small(shape, *inputs):
        raise InputError(
            f"the fill value, or a stack's attrs, would vary over the dense shape {list(shape)}; "
            "call .to_dense() first, on a slice at a time if need be"
        )


def written_out(tensor: Hybrid, name: str) -> Tensor:
    """Return a tensor with a fill value as a plain one, for a function that must visit every position."""
    if not is_small(tensor.shape, tensor._values, tensor._fills()):
        raise InputError(
            f"with this fill value, {name} needs the whole shape, {list(tensor.shape)}; call .to_dense() first, "
            "or .with_fill(None) if only the entries should count"
        )
    return tensor.to_dense()


def cell_plan(pattern: Pattern, cells: Shape) -> AnyPlan:
    """Return the plan that reduces a pattern over the dims where `cells` is 1."""
    equation = f"{letters(len(cells))}->{narrowed(cells, pattern.shape)}"
    return lookup.plan_onto(equation, Full(cells, pattern.device), pattern)


def absent(pattern: Pattern, cells: Shape, ndim: int) -> Tensor:
    """Count the absent entries in each cell, as a tensor of `ndim` dims."""
    volume = math.prod([size for size, cell in zip(pattern.shape, cells, strict=True) if cell == 1])
    stored = spread(counts(cell_plan(pattern, cells)), ndim)
    return volume - stored if volume < 2**63 else float(volume) - stored.to(widest_float(stored.device))


def at_entries(plain: Tensor, pattern: Pattern) -> Tensor:
    """Return the rows of a tensor that broadcasts over the pattern's shape, one for each entry or one for all."""
    cells = tuple(plain.shape[: len(pattern.shape)])
    if all(size == 1 for size in cells):
        return plain.reshape(1, *plain.shape[len(cells) :])
    equation = f"{narrowed(cells, pattern.shape)}->{letters(len(cells))}"
    return aggregate(lookup.plan_onto(equation, pattern, Full(cells, plain.device)), plain)


def is_exposed(operand: Any) -> bool:
    """Tell whether values that are never used could still do harm: as a NaN in a gradient, or as a divisor."""
    if not isinstance(operand, Tensor) or operand.dtype is torch.bool:
        return False
    return operand.ndim > 0 if is_integral(operand.dtype) else wants_gradient([operand]) or under_transform()


def guarded(operands: Sequence[Any], used: Tensor) -> list[Any]:
    """Replace what is not `used` by ones, where it could do harm."""
    return [torch.where(used, part, 1) if is_exposed(part) else part for part in operands]


def canonical_fill(fill: Tensor, constant: bool) -> Tensor | int:
    """Return a computed fill value as it is kept: as the number 0, if it is that and has no derivative."""
    fill = trimmed(fill.detach() if constant else fill)
    if tracing() or under_transform() or fill.requires_grad or not (fill.is_cpu or fill.ndim) or fill.any():
        return fill
    return fill if not fill.ndim and fill.is_floating_point() and fill.signbit() else 0


def dense_fill(tensor: Hybrid) -> Tensor:
    """Return the fill value with the whole dense shape."""
    fill = tensor._fills()
    return fill.expand(fill.shape[: tensor._structural_dim] + tensor.denseshape)


def mapped[H: Hybrid](tensor: H, function: Callable[[Tensor], Tensor], linear: bool = False) -> H:
    """Apply a function that acts on trailing dense dims to the values, and to the fill value."""
    result = tensor._like(tensor._structure, function(tensor._entries()))
    if tensor._has_fill:
        fill = dense_fill(tensor)
        if is_exposed(fill):
            (fill,) = guarded([fill], absent(tensor._structure, fill.shape[: tensor._structural_dim], fill.ndim) > 0)
        result._fill = canonical_fill(function(fill), linear and tensor._has_zero_fill)
    return result
