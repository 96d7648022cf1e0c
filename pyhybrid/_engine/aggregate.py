"""Every reduction over a plan, with the rules for dtypes and dense shapes."""

import math
from typing import cast

import torch
from torch import Tensor

from pyhybrid._engine import autograd
from pyhybrid._engine.autograd import AnyPlan, Call, Form, reduce_terms
from pyhybrid._engine.broadcast import line_up, padded, spread, with_dense_dims
from pyhybrid._kernels.roles import LEFT, OUT, RIGHT
from pyhybrid._kernels.walk import Leg, accumulator
from pyhybrid._planning.plan import Plan, Shape
from pyhybrid._runtime import memory
from pyhybrid._runtime.cache import memoized
from pyhybrid._runtime.memory import TOO_DENSE
from pyhybrid._runtime.modes import under_transform
from pyhybrid.checks import InputError, same_device

_SCALARS = (Leg(1, 1), Leg(1, 1), Leg(1, 1))


def promoted(left: Tensor | None, right: Tensor | None) -> torch.dtype:
    """Return the dtype of a product. Missing values are ones that suit any dtype."""
    if left is None:
        return torch.get_default_dtype() if right is None else right.dtype
    return left.dtype if right is None or right.dtype == left.dtype else torch.promote_types(left.dtype, right.dtype)


def is_integral(dtype: torch.dtype) -> bool:
    """Tell whether a dtype holds integers or booleans."""
    return not (dtype.is_floating_point or dtype.is_complex)


def aggregate(
    plan: AnyPlan, left: Tensor | None, right: Tensor | None, reduction: str, widen: bool = False, summed: int = 0
) -> Tensor:
    """Reduce `left * right` over the terms of each output row.

    With `widen`, sums and products of integers are int64. The last `summed` dense dims are summed too.
    """
    key = None
    if left is not None and isinstance(plan, Plan) and not torch.compiler.is_dynamo_compiling():
        other = None if right is None else (right.shape, right.dtype, right.device)
        key = (reduction, widen, summed, left.shape, left.dtype, left.device, other)
        if call := plan.calls.get(key):
            out = reduce_terms(plan, call, (left, right))
            return averaged(plan, out) if reduction == "mean" else out

    dtype, given = promoted(left, right), (left, right)
    shapes = (None if left is None else left.shape, None if right is None else right.shape)
    form, expansions = _form(plan.shapes, *shapes, summed)
    if left is not None:
        left = prepared(left, plan, len(plan.shapes[LEFT]), dtype, expansions[0])
    if right is not None:
        right = prepared(right, plan, len(plan.shapes[RIGHT]), dtype, expansions[1])
    wide = accumulator(dtype)
    require_result(plan, form, wide)
    if widen and wide is torch.int64 and reduction in ("sum", "mul"):
        dtype = wide

    direct = reduction == "sum" or (reduction in ("mean", "max", "min") and dtype is wide and dtype.is_floating_point)
    if key is not None and direct and left is given[0] and right is given[1]:
        cast(Plan, plan).calls[key] = Call(form, OUT, "sum" if reduction == "mean" else reduction, dtype)
    if reduction == "sum":
        return reduce_terms(plan, Call(form, OUT, "sum", dtype), (left, right))
    if reduction == "any":
        return _first_terms(plan, form, left, right, dtype)
    if reduction == "mul":
        out = _product(plan, Call(form, OUT, "mul", wide), left, right)
    elif reduction == "mean":
        out = reduce_terms(plan, Call(form, OUT, "sum", wide), (left, right))
        if wide is torch.int64:
            out, dtype = out.float() if plan.device.type == "mps" else out.double(), torch.get_default_dtype()
        out = averaged(plan, out)
    elif dtype.is_complex:
        raise InputError(f"{reduction} needs real values, got {dtype}; take .abs() or .real first")
    else:
        out = reduce_terms(plan, Call(form, OUT, reduction, wide), (left, right))
    return out if out.dtype == dtype else out.to(dtype)


def highest_rank(plan: AnyPlan, extremum: Tensor, values: Tensor, ranks: Tensor) -> Tensor:
    """Return, in each row, the highest of the right operand's `ranks` at which the left one's `values` attain it."""
    form, _ = _form(plan.shapes, values.shape, ranks.shape, 0)
    gate = (extremum.detach().to(ranks.dtype), values.detach().to(ranks.dtype), None)
    return reduce_terms(plan, Call(form, OUT, "max", ranks.dtype), (None, ranks), gate)


def require_result(plan: AnyPlan, form: Form, dtype: torch.dtype) -> None:
    """Refuse a result that cannot fit."""
    memory.require(math.prod(form.shapes[OUT]) * dtype.itemsize, plan.device, "the result", TOO_DENSE)


def averaged(plan: AnyPlan, sums: Tensor) -> Tensor:
    """Divide each row of fresh sums by its number of terms, in place."""
    key = (sums.dtype, sums.ndim)
    return sums.div_(plan.remember(key, lambda: spread(counts(plan).clamp_min(1).to(sums.dtype), sums.ndim)))


