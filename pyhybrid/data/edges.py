"""Puts the fields that have a row for each edge in the order of the adjacency matrix's entries."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyhybrid.checks import InputError
from pyhybrid.data.fields import Field, Unreadable
from pyhybrid.data.graphs import Graph
from pyhybrid.sparse import SparseTensor

#: The fields that can be A's values. Over repeated edges they add up, as its values do.
WEIGHTS = ("edge_attr", "edge_weight")
_EDGE_NAME = re.compile(r"(?<![a-z])(edge|bond)|^e_id$", re.IGNORECASE)
_NODE_NAME = re.compile(r"(?<![a-z])(node|atom)|^(x|z|pos|face|feat|batch|n_id)$", re.IGNORECASE)


class EdgeOrder:
    """How a batch's edges, as they were given, become A's entries, which are sorted and distinct."""

    def __init__(self, edges: Field, sizes: list[int]) -> None:
        self.counts: list[int] = edges.lengths or []
        sides = [list(side) for side in zip(*edges.shapes, strict=True)] if edges.shapes else [sizes, sizes]
        #: That of A.
        self.shape = sum(sides[0]), sum(sides[1])
        #: Whether something that is as long as each graph's edges may be so by chance.
        self.is_coincidence_likely = self.counts in (sizes, *sides) or len(set(self.counts)) == 1
        keys = torch.add(edges.values[1], edges.values[0], alpha=self.shape[1])
        #: Whether the edges are the entries already.
        self.unchanged = keys.is_meta or bool((keys[1:] > keys[:-1]).all())
        if self.unchanged:
            self.firsts = self.entries = torch.arange(len(keys), device=keys.device)
        else:
            keys, order = keys.sort(stable=True)
            leads = torch.cat([keys.new_ones(1, dtype=torch.bool), keys[1:] != keys[:-1]])
            #: For each entry, the first edge that it stands for.
            self.firsts = order[leads]
            #: For each edge, its entry.
            self.entries = torch.empty_like(order).scatter_(0, order, leads.cumsum(0) - 1)
        self.repeats = len(self.firsts) < len(self.entries)

    def taken(self, values: Tensor, dim: int = 0) -> Tensor:
        """Return the row of each entry's first edge."""
        return values if self.unchanged else values.index_select(dim, self.firsts.to(values.device))

    def summed(self, values: Tensor, dim: int = 0) -> Tensor:
        """Return the sum of the rows of each entry's edges."""
        if not self.repeats:
            return self.taken(values, dim)
        return torch.zeros_like(self.taken(values, dim)).index_add(dim, self.entries.to(values.device), values)

    def agree(self, values: Tensor, dim: int) -> bool:
        """Tell whether all the edges of each entry have the same row."""
        if not self.repeats:
            return True
        leaders = values.index_select(dim, self.firsts[self.entries].to(values.device))
        return bool(((leaders == values) | (leaders.isnan() & values.isnan())).all())

    def taken_from_lists(self, parts: Sequence[Any]) -> list[Any]:
        """Reorder each graph's own list or array. No edge may repeat."""
        taken, start = [], 0
        for part, firsts in zip(parts, self.firsts.split(self.counts), strict=True):
            rows = (firsts - start).tolist()
            start += len(rows)
            if isinstance(part, list | tuple):
                taken.append([part[row] for row in rows])
            else:
                taken.append(part[rows] if rows else part)
        return taken


def is_named_for_edges(name: str) -> bool:
    """Tell whether a field's name says that it is about edges."""
    return _EDGE_NAME.search(name) is not None


def is_named_for_nodes(name: str) -> bool:
    """Tell whether a field's name says that it is about nodes."""
    return _NODE_NAME.search(name) is not None


