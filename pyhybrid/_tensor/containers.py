"""Lets `torch.func`, `torch.export`, `DistributedDataParallel` and multiprocessing take the tensor classes apart."""

import dataclasses
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from pyhybrid._planning.travel import Belongings
from pyhybrid._runtime.modes import outside_modes
from pyhybrid._runtime.private import in_search_of_outputs, pytree

_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}


class _Template:
    """Everything about a tensor but its values. Two are equal if they share their entries."""

    def __init__(self, tensor: Any) -> None:
        # Indices are no leaves: a transform would try to differentiate them.
        found = [name for name in ("_values", "_fill") if isinstance(getattr(tensor, name), torch.Tensor)]
        self.leaves = getattr(tensor, "_leaves", found)
        self.tensor = object.__new__(type(tensor))
        self.tensor._adopt(tensor._attributes())
        kept = {
            name: value for name, value in vars(tensor).items() if name not in (*self.leaves, "_members", "_leaves")
        }
        vars(self.tensor).update(kept)
        self.members = tensor._members

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Template) and self.tensor._structure is other.tensor._structure

    def __hash__(self) -> int:
        return id(self.tensor._structure)


def _flatten(tensor: Any) -> tuple[list[Any], _Template]:
    template = _Template(tensor)
    return [getattr(tensor, name) for name in template.leaves], template


def _flatten_with_keys(tensor: Any) -> tuple[list[Any], _Template]:
    leaves, template = _flatten(tensor)
    return [(pytree.GetAttrKey(name), leaf) for name, leaf in zip(template.leaves, leaves, strict=True)], template


def _unflatten(leaves: Any, template: _Template) -> Any:
    tensor = template.tensor._like(template.tensor._structure, None)
    for name, leaf in zip(template.leaves, leaves, strict=True):
        setattr(tensor, name, leaf)
    tensor._members = template.members
    if not all(isinstance(getattr(tensor, name), torch.Tensor) for name in template.leaves):
        tensor._leaves = template.leaves  # torch also fills the leaves with other things, such as `in_dims`
    return tensor


def register(kind: type) -> None:
    """Register a class, which its subclasses don't inherit."""
    pytree.register_pytree_node(
        kind,
        _flatten,
        _unflatten,
        serialized_type_name=f"{kind.__module__}.{kind.__qualname__}",
        flatten_with_keys_fn=_flatten_with_keys,
    )
    # A subclass with its own way of pickling may restore other entries than the plans are for.
    own = [vars(base) for base in kind.__mro__[:-1] if not base.__module__.startswith("pyhybrid.")]
    if not any(_PICKLING & names.keys() for names in own):
        ForkingPickler.register(kind, _with_plans)


def _with_plans(tensor: Any) -> tuple[Any, ...]:
    """Pickle a tensor for another process: as for a file, and with what its structure has derived."""
    rebuild, arguments, state, *_ = tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return rebuild, arguments, (state, outside_modes(tensor._structure.belongings)), None, None, _receive


def _receive(tensor: Any, contents: tuple[Any, Belongings]) -> None:
    state, belongings = contents
    tensor.__setstate__(state)
    tensor._structure.receive(belongings)


@dataclasses.dataclass
class _Differentiable:
    """The attributes of a tensor that may lead back to parameters."""

    _values: torch.Tensor | None
    _fill: torch.Tensor | int | None


class FieldsForDistributed:
    """As `__dataclass_fields__`, this makes a tensor a dataclass to `find_unused_parameters`, and to nothing else.

    That searches a module's output through sequences, dicts and dataclasses alone, and takes every parameter that it
    does not reach for unused. A real dataclass would also be torn apart by `dataclasses.asdict` and its like.
    """

    def __get__(self, tensor: object, owner: type) -> dict[str, dataclasses.Field[Any]]:
        if not in_search_of_outputs():
            raise AttributeError("__dataclass_fields__")
        return _Differentiable.__dataclass_fields__