def counts(plan: AnyPlan) -> Tensor:
    """Return the number of terms in each output row."""
    call = Call(Form(plan.shapes, _SCALARS), OUT, "sum", torch.int64)
    return plan.remember("counts", lambda: reduce_terms(plan, call, (None, None)))


@memoized
def _form(
    rows: tuple[Shape, Shape, Shape], left: Shape | None, right: Shape | None, summed: int
) -> tuple[Form, list[Shape | None]]:
    """Return the form of a product, and for each operand the shape to expand it to, if it needs that."""
    dense = []
    for shape, leading in ((left, rows[LEFT]), (right, rows[RIGHT])):
        if shape is not None and tuple(shape[: len(leading)]) != leading:
            raise InputError(f"values have shape {list(shape)}, but their indices or mask need {list(leading)} first")
        dense.append(() if shape is None else tuple(shape[len(leading) :]))
    result, needed, legs = line_up(dense[0], dense[1], summed)
    shapes, expansions = [], []
    for leading, has, needs in zip(rows[LEFT:], dense, needed, strict=True):
        expansion = None if padded(has, len(needs)) == needs else leading + needs
        expansions.append(expansion)
        shapes.append(expansion or leading + has)
    return Form((rows[OUT] + result, shapes[0], shapes[1]), legs), expansions


def prepared(values: Tensor, plan: AnyPlan, structural: int, dtype: torch.dtype, expansion: Shape | None) -> Tensor:
    """Return an operand as a kernel can read it: of a dtype that suits `dtype`, expanded after `structural` dims."""
    same_device(values.device, plan.device, "the values and their indices or mask")
    # The kernels convert as they read, between dtypes that they accumulate alike.
    if values.dtype != dtype and accumulator(values.dtype) != accumulator(dtype):
        values = values.to(dtype)
    if expansion is not None:
        values = with_dense_dims(values, structural, len(expansion) - structural).expand(expansion)
    return values


def _product(plan: AnyPlan, call: Call, left: Tensor | None, right: Tensor | None) -> Tensor:
    """Multiply the terms, with derivatives up to the second that are right where factors are zero."""
    if is_integral(call.dtype) or not (autograd.wants_gradient((left, right)) or under_transform()):
        return reduce_terms(plan, call, (left, right))
    operands = [None if values is None else values.to(call.dtype) for values in (left, right)]
    zeros = [None if values is None else values == 0 for values in operands]
    nonzero, flags, vanishing = [], [], []
    for values, zero in zip(operands, zeros, strict=True):
        nonzero.append(None if values is None or zero is None else torch.where(zero, 1, values))
        vanishing.append(None if values is None or zero is None else torch.where(zero, values, 0))
        flags.append(None if zero is None else zero.to(call.dtype))
    total = call._replace(reduction="sum")

    def over_factors(tensors: list[Tensor | None]) -> Tensor:
        sides = [(tensors[0], None), (None, tensors[1])]
        sums = [
            reduce_terms(plan, total, side) for side, values in zip(sides, tensors, strict=True) if values is not None
        ]
        return sums[0] + sums[1] if len(sums) == 2 else sums[0]

    if left is None and right is None:
        return reduce_terms(plan, call, (None, None))
    # The product of the zero factors, as a polynomial in them. From three on, both its derivatives vanish.
    count, linear = over_factors(flags), over_factors(vanishing)
    squares = over_factors([None if values is None else values * values for values in vanishing])
    polynomial = torch.where(count == 1, linear, torch.where(count == 2, (linear * linear - squares) / 2, 0))
    return reduce_terms(plan, call, nonzero) * torch.where(count == 0, 1, polynomial)


def _first_terms(plan: AnyPlan, form: Form, left: Tensor | None, right: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return each row's term with the lowest left entry, and among those the lowest right one."""
    call = Call(Form(plan.shapes, _SCALARS), OUT, "min", torch.int64)
    shape, structural = form.shapes[OUT], len(plan.shapes[OUT])
    dense = len(shape) - structural

    def numbers(role: int) -> Tensor:
        return torch.arange(math.prod(plan.shapes[role]), device=plan.device).view(plan.shapes[role])

    lefts = plan.remember("first left", lambda: reduce_terms(plan, call, (numbers(LEFT), None)))
    reached = spread(counts(plan) > 0, len(shape))
    factors = []
    for role, values in ((LEFT, left), (RIGHT, right)):
        if values is not None:
            rows = lefts
            if role == RIGHT:
                gate = (lefts, numbers(LEFT), None)
                rows = plan.remember("first right", lambda: reduce_terms(plan, call, (None, numbers(RIGHT)), gate))  # noqa: B023
            flat = values.reshape(math.prod(plan.shapes[role]), *values.shape[len(plan.shapes[role]) :])
            # A row to read even where the operand has none.
            flat = torch.cat([flat, flat.new_zeros(1, *flat.shape[1:])])
            picked = with_dense_dims(flat, 1, dense).index_select(0, rows.flatten())
            factors.append(torch.where(reached, picked.view(plan.shapes[OUT] + picked.shape[1:]), flat.new_zeros(())))
    return factors[0] * factors[1] if len(factors) == 2 else factors[0] if factors else reached.to(dtype)
