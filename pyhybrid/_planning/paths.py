"""The plan of a product of two sparse operands, which lists its terms only for rows that are too wide to stream."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.stream import Adjacency, Paths, Stream
from pyhybrid._kernels.task import OUT, Shape
from pyhybrid._kernels.walk import Walk
from pyhybrid._planning import keys
from pyhybrid._planning.joins import Sizes
from pyhybrid._planning.plan import Derived, ListedPlan, Plan, Rows
from pyhybrid._planning.structures import AnyStructure, Pattern
from pyhybrid._planning.travel import Unusable
from pyhybrid._runtime import memory

# So few terms are listed in any case: a call on a list has less to set up.
_FEW_TERMS = 1 << 17
_LARGEST = 2**31 - 1


class PathPlan(Plan):
    """Its `count` is the most terms that there can be."""

    __slots__ = ("_index", "_paths")

    def __init__(self, shapes: Sequence[Shape], paths: Paths, index: ModuleType) -> None:
        super().__init__(shapes, int(paths.work[-1]), paths.work.device)
        self._paths = paths
        self._index = index

    def stream(self, role: int) -> Stream:
        """Return the paths."""
        return Stream(role, (*self.shapes, ()), self.device, self.count, self._paths)

    def walk(self, role: int) -> Walk:
        """Return the terms grouped by the rows of `role`."""
        return self._as_list().walk(role)

    def listed(self) -> Tensor:
        """Return every term, in the order of the result."""
        return self._as_list().listed()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.shapes, self._paths, self._derived)

    def _as_list(self) -> Plan:
        return self.remember("list", lambda: _plan_of(self.shapes, self._index.list_paths(self._paths), self._index))


def _arrived(shapes: Sequence[Shape], paths: Paths, derived: Derived) -> Plan:
    """Return a plan that has travelled. Where there are no streams, only its list is of use."""
    kernels = kernels_for(paths.work.device)
    if kernels.streams:
        plan: Plan = PathPlan(shapes, paths, kernels.keys)
    elif "list" in derived:
        plan = derived.pop("list")
    else:
        raise Unusable
    plan._derived |= derived
    return plan


def _plan_of(shapes: Sequence[Shape], terms: Tensor, index: ModuleType) -> Plan:
    owners, first, second = terms
    groups = index.group(owners, shapes[OUT][0], first, second)
    if groups.first is not first:
        owners = torch.empty_like(owners)
        index.owners(groups.pointers, owners)
    by_output = Rows(groups.pointers, groups.longest)
    return ListedPlan(shapes, [owners, groups.first, groups.second], len(owners), owners.device, None, {OUT: by_output})


class _Labels(NamedTuple):
    """The labels that stand for `i`, `k` and `j`. A batch label is part of both `i` and `k`."""

    rows: str
    links: str
    columns: str


def _labels_of(out: str, first: str, second: str) -> _Labels | None:
    """Return the labels, if the equation is a matrix product of some kind."""
    everything = out + first + second
    if any(len(set(own)) < len(own) for own in (out, first, second)) or 1 in map(everything.count, everything):
        return None
    rows = "".join([label for label in out if label in first])
    links = "".join([label for label in second if label in first])
    columns = "".join([label for label in second if label not in first])
    is_product = columns and set(rows) - set(links) and set(links) - set(rows)
    return _Labels(rows, links, columns) if is_product else None


def build(
    roles: Sequence[str], structures: Sequence[AnyStructure | None], sizes: Sizes
) -> tuple[Plan, Pattern | None] | None:
    """Return what `planner.build` does, or None if the product is not for this kind of plan."""
    patterns = [one for one in structures if isinstance(one, Pattern) and one.canonical and 0 < one.rows[0] < _LARGEST]
    is_restricted = structures[OUT] is not None
    if len(roles) != 3 or len(patterns) != 2 + is_restricted or not kernels_for(patterns[0].device).streams:
        return None
    labels = _labels_of(*roles)
    if labels is None:
        return None
    entries = sum(pattern.rows[0] for pattern in patterns)
    if not is_restricted:
        bounds = [math.prod([sizes[label] for label in own]) for own in (labels.rows, labels.columns)]
        if roles[OUT] != labels.rows + labels.columns or not keys.is_compact(max(bounds), entries):
            return None

    sides = [_Side(pattern, own, sizes) for pattern, own in zip(patterns, roles[not is_restricted :], strict=True)]
    first, second = sides[-2:]
    _number(sides[:-1], labels.rows, entries)
    _number([first, second], labels.links, entries)
    columns = _number([*sides[:-2], second], labels.columns, entries)
    if max(side.bound for side in sides) > _LARGEST:
        return None
    index = kernels_for(first.pattern.device).keys
    operands = first.adjacency(labels.rows, labels.links), second.adjacency(labels.links, labels.columns)
    target = sides[OUT].adjacency(labels.rows, labels.columns) if is_restricted else None
    work, fewest = index.path_counts(*operands, target)
    derived = None
    if target is None:
        require = _refusal(first.pattern.device)
        require(fewest)
        target = index.reached(*operands, columns, work, require)
        if target is None:
            return None
        derived = _pattern_of(target, labels, sizes)
        patterns.insert(OUT, derived)

    paths, shapes = Paths(target, *operands, columns, is_restricted, work), [pattern.rows for pattern in patterns]
    plan = PathPlan(shapes, paths, index)
    budget = _listing_budget(paths, entries)
    terms = index.list_paths(paths, budget) if budget or not plan.count else None
    return (plan if terms is None else _plan_of(shapes, terms, index)), derived


def _listing_budget(paths: Paths, entries: int) -> int:
    """Return how many terms are worth listing at once, for operands with so many entries."""
    if paths.is_restricted:
        # Where few paths end in the target, their list is small, and later calls need not follow the others again.
        return max(4 * _FEW_TERMS, entries)
    return _FEW_TERMS if paths.work[-1] <= _FEW_TERMS else 0


def _refusal(device: torch.device) -> Callable[[int], None]:
    def require(entries: int) -> None:
        remedy = "work on fewer entries at a time, or compute a product with contract, and choose entries with onto="
        memory.require(8 * entries, device, f"a result of {entries:,} entries or more", remedy)

    return require


def _pattern_of(target: Adjacency, labels: _Labels, sizes: Sizes) -> Pattern:
    shapes = [tuple([sizes[label] for label in own]) for own in (labels.rows, labels.columns)]
    flat = Pattern.around(target.keys[None], (math.prod(shapes[0]), math.prod(shapes[1])), target.pointers)
    if len(shapes[0]) == len(shapes[1]) == 1:
        return flat
    return Pattern.around(torch.cat(list(map(keys.decode, flat.narrow, shapes, strict=True))), shapes[0] + shapes[1])


class _Side:
    """A pattern on its way to being a matrix."""

    def __init__(self, pattern: Pattern, labels: str, sizes: Sizes) -> None:
        self.pattern = pattern
        self.labels = labels
        self.sizes = sizes
        self.bound = 0
        #: For some groups of labels, each entry's key and a bound above those. Without keys, it is the coordinate.
        self.numbered: dict[str, tuple[Tensor | None, int]] = {}

    def column(self, label: str) -> Tensor:
        """Return the entries' coordinates."""
        dim = self.labels.index(label)
        return self.pattern.later_dims[dim - 1] if dim else self.pattern.narrow[0]

    def _keys(self, labels: str) -> Tensor:
        found = self.numbered[labels][0]
        return self.column(labels) if found is None else found

    def adjacency(self, rows: str, columns: str) -> Adjacency:
        """Return the matrix that has some labels as its rows, and others as its columns."""
        index, (row_keys, bound) = kernels_for(self.pattern.device).keys, self.numbered[rows]
        column_keys = self._keys(columns).int().contiguous()
        if not self.labels.startswith(rows):
            order = keys.positions(len(column_keys), column_keys.device)
            return Adjacency(*index.group(self._keys(rows), bound, column_keys, order)[:3])
        pointers = self.pattern.pointers() if row_keys is None else None
        return Adjacency(index.compress(self._keys(rows), bound) if pointers is None else pointers, column_keys)


def _number(sides: list[_Side], labels: str, entries: int) -> int:
    """Give the sides' entries keys for some labels, which can index an array. Return a bound above them."""
    sizes, first = [sides[0].sizes[label] for label in labels], sides[0].pattern
    found: Sequence[Tensor | None] = [None] * len(sides)
    bound = sizes[0]
    if len(labels) > 1 or not keys.is_compact(bound, entries):
        columns = [[side.column(label) for label in labels] for side in sides]
        found, bound = keys.encode(columns, sizes, [side.pattern.rows[0] for side in sides], first.device)
        if not keys.is_compact(bound, entries):
            found, bound = keys.compact(found, bound)
    for side, own in zip(sides, found, strict=True):
        side.numbered[labels] = own, bound
        side.bound = max(side.bound, bound)
    return bound
