"""Takes the tensors out of a batch's attributes and puts others in their place, for `to` and for torch's pytrees."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyhybrid._runtime.private import pytree
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.data.fields import Field


@dataclass(frozen=True)
class _Slot:
    """Where a tensor was."""

    number: int


def _mapped(part: Any, function: Callable[[Any, str], Any], path: str) -> Any:
    """Copy nested containers, with `function` of each other thing in them and of a name for its place."""
    if type(part) is dict:
        return {name: _mapped(value, function, f"{path}_{name}" if path else name) for name, value in part.items()}
    if type(part) not in (list, tuple, Field):
        return function(part, path)
    if type(part) is list and all(type(item) is int for item in part):
        return list(part)  # Lists of sizes are most of a batch's parts, and need no names.
    items = [_mapped(item, function, f"{path}_{number}") for number, item in enumerate(part)]
    return Field(*items) if type(part) is Field else type(part)(items)


class Skeleton:
    """All of a batch but its tensors. Two are equal if they have tensors in the same places, and equal sizes."""

    def __init__(self, kind: type, attributes: dict[str, Any], places: list[tuple[str, int]]) -> None:
        self.kind = kind
        self.attributes = attributes
        #: The name of each place that holds a tensor, and that tensor's number.
        self.places = places

    def _key(self) -> tuple[object, ...]:
        return self.kind, tuple(self.places), tuple(self.attributes["sizes"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


def flatten(batch: object) -> tuple[list[Any], Skeleton]:
    """Return a batch's plain, sparse and masked tensors, and the rest. One that it holds twice is listed once."""
    tensors: list[Any] = []
    slots: dict[int, _Slot] = {}
    places: list[tuple[str, int]] = []

    def take(part: object, path: str) -> object:
        if not isinstance(part, Tensor | HybridTensor):
            return part
        if id(part) not in slots:
            slots[id(part)] = _Slot(len(tensors))
            tensors.append(part)
        places.append((path, slots[id(part)].number))
        return slots[id(part)]

    return tensors, Skeleton(type(batch), _mapped(vars(batch), take, ""), places)


def unflatten(tensors: Iterable[Any], skeleton: Skeleton) -> Any:
    """Return the batch with other things in its tensors' places."""
    listed = list(tensors)
    batch: object = object.__new__(skeleton.kind)
    vars(batch).update(
        _mapped(skeleton.attributes, lambda part, _: listed[part.number] if isinstance(part, _Slot) else part, "")
    )
    return batch


def _flatten_with_keys(batch: object) -> tuple[list[Any], Skeleton]:
    tensors, skeleton = flatten(batch)
    names = {number: path.removeprefix("_shown_") for path, number in reversed(skeleton.places)}
    return [(pytree.GetAttrKey(names[number]), tensor) for number, tensor in enumerate(tensors)], skeleton


def register(kind: type) -> None:
    """Make a class of batches a pytree."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    pytree.register_pytree_node(
        kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=_flatten_with_keys
    )
