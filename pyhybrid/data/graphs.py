"""Reads one graph, whether it is a PyG `Data`, a dict or a named tuple."""

import contextlib
import copy
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid.checks import InputError
from pyhybrid.sparse import SparseTensor

#: For each row of an index, or each sparse dim: the name of what it counts, or None if all graphs share that.
Axes = tuple[str | None, ...]

_INCIDENCE = ("num_nodes", "num_hyperedges")
_NUMERIC_FIELDS = ("x", "edge_attr", "edge_weight", "y")


class Graph(NamedTuple):
    """A graph's fields, which always include `edge_index`, and the object that they came from."""

    fields: dict[str, Any]
    nodes: int
    edges: int
    source: Any
    #: The axes that the user has given for some fields.
    declared: Mapping[str, Axes]

    def axes(self, name: str) -> Axes | None:
        """Return what a field's numbers count, if the user or the field's name says so. One axis serves all rows."""
        if name in self.declared:
            return self.declared[name]
        if name == "edge_index" or not _is_named_as_index(name) or self.has_own_increments:
            return None
        if not _is_index(self.fields[name]):
            return None
        is_incidence = name == "hyperedge_index" and self.fields[name].shape[:-1] == (2,)
        return _INCIDENCE if is_incidence else ("num_nodes",)

    def axis_size(self, axis: str | None, name: str) -> int:
        """Return the size of one axis of the field `name`, or 0 for a shared one."""
        if axis is None:
            return 0
        if axis in ("num_nodes", "num_edges"):
            return self.nodes if axis == "num_nodes" else self.edges
        if axis == "num_hyperedges" and axis not in self.fields:
            return self._count_hyperedges(name)
        value = self.fields.get(axis, getattr(self.source, axis, None))
        if value is None:
            raise InputError(f"index_sizes counts {name} by {axis!r}, but a graph has only {', '.join(self.fields)}")
        is_number = axis.startswith("num_") or not isinstance(value, Sized) or getattr(value, "ndim", None) == 0
        return checks.size(value, axis) if is_number else len(value)

    def _count_hyperedges(self, name: str) -> int:
        for suffix in ("_attr", "_weight"):
            if (features := name.removesuffix("_index") + suffix) in self.fields:
                return len(self.fields[features])
        members = self.fields[name]
        if isinstance(members, SparseTensor):
            return members.sparseshape[-1]
        return int(members[-1].max()) + 1 if members.numel() else 0

    @property
    def is_hypergraph(self) -> bool:
        """Whether `edge_index` pairs nodes with hyperedges, so that `edge_attr` is about those."""
        return "num_hyperedges" in self.declared.get("edge_index", ())

    def sides(self) -> list[int] | None:
        """Return the numbers of sources and of targets, if `edge_index` is bipartite."""
        if "edge_index" not in self.declared and not self.has_own_increments:
            return None
        step = torch.as_tensor(self.increment("edge_index"))
        if step.numel() == 2:
            return step.flatten().tolist()
        if (step != self.nodes).any():
            raise InputError(
                f"a graph has {self.nodes} nodes, but its edge_index counts {step.tolist()}; "
                "set num_nodes, or for a bipartite graph give two sizes, of the sources and of the targets"
            )
        return None

    @property
    def has_rules(self) -> bool:
        """Whether the graph says how its fields are joined, as PyG's do."""
        return hasattr(self.source, "__inc__") and hasattr(self.source, "__cat_dim__")

    def cat_dim(self, name: str) -> object:
        """Return the dim along which a field is joined, or None if it is stacked."""
        if self.has_rules and name not in self.declared:
            return self.source.__cat_dim__(name, self.fields[name], self._store)
        return 0 if self.axes(name) is None else -1

    def increment(self, name: str) -> int | Tensor:
        """Return what this graph adds to the field in the graphs that follow it."""
        if axes := self.axes(name):
            counts = [self.axis_size(axis, name) for axis in axes]
            return counts[0] if len(axes) == 1 else torch.tensor(counts)[:, None]
        if not self.has_rules:
            return 0
        value = self.fields[name]
        if holds_nodes(name) and "batch" not in name and not self.has_own_increments:
            # PyG's rule, except that it would count the nodes again and miss the isolated ones that only `z` shows,
            # and that it would add them to a `refractive_index` too.
            dtype = torch.as_tensor(value).dtype
            return 0 if dtype.is_floating_point or dtype is torch.bool else self.nodes
        return self.source.__inc__(name, value, self._store)

    def increments_with_edges(self, name: str) -> Tensor:
        """Tell for each row of a field whether its increment changes when the graph gets one more edge."""
        grown = copy.copy(self.source)
        grown.num_nodes = self.nodes
        grown.edge_index = self.fields["edge_index"].new_zeros(2, self.edges + 1)
        return torch.as_tensor(self._replace(source=grown).increment(name) != self.increment(name)).flatten()

    @property
    def has_own_increments(self) -> bool:
        """Whether the graph's class overrides PyG's `__inc__`."""
        return self.has_rules and self.source.__inc__.__module__ != "torch_geometric.data.data"

    @property
    def _store(self) -> object:
        return getattr(self.source, "stores", [None])[0]


