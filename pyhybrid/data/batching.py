"""Joins graphs into one batch, and takes it apart again."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._tensor import interop
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor

LAYOUTS = ("sparse", "masked")


class Batch:
    """Several graphs, as `Collate` returns them. With `B` graphs of `N` nodes in all and at most `n` each:

    | Attribute | Sparse layout | Masked layout |
    |---|---|---|
    | `x`, node features or None | Tensor `[N, ...]` | MaskedTensor `[B, n, ...]` |
    | `A`, edges from source to target | SparseTensor `[N, N, ...]` | MaskedTensor `[B, n, n, ...]` |
    | `X`, the sampler's tuples or None | SparseTensor `[N, N, ...]` | MaskedTensor `[B, n, n, ...]` |
    | `nodes`, each graph's nodes | SparseTensor `[B, N]` | MaskedTensor `[B, n]` |

    `sizes` lists the graphs' node counts. Their other fields, such as `y`, are attributes too: tensors
    joined along dim 0, and lists of anything else.
    """

    x: Any
    A: Any
    X: Any
    nodes: Any
    sizes: list[int]
    #: Each field of the graphs, and their lengths along dim 0 (-1 for a number), unless it is a list.
    _fields: dict[str, tuple[Any, list[int] | None]]

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", {})
        if name not in fields:
            raise AttributeError(f"the batch has no {name!r}; its graphs have {', '.join(fields)}")
        return fields[name][0]

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        shapes = {name: list(part.shape) for name in ("x", "A", "X") if (part := getattr(self, name)) is not None}
        return f"Batch({len(self)} graphs, {', '.join(f'{name}={shape}' for name, shape in shapes.items())})"

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Return the batch on another device."""
        if isinstance(device, torch.dtype):
            raise InputError(f"a batch holds indices too, so it cannot be {device}; convert batch.x or batch.A")
        return self._mapped(lambda tensor: tensor.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Return the batch in page-locked memory, as `DataLoader(pin_memory=True)` asks for."""
        return self._mapped(lambda tensor: tensor.pin_memory())

    def _mapped(self, function: Callable[[Any], Any]) -> Self:
        def walk(part: Any) -> Any:
            if type(part) in (list, tuple):
                return type(part)(map(walk, part))
            if type(part) is dict:
                return {name: walk(value) for name, value in part.items()}
            return function(part) if isinstance(part, Tensor | HybridTensor) else part

        other = copy.copy(self)
        vars(other).update(walk(vars(self)))
        return other

    def split(self, tensor: Any, dims: int | None = None) -> list[Any]:
        """Cut a tensor over this batch's nodes or tuples into one for each graph, without padding.

        `dims` is how many of its dims count nodes: by default all structural ones, and one of a plain tensor.
        """
        padded = isinstance(self.nodes, MaskedTensor)
        if dims is None:
            dims = len(tensor._structure.shape) - padded if isinstance(tensor, HybridTensor) else 1
        expected = (len(self),) * padded + (self.nodes.shape[1],) * dims
        if tensor.shape[: len(expected)] != expected:
            raise InputError(f"the tensor has shape {list(tensor.shape)}; in this batch it must start {list(expected)}")
        if padded:
            return [part[(slice(size),) * dims] for part, size in zip(tensor.unbind(), self.sizes, strict=True)]
        ends = itertools.accumulate(self.sizes)
        return [tensor[(slice(end - size, end),) * dims] for end, size in zip(ends, self.sizes, strict=True)]

    def unbatch(self) -> list[dict[str, Any]]:
        """Return each graph's fields as it was given, with its `num_nodes`. `Data(**graph)` makes one PyG's again."""
        graphs: list[dict[str, Any]] = [{"num_nodes": size} for size in self.sizes]
        for name, (joined, lengths) in self._fields.items():
            parts = joined
            if lengths is not None:
                pieces = joined.split([abs(length) for length in lengths])
                parts = [piece[0] if length < 0 else piece for piece, length in zip(pieces, lengths, strict=True)]
            if name == "edge_index":
                starts = itertools.accumulate(self.sizes, initial=0)
                parts = [part.T - start for part, start in zip(parts, starts, strict=False)]
            for graph, part in zip(graphs, parts, strict=True):
                graph.update({} if part is None else {name: part})
        return graphs


@dataclass(frozen=True)
class Collate:
    """The `collate_fn` for torch's `DataLoader`: joins graphs into a `Batch`, and samples its tuples.

    A graph is a PyG `Data`, a dict or a named tuple, with `edge_index` and any of `num_nodes`, `x`,
    `edge_attr`, `y` and other fields.

    Args:
        sampler: Such as `KHop(3)`, or any function of the block-diagonal `A` and the graphs' sizes.
        layout: `"sparse"` for one block-diagonal graph, or `"masked"` for padded ones.

    >>> from pyhybrid.data import Collate, KHop
    >>> Collate(KHop(2), "masked")([{"edge_index": [[0], [1]]}, {"edge_index": [[0, 1], [1, 2]]}])
    Batch(2 graphs, A=[2, 3, 3], X=[2, 3, 3])
    """

    sampler: Callable[[SparseTensor, Tensor], SparseTensor] | None = None
    layout: str = "sparse"

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise InputError(f"layout is {self.layout!r}; use one of {', '.join(LAYOUTS)}")
        if self.sampler is not None and (isinstance(self.sampler, type) or not callable(self.sampler)):
            raise InputError(f"sampler is {self.sampler!r}; pass an instance, such as KHop(3)")

    def __call__(self, graphs: Sequence[Any]) -> Batch:
        """Return the batch."""
        if isinstance(graphs, Mapping) or hasattr(graphs, "edge_index"):
            raise InputError("got one graph; pass a list of them")
        records, batch = [_record(graph) for graph in graphs], Batch()
        if not records:
            raise InputError("there are no graphs to collate")
        batch.sizes = [record.pop("num_nodes") for record in records]
        names = dict.fromkeys(name for record in records for name in record)
        batch._fields = fields = {name: _joined(name, [record.get(name) for record in records]) for name in names}
        local, counts = fields["edge_index"]
        assert counts is not None
        sizes = torch.tensor(batch.sizes, device=local.device)
        starts, total = sizes.cumsum(0) - sizes, sum(batch.sizes)
        owners = torch.repeat_interleave(sizes.new_tensor(counts))
        outside = ((local < 0) | (local >= sizes[owners, None])).any(1)
        if outside.any():
            graph = int(owners[outside][0])
            raise InputError(f"graph {graph} has {batch.sizes[graph]} nodes, and the edge {local[outside][0].tolist()}")
        fields["edge_index"] = local + starts[owners, None], counts

        batch.x, attributes = _rows(fields, "x", batch.sizes, "node"), _rows(fields, "edge_attr", counts, "edge")
        if attributes is None:
            attributes = _rows(fields, "edge_weight", counts, "edge")
        batch.A = SparseTensor.from_edge_index(fields["edge_index"][0].T, attributes, total)
        if attributes is not None and batch.A.nnz != len(local) and not attributes.is_floating_point():
            raise InputError(
                "a graph repeats an edge, and integer attributes cannot be added; merge them with coalesce"
            )
        batch.edge_index = fields["edge_index"][0].T  # type: ignore[attr-defined]
        batch.X = self.sampler and checks.instance(self.sampler(batch.A, sizes), SparseTensor, "the sampler's result")
        members = torch.stack([torch.repeat_interleave(sizes), torch.arange(total, device=sizes.device)])
        batch.nodes = SparseTensor(members, None, (len(sizes), total))
        if self.layout == "masked":
            width = max(batch.sizes)
            batch.A, batch.X = (_padded(part, members[0], starts, width) for part in (batch.A, batch.X))
            mask = interop.mask_of_lengths(sizes[:, None], [width])
            batch.nodes = MaskedTensor(mask.to(torch.get_default_dtype()), mask)
            if batch.x is not None:
                batch.x = MaskedTensor(interop.unpacked(batch.x, mask), mask)
        return batch


def _record(graph: Any) -> dict[str, Any]:
    """Return a graph's fields, always with `num_nodes`, and `edge_index` as one row an edge."""
    read = getattr(graph, "to_dict", None) or getattr(graph, "_asdict", None)
    given = graph if isinstance(graph, Mapping) else read() if read else getattr(graph, "__dict__", {})
    record = {name: value for name, value in given.items() if value is not None}
    if "edge_index" not in record and record.keys() & {"adj", "adj_t"}:
        raise InputError("a graph has adj or adj_t in place of edge_index; leave out the transform that made it")
    if not record.keys() & {"edge_index", "x", "num_nodes"}:
        raise InputError(f"a graph must be a PyG Data, a dict or a named tuple with edge_index, got {graph!r}")
    for name, value in record.items():
        if isinstance(value, np.ndarray) or (
            name in ("x", "edge_attr", "edge_weight", "y") and not isinstance(value, str)
        ):
            with_numbers = not isinstance(value, np.ndarray) or value.dtype.kind in "biufc"
            record[name] = checks.tensor(value, name) if with_numbers else value
    edges = checks.indices(record.get("edge_index", [[], []]), "edge_index", ("2", "edges"))
    if edges.shape[0] != 2:
        raise InputError(f"edge_index has shape {list(edges.shape)}; it must be [2, edges], so try edge_index.T")
    if "num_nodes" not in record:
        counted = [record[name].shape[0] for name in ("x", "pos", "z") if getattr(record.get(name), "ndim", 0)]
        counted = counted or [size for size in [getattr(graph, "num_nodes", None)] if size is not None]
        record["num_nodes"] = counted[0] if counted else max(int(edges.max()) + 1, 0) if edges.numel() else 0
    return record | {"edge_index": edges.long().T, "num_nodes": checks.size(record["num_nodes"], "num_nodes")}


def _joined(name: str, parts: list[Any]) -> tuple[Any, list[int] | None]:
    """Join one field of all graphs. One that holds nodes, by PyG's naming, would need offsets: it stays a list."""
    names_nodes = name != "edge_index" and ("index" in name or name == "face")
    if names_nodes or not all(isinstance(part, Tensor) and part.layout is torch.strided for part in parts):
        return parts, None
    filled = [part for part in parts if part.shape[:1] != (0,)] or parts[:1]
    if len({part.shape[1:] for part in filled}) > 1:
        return parts, None
    joined = torch.cat([part if part.ndim else part[None] for part in filled])
    return joined, [part.shape[0] if part.ndim else -1 for part in parts]


def _rows(fields: dict[str, tuple[Any, list[int] | None]], name: str, counts: list[int], unit: str) -> Any:
    """Return a field that must have one row for each node or edge, or None."""
    joined, lengths = fields.get(name, (None, counts))
    if lengths is None and all(part is not None or not count for part, count in zip(joined, counts, strict=True)):
        like = next(part for part in joined if part is not None)[:0]
        joined, lengths = _joined(name, [like if part is None else part for part in joined])
    if lengths is None:
        found = {"none" if part is None else str(list(part.shape[1:])) for part in joined}
        raise InputError(f"{name} must have one shape for each {unit} in all graphs, got {' and '.join(sorted(found))}")
    for graph, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        if length != count:
            raise InputError(f"graph {graph} has {count} {unit}s, but {max(length, 0)} rows of {name}")
    return joined


def _padded(tuples: Any, owners: Tensor, starts: Tensor, width: int) -> Any:
    """Turn a block-diagonal tensor into a masked one with a batch dim."""
    if tuples is None:
        return None
    indices = tuples._structure.tensor
    graphs = owners[indices[0]]
    shape = (len(starts),) + (width,) * len(indices)
    return SparseTensor(torch.cat([graphs[None], indices - starts[graphs]]), tuples.values, shape).to_masked()
