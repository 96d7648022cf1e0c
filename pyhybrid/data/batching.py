"""Joins graphs into one batch, and takes it apart again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any, Self, cast

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._planning.journal import Journal
from pyhybrid._runtime import memory
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.data import edges, pyg, trees
from pyhybrid.data.edges import EdgeOrder
from pyhybrid.data.fields import Field, Unreadable, join, join_edges, rows_for, stray_number
from pyhybrid.data.graphs import Axes, Graph, read_graph
from pyhybrid.data.padding import Padding
from pyhybrid.data.splitting import diagonal_blocks
from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor

Sampler = Callable[[SparseTensor, Tensor], SparseTensor]

LAYOUTS = ("sparse", "masked")
#: That of a saved batch. Version 1 saved the attributes as they were, without a number.
FORMAT_VERSION = 2
#: A graph's field of one of these names would be mistaken for the batch's own.
_OWN_NAMES = ("A", "X", "nodes", "sizes")
_PYG_NAMES = ("batch", "ptr", "num_graphs", "num_nodes")
_BYTES_FOR_A_NODE = 56


class Batch:
    """Several graphs, as `Collate` returns them. With `B` graphs of `N` nodes in all and at most `n` each:

    | Attribute | Sparse layout | Masked layout |
    |---|---|---|
    | `x`, node features or None | Tensor `[N, ...]` | MaskedTensor `[B, n, ...]` |
    | `A`, edges from source to target | SparseTensor `[N, N, ...]` | SparseTensor `[B, n, n, ...]` |
    | `X`, the sampler's tuples or None | SparseTensor `[N, N, ...]` | MaskedTensor `[B, n, n, ...]` |
    | `nodes`, each graph's nodes | SparseTensor `[B, N]` | MaskedTensor `[B, n]` |

    `sizes` lists the graphs' node counts, and `batch`, `ptr`, `num_graphs` and `num_nodes` are PyG's. The graphs' other
    fields, such as `y`, are `batch.y` or `batch["y"]`: joined tensors, and lists of anything else. So are the tuples of
    named samplers. `edge_index` and the other per-edge fields are in the order of A's entries. A batch is a pytree.
    """

    x: Any
    A: SparseTensor
    X: Any
    nodes: Any
    sizes: list[int]
    #: The graphs' fields with their rows as given, for `unbatch`.
    _fields: dict[str, Field]
    #: The same fields as the batch shows them, the tuples of named samplers, and PyG's attributes.
    _shown: dict[str, Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        trees.register(cls)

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

    def record_stream(self, stream: torch.Stream) -> None:
        """Call `record_stream` on all tensors, as a prefetcher that moves batches on a stream of its own must."""
        for tensor in trees.flatten(self)[0]:
            tensor.record_stream(stream)

    def _mapped(self, function: Callable[[Any], Any]) -> Self:
        tensors, skeleton = trees.flatten(self)
        return trees.unflatten(map(function, tensors), skeleton)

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


trees.register(Batch)


def _pyg_attributes(sizes: list[int], device: torch.device) -> dict[str, Any]:
    """Return what PyG's batches say about their graphs."""
    counts = torch.tensor([0, *sizes], device=device)
    owners = torch.repeat_interleave(counts[1:], output_size=sum(sizes))
    return {"num_nodes": sum(sizes), "num_graphs": len(sizes), "batch": owners, "ptr": counts.cumsum(0)}


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of format version 1, whose edges were unsorted and whose padded `A` was masked."""
    sizes = state["sizes"]
    fields = {name: Field(values, lengths) for name, (values, lengths) in state["_fields"].items()}
    pairs, counts = state["_fields"]["edge_index"]
    fields["edge_index"] = Field(pairs.T, counts, 1, pairs.new_tensor([0, *sizes[:-1]]).cumsum(0))
    shown = _pyg_attributes(sizes, pairs.device) | edges.arrange(fields, EdgeOrder(fields["edge_index"], sizes))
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
    `edge_attr`, `y` and other fields. Its sparse tensors and `*_index` fields are joined block-diagonally.

    It learns which plans a GPU needed for its batches, and builds those of later batches itself, in any worker.

    Args:
        sampler: Such as `KHop(3)`, or any function of the block-diagonal `A` and the graphs' sizes. Its tuples are
            `batch.X`. Those of a dict of samplers go by its names.
        layout: `"sparse"` for one block-diagonal graph, or `"masked"` for padded ones.
        edge_fields: All the fields with one row for each edge, other than `edge_attr` and `edge_weight`.
            By default they are known by their names and lengths.
        node_fields: All the fields that the masked layout pads, other than `x`. By default, those with one row for
            each node, but for `y`.
        index_sizes: For an index or a sparse tensor, what each of its rows or sparse dims counts: `"num_nodes"`,
            `"num_edges"`, a field that is a count or has a row for each thing, or None for what all graphs share.

    >>> from pyhybrid.data import Collate, KHop
    >>> Collate(KHop(2), "masked")([{"edge_index": [[0], [1]]}, {"edge_index": [[0, 1], [1, 2]]}])
    Batch(2 graphs, A=[2, 3, 3], X=[2, 3, 3])
    """

    sampler: Sampler | Mapping[str, Sampler] | None = None
    layout: str = "sparse"
    edge_fields: Collection[str] | None = None
    node_fields: Collection[str] | None = None
    index_sizes: Mapping[str, Sequence[str | None] | str | None] | None = None

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise InputError(f"layout is {self.layout!r}; use one of {', '.join(LAYOUTS)}")
        for name, sampler in self._samplers().items():
            if isinstance(sampler, type) or not callable(sampler):
                raise InputError(f"sampler is {sampler!r}; pass an instance, such as KHop(3), or a dict of them")
            is_taken = name in (*_OWN_NAMES, *_PYG_NAMES, "x") and name != "X"
            if not isinstance(name, str) or is_taken or hasattr(Batch, name):
                raise InputError(f"a sampler is named {name!r}; use a string that is not an attribute of every batch")
        for argument, names in (("edge_fields", self.edge_fields), ("node_fields", self.node_fields)):
            if isinstance(names, str) or not isinstance(names, Collection | None):
                raise InputError(f"{argument} is {names!r}; pass a list of names")
        if both := set(self.edge_fields or ()) & set(self.node_fields or ()):
            raise InputError(f"{min(both)!r} is in both edge_fields and node_fields; list it in one")
        self._axes()
        self._open_journal()

    def _open_journal(self) -> None:
        if torch.accelerator.current_accelerator() is not None:
            vars(self).setdefault("_journal", Journal())

    def __getstate__(self) -> dict[str, Any]:
        # Only a worker that is being started can share the journal's memory.
        return {name: value for name, value in vars(self).items() if name != "_journal" or get_spawning_popen()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open_journal()

    def _samplers(self) -> Mapping[str, Sampler]:
        if isinstance(self.sampler, Mapping):
            return self.sampler
        return {} if self.sampler is None else {"X": self.sampler}

    def _axes(self) -> dict[str, Axes]:
        """Check `index_sizes`, and return it with a tuple for each field."""
        if not isinstance(self.index_sizes, Mapping | None):
            raise InputError(f"index_sizes is {self.index_sizes!r}; pass a dict from fields to what their rows count")
        found = {}
        for name, given in (self.index_sizes or {}).items():
            axes = tuple(given) if isinstance(given, list | tuple) else (given,)
            if not axes or not all(isinstance(axis, str | None) for axis in axes):
                raise InputError(f"index_sizes has {given!r} for {name}; pass names, as in ['num_nodes', 'ring_attr']")
            if name == "edge_index" and (len(axes) != 2 or None in axes):
                raise InputError(f"index_sizes has {given!r} for edge_index; name its sources and its targets")
            found[name] = axes
        return cast(dict[str, Axes], found)

    def __call__(self, graphs: Sequence[Any]) -> Batch:
        """Return the batch of a list of graphs, or of those in a batch that PyG made."""
        followed: dict[str, Tensor] = {}
        if pyg.is_batch(graphs):
            graphs, followed = pyg.taken_apart(graphs)
        elif isinstance(graphs, Mapping) or hasattr(graphs, "edge_index"):
            raise InputError("got one graph; pass a list of them")
        axes = self._axes()
        records = [read_graph(graph, axes) for graph in graphs]
        if not records:
            raise InputError("there are no graphs to collate")
        batch = Batch()
        batch.sizes = [graph.nodes for graph in records]
        total = sum(batch.sizes)
        device = records[0].fields["edge_index"].device
        remedy = "check num_nodes, number each graph's nodes from 0 without gaps, or batch fewer graphs"
        memory.require(_BYTES_FOR_A_NODE * total, device, f"a batch of {total:,} nodes", remedy)

        fields = self._joined(records)
        order = EdgeOrder(fields["edge_index"], batch.sizes)
        batch.x = rows_for(fields.get("x"), "x", batch.sizes, "node")
        batch.A = _adjacency(fields, order, records[0].is_hypergraph)
        attributes = _pyg_attributes(batch.sizes, batch.A.device)
        shown = self._arranged(fields, order, records)
        sizes, owners = attributes["ptr"].diff(), attributes["batch"]
        tuples: dict[str, Any] = self._sampled(batch.A, fields, sizes, owners)

        if self.layout == "masked":
            padding = Padding(sizes)
            tuples = {name: padding.tuples(X) for name, X in tuples.items()}
            batch.x = None if batch.x is None else padding.rows(batch.x)
            batch.A = padding.stack(batch.A, fields["edge_index"])
            batch.nodes = padding.nodes()
            for name in fields.keys() - {"x", *(self.edge_fields or ())}:
                shown[name] = padding.field(name, shown[name], fields, self.node_fields)
        else:
            members = torch.stack([owners, torch.arange(total, device=sizes.device)])
            batch.nodes = SparseTensor(members, None, (len(sizes), total))
        batch.X = tuples.pop("X", None)
        # No field is hidden, so a graph's own `batch` takes the place of PyG's.
        batch._shown = attributes | followed | shown | tuples
        batch._fields = fields
        self._plan(batch)
        return batch

    def _plan(self, batch: Batch) -> None:
        """Build the plans that a device has needed for earlier batches, in place of those that made this one."""
        structures = {}
        for name, part in (vars(batch) | batch._shown).items():
            if isinstance(part, HybridTensor):
                structures[name] = part._structure
                part._structure.forget()
        if "_journal" in vars(self):
            vars(self)["_journal"].prepare(structures)

    def _arranged(self, fields: Mapping[str, Field], order: EdgeOrder, graphs: Sequence[Graph]) -> dict[str, Any]:
        """Return what the sparse layout shows for each field."""
        of_edges = self.edge_fields
        of_nodes = {*(self.node_fields or ()), *filter(None, graphs[0].declared.get("edge_index", ()))}
        if graphs[0].is_hypergraph:
            # A name with `edge` means the hyperedges here, and not the pairs in `edge_index`.
            of_edges = of_edges or ()
            of_nodes.update(edges.WEIGHTS)
        shown = edges.arrange(fields, order, graphs, of_edges, of_nodes)
        for name in fields.keys() - {"edge_index"}:
            if problem := stray_number(name, fields[name], graphs):
                shown[name] = Unreadable(problem)
        return shown

    def _sampled(
        self, A: SparseTensor, fields: Mapping[str, Field], sizes: Tensor, owners: Tensor
    ) -> dict[str, SparseTensor]:
        tuples = {}
        for name, sampler in self._samplers().items():
            if name in fields:
                raise InputError(f"a sampler and a field of the graphs are both named {name!r}; rename one")
            if fields["edge_index"].shapes is not None:
                raise InputError(
                    "edge_index is bipartite, and a sampler needs one kind of node; "
                    "number both sides in one range, or leave out the sampler"
                )
            tuples[name] = _tuples(sampler(A, sizes), owners)
        return tuples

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


def _adjacency(fields: Mapping[str, Field], order: EdgeOrder, is_hypergraph: bool) -> SparseTensor:
    indices = order.taken(fields["edge_index"].values, 1)
    name = "edge_attr" if "edge_attr" in fields else "edge_weight"
    values = None if is_hypergraph else rows_for(fields.get(name), name, order.counts, "edge")
    if order.repeats and values is None:
        values = torch.ones(len(order.entries), device=indices.device)
    if order.repeats and values is not None and not values.is_floating_point():
        raise InputError("a graph repeats an edge, and integer attributes cannot be added; merge them with coalesce")
    return SparseTensor(indices, None if values is None else order.summed(values), order.shape)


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
