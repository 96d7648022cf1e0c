"""The row kernel in plain torch, for any device. Terms are gathered a block at a time, so memory stays bounded."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pyhybrid._kernels import riders
from pyhybrid._kernels.expression import Node
from pyhybrid._kernels.fused import flat as contiguous  # noqa: F401  (part of a back end's interface)
from pyhybrid._kernels.operations import OPERATIONS, Scope, spelled_out
from pyhybrid._kernels.task import SHARED, Coefficients, Leg, Operands, Task, kind_of, neutral, per_task
from pyhybrid._kernels.walk import Axis, Walk
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import outside_modes
from pyhybrid._runtime.precision import widest_float

#: For each role, and last for `SHARED`, the row that each term of a block names.
Terms = list[Tensor]
#: `(out, owners, messages, reduction, whether the owners are sorted)` to `out` with the messages taken in.
Scatter = Callable[[Tensor, Tensor, Tensor, str, bool], Tensor]

_ELEMENTS_AT_ONCE = {"cpu": 1 << 20}
# A float32 sum of more terms than this, taken one by one, loses digits.
_DRIFTS_FROM = 1024


def scatter(out: Tensor, owners: Tensor, messages: Tensor, reduction: str, ordered: bool) -> Tensor:
    """Reduce messages into the rows of `out` that own them."""
    if reduction == "mul" and not out.is_cpu:
        return _multiplied(out, owners, messages, ordered)
    if reduction != "sum":
        name = {"max": "amax", "min": "amin", "mul": "prod"}[reduction]
        return out.scatter_reduce_(0, owners[:, None, None].expand_as(messages), messages, name)
    if private.has_storage(messages):
        return out.index_add_(0, owners, messages)
    return out.index_add(0, owners, messages)  # `out` lacks the batch dim of batched gradients


def _multiplied(out: Tensor, owners: Tensor, messages: Tensor, ordered: bool) -> Tensor:
    """Multiply by a scan. On CUDA, `scatter_reduce_` has no complex products, and none in deterministic mode."""
    if not ordered:
        owners, order = owners.sort(stable=True)
        messages = messages.index_select(0, order)
    for shift in [1 << power for power in range(max(len(owners) - 1, 0).bit_length())]:
        later, is_same = messages[shift:], (owners[shift:] == owners[:-shift])[:, None, None]
        messages = torch.cat([messages[:shift], torch.where(is_same, messages[:-shift] * later, later)])
    # Each row's last term now holds its product. All others go to a spare row.
    is_last = torch.cat([owners[1:], owners[:1] * 0 - 1]) != owners
    targets = torch.where(is_last, owners, len(out)).long()
    products = out.new_ones(len(out) + 1, *out.shape[1:]).index_put((targets,), messages)[:-1]
    is_reached = torch.zeros(len(out) + 1, dtype=torch.bool, device=out.device).index_fill_(0, targets, True)[:-1]
    return torch.where(is_reached[:, None, None], out * products, out)


def reduce_rows(walk: Walk, task: Task, operands: Operands, scatter: Scatter = scatter) -> list[Tensor]:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    if task.has_riders:
        return riders.reduce_rows(reduce_rows, walk, task, operands)
    device, is_extremum = walk.device, task.reduction in ("max", "min")
    totals = [_start(walk, task, number) for number in range(len(task.results))]
    reached = torch.zeros(walk.rows if is_extremum else 0, dtype=torch.bool, device=device)
    rows = {number: _as_rows(walk, task, task.operands[number], operands[number]) for number in task.reads}
    depth = len(task.message.values) if isinstance(task.message, Coefficients) else 0
    width = (task.heads + depth) * max(task.channels)
    for terms in term_blocks(walk, max(1, _ELEMENTS_AT_ONCE.get(device.type, 1 << 26) // width)):
        owners = terms[task.role]
        for number, messages in enumerate(_Block(task, rows, terms).messages()):
            total = totals[number]
            messages = messages.expand(len(owners), max(task.heads, total.shape[1]), -1)
            if messages.shape[2] != total.shape[2]:
                messages = messages.expand(-1, -1, total.shape[2]) if task.roots else messages.sum(2, keepdim=True)
            if messages.shape[1] != total.shape[1]:
                messages = messages.sum(1, keepdim=True)
            totals[number] = scatter(total, owners, messages.to(total.dtype), task.reduction, walk.grid is None)
        if is_extremum:
            reached.index_fill_(0, owners, True)
    results = []
    for total, leg in zip(totals, task.results, strict=True):
        if is_extremum:
            total = torch.where(reached[:, None, None], total, 0)
        if leg.components > 1 and not leg.planar:
            total = total.transpose(1, 2).contiguous()
        results.append(private.untracked_view(total.to(leg.dtype), walk.shapes[task.role] + leg.shape))
    return results


def may_drift(walk: Walk) -> bool:
    """Tell whether some row is too long to be summed term by term in float32."""
    return walk.most_candidates > _DRIFTS_FROM


def _row_shape(task: Task, leg: Leg) -> tuple[int, int]:
    """Return `[heads, channels]`, where a vector's components take the place of the heads."""
    return task.heads if leg.per_head else leg.components, task.channels[leg.axis]


def _start(walk: Walk, task: Task, number: int) -> Tensor:
    dtype = task.accumulator(number)
    if task.reduction == "sum" and may_drift(walk) and dtype is not torch.int64:
        dtype = torch.promote_types(dtype, widest_float(walk.device))
    shape = (walk.rows, *_row_shape(task, task.results[number]))
    return torch.full(shape, neutral(task.reduction, dtype), dtype=dtype, device=walk.device)