def arrange(
    fields: Mapping[str, Field],
    order: EdgeOrder,
    graphs: Sequence[Graph] = (),
    declared: Collection[str] | None = None,
    of_nodes: Collection[str] = (),
) -> dict[str, Any]:
    """Return what a batch shows for each field.

    Args:
        fields: The graphs' fields.
        order: That of their edges.
        graphs: Without them, no field is taken to point at edges.
        declared: The user's list of the fields with a row for each edge, if there is one.
        of_nodes: Those that are known not to be among them.
    """
    for name in declared or ():
        if name in fields and fields[name].counts() != order.counts:
            raise InputError(f"edge_fields has {name!r}, but that does not have one row for each edge of each graph")
    if order.unchanged:
        return {name: field.values for name, field in fields.items()}
    per_edge = {name: name not in of_nodes and _is_per_edge(name, fields, order, declared) for name in fields}
    shown: dict[str, Any] = {}
    for name, field in fields.items():
        is_shifted = graphs and field.offsets is not None and name != "edge_index"
        pointing = _axes_of_edges(name, field, graphs, order, per_edge) if is_shifted else []
        if None in pointing:
            shown[name] = Unreadable(
                f"{name} counts as many things as there are edges, which the batch reorders. Say what each of its axes "
                f"counts, as in Collate(index_sizes={{{name!r}: ['num_nodes', 'num_edges']}})"
            )
        elif per_edge[name] is None:
            shown[name] = Unreadable(
                f"{name} is as long as the edges, but may not be about them. Pass edge_fields=[{name!r}] to Collate to "
                "put it in the order of A's entries, or edge_fields without it to leave it as it is"
            )
        elif any(pointing) and field.is_sparse and order.repeats:
            shown[name] = _repeated(name)
        else:
            if any(pointing):
                field = field._replace(values=_renumbered(field.values, pointing, order))
            shown[name] = _in_order(name, field, order) if per_edge[name] else field.values
    return shown


def _axes_of_edges(
    name: str, field: Field, graphs: Sequence[Graph], order: EdgeOrder, per_edge: Mapping[str, bool | None]
) -> list[bool | None]:
    """Tell for each row of an index, or each sparse dim, whether it holds positions in `edge_index`, or may."""
    if axes := graphs[0].axes(name):
        return [axis == "num_edges" or per_edge.get(axis or "", False) for axis in axes]
    if field.shapes is not None:
        verdict = None if order.is_coincidence_likely else True
        return [list(sizes) == order.counts and verdict for sizes in zip(*field.shapes, strict=True)]
    if not graphs[0].has_own_increments:
        return []
    steps = torch.stack([torch.as_tensor(graph.increment(name)).flatten() for graph in graphs])
    alike = (steps == steps.new_tensor(order.counts)[:, None]).all(0)
    is_scalar = steps.shape[1] == 1
    in_doubt = order.counts == [graph.nodes for graph in graphs] if is_scalar else order.is_coincidence_likely
    if alike.any() and in_doubt:
        alike &= graphs[0].increments_with_edges(name)
    return alike.tolist()


def _renumbered(values: Tensor | SparseTensor, pointing: list[bool | None], order: EdgeOrder) -> Tensor | SparseTensor:
    """Make the rows or sparse dims that are `pointing` at edges follow them to their entries."""
    if isinstance(values, SparseTensor):
        indices = _renumbered(values._structure.tensor, pointing, order)
        return SparseTensor(indices, values.values, values.sparseshape, fill_value=values.fill_value)
    known = (values >= 0) & (values < len(order.entries))
    if not all(pointing):
        known &= torch.tensor(pointing, device=values.device)[:, None]
    return torch.where(known, order.entries[values.where(known, 0).long()].to(values.dtype), values)


def _is_per_edge(
    name: str, fields: Mapping[str, Field], order: EdgeOrder, declared: Collection[str] | None
) -> bool | None:
    """Tell whether a field has one row for each edge. None means that its length may be a coincidence."""
    if name == "edge_index" or name in WEIGHTS:
        return fields[name].counts() == order.counts
    if declared is not None:
        return name in declared
    if fields[name].counts() != order.counts or describes_other_pairs(name, fields):
        return False
    if is_named_for_edges(name) != is_named_for_nodes(name):
        return is_named_for_edges(name)
    return None if order.is_coincidence_likely else True


def describes_other_pairs(name: str, fields: Mapping[str, Field]) -> bool:
    """Tell whether a field is a second list of pairs, as PyG's `edge_label_index` is, or goes with one."""
    words = set(name.split("_"))
    for other, field in fields.items():
        if other == "edge_index" or "index" not in other:
            continue
        subject = set(other.split("_")) - {"index"}
        tensors = field.values if field.lengths is None else [field.values]
        is_pairs = any(getattr(tensor, "ndim", 2) > 1 for tensor in tensors)
        if is_pairs and (name == other or (subject and subject <= words)):
            return True
    return False


def _in_order(name: str, field: Field, order: EdgeOrder) -> Any:
    is_list = field.lengths is None
    if not is_list and name in WEIGHTS and field.values.is_floating_point():
        return order.summed(field.values, field.dim)
    if not is_list and order.agree(field.values, field.dim):
        return order.taken(field.values, field.dim)
    if is_list and not order.repeats:
        return order.taken_from_lists(field.values)
    return _repeated(name)


def _repeated(name: str) -> Unreadable:
    return Unreadable(
        f"a graph repeats an edge, which is one entry of A but has several values of {name}; "
        "merge the repeated edges first, or read the field from batch.unbatch()"
    )
