"""Joins one field of several graphs, and takes it apart again."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid.checks import InputError
from pyhybrid.data import blocks
from pyhybrid.data.graphs import Graph, holds_nodes, is_plain
from pyhybrid.sparse import SparseTensor

#: In `Field.lengths`: the graph's tensor lacks the joined dim, being a number or stacked.
STACKED = -1
#: In `Field.lengths`: the graph has no nodes or no edges, and left the field out.
ABSENT = -2
_TOO_NARROW_TO_SHIFT = (torch.uint8, torch.int8, torch.int16)


class Unreadable(NamedTuple):
    """Stands for a field that has no one right form in a batch. Batching it is no error, but reading it is."""

    reason: str


class Field(NamedTuple):
    """One field of all graphs, with each graph's rows in the order in which they were given."""

    #: A plain or sparse tensor, or if the graphs' values do not fit together, a list of them.
    values: Any
    #: Each graph's length along `dim`, its number of entries if it is sparse, or None for a list.
    lengths: list[int] | None = None
    dim: int = 0
    #: What was added to each graph's values or sparse coordinates, if anything.
    offsets: Tensor | None = None
    #: Each graph's sparse shape, for a sparse tensor and for a bipartite `edge_index`.
    shapes: list[list[int]] | None = None

    @property
    def is_sparse(self) -> bool:
        """Whether the values are one block-diagonal SparseTensor."""
        return isinstance(self.values, SparseTensor)

    def parts(self) -> list[Any]:
        """Return each graph's value as it was given, or None if it had none."""
        if self.lengths is None:
            return self.values
        if self.is_sparse and self.offsets is not None and self.shapes is not None:
            return blocks.separated(self.values, self.offsets, self.lengths, self.shapes)
        pieces = self.values.split([1 if length == STACKED else max(length, 0) for length in self.lengths], self.dim)
        if self.offsets is not None:
            pieces = [piece - offset for piece, offset in zip(pieces, self.offsets, strict=True)]
        parts = []
        for piece, length in zip(pieces, self.lengths, strict=True):
            if length == STACKED:
                piece = piece[0]
            parts.append(None if length == ABSENT else piece)
        return parts

    def counts(self) -> list[int | None]:
        """Return each graph's number of rows: 0 if it lacks the field, and None if its value has no rows."""
        if self.lengths is None:
            return [_length(part) for part in self.values]
        return [None if length == STACKED or self.is_sparse else max(length, 0) for length in self.lengths]


def _length(value: Any) -> int | None:
    if value is None:
        return 0
    is_array = is_plain(value) or isinstance(value, np.ndarray)
    return len(value) if isinstance(value, list | tuple) or (is_array and value.ndim) else None


def join_edges(graphs: Sequence[Graph]) -> Field:
    """Join `edge_index`, numbering the nodes through the whole batch, or if it is bipartite, those of each side."""
    sides = [graph.sides() for graph in graphs]
    is_bipartite = any(sides)
    shapes = [pair or [graph.nodes] * 2 for pair, graph in zip(sides, graphs, strict=True)]
    # A graph that left out its edges has them on the default device, which the others may not be on.
    with_edges = [graph for graph in graphs if graph.edges] or graphs[:1]
    local = torch.cat([graph.fields["edge_index"] for graph in with_edges], 1)
    counts = [graph.edges for graph in graphs]
    sizes = local.new_tensor(shapes).T if is_bipartite else local.new_tensor([graph.nodes for graph in graphs])
    owners = torch.repeat_interleave(local.new_tensor(counts))
    outside = ((local < 0) | (local >= sizes[..., owners])).any(0)
    if outside.any():
        number, edge = int(owners[outside][0]), local[:, outside][:, 0].tolist()
        nodes = "{} sources and {} targets".format(*shapes[number]) if is_bipartite else f"{shapes[number][0]} nodes"
        raise InputError(f"graph {number} has {nodes}, and the edge {edge}")
    starts = sizes.cumsum(-1) - sizes
    if is_bipartite:
        return Field(local + starts[:, owners], counts, 1, starts.T[..., None], shapes)
    return Field(local + starts[owners], counts, 1, starts)


