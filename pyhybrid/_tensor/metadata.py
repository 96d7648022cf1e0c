"""A tensor's `attrs` and its subclass's attributes, and what a stack remembers of those of its members."""

import copyreg
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.broadcast import trimmed
from pyhybrid.checks import InputError


class Member(NamedTuple):
    """One tensor's class, instance attributes and `attrs`."""

    kind: type
    attributes: dict[str, Any]
    attrs: dict[Any, Any]


class Members(NamedTuple):
    """Says which member each position came from. `ids` is on the CPU, and broadcasts over the leading dims."""

    ids: Tensor
    table: tuple[Member, ...]

    def relabelled(self, labels: str, out: str) -> Members | None:
        """Follow the leading dims `labels` to their places in `out`. Members that get mixed are forgotten."""
        varying = [dim for dim, size in enumerate(self.ids.shape) if size != 1]
        if not all(dim < len(labels) and labels[dim] in out and labels.count(labels[dim]) == 1 for dim in varying):
            return None
        places = [out.index(labels[dim]) for dim in varying]
        ids = self.ids.squeeze()[(...,) + (None,) * (len(out) - len(places))]
        return Members(trimmed(ids.movedim(list(range(len(places))), places)), self.table)

    def saved(self) -> dict[str, Any]:
        """Return a form that `torch.load` accepts by default."""
        return {"ids": self.ids.tolist(), "table": [list(member) for member in self.table]}

    @staticmethod
    def restored(state: Any, shape: Sequence[int], kind: type) -> Members:
        """Validate what `saved` returned, for a tensor of `shape` whose members are of class `kind`."""
        ids = torch.tensor(state["ids"], dtype=torch.int64, device="cpu")
        table = tuple(Member(cls, dict(attributes), dict(attrs)) for cls, attributes, attrs in state["table"])
        fits = ids.ndim <= len(shape) and all(size in (1, full) for size, full in zip(ids.shape, shape, strict=False))
        if not (fits and ((ids >= 0) & (ids < len(table))).all() and all(issubclass(one.kind, kind) for one in table)):
            raise InputError("its record of stacked tensors does not fit it")
        return Members(ids, table)


def _same(first: Any, second: Any) -> bool:
    try:
        return first is second or (type(first) is type(second) and (first == second) is True)
    except RuntimeError, ValueError:  # containers of arrays
        return False


def common(mappings: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    """Return the items on which all mappings agree."""
    return {
        key: value
        for key, value in mappings[0].items()
        if all(key in other and _same(value, other[key]) for other in mappings[1:])
    }


def alike(members: Sequence[Member]) -> bool:
    """Tell whether nothing sets the members apart."""
    for mappings in ([member.attrs for member in members], [member.attributes for member in members]):
        if max([len(mapping) for mapping in mappings]) > len(common(mappings)):
            return False
    return all(member.kind is members[0].kind for member in members)


class Described:
    """The part of a tensor that says nothing about its numbers."""

    _attrs: dict[Any, Any] | None = None
    _members: Members | None = None
    #: The instance attributes that belong to the library. Any others are a subclass's.
    _FIELDS = frozenset(
        {"_structure", "_values", "_unsorted", "_fill", "_attrs", "_members", "_zeroed", "_padvalue", "_leaves"}
    )
    #: The names of a subclass's slots.
    _SLOTS: tuple[str, ...] = ()
    #: The names of its cached properties, which describe one tensor and must not pass to its results.
    _CACHED: tuple[str, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._SLOTS = tuple(copyreg._slotnames(cls))  # type: ignore[attr-defined]
        members = [item for owner in cls.__mro__ for item in vars(owner).items()]
        cls._CACHED = tuple(name for name, member in members if isinstance(member, functools.cached_property))

    @property
    def attrs(self) -> dict[Any, Any]:
        """Metadata that follows the tensor. A stack shows what its members share, and gives each its own back.

        >>> a, b = (SparseTensor([[0]], attrs={"name": name, "year": 2024}) for name in "ab")
        >>> torch.stack([a, b]).attrs, torch.stack([a, b])[1].attrs
        ({'year': 2024}, {'name': 'b', 'year': 2024})
        """
        if self._attrs is None:
            self._attrs = {}
        return self._attrs

    @attrs.setter
    def attrs(self, attrs: Mapping[Any, Any]) -> None:
        self._attrs = dict(checks.instance(attrs, Mapping, "attrs"))  # type: ignore[type-abstract]

    def _following(self, source: Described, labels: str, out: str) -> Self:
        """Let this new tensor, labelled `out`, remember the members of `source`, labelled `labels`."""
        if source._members is not None:
            self._members = source._members.relabelled(labels, out)
        return self

    def _among(self, members: Members) -> Self:
        """Give this new tensor what its members have in common. A single member gives it all that it had."""
        present = [members.table[number] for number in members.ids.unique().tolist()]
        single = len(present) == 1 or (bool(present) and alike(present))
        other = self
        if single:
            other = object.__new__(present[0].kind)
            vars(other).update({name: value for name, value in vars(self).items() if name in self._FIELDS})
            other._adopt(present[0].attributes)
        other._members = None if single or not present else members
        other._attrs = common([member.attrs for member in present] or [{}]) | self.attrs
        return other

    def _member_table(self) -> list[Member]:
        """Return what a stack must remember about this tensor."""
        if self._members is None:
            return [Member(type(self), self._attributes(), dict(self._attrs or {}))]
        return [member._replace(attrs=member.attrs | self.attrs) for member in self._members.table]

    def _copy(self) -> Self:
        """Return a shallow copy, with `attrs` of its own."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        for name in self._CACHED:
            other.__dict__.pop(name, None)
        if self._SLOTS:
            other._adopt(self._attributes())
        if self._attrs is not None:
            other._attrs = dict(self._attrs)
        return other

    def _attributes(self) -> dict[str, Any]:
        slots = {name: getattr(self, name) for name in self._SLOTS if hasattr(self, name)}
        own = {name: value for name, value in self.__dict__.items() if name not in self._FIELDS}
        return {name: value for name, value in own.items() if name not in self._CACHED} | slots

    def _adopt(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            if name not in self._FIELDS:
                object.__setattr__(self, name, value)
