"""The operators through which `torch.compile` and `torch.export` reach the kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from pyhybrid._engine import autograd, graphs, lookup
from pyhybrid._engine.autograd import Call, Form
from pyhybrid._engine.graphs import Recipe
from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.roles import READS, rows_of
from pyhybrid._kernels.walk import Leg, Operands, Triple
from pyhybrid._planning.plan import Shape
from pyhybrid._runtime.modes import untraced
from pyhybrid.checks import InputError

_RECIPE = "str recipe, Tensor[] structures, SymInt[] sizes"
_library = torch.library.Library("pyhybrid", "DEF")
# A run looks up plans on the host and may build them, which a CUDA graph would not repeat.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_library.define(
    "reduce(Tensor? first, Tensor? second, Tensor? third, Tensor? extremum, Tensor? left, Tensor? right, "
    f"{_RECIPE}, SymInt[] shape, SymInt[] legs, int role, str reduction, ScalarType dtype, str table) -> Tensor",
    tags=_TAGS,
)
_library.define(f"entries({_RECIPE}, int dims, SymInt? count) -> Tensor", tags=_TAGS)


def _unpacked(arguments: tuple[Any, ...]) -> tuple[Recipe, Call, Operands, Triple | None]:
    text, tensors, sizes, shape, sides, role, reduction, dtype, table = arguments[6:]
    operands, legs = arguments[: 3 if table else 2], tuple(map(Leg, sides[::2], sides[1::2]))
    shapes: list[Shape] = [tuple(shape)] * len(legs)
    for other, values in zip(READS[role], operands, strict=False):
        shapes[other] = () if values is None else tuple(values.shape)
    gate = None if arguments[3] is None else (arguments[3], arguments[4], arguments[5])
    return Recipe(text, tensors, sizes), Call(Form(tuple(shapes), legs, table), role, reduction, dtype), operands, gate


def _reduce(*arguments: Any) -> Tensor:
    recipe, call, operands, gate = _unpacked(arguments)
    plan, (shapes, legs, _) = lookup.plan_named(*recipe.resolve()), call.form
    # An exported graph can be given other tensors than it was traced with, and the kernels check no bounds.
    counts = [(call.role, math.prod(shapes[call.role]))]
    for role, values in (*zip(READS[call.role], operands, strict=False), *enumerate(gate or ())):
        counts += [] if values is None else [(role, values.numel())]
    for role, count in counts:
        rows = plan.shapes[rows_of(role)]
        if count != math.prod(rows) * math.prod(legs[role]):
            raise InputError(f"a tensor of {count} values does not fit entries of shape {list(rows)}")
    return autograd.run(kernels_for(plan.device), plan, call, operands, gate).contiguous()


def _entries(text: str, tensors: list[Tensor], sizes: list[int], dims: int, count: int | None) -> Tensor:
    pattern = lookup.pattern_named(*Recipe(text, tensors, sizes).resolve())
    if count is not None and pattern.rows != (count,):
        raise InputError(f"the graph was traced for {count} entries here, and got {pattern.rows[0]}")
    return pattern.copy_for_graph()


def _fake_reduce(*arguments: Any) -> Tensor:
    recipe, call, *_ = _unpacked(arguments)
    return recipe.tensors[0].new_empty(call.form.shapes[call.role], dtype=call.dtype)


def _fake_entries(text: str, tensors: list[Tensor], sizes: list[int], dims: int, count: int | None) -> Tensor:
    size = torch.library.get_ctx().new_dynamic_size() if count is None else count
    return tensors[0].new_empty((dims, size), dtype=torch.int64)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.recipe, call, operands, gate = _unpacked(inputs)
    autograd.save(ctx, call, operands, ctx.needs_input_grad, gate, output)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    found = autograd.gradients(ctx, upstream, lambda *arguments: graphs.reduce(ctx.recipe, *arguments))
    rest = [[None] * len(need) if isinstance(need, list) else None for need in ctx.needs_input_grad[len(found) :]]
    return *found, *rest


_library.impl("reduce", lambda *arguments: untraced(_reduce, *arguments), "CompositeExplicitAutograd")
_library.impl("entries", lambda *arguments: untraced(_entries, *arguments), "CompositeExplicitAutograd")
torch.library.register_fake("pyhybrid::reduce", _fake_reduce, lib=_library)
torch.library.register_fake("pyhybrid::entries", _fake_entries, lib=_library)
torch.library.register_autograd("pyhybrid::reduce", _backward, setup_context=_setup, lib=_library)