def join(name: str, graphs: Sequence[Graph], optional: Sequence[bool]) -> Field:
    """Join a field by its axes, by PyG's `__cat_dim__` and `__inc__`, or else along dim 0.

    The `optional` graphs may lack it.
    """
    given = [graph.fields.get(name) for graph in graphs]
    having = [graph for graph in graphs if name in graph.fields]
    lacking = any(part is None and not may for part, may in zip(given, optional, strict=True))
    if all(isinstance(part, SparseTensor) for part in given):
        return _join_sparse(name, graphs)
    # Only PyG's graphs promise that a name such as `face` means nodes.
    if lacking or (holds_nodes(name) and not all(graph.has_rules or graph.axes(name) for graph in having)):
        return Field(given)

    parts = [graph.fields[name] for graph in having]
    are_numbers = all(isinstance(part, numbers.Real) for part in parts)
    if not are_numbers and not all(map(is_plain, parts)):
        return Field(given)
    offsets = _offsets(name, having)
    if offsets is not None and len(having) < len(graphs):
        # The increments of the graphs without the field are unknown.
        return Field(given)
    if are_numbers:
        if offsets is None:
            return Field(given)
        parts = [torch.tensor(part) for part in parts]

    dim = _cat_dim(name, having[0], max(part.ndim for part in parts))
    lengths = [STACKED if dim is None or not part.ndim else part.shape[min(dim, part.ndim - 1)] for part in parts]
    parts = [part[None] if length == STACKED else part for part, length in zip(parts, lengths, strict=True)]
    dim = dim or 0
    if offsets is not None:
        offsets = offsets.to(parts[0].device)
        parts = [part.long() if part.dtype in _TOO_NARROW_TO_SHIFT else part for part in parts]
        parts = [part + offset for part, offset in zip(parts, offsets, strict=True)]
    # An empty tensor is often made without its other sizes.
    filled = [part for part, length in zip(parts, lengths, strict=True) if length] or parts[:1]
    if len({(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in filled}) > 1:
        return Field(given)
    remaining = iter(lengths)
    return Field(torch.cat(filled, dim), [ABSENT if part is None else next(remaining) for part in given], dim, offsets)


def _join_sparse(name: str, graphs: Sequence[Graph]) -> Field:
    """Join sparse tensors along the diagonal of all their sparse dims, but for those declared as shared."""
    parts: list[SparseTensor] = [graph.fields[name] for graph in graphs]
    if not blocks.fit_together(parts):
        return Field(parts)
    shapes = [list(part.sparseshape) for part in parts]
    sizes = torch.tensor(shapes, device=parts[0].device)
    steps = sizes.clone()
    if axes := graphs[0].declared.get(name):
        axes = axes * len(shapes[0]) if len(axes) == 1 else axes
        if len(axes) != len(shapes[0]) or axes[0] is None:
            raise InputError(f"{name} has {len(shapes[0])} sparse dims; in index_sizes, name each, and not None first")
        for number, (graph, shape) in enumerate(zip(graphs, shapes, strict=True)):
            wanted = [graph.axis_size(axis, name) if axis else size for axis, size in zip(axes, shapes[0], strict=True)]
            if shape != wanted:
                raise InputError(f"graph {number} has {name} of sparse shape {shape}, but index_sizes gives {wanted}")
        steps[:, [axis is None for axis in axes]] = 0
    starts = steps.cumsum(0) - steps
    whole = blocks.joined(parts, starts, (starts[-1] + sizes[-1]).tolist())
    return Field(whole, [part.nnz for part in parts], 0, starts, shapes)


def stray_number(name: str, field: Field, graphs: Sequence[Graph]) -> str | None:
    """Describe a number in a joined index that is outside its own graph, and so would point into another."""
    axes = graphs[0].axes(name) if field.offsets is not None and not field.is_sparse else None
    if axes is None or field.offsets is None or STACKED in (field.lengths or ()):
        return None
    counts = field.offsets.new_tensor([[graph.axis_size(axis, name) for axis in axes] for graph in graphs])
    owners = torch.repeat_interleave(counts.new_tensor(field.lengths))
    local = field.values.movedim(field.dim, -1) - field.offsets.view(len(graphs), -1).T[:, owners]
    is_counted = torch.tensor([axis is not None for axis in axes], device=local.device)[:, None]
    outside = (((local < 0) | (local >= counts.T[:, owners])) & is_counted).nonzero()
    if not len(outside):
        return None
    row, column = outside[0].tolist()
    number, axis = int(owners[column]), row % len(axes)
    return (
        f"graph {number} has {int(local[row, column])} in {name}, but its {axes[axis]} counts "
        f"{int(counts[number, axis])}; say what each row counts, as in Collate(index_sizes={{{name!r}: "
        "['num_nodes', 'num_rings']}), with None for a row that must not be shifted"
    )


def _cat_dim(name: str, graph: Graph, ndim: int) -> int | None:
    """Return the dim to join along, counted from the front, or None for a new one."""
    dim = graph.cat_dim(name) if ndim else None
    return None if dim is None else checks.dim(dim, ndim, f"__cat_dim__ of {name}")


def _offsets(name: str, graphs: Sequence[Graph]) -> Tensor | None:
    """Return the sum of the increments before each graph, or None if the field has no increments."""
    steps = [graph.increment(name) for graph in graphs]
    if all(isinstance(step, int) and step == 0 for step in steps):
        return None
    table = torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, steps)))
    return table.cumsum(0) - table


def rows_for(field: Field | None, name: str, counts: list[int], unit: str) -> Tensor | None:
    """Return the values of a field that must have one row for each node or edge."""
    if field is None:
        return None
    if field.lengths is None:
        found = {str(list(part.shape[1:])) if isinstance(part, Tensor) else "none" for part in field.values}
        raise InputError(f"{name} must have one shape for each {unit} in all graphs, got {' and '.join(sorted(found))}")
    for number, (rows, count) in enumerate(zip(field.counts(), counts, strict=True)):
        if rows != count:
            raise InputError(f"graph {number} has {count} {unit}s, but {rows or 0} rows of {name}")
    return field.values.movedim(field.dim, 0) if field.dim else field.values
