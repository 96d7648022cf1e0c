"""The operators through which `torch.compile` and `torch.export` reach the kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from pyhybrid import deferred, derive, ops
from pyhybrid.checks import InputError
from pyhybrid.deferred import Recipe
from pyhybrid.kernels import kernels_for
from pyhybrid.kernels.walk import OTHERS, Leg, Triple
from pyhybrid.modes import untraced
from pyhybrid.ops import Call, Form
from pyhybrid.plan import Shape

_RECIPE = "str recipe, Tensor[] structures, SymInt[] sizes"
_library = torch.library.Library("pyhybrid", "DEF")
# A run looks up plans on the host and may build them, which a CUDA graph would not repeat.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_library.define(
    f"reduce(Tensor? first, Tensor? second, Tensor? extremum, Tensor? left, Tensor? right, {_RECIPE}, "
    "SymInt[] shape, SymInt[] legs, int role, str reduction, ScalarType dtype) -> Tensor",
    tags=_TAGS,
)
_library.define(f"entries({_RECIPE}, int dims, SymInt? count) -> Tensor", tags=_TAGS)


def _unpacked(arguments: tuple[Any, ...]) -> tuple[Recipe, Call, Tensor | None, Tensor | None, Triple | None]:
    first, second, *gate, text, tensors, sizes, shape, legs, role, reduction, dtype = arguments
    shapes: list[Shape] = [tuple(shape)] * 3
    for other, values in zip(OTHERS[role], (first, second), strict=True):
        shapes[other] = () if values is None else tuple(values.shape)
    form = Form((shapes[0], shapes[1], shapes[2]), (Leg(*legs[:2]), Leg(*legs[2:4]), Leg(*legs[4:])))
    gated = None if gate[0] is None else (gate[0], gate[1], gate[2])
    return Recipe(text, tensors, sizes), Call(form, role, reduction, dtype), first, second, gated


def _reduce(*arguments: Any) -> Tensor:
    recipe, call, first, second, gate = _unpacked(arguments)
    plan = derive.plan_named(*recipe.resolve())
    # An exported graph can be given other tensors than it was traced with, and the kernels check no bounds.
    counts = [(call.role, math.prod(call.form.shapes[call.role]))]
    for role, values in (*zip(OTHERS[call.role], (first, second), strict=True), *enumerate(gate or ())):
        counts += [] if values is None else [(role, values.numel())]
    for role, count in counts:
        if count != math.prod(plan.shapes[role]) * math.prod(call.form.legs[role]):
            raise InputError(f"a tensor of {count} values does not fit entries of shape {list(plan.shapes[role])}")
    return ops.run(kernels_for(plan.device), plan, call, first, second, gate).contiguous()


def _entries(text: str, tensors: list[Tensor], sizes: list[int], dims: int, count: int | None) -> Tensor:
    pattern = derive.pattern_named(*Recipe(text, tensors, sizes).resolve())
    if count is not None and pattern.rows != (count,):
        raise InputError(f"the graph was traced for {count} entries here, and got {pattern.rows[0]}")
    return pattern.lent()


def _fake_reduce(*arguments: Any) -> Tensor:
    recipe, call, *_ = _unpacked(arguments)
    return recipe.tensors[0].new_empty(call.form.shapes[call.role], dtype=call.dtype)


def _fake_entries(text: str, tensors: list[Tensor], sizes: list[int], dims: int, count: int | None) -> Tensor:
    size = torch.library.get_ctx().new_dynamic_size() if count is None else count
    return tensors[0].new_empty((dims, size), dtype=torch.int64)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.recipe, call, first, second, gate = _unpacked(inputs)
    ops.save(ctx, call, first, second, gate, output)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    found = ops.gradients(ctx, upstream, lambda *arguments: deferred.reduce(ctx.recipe, *arguments))
    rest = [[None] * len(need) if isinstance(need, list) else None for need in ctx.needs_input_grad[2:]]
    return *found, *rest


_library.impl("reduce", lambda *arguments: untraced(_reduce, *arguments), "CompositeExplicitAutograd")
_library.impl("entries", lambda *arguments: untraced(_entries, *arguments), "CompositeExplicitAutograd")
torch.library.register_fake("pyhybrid::reduce", _fake_reduce, lib=_library)
torch.library.register_fake("pyhybrid::entries", _fake_entries, lib=_library)
torch.library.register_autograd("pyhybrid::reduce", _backward, setup_context=_setup, lib=_library)
