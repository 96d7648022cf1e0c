"""Joins graphs into one batch, and takes it apart again."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._runtime import memory
from pyhybrid._tensor import interop
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.data import edges
from pyhybrid.data.edges import EdgeOrder, Unreadable
from pyhybrid.data.fields import Field, join, join_edges, rows_for
from pyhybrid.data.graphs import Graph, read_graph
from pyhybrid.data.splitting import diagonal_blocks
from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor

LAYOUTS = ("sparse", "masked")
#: That of a saved batch. Version 1 saved the attributes as they were, without a number.
FORMAT_VERSION = 2
#: A graph's field of one of these names would be mistaken for the batch's own.
_OWN_NAMES = ("A", "X", "nodes", "sizes")
_BYTES_FOR_A_NODE = 56


class Batch:
    """Several graphs, as `Collate` returns them. With `B` graphs of `N` nodes in all and at most `n` each:

    | Attribute | Sparse layout | Masked layout |
    |---|---|---|
    | `x`, node features or None | Tensor `[N, ...]` | MaskedTensor `[B, n, ...]` |
    | `A`, edges from source to target | SparseTensor `[N, N, ...]` | SparseTensor `[B, n, n, ...]` |
    | `X`, the sampler's tuples or None | SparseTensor `[N, N, ...]` | MaskedTensor `[B, n, n, ...]` |
    | `nodes`, each graph's nodes | SparseTensor `[B, N]` | MaskedTensor `[B, n]` |

    `sizes` lists the graphs' node counts. Their other fields, such as `y`, are `batch.y` or `batch["y"]`: joined
    tensors, and lists of anything else. `edge_index` and the other per-edge fields are in the order of A's entries.
    """

    x: Any
    A: SparseTensor
    X: Any
    nodes: Any
    sizes: list[int]
    #: The graphs' fields with their rows as given, for `unbatch`.
    _fields: dict[str, Field]
    #: The same fields as the batch shows them.
    _shown: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        shown = vars(self).get("_shown", {})
        if name not in shown:
            raise AttributeError(f"the batch has no {name!r}; its graphs have {', '.join(shown)}")
        return self[name]

    def __getitem__(self, name: str) -> Any:
        """Return a field of the graphs, also one that is named like a method, such as `"split"`."""
        if not isinstance(name, str):
            raise TypeError(f"a batch is indexed by a field's name, not {name!r}; for one graph, use batch.unbatch()")
        if name not in self._shown:
            raise KeyError(f"the batch has no {name!r}; its graphs have {', '.join(self._shown)}")
        # `x` is an attribute of its own, and so is a field that the user has assigned to.
        if name in vars(self) and name not in _OWN_NAMES and not name.startswith("_"):
            return vars(self)[name]
        if isinstance(self._shown[name], Unreadable):
            raise InputError(self._shown[name].reason)
        return self._shown[name]

    def __contains__(self, name: str) -> bool:
        return name in self._shown

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        shapes = {name: list(part.shape) for name in ("x", "A", "X") if (part := getattr(self, name)) is not None}
        return f"Batch({len(self)} graphs, {', '.join(f'{name}={shape}' for name, shape in shapes.items())})"

    def __getstate__(self) -> dict[str, Any]:
        # Only built-in containers pass `torch.load(weights_only=True)`.
        reasons = {name: value.reason for name, value in self._shown.items() if isinstance(value, Unreadable)}
        return vars(self) | {
            "_version": FORMAT_VERSION,
            "_fields": {name: field._asdict() for name, field in self._fields.items()},
            "_shown": {name: None if name in reasons else value for name, value in self._shown.items()},
            "_unreadable": reasons,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_version", 1)
        if version > FORMAT_VERSION:
            raise InputError(f"the saved batch has format version {version}, above {FORMAT_VERSION}; upgrade pyhybrid")
        if version == 1:
            vars(self).update(_upgraded(state))
            return
        unreadable = {name: Unreadable(reason) for name, reason in state.pop("_unreadable").items()}
        vars(self).update(state)
        self._fields = {name: Field(**field) for name, field in state["_fields"].items()}
        self._shown = state["_shown"] | unreadable

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Return the batch on another device."""
        if isinstance(device, torch.dtype):
            raise InputError(f"a batch holds indices too, so it cannot be {device}; convert batch.x or batch.A")
        return self._mapped(lambda tensor: tensor.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Return the batch in page-locked memory, as `DataLoader(pin_memory=True)` asks for."""
        return self._mapped(lambda tensor: tensor.pin_memory())

    def _mapped(self, function: Callable[[Any], Any]) -> Self:
        # Most tensors are held in two places, and are copied once.
        copies: dict[int, object] = {}

        def walk(part: Any) -> Any:
            if isinstance(part, Field):
                return Field(*map(walk, part))
            if type(part) in (list, tuple):
                return type(part)(map(walk, part))
            if type(part) is dict:
                return {name: walk(value) for name, value in part.items()}
            if not isinstance(part, Tensor | HybridTensor):
                return part
            if id(part) not in copies:
                copies[id(part)] = function(part)
            return copies[id(part)]

        other = object.__new__(type(self))
        vars(other).update(walk(vars(self)))
        return other

    def split(self, tensor: Any, dims: int | None = None) -> list[Any]:
        """Cut a tensor over this batch's nodes or tuples into one for each graph, without padding.

        `dims` is how many of its dims count nodes: by default all structural ones, and one of a plain tensor.
        """
        padded = isinstance(self.nodes, MaskedTensor)
        if not isinstance(tensor, HybridTensor):
            tensor = checks.tensor(tensor, "tensor")
        if dims is None:
            dims = tensor.ndim - tensor.dense_dim - padded if isinstance(tensor, HybridTensor) else 1
        if checks.size(dims, "dims") == 0 and not padded:
            raise InputError("dims is 0; in the sparse layout, at least one dim must count nodes")
        expected = (len(self),) * padded + (self.nodes.shape[1],) * dims
        if tensor.shape[: len(expected)] != expected:
            raise InputError(f"the tensor has shape {list(tensor.shape)}; in this batch it must start {list(expected)}")
        if padded:
            return [part[(slice(size),) * dims] for part, size in zip(tensor.unbind(), self.sizes, strict=True)]
        return diagonal_blocks(tensor, self.sizes, dims)

    def unbatch(self) -> list[dict[str, Any]]:
        """Return each graph's fields as it was given, with its `num_nodes`. `Data(**graph)` makes one PyG's again."""
        graphs: list[dict[str, Any]] = [{"num_nodes": size} for size in self.sizes]
        for name, field in self._fields.items():
            for graph, part in zip(graphs, field.parts(), strict=True):
                if part is not None:
                    graph[name] = part
        return graphs


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of format version 1, whose edges were unsorted and whose padded `A` was masked."""
    sizes = state["sizes"]
    fields = {name: Field(values, lengths) for name, (values, lengths) in state["_fields"].items()}
    pairs, counts = state["_fields"]["edge_index"]
    fields["edge_index"] = Field(pairs.T, counts, 1, pairs.new_tensor([0, *sizes[:-1]]).cumsum(0))
    shown = edges.arrange(fields, EdgeOrder(fields["edge_index"], sum(sizes)), sizes)
    state = state | {"_fields": fields, "_shown": shown}
    # Unless the user replaced it, this attribute repeats the field.
    if pairs.is_meta or torch.equal(state["edge_index"], pairs.T):
        del state["edge_index"]
    if isinstance(state["A"], MaskedTensor) and not pairs.is_meta:
        state["A"] = state["A"].to_sparse()
    return state


@dataclass(frozen=True)
class Collate:
    """The `collate_fn` for torch's `DataLoader`: joins graphs into a `Batch`, and samples its tuples.

    A graph is a PyG `Data`, a dict or a named tuple, with `edge_index` and any of `num_nodes`, `x`,
    `edge_attr`, `y` and other fields.

    Args:
        sampler: Such as `KHop(3)`, or any function of the block-diagonal `A` and the graphs' sizes.
        layout: `"sparse"` for one block-diagonal graph, or `"masked"` for padded ones.
        edge_fields: All the fields with one row for each edge, other than `edge_attr` and `edge_weight`.
            By default they are known by their names and lengths.

    >>> from pyhybrid.data import Collate, KHop
    >>> Collate(KHop(2), "masked")([{"edge_index": [[0], [1]]}, {"edge_index": [[0, 1], [1, 2]]}])
    Batch(2 graphs, A=[2, 3, 3], X=[2, 3, 3])
    """

    sampler: Callable[[SparseTensor, Tensor], SparseTensor] | None = None
    layout: str = "sparse"
    edge_fields: Collection[str] | None = None

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise InputError(f"layout is {self.layout!r}; use one of {', '.join(LAYOUTS)}")
        if self.sampler is not None and (isinstance(self.sampler, type) or not callable(self.sampler)):
            raise InputError(f"sampler is {self.sampler!r}; pass an instance, such as KHop(3)")
        if isinstance(self.edge_fields, str) or not isinstance(self.edge_fields, Collection | None):
            raise InputError(f"edge_fields is {self.edge_fields!r}; pass a list of names")

    def __call__(self, graphs: Sequence[Any]) -> Batch:
        """Return the batch."""
        if isinstance(graphs, Mapping) or hasattr(graphs, "edge_index"):
            raise InputError("got one graph; pass a list of them")
        records = [read_graph(graph) for graph in graphs]
        if not records:
            raise InputError("there are no graphs to collate")
        batch = Batch()
        batch.sizes = [graph.nodes for graph in records]
        total = sum(batch.sizes)
        device = records[0].fields["edge_index"].device
        remedy = "check num_nodes, number each graph's nodes from 0 without gaps, or batch fewer graphs"
        memory.require(_BYTES_FOR_A_NODE * total, device, f"a batch of {total:,} nodes", remedy)

        batch._fields = self._joined(records)
        order = EdgeOrder(batch._fields["edge_index"], total)
        batch.x = rows_for(batch._fields.get("x"), "x", batch.sizes, "node")
        batch.A = _adjacency(batch._fields, order, total)
        positions = _holding_edge_positions(batch._fields, records, order)
        batch._shown = edges.arrange(batch._fields, order, batch.sizes, self.edge_fields, positions)

        sizes = torch.tensor(batch.sizes, device=batch.A.device)
        owners = torch.repeat_interleave(sizes)
        batch.X = None if self.sampler is None else _tuples(self.sampler(batch.A, sizes), owners)
        if self.layout == "masked":
            _pad(batch, sizes, owners)
        else:
            members = torch.stack([owners, torch.arange(total, device=sizes.device)])
            batch.nodes = SparseTensor(members, None, (len(sizes), total))
        return batch

    def _joined(self, graphs: Sequence[Graph]) -> dict[str, Field]:
        fields = {}
        for name in dict.fromkeys(name for graph in graphs for name in graph.fields):
            if name in _OWN_NAMES:
                raise InputError(f"a graph has a field named {name!r}, which batch.{name} would hide; rename it")
            if name == "edge_index":
                fields[name] = join_edges(graphs)
            elif edges.is_named_for_edges(name) or name in (self.edge_fields or ()):
                fields[name] = join(name, graphs, optional=[not graph.edges for graph in graphs])
            else:
                fields[name] = join(name, graphs, optional=[name == "x" and not graph.nodes for graph in graphs])
        return fields


def _adjacency(fields: Mapping[str, Field], order: EdgeOrder, nodes: int) -> SparseTensor:
    indices = order.taken(fields["edge_index"].values, 1)
    name = "edge_attr" if "edge_attr" in fields else "edge_weight"
    values = rows_for(fields.get(name), name, order.counts, "edge")
    if order.repeats and values is None:
        values = torch.ones(len(order.entries), device=indices.device)
    if order.repeats and values is not None and not values.is_floating_point():
        raise InputError("a graph repeats an edge, and integer attributes cannot be added; merge them with coalesce")
    return SparseTensor(indices, None if values is None else order.summed(values), (nodes, nodes))


def _holding_edge_positions(fields: Mapping[str, Field], graphs: Sequence[Graph], order: EdgeOrder) -> list[str]:
    """Return the fields that point at edges, and so must follow them to their entries."""
    if order.unchanged:
        return []
    shifted = [name for name, field in fields.items() if field.offsets is not None and name != "edge_index"]
    return [name for name in shifted if all(graph.increments_by_edges(name) for graph in graphs)]


def _tuples(result: object, owners: Tensor) -> SparseTensor:
    """Check a sampler's result. Its stored entries are the tuples, whatever its fill value."""
    X = checks.instance(result, SparseTensor, "the sampler's result")
    if not X.sparse_dim or any(size != len(owners) for size in X.sparseshape):
        raise InputError(
            f"the sampler's result has the sparse shape {list(X.sparseshape)}, but each sparse dim must count the "
            f"batch's {len(owners)} nodes; join features along a dense dim: a.unsqueeze(-1).catvalue(b.unsqueeze(-1))"
        )
    indices = X._structure.tensor
    roots = owners.index_select(0, indices[0])
    for row in indices[1:]:
        if not torch.equal(owners.index_select(0, row), roots):
            stray = indices[:, owners[row] != roots][:, 0].tolist()
            raise InputError(f"the sampler's tuple {stray} has nodes of two graphs; use the sizes that it is given")
    return X if X.fill_value is None else X.with_fill(None)


def _pad(batch: Batch, sizes: Tensor, owners: Tensor) -> None:
    """Turn a batch into the masked layout."""
    width = max(batch.sizes)
    cells = len(batch) * width
    needed = cells * (8 + _row_bytes(batch.x))
    if batch.X is not None:
        dims = batch.X.sparse_dim
        # The mask is built, and then copied. The entries get new coordinates, which are copied too.
        needed += cells * width ** (dims - 1) * (2 + _row_bytes(batch.X.values)) + 32 * (dims + 2) * batch.X.nnz
    what = f"padding {len(batch):,} graphs to {width:,} nodes"
    memory.require(needed, sizes.device, what, 'use layout="sparse", or smaller batches')

    starts = sizes.cumsum(0) - sizes
    batch.A = _with_batch_dim(batch.A, owners, starts, width)
    if batch.X is not None:
        batch.X = _with_batch_dim(batch.X, owners, starts, width).to_masked()
    mask = interop.mask_of_lengths(sizes[:, None], [width])
    batch.nodes = MaskedTensor(mask.to(torch.get_default_dtype()), mask)
    if batch.x is not None:
        batch.x = MaskedTensor(interop.unpacked(batch.x, mask), mask)


def _row_bytes(values: Tensor | None) -> int:
    return torch.get_default_dtype().itemsize if values is None else math.prod(values.shape[1:]) * values.itemsize


def _with_batch_dim(tuples: SparseTensor, owners: Tensor, starts: Tensor, width: int) -> SparseTensor:
    """Turn a block-diagonal tensor into a stack of its blocks. The entries keep their order."""
    indices = tuples._structure.tensor
    graphs = owners[indices[0]]
    shape = (len(starts),) + (width,) * len(indices)
    return SparseTensor(torch.cat([graphs[None], indices - starts[graphs]]), tuples.values, shape)
