"""Hands large, well-filled products of masked or plain operands to a batched matrix product."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyhybrid._kernels import dense
from pyhybrid._kernels.choice import Kernels
from pyhybrid._kernels.expression import Kind, where
from pyhybrid._kernels.task import OUT, SHARED, Leg, Operands, Task, accumulator, counting, kind_of, read
from pyhybrid._kernels.walk import Grid, Walk
from pyhybrid._runtime import private

#: Returns a tensor in row-major order.
Copy = Callable[[Tensor], Tensor]
_EXACT_IN_FLOAT32 = 1 << 24
_MASKS = Leg(1, torch.float32), Leg(2, torch.float32)
_PRODUCT_OF_MASKS = Task("sum", (read(0, _MASKS[0]) * read(1, _MASKS[1]),), _MASKS, (Leg(OUT, torch.float32),))


def suits(walk: Walk, task: Task, by_fused_rows: bool) -> bool:
    """Tell whether a task is better done as a matrix product."""
    grid = walk.grid
    if grid is None or grid.listed or task.factors is None or len(task.factors) != 2 or task.role == SHARED:
        return False
    legs = [task.operands[number] for number in task.factors]
    first, second = (leg.role for leg in legs)
    # Every axis and mask must belong to one of the two matrices, or to their product.
    if len({first, second, task.role}) < 3 or len(walk.columns) > 3:
        return False
    if not all(axis.strides[first] or axis.strides[second] for axis in grid.outer + grid.inner):
        return False
    if task.heads > 1 and not any(leg.per_head for leg in legs):
        return False
    if not by_fused_rows:
        return True
    rows = math.prod(axis.size for axis in grid.outer if not axis.strides[second])
    columns = math.prod(axis.size for axis in grid.outer if not axis.strides[first])
    channels = max(task.width(leg) for leg in (*legs, *task.results))
    # Nanoseconds for one candidate term, all channels together. Moving channels to the front is paid by the element.
    moves, candidates = (1 / rows + 1 / columns + 1 / grid.span) * (1.0 if channels > 1 else 0.3), walk.rows * grid.span
    if walk.device.type != "cpu":
        # Estimates for an H100: its arithmetic, its memory, ten launches, and two loads a term from its cache.
        return channels * (4e-5 + 8e-3 * moves) + 50_000 / candidates < max(channels, 4) * 1e-3
    by_gemm = channels * (0.008 + moves) + 50_000 / candidates
    by_rows = 0.3 + math.sqrt(math.prod(_fills(walk, grid))) * (0.2 + channels * 0.03)
    return by_gemm < by_rows


def counts(walk: Walk, task: Task, kernels: Kernels) -> Tensor | None:
    """Count each row's terms as the product of the operands' masks, if that suits."""
    grid = walk.grid
    if task is not counting(OUT) or grid is None or len(walk.columns) != 3 or grid.span > _EXACT_IN_FLOAT32:
        return None
    product = _PRODUCT_OF_MASKS
    if not suits(walk, product, kernels.fused):
        return None
    flags = []
    for leg in product.operands:
        mask = grid.masks[leg.role]
        flags.append(torch.ones(walk.sizes[leg.role], dtype=torch.bool, device=walk.device) if mask is None else mask)
    if kernels.name == "numba" and all(axis.strides[1] and axis.strides[2] for axis in grid.inner):
        on_bits = functools.partial(_product_of_bits, kernels)
        return _multiplied(walk, product, [one[:, None] for one in flags], kernels, torch.int64, on_bits)
    return _multiplied(walk, product, [one.view(torch.uint8).float()[:, None] for one in flags], kernels, torch.int64)


def _product_of_bits(
    kernels: Kernels, left: Tensor, left_axes: list[int], right: Tensor, right_axes: list[int], kept: list[int]
) -> Tensor:
    """Do what `_product` does for booleans on the CPU, where both have every summed axis."""
    sizes = dict(zip(left_axes + right_axes, left.shape + right.shape, strict=True))
    batch = [axis for axis in kept if axis in left_axes and axis in right_axes]
    summed = [axis for axis in left_axes if axis not in kept]
    matrices, found = [], list(batch)
    for flags, axes in ((left, left_axes), (right, right_axes)):
        own = [axis for axis in kept if axis in axes and axis not in batch]
        shape = [math.prod([sizes[axis] for axis in group]) for group in (batch, own, summed)]
        matrices.append(flags.permute([axes.index(axis) for axis in batch + own + summed]).reshape(shape))
        found += own
    counted = kernels.rows.common_flags(*matrices)
    return counted.view([sizes[axis] for axis in found]).permute([found.index(axis) for axis in kept])


def _fills(walk: Walk, grid: Grid) -> list[float]:
    """Return the share of each role's mask that is True."""
    return walk.remember(
        "fills", lambda: [1.0 if mask is None else int(mask.count_nonzero()) / len(mask) for mask in grid.masks]
    )


def _padding(walk: Walk, grid: Grid, role: int) -> Tensor | None:
    """Return a role's mask, unless it is known to be True everywhere. Asking a GPU would wait for it."""
    return None if walk.device.type == "cpu" and _fills(walk, grid)[role] == 1 else grid.masks[role]


