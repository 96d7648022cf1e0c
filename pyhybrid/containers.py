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
        self.tensor = tensor._like(tensor._structure, None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Template) and self.tensor._structure is other.tensor._structure

    def __hash__(self) -> int:
        return id(self.tensor._structure)


def _flatten(tensor: Any) -> tuple[list[Any], _Template]:
    # Only the values are leaves: a transform would try to differentiate the indices.
    return [] if tensor._values is None else [tensor._values], _Template(tensor)


def _flatten_with_keys(tensor: Any) -> tuple[list[Any], _Template]:
    leaves, template = _flatten(tensor)
    return [(pytree.GetAttrKey("_values"), leaf) for leaf in leaves], template


def _unflatten(leaves: Any, template: _Template) -> Any:
    return template.tensor._like(template.tensor._structure, next(iter(leaves), None))


for _kind in (MaskedTensor, SparseTensor):
    pytree.register_pytree_node(
        _kind,
        _flatten,
        _unflatten,
        serialized_type_name=f"pyhybrid.{_kind.__name__}",
        flatten_with_keys_fn=_flatten_with_keys,
    )
