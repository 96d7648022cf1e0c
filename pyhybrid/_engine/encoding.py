"""A task as the arguments of an operator: text for what a graph is specialised on, and sizes, which may be symbolic.

Exported programs hold this text, so its form is fixed.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pyhybrid._kernels import expression
from pyhybrid._kernels.expression import Kind, Node
from pyhybrid._kernels.task import Coefficients, Leg, Shape, Task
from pyhybrid._runtime.cache import memoized


def encode(task: Task, rows: Sequence[Shape]) -> tuple[str, list[int]]:
    """Describe a task, and the shape of each role's rows."""
    nodes = expression.ordered(task.roots)
    numbers = {node: number for number, node in enumerate(nodes)}
    legs = task.operands + task.results
    shapes = [(task.heads,), task.channels, *[leg.shape for leg in legs], *rows]
    fields = {
        "reduction": task.reduction,
        "dtype": _name(task.dtype),
        "nodes": [[n.operation, [numbers[one] for one in n.arguments], n.kind, n.axis, n.datum] for n in nodes],
        "roots": [numbers[root] for root in task.roots],
        "coefficients": None if task.roots else task.message,
        "legs": [[leg.role, _name(leg.dtype), leg.per_head, leg.axis, leg.components, leg.planar] for leg in legs],
        "operands": len(task.operands),
        "dims": [len(shape) for shape in shapes],
    }
    return json.dumps(fields, separators=(",", ":")), [size for shape in shapes for size in shape]


@memoized
def decode(text: str, sizes: tuple[int, ...]) -> tuple[Task, list[Shape]]:
    """Invert `encode`."""
    fields = json.loads(text)
    shapes = split(sizes, fields["dims"])
    (heads,), channels = next(shapes), next(shapes)
    legs = tuple(Leg(role, getattr(torch, dtype), next(shapes), *rest) for role, dtype, *rest in fields["legs"])
    count, dtype = fields["operands"], getattr(torch, fields["dtype"])
    return Task(fields["reduction"], _message(fields), legs[:count], legs[count:], dtype, heads, channels), list(shapes)


def split(sizes: Sequence[int], dims: Sequence[int]) -> Iterator[Shape]:
    """Cut sizes into shapes with these numbers of dims."""
    remaining = iter(sizes)
    return (tuple(itertools.islice(remaining, count)) for count in dims)


def _message(fields: dict[str, Any]) -> tuple[Node, ...] | Coefficients:
    if fields["coefficients"] is not None:
        components, values = fields["coefficients"]
        return Coefficients(tuple(map(tuple, components)), tuple(values))
    nodes: list[Node] = []
    for operation, arguments, kind, axis, datum in fields["nodes"]:
        nodes.append(expression.intern(operation, tuple(nodes[n] for n in arguments), Kind(kind), axis, datum))
    return tuple(nodes[number] for number in fields["roots"])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
