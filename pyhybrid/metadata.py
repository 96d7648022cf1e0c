"""What a stack remembers about the tensors that it was made of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid.broadcast import trimmed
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

    def relabelled(self, labels: str, out: str) -> "Members | None":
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
    def restored(state: Any, shape: Sequence[int], kind: type) -> "Members":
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
    except (RuntimeError, ValueError):  # containers of arrays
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