def _as_rows(walk: Walk, task: Task, leg: Leg, values: Tensor | float | None) -> Tensor:
    """View an operand as `[rows, heads, channels]`."""
    if not isinstance(values, Tensor):
        assert values is not None
        return torch.full((1, 1, 1), values, dtype=task.dtype_of(kind_of(leg.dtype)), device=walk.device)
    heads, channels = _row_shape(task, leg)
    if leg.components > 1 and not leg.planar:
        return values.reshape(walk.sizes[leg.role], channels, heads).transpose(1, 2)
    return values.reshape(walk.sizes[leg.role], heads, channels)


@per_task
def _roots(task: Task) -> tuple[Node, ...]:
    return spelled_out(task.roots, "torch")


class _Block(Scope[Tensor]):
    """The values of a block of terms, each `[terms, heads, channels]` or broadcasting to that."""

    def __init__(self, task: Task, rows: dict[int, Tensor], terms: Terms) -> None:
        super().__init__()
        self.task = task
        self.rows = rows
        self.terms = terms

    def messages(self) -> list[Tensor]:
        """Return the terms' contributions to each result."""
        if isinstance(self.task.message, Coefficients):
            return [self._vector_products(self.task.message)]
        return [self.value(root) for root in _roots(self.task)]

    def given(self, node: Node) -> Tensor:
        dtype = self.task.dtype_of(node.kind)
        if node.operation == "read":
            return self._gathered(int(node.datum)).to(dtype)
        if node.operation == "row":
            return self.terms[int(node.datum)].to(dtype)[:, None, None]
        number = self.task.channels[int(node.datum)] if node.operation == "size" else node.datum
        return torch.full((1, 1, 1), number, dtype=dtype, device=self.terms[0].device)

    def computed(self, node: Node, arguments: list[Tensor]) -> Tensor:
        if node.operation == "cast":
            return arguments[0].to(self.task.dtype_of(node.kind))
        if node.operation == "sum":
            return _sum_of_channels(arguments[0])
        form = OPERATIONS[node.operation].torch
        assert form is not None
        return form(*arguments)

    def _gathered(self, number: int) -> Tensor:
        role = self.task.operands[number].role
        return self.rows[number] if role <= SHARED else self.rows[number].index_select(0, self.terms[role])

    def _vector_products(self, coefficients: Coefficients) -> Tensor:
        device, dtype = self.terms[0].device, self.task.dtype
        components = torch.tensor(coefficients.components, device=device).view(-1, 1 + len(self.rows)).long().T
        products = torch.tensor(coefficients.values, dtype=dtype, device=device)[:, None]
        for number, chosen in enumerate(components[1:]):
            products = products * self._gathered(number).to(dtype).index_select(1, chosen)
        shape = (products.shape[0], self.task.results[0].components, products.shape[2])
        return products.new_zeros(shape).index_add(1, components[0], products)


def _sum_of_channels(values: Tensor) -> Tensor:
    """Sum the last dim in an order that depends on its size alone, which `torch.sum` does not promise."""
    if not values.shape[2]:
        return values.sum(2, keepdim=True)
    while values.shape[2] > 1:
        half = values.shape[2] // 2
        pairs = values[..., :half] + values[..., half : 2 * half]
        values = torch.cat([pairs, values[..., -1:]], 2) if values.shape[2] % 2 else pairs
    return values


def term_blocks(walk: Walk, block: int) -> Iterator[Terms]:
    """Yield all terms that the masks allow, at most `block` at a time."""
    owners = walk.remember("owners", lambda: _owners(walk))
    columns = [owners if role == walk.role else walk.column(role) for role in range(len(walk.columns))]
    columns.append(owners)  # Only the walk of `SHARED` looks here.
    if walk.grid is None:
        for start in range(0, walk.terms, block):
            yield [column[start : start + block] for column in columns]
        return
    # Along an outer axis that picks the group, the listed terms already hold the position.
    axes = []
    for place, axis in enumerate(walk.grid.outer):
        if not axis.group:
            strides = list(axis.strides)
            strides[walk.role] = math.prod(later.size for later in walk.grid.outer[place + 1 :])
            axes.append(axis._replace(strides=tuple(strides)))
    axes += walk.grid.inner
    candidates = walk.terms * math.prod(axis.size for axis in axes)
    for start in range(0, candidates, block):
        yield outside_modes(_allowed, walk, columns, axes, start, min(start + block, candidates))


def _owners(walk: Walk) -> Tensor:
    return torch.repeat_interleave(walk.starts().diff().long(), output_size=walk.terms)


def _allowed(walk: Walk, columns: list[Tensor], axes: list[Axis], start: int, stop: int) -> Terms:
    assert walk.grid is not None
    position = torch.arange(start, stop, device=walk.device)
    rows = position.new_zeros(len(columns), stop - start)
    for axis in reversed(axes):
        step, position = position % axis.size, position // axis.size
        for row, stride in zip(rows, axis.strides, strict=False):
            if stride:
                row.add_(step, alpha=stride)
    rows += torch.stack([column[position] for column in columns])
    allowed = [mask[row] for mask, row in zip(walk.grid.masks, rows, strict=False) if mask is not None]
    return list(rows[:, torch.stack(allowed).all(0)] if allowed else rows)
