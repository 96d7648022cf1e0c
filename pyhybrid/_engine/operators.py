"""The operators through which `torch.compile` and `torch.export` reach the kernels.

Exported programs hold their schemas, so those never change.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pyhybrid._engine import backward, encoding, graphs, lookup
from pyhybrid._engine.aggregate import reduce_message
from pyhybrid._engine.format_1 import reduce as reduce_in_format_1
from pyhybrid._engine.graphs import DeferredPlan, Recipe
from pyhybrid._engine.messages import Message
from pyhybrid._kernels import kernels_for, reduce_rows
from pyhybrid._kernels.task import OUT, Leg, Shape, Task
from pyhybrid._planning.structures import Pattern
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import untraced
from pyhybrid.checks import InputError

_RECIPE = "str recipe, Tensor[] structures, SymInt[] sizes"
_library = torch.library.Library("pyhybrid", "DEF")
# A run looks up plans on the host and may build them, which a CUDA graph would not repeat.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_library.define(f"run(Tensor[] operands, str task, SymInt[] dims, {_RECIPE}) -> Tensor[]", tags=_TAGS)
_library.define(f"entries({_RECIPE}, int dims, SymInt? count) -> Tensor", tags=_TAGS)
_library.define("coordinates(Tensor stored, Tensor? pointers) -> Tensor", tags=_TAGS)
_library.define(f"count_terms({_RECIPE}) -> SymInt", tags=_TAGS)
_library.define(
    "reduce_message(Tensor[] operands, str message, int[] roles, str reduction, bool widen, "
    f"SymInt[] rows, int[] row_dims, {_RECIPE}) -> Tensor",
    tags=_TAGS,
)
_library.define(
    "reduce(Tensor? first, Tensor? second, Tensor? third, Tensor? extremum, Tensor? left, Tensor? right, "
    f"{_RECIPE}, SymInt[] shape, SymInt[] legs, int role, str reduction, ScalarType dtype, str table) -> Tensor",
    tags=_TAGS,
)


def _shape(leg: Leg, rows: list[Shape]) -> Shape:
    return rows[leg.role] + leg.shape if leg.role >= OUT else leg.shape


def _in_place(task: Task, tensors: list[Tensor]) -> list[Tensor | None]:
    """Return one operand for each leg, given those that are read."""
    given = dict(zip(task.reads, tensors, strict=True))
    return [given.get(number) for number in range(len(task.operands))]


def _run(operands: list[Tensor], text: str, dims: list[int], *recipe: Any) -> list[Tensor]:
    (task, rows), plan = encoding.decode(text, tuple(dims)), lookup.plan_named(*Recipe(*recipe).resolve())
    backend = kernels_for(plan.device)
    results = reduce_rows(backend, plan.terms_for(task, backend), task, _in_place(task, operands))
    for number, leg in enumerate(task.results):
        out, shape = results[number].contiguous(), _shape(leg, rows)
        # An exported graph can be given other structures than it was traced with.
        if out.numel() != math.prod(shape):
            raise InputError(f"a result of shape {list(shape)} does not fit entries of shape {list(out.shape)}")
        results[number] = out if out.shape == shape else out.view(shape)
    return results


def _fake_run(operands: list[Tensor], text: str, dims: list[int], *recipe: Any) -> list[Tensor]:
    task, rows = encoding.decode.__wrapped__(text, dims)  # type: ignore[attr-defined]
    return [Recipe(*recipe).tensors[0].new_empty(_shape(leg, rows), dtype=leg.dtype) for leg in task.results]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    operands, text, dims, *recipe = inputs
    task, rows = encoding.decode(text, tuple(dims))
    wanted = tuple(number for number, values in zip(task.reads, operands, strict=True) if values.requires_grad)
    ctx.plan = DeferredPlan(Recipe(*recipe), rows)
    ctx.saved, tensors = backward.to_save(task, _in_place(task, operands), output, wanted)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, upstreams: list[Tensor]) -> tuple[object, ...]:
    found = backward.gradients(ctx.saved, ctx.saved_tensors, upstreams, ctx.plan.run)
    rest = [[None] * len(need) if isinstance(need, list) else None for need in ctx.needs_input_grad[1:]]
    return [found[number] for number in ctx.saved.task.reads], *rest


def _entries(text: str, tensors: list[Tensor], sizes: list[int], dims: int, count: int | None) -> Tensor:
    pattern = lookup.pattern_named(*Recipe(text, tensors, sizes).resolve())
    if count is not None and pattern.rows != (count,):
        raise InputError(f"the graph was traced for {count} entries here, and got {pattern.rows[0]}")
    return pattern.copy_for_graph()


def _fake_entries(text: str, tensors: list[Tensor], sizes: list[int], dims: int, count: int | None) -> Tensor:
    size = torch.library.get_ctx().new_dynamic_size() if count is None else count
    return tensors[0].new_empty((dims, size), dtype=torch.int64)


def _coordinates(stored: Tensor, pointers: Tensor | None) -> Tensor:
    return untraced(Pattern.coordinates_for_graph, stored, pointers)


def _fake_coordinates(stored: Tensor, pointers: Tensor | None) -> Tensor:
    return stored.new_empty((stored.shape[0] + int(pointers is not None), stored.shape[1]), dtype=torch.int64)


def _count_terms(*recipe: Any) -> int:
    return lookup.count_terms(lookup.plan_named(*Recipe(*recipe).resolve()))


def _reduce_message(
    operands: list[Tensor], text: str, roles: list[int], reduction: str, widen: bool, rows: list[int], *rest: Any
) -> Tensor:
    row_dims, *recipe = rest
    plan = graphs.DeferredPlan(Recipe(*recipe), list(encoding.split(rows, row_dims)))
    return reduce_message(plan, Message(text, tuple(roles)), operands, reduction, widen)


_library.impl("run", lambda *arguments: untraced(_run, *arguments), "CompositeExplicitAutograd")
_library.impl("entries", lambda *arguments: untraced(_entries, *arguments), "CompositeExplicitAutograd")
_library.impl("coordinates", _coordinates, "CompositeExplicitAutograd")
_library.impl("count_terms", lambda *arguments: untraced(_count_terms, *arguments), "CompositeExplicitAutograd")
_library.impl("reduce_message", _reduce_message, "CompositeImplicitAutograd")
_library.impl("reduce", reduce_in_format_1, "CompositeImplicitAutograd")
torch.library.register_fake("pyhybrid::run", _fake_run, lib=_library)
torch.library.register_fake("pyhybrid::entries", _fake_entries, lib=_library)
torch.library.register_fake("pyhybrid::coordinates", _fake_coordinates, lib=_library)
torch.library.register_fake("pyhybrid::count_terms", lambda *_: private.new_size(), lib=_library)
torch.library.register_autograd("pyhybrid::run", _backward, setup_context=_setup, lib=_library)
