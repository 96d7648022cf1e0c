"""Puts the fields that have a row for each edge in the order of the adjacency matrix's entries."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid.checks import InputError
from pyhybrid.data.fields import Field

#: The fields that can be A's values. Over repeated edges they add up, as its values do.
WEIGHTS = ("edge_attr", "edge_weight")
_EDGE_NAME = re.compile(r"(?<![a-z])(edge|bond)|^e_id$", re.IGNORECASE)
_NODE_NAME = re.compile(r"(?<![a-z])(node|atom)|^(x|z|pos|face|feat|batch|n_id)$", re.IGNORECASE)


class Unreadable(NamedTuple):
    """Stands for a field that has no one right order. Batching it is no error, but reading it is."""

    reason: str


class EdgeOrder:
    """How a batch's edges, as they were given, become A's entries, which are sorted and distinct."""

    def __init__(self, edges: Field, nodes: int) -> None:
        self.counts: list[int] = edges.lengths or []
        keys = torch.add(edges.values[1], edges.values[0], alpha=nodes)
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


def arrange(
    fields: Mapping[str, Field],
    order: EdgeOrder,
    sizes: list[int],
    declared: Collection[str] | None = None,
    positions: Collection[str] = (),
) -> dict[str, Any]:
    """Return what a batch shows for each field.

    Args:
        fields: The graphs' fields.
        order: That of their edges.
        sizes: Their node counts.
        declared: The user's list of the fields with a row for each edge, if there is one.
        positions: The fields that hold positions in `edge_index`.
    """
    for name in declared or ():
        if name in fields and fields[name].counts() != order.counts:
            raise InputError(f"edge_fields has {name!r}, but that does not have one row for each edge of each graph")
    shown: dict[str, Any] = {"num_nodes": sum(sizes)}
    for name, field in fields.items():
        if order.unchanged:
            shown[name] = field.values
            continue
        if name in positions:
            field = field._replace(values=_renumbered(field.values, order))
        per_edge = _is_per_edge(name, fields, order.counts, sizes, declared)
        if per_edge is None:
            shown[name] = Unreadable(
                f"{name} is as long as the edges, but may not be about them. Pass edge_fields=[{name!r}] to Collate to "
                "put it in the order of A's entries, or edge_fields without it to leave it as it is"
            )
        else:
            shown[name] = _in_order(name, field, order) if per_edge else field.values
    return shown


def _renumbered(positions: Tensor, order: EdgeOrder) -> Tensor:
    known = (positions >= 0) & (positions < len(order.entries))
    return torch.where(known, order.entries[positions.where(known, 0).long()].to(positions.dtype), positions)


def _is_per_edge(
    name: str, fields: Mapping[str, Field], counts: list[int], sizes: list[int], declared: Collection[str] | None
) -> bool | None:
    """Tell whether a field has one row for each edge. None means that its length may be a coincidence."""
    if name == "edge_index" or name in WEIGHTS:
        return fields[name].counts() == counts
    if declared is not None:
        return name in declared
    if fields[name].counts() != counts or _describes_other_pairs(name, fields):
        return False
    if is_named_for_edges(name) != bool(_NODE_NAME.search(name)):
        return is_named_for_edges(name)
    could_be_per_node, could_be_fixed = counts == sizes, len(set(counts)) == 1
    return None if could_be_per_node or could_be_fixed else True


def _describes_other_pairs(name: str, fields: Mapping[str, Field]) -> bool:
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
    return Unreadable(
        f"a graph repeats an edge, which is one entry of A but has several values of {name}; "
        "merge the repeated edges first, or read the field from batch.unbatch()"
    )