def holds_nodes(name: str) -> bool:
    """Tell whether, by PyG's naming, a field holds the numbers of nodes."""
    return "index" in name or name == "face"


def _is_named_as_index(name: str) -> bool:
    return name.endswith("_index") and "batch" not in name


def is_plain(value: object) -> bool:
    """Tell whether a value is an ordinary, strided tensor."""
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def _is_index(value: Any) -> bool:
    if not is_plain(value) or value.ndim not in (1, 2):
        return False
    return not (value.is_floating_point() or value.is_complex() or value.dtype is torch.bool)


def read_graph(source: object, declared: Mapping[str, Axes]) -> Graph:
    """Validate a graph, and turn its arrays into tensors."""
    given = {name: value for name, value in _mapping(source).items() if value is not None}
    fields = {name: _converted(name, value, declared.get(name)) for name, value in given.items()}
    if "edge_index" not in fields and fields.keys() & {"adj", "adj_t"}:
        raise InputError("a graph has adj or adj_t in place of edge_index; leave out the transform that made it")
    if not fields.keys() & {"edge_index", "x", "num_nodes"}:
        raise InputError(f"a graph must be a PyG Data, a dict or a named tuple with edge_index, got {source!r}")
    edges = checks.indices(fields.get("edge_index", [[], []]), "edge_index", ("2", "edges"))
    if edges.shape[0] != 2:
        raise InputError(f"edge_index has shape {list(edges.shape)}; it must be [2, edges], so try edge_index.T")
    fields["edge_index"] = edges.long()
    if any(kind.__name__ == "HyperGraphData" for kind in type(source).__mro__):
        declared = {"edge_index": _INCIDENCE, **declared}
    graph = Graph(fields, 0, edges.shape[1], source, declared)
    nodes = fields.pop("num_nodes") if "num_nodes" in fields else _count_nodes(graph)
    return graph._replace(nodes=checks.size(nodes, "num_nodes"))


def _mapping(source: object) -> Mapping[str, object]:
    if isinstance(source, Mapping):
        return source
    for method in ("to_dict", "_asdict"):
        if hasattr(source, method):
            return getattr(source, method)()
    return getattr(source, "__dict__", {})


def _converted(name: str, value: Any, axes: Axes | None) -> object:
    if name in _NUMERIC_FIELDS and not isinstance(value, str | np.ndarray):
        return checks.tensor(value, name)
    if name != "edge_index" and (sparse := _as_sparse(value)) is not None:
        return sparse
    if axes is not None and name != "edge_index":
        return _declared_index(name, value, axes)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = checks.tensor(value, name)
    # An empty index is often made as floats. A list of anything but integers is no index, and stays a list.
    if _is_named_as_index(name) and (isinstance(value, list) or (is_plain(value) and not value.numel())):
        with contextlib.suppress(InputError):
            return _declared_index(name, value, ("num_nodes",))
    return value


def _declared_index(name: str, value: object, axes: Axes) -> Tensor:
    index = checks.tensor(value, name)
    if len(axes) == 1 and index.ndim < 2:
        return checks.indices(torch.atleast_1d(index), name, ("entries",))
    index = checks.indices(
        index if index.numel() or index.ndim > 1 else index.view(len(axes), 0), name, ("rows", "entries")
    )
    if len(axes) not in (1, len(index)):
        raise InputError(f"{name} has shape {list(index.shape)}, but index_sizes gives it {len(axes)} rows")
    return index


def _as_sparse(value: Any) -> SparseTensor | None:
    """Convert a sparse tensor of torch, SciPy or torch_sparse. Anything that is not sparse gives None."""
    if isinstance(value, SparseTensor):
        return value
    if isinstance(value, Tensor):
        is_sparse = value.layout is not torch.strided and not value.is_nested
        return SparseTensor.from_torch_sparse_coo(value.to_sparse_coo()) if is_sparse else None
    if hasattr(value, "tocoo"):
        return SparseTensor.from_scipy(value)
    return SparseTensor.from_torch_sparse(value) if hasattr(value, "sparse_sizes") else None


def _count_nodes(graph: Graph) -> int:
    for name in ("x", "pos", "z"):
        if getattr(graph.fields.get(name), "ndim", 0):
            return graph.fields[name].shape[0]
    # A bipartite graph's nodes are its sources.
    axes = graph.declared.get("edge_index", ())
    if axes and axes[0] != "num_nodes":
        return graph.axis_size(axes[0], "edge_index")
    if not axes and graph.has_own_increments:
        step = torch.as_tensor(graph.increment("edge_index")).flatten()
        if len(step) == 2:
            return int(step[0])
    count = getattr(graph.source, "num_nodes", None)
    if count is not None:
        return count
    numbers = graph.fields["edge_index"][: 1 if len(axes) == 2 else 2]
    return max(int(numbers.max()) + 1, 0) if numbers.numel() else 0
