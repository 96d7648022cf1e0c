"""Finds the entries of two or three sparse operands that agree on the labels they share."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.tables import Cost, Groups, require_terms
from pyhybrid._kernels.torch.index import expand
from pyhybrid._kernels.walk import index_dtype
from pyhybrid._planning import keys

Sizes = Mapping[str, int]

#: Listing matches, and making a plan of them.
LISTING = Cost(40)


def cost_with_new_pattern(dims: int) -> Cost:
    """Return the cost of listing matches and sorting them into the entries of a result of `dims` sparse dims."""
    return Cost(44 + 16 * dims, f"{LISTING.remedy}, or compute a product with contract, and choose entries with onto=")


class Table(NamedTuple):
    """Entries with one column of coordinates for each label."""

    columns: dict[str, Tensor]
    entries: int
    device: torch.device
    #: Whether the entries are known to be sorted and distinct.
    is_canonical: bool = False

    def shared(self, other: Table) -> str:
        """Return the labels that `other` has too, in this table's order."""
        return "".join(label for label in self.columns if label in other.columns)


def _keys(labels: str, sizes: Sizes, *tables: Table) -> tuple[list[Tensor], int]:
    columns = [[table.columns[label] for label in labels] for table in tables]
    counts = [table.entries for table in tables]
    return keys.encode(columns, [sizes[label] for label in labels], counts, tables[0].device)


def pairs(first: Table, second: Table, sizes: Sizes, cost: Cost = LISTING) -> tuple[Tensor, Tensor]:
    """Return the positions of all matching entries, ordered by the first's and then by the second's.

    `cost` includes what the caller goes on to do with them.
    """
    if not first.entries or not second.entries:
        nothing = keys.positions(0, first.device)
        return nothing, nothing
    index = kernels_for(first.device).keys
    (queries, stored), bound = _keys(first.shared(second), sizes, first, second)
    if second.is_canonical and first.shared(second) == "".join(second.columns):
        places = index.lookup(stored, queries)
        found = (places >= 0).nonzero()[:, 0]
        return found, places.index_select(0, found)
    if keys.is_compact(bound, first.entries + second.entries):
        order = keys.positions(second.entries, first.device)
        groups = index.group(stored, bound, order, order)
    else:
        runs = index.sort_runs(stored, bound)
        groups, queries = runs.groups, index.lookup(runs.distinct, queries)
        if groups.longest == 1:
            found = (queries >= 0).nonzero()[:, 0]
            return found, groups.first.index_select(0, queries.index_select(0, found))
        # An empty group at the end serves the queries that found nothing.
        groups = groups._replace(pointers=torch.cat([groups.pointers, groups.pointers[-1:]]))
        queries = queries.masked_fill_(queries < 0, len(runs.distinct))
    counts = groups.pointers.diff().index_select(0, queries).long()
    total = int(counts.sum())
    require_terms(total, first.device, cost)
    owners, slots = expand(groups.pointers.index_select(0, queries), counts, total)
    return owners, groups.first.index_select(0, slots)


def matches(tables: Sequence[Table], sizes: Sizes, cost: Cost = LISTING) -> list[Tensor]:
    """Return each table's position in every match of two or more, whose entries are distinct and sorted.

    The matches so far are joined with a table that only filters them, or else with two that close a cycle.
    So the paths of a triangle are never listed.
    """
    joined, rest = tables[0], dict(enumerate(tables[1:], 1))
    found: dict[int, Tensor] = {}
    while rest:
        numbers = _next_to_join(joined, rest)
        if len(numbers) == 1:
            kept, *new = pairs(joined, rest[numbers[0]], sizes, cost)
        else:
            kept, groups = triples(joined, rest[numbers[0]], rest[numbers[1]], sizes)
            new = [groups.first, groups.second]
        found = {number: rows.index_select(0, kept) for number, rows in found.items()} or {0: kept}
        found.update(zip(numbers, new, strict=True))
        rest = {number: table for number, table in rest.items() if number not in found}
        columns = {}
        for number, rows in found.items():
            for label, column in tables[number].columns.items():
                if label not in columns and any(label in table.columns for table in rest.values()):
                    columns[label] = column.index_select(0, rows)
        joined = Table(columns, kept.shape[0], joined.device)
    return [found[number] for number in range(len(tables))]


def _next_to_join(joined: Table, rest: dict[int, Table]) -> tuple[int, ...]:
    touching = [number for number, table in rest.items() if table.shared(joined)]
    for number, table in rest.items():
        if len(table.shared(joined)) == len(table.columns):
            return (number,)
    for first, second in itertools.combinations(touching, 2):
        if any(label not in joined.columns for label in rest[first].shared(rest[second])):
            return first, second
    return ((touching or list(rest))[0],)


def triples(target: Table, left: Table, right: Table, sizes: Sizes) -> tuple[Tensor, Groups]:
    """Return the target's position for each matching triple, and the operands' positions grouped by it.

    The operands' entries are distinct and sorted. The product of the two is never listed by itself.
    """
    for side, (table, other) in enumerate(((left, right), (right, left))):
        used = "".join(label for label in table.columns if label in other.columns or label in target.columns)
        if len(used) < len(table.columns):
            return _triples_with_own_labels(target, [left, right], side, used, sizes)
    device = target.device
    index = kernels_for(device).keys
    if not (target.entries and left.entries and right.entries):
        nothing = keys.positions(0, device)
        return nothing, index.group(nothing, target.entries, nothing, nothing)
    contracted = "".join(label for label in left.shared(right) if label not in target.columns)
    inner, universe = keys.compact(*_keys(contracted, sizes, left, right))
    sides = []
    for table, key in zip((left, right), inner, strict=True):
        (wanted, rows), bound = keys.compact(*_keys(table.shared(target), sizes, target, table))
        order = keys.positions(table.entries, device)
        if "".join(label for label in table.columns if label in contracted) != contracted:
            _, rows, order, _ = index.group(key, universe, rows, order)
            key = key.index_select(0, order)
        sides.append((wanted, index.group(rows, bound, key, order)))
    # The kernel is fastest when consecutive target entries ask for the same row of its first operand.
    swap = next((label in right.columns for label in target.columns if label not in left.shared(right)), False)
    (p, p_rows), (q, q_rows) = sides[::-1] if swap else sides
    owners, found = index.triangles(p, q, p_rows, q_rows, universe)
    return owners, found._replace(first=found.second, second=found.first) if swap else found


def _triples_with_own_labels(
    target: Table, operands: list[Table], side: int, used: str, sizes: Sizes
) -> tuple[Tensor, Groups]:
    """Join an operand without the labels that only it has, and then put its entries back."""
    table = operands[side]
    coordinates, runs = keys.distinct(
        [table.columns[label] for label in used], [sizes[label] for label in used], table.entries, table.device
    )
    operands[side] = Table(dict(zip(used, coordinates, strict=True)), coordinates.shape[1], table.device)
    owners, found = triples(target, operands[0], operands[1], sizes)
    merged = found.second if side else found.first
    counts = runs.groups.pointers.diff()[merged].long()
    total = int(counts.sum())
    require_terms(total, table.device, LISTING)
    terms, slots = expand(runs.groups.pointers[merged], counts, total)
    columns = [found.first[terms], found.second[terms]]
    columns[side] = runs.groups.first[slots]
    owners = owners[terms].to(index_dtype(target.entries))
    return owners, kernels_for(table.device).keys.group(owners, target.entries, *columns)