def reduce_rows(walk: Walk, task: Task, operands: Operands, kernels: Kernels) -> Tensor | None:
    """Return the sum of products, or None if it is left to the row kernel."""
    grid, (result,) = walk.grid, task.results
    assert grid is not None and task.factors is not None  # noqa: PT018
    if task.accumulator(0) is torch.int64:
        return None
    legs, rows, is_padded = [task.operands[number] for number in task.factors], [], False
    # A GPU multiplies half precision many times as fast, and adds in float32 too.
    is_native = walk.device.type != "cpu" and all(leg.dtype is result.dtype for leg in legs)
    for number, leg in zip(task.factors, legs, strict=True):
        values, mask = operands[number], _padding(walk, grid, leg.role)
        assert isinstance(values, Tensor)
        values = (values if is_native else values.to(task.dtype)).reshape(-1, task.width(leg))
        if mask is not None:
            values, is_padded = _zeroed(values, mask, kernels), True
        rows.append(values)
    out = _multiplied(walk, task, rows, kernels, result.dtype)
    if not is_padded:
        return out
    # A zero that stands for padding turns an infinity into NaN.
    is_sound = out.sum(dtype=task.dtype).isfinite()
    if out.is_cpu or not kernels.fused or task.dtype.is_complex:
        return out if is_sound else None
    return torch.where(is_sound, out, kernels.rows.reduce_rows(_unless(is_sound, walk, grid), task, operands)[0])


def _unless(flag: Tensor, walk: Walk, grid: Grid) -> Walk:
    """Return a walk that has no terms if a flag is True, which the host need not know."""
    masks, own = list(grid.masks), grid.masks[walk.role]
    masks[walk.role] = (~flag).repeat(walk.rows) if own is None else own & ~flag
    return dataclasses.replace(walk, grid=grid._replace(masks=tuple(masks)))


def _multiplied(
    walk: Walk,
    task: Task,
    rows: list[Tensor],
    kernels: Kernels,
    dtype: torch.dtype,
    product: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Multiply the factors' rows, which hold zeros as padding."""
    grid, (result,) = walk.grid, task.results
    assert grid is not None and task.factors is not None  # noqa: PT018
    legs = [task.operands[number] for number in task.factors]
    left, right = (
        _unfold(grid, task, leg, (legs[0].role, legs[1].role), values.contiguous(), kernels.rows.contiguous)
        for leg, values in zip(legs, rows, strict=True)
    )
    count = len(grid.outer) + len(grid.inner)
    own = _own_sizes(task, result)
    kept = [*range(len(grid.outer)), *(count + n for n in range(2) if own[n] > 1)]
    with torch.autocast(walk.device.type, enabled=False):
        out = (product or _product)(*left, *right, kept)
    out, mask = kernels.rows.contiguous(out).to(dtype), _padding(walk, grid, task.role)
    if mask is not None:
        out = _zeroed(out.view(walk.rows, -1), mask, kernels)
    return private.untracked_view(out, walk.shapes[task.role] + result.shape)


def _zeroed(rows: Tensor, mask: Tensor, kernels: Kernels) -> Tensor:
    """Return rows with zeros where a mask is False. On the CPU, torch's `where` takes several times as long."""
    if kernels.name != "numba":
        return rows.where(mask[:, None], 0)
    count = rows.shape[0]
    walk = Walk(OUT, ((count,), ()), rows.device, count, None, (None,), 1)
    return kernels.rows.reduce_rows(walk, _zeroing(rows.dtype, rows.shape[1]), (rows, mask))[0]


@functools.cache
def _zeroing(dtype: torch.dtype, width: int) -> Task:
    row, flag = Leg(OUT, dtype, (width,), axis=int(width > 1)), Leg(OUT, torch.bool)
    kept = where(read(1, flag), read(0, row), 0)
    real = accumulator(dtype) if kind_of(dtype) is Kind.REAL else torch.float32
    return Task("sum", (kept,), (row, flag), (row,), real, 1, (1, width) if width > 1 else (1,))


def _product(left: Tensor, left_axes: list[int], right: Tensor, right_axes: list[int], kept: list[int]) -> Tensor:
    summed = [axis for axis in left_axes if axis in right_axes and axis not in kept]
    if (len(left_axes), len(right_axes), len(kept), len(summed)) == (2, 2, 2, 1) and set(kept) < {
        *left_axes,
        *right_axes,
    }:
        rows, weight = left.movedim(left_axes.index(summed[0]), 1), right.movedim(right_axes.index(summed[0]), 1)
        if kept[0] not in left_axes:
            rows, weight = weight, rows
        kernels = dense.kernels_of(rows, weight)
        if kernels is not None:
            return kernels.linear(rows, weight)
    return torch.einsum(left, left_axes, right, right_axes, kept)


def _own_sizes(task: Task, leg: Leg) -> tuple[int, int]:
    return task.heads if leg.per_head else 1, task.channels[leg.axis]


def _unfold(
    grid: Grid, task: Task, leg: Leg, roles: tuple[int, int], values: Tensor, contiguous: Copy
) -> tuple[Tensor, list[int]]:
    """Return an operand with a dim for each axis that it varies along, and those axes."""
    heads, channels = _own_sizes(task, leg)
    axes = [(axis.size, axis.strides[leg.role] * heads * channels) for axis in grid.outer + grid.inner]
    axes += [(heads, channels), (channels, 1)]
    labels = [label for label, (size, stride) in enumerate(axes) if stride and size > 1]
    # Batch axes go first, as the matrix product wants them. Left to einsum, this copy is several times slower.
    batch = [n for n, axis in enumerate(grid.outer) if all(axis.strides[role] for role in roles)]
    batch += [len(axes) - 2, len(axes) - 1]
    labels.sort(key=lambda label: (0, 0) if label in batch else (1, -axes[label][1]))
    return contiguous(values.as_strided([axes[n][0] for n in labels], [axes[n][1] for n in labels])), labels
