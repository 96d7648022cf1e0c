"""Reads one graph, whether it is a PyG `Data`, a dict or a named tuple."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid.checks import InputError

_NUMERIC_FIELDS = ("x", "edge_attr", "edge_weight", "y")


class Graph(NamedTuple):
    """A graph's fields, which always include `edge_index`, and the object that they came from."""

    fields: dict[str, Any]
    nodes: int
    edges: int
    source: Any

    @property
    def has_rules(self) -> bool:
        """Whether the graph says how its fields are joined, as PyG's do."""
        return hasattr(self.source, "__inc__") and hasattr(self.source, "__cat_dim__")

    def cat_dim(self, name: str) -> object:
        """Return the dim along which a field is joined, or None if it is stacked."""
        return self.source.__cat_dim__(name, self.fields[name], self._store) if self.has_rules else 0

    def increment(self, name: str) -> int | Tensor:
        """Return what this graph adds to the field in the graphs that follow it."""
        if not self.has_rules:
            return 0
        value = self.fields[name]
        if holds_nodes(name) and "batch" not in name and not self.has_own_increments:
            # PyG's rule, except that it would count the nodes again and miss the isolated ones that only `z` shows,
            # and that it would add them to a `refractive_index` too.
            dtype = torch.as_tensor(value).dtype
            return 0 if dtype.is_floating_point or dtype is torch.bool else self.nodes
        return self.source.__inc__(name, value, self._store)

    def increments_by_edges(self, name: str) -> bool:
        """Tell whether a field holds positions in `edge_index`, which is so if its increment counts the edges."""
        if not self.has_own_increments:
            return False
        step = self.increment(name)
        if (isinstance(step, Tensor) and step.ndim) or step != self.edges:
            return False
        if self.edges != self.nodes:
            return True
        # The increment could be either count. Only that of the edges changes when one is added.
        grown = copy.copy(self.source)
        grown.num_nodes = self.nodes
        grown.edge_index = self.fields["edge_index"].new_zeros(2, self.edges + 1)
        return bool(self._replace(source=grown).increment(name) != step)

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


def read_graph(source: object) -> Graph:
    """Validate a graph, and turn its arrays into tensors."""
    fields = {name: _converted(name, value) for name, value in _mapping(source).items() if value is not None}
    if "edge_index" not in fields and fields.keys() & {"adj", "adj_t"}:
        raise InputError("a graph has adj or adj_t in place of edge_index; leave out the transform that made it")
    if not fields.keys() & {"edge_index", "x", "num_nodes"}:
        raise InputError(f"a graph must be a PyG Data, a dict or a named tuple with edge_index, got {source!r}")
    edges = checks.indices(fields.get("edge_index", [[], []]), "edge_index", ("2", "edges"))
    if edges.shape[0] != 2:
        raise InputError(f"edge_index has shape {list(edges.shape)}; it must be [2, edges], so try edge_index.T")
    fields["edge_index"] = edges.long()
    nodes = fields.pop("num_nodes") if "num_nodes" in fields else _count_nodes(fields, source)
    return Graph(fields, checks.size(nodes, "num_nodes"), edges.shape[1], source)


def _mapping(source: object) -> Mapping[str, object]:
    if isinstance(source, Mapping):
        return source
    for method in ("to_dict", "_asdict"):
        if hasattr(source, method):
            return getattr(source, method)()
    return getattr(source, "__dict__", {})


def _converted(name: str, value: object) -> object:
    if isinstance(value, np.ndarray):
        numeric = value.dtype.kind in "biufc"
    else:
        numeric = name in _NUMERIC_FIELDS and not isinstance(value, str)
    return checks.tensor(value, name) if numeric else value


def _count_nodes(fields: dict[str, Any], source: object) -> int:
    for name in ("x", "pos", "z"):
        if getattr(fields.get(name), "ndim", 0):
            return fields[name].shape[0]
    count = getattr(source, "num_nodes", None)
    if count is not None:
        return count
    edges = fields["edge_index"]
    return max(int(edges.max()) + 1, 0) if edges.numel() else 0
