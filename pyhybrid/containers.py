"""Lets `torch.load` and `torch.func` handle both tensor classes."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor

torch.serialization.add_safe_globals([MaskedTensor, SparseTensor])


class _Template:
    """Everything about a tensor but its values. Two are equal if they share their entries."""

    def __init__(self, tensor: Any) -> None:
        # Indices are no leaves: a transform would try to differentiate them.
        self.leaves = [name for name in ("_values", "_fill") if isinstance(getattr(tensor, name), torch.Tensor)]
        self.tensor = tensor._like(tensor._structure, None)
        self.tensor._fill, self.tensor._members = None if "_fill" in self.leaves else tensor._fill, None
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
    return tensor


for _kind in (MaskedTensor, SparseTensor):
    pytree.register_pytree_node(
        _kind,
        _flatten,
        _unflatten,
        serialized_type_name=f"pyhybrid.{_kind.__name__}",
        flatten_with_keys_fn=_flatten_with_keys,
    )
