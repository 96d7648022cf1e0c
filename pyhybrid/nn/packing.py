"""Moves between a tensor and its entries alone, so that padding is never computed on."""

from typing import Any

from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate
from pyhybrid._planning.equations import letters
from pyhybrid.checks import InputError
from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor


def packed(tensor: SparseTensor | MaskedTensor) -> SparseTensor:
    """Return the entries as a sparse tensor without a fill value."""
    if isinstance(tensor, MaskedTensor):
        return tensor.to_sparse()
    try:
        tensor._factors("a layer")
    except InputError:
        raise InputError(
            "a layer computes on the stored entries alone, so it takes no fill value but a constant 0; "
            "make every entry count with .to_masked(), or leave the absent ones out with .with_fill(None)"
        ) from None
    return tensor if tensor._fill is None else tensor._unfilled()


def unpacked(rows: Tensor, entries: SparseTensor, like: Any) -> Any:
    """Return a tensor of the kind of `like`, whose packed `entries` hold `rows`."""
    if isinstance(like, MaskedTensor):
        labels = letters(like.masked_dim)
        rows = aggregate(lookup.plan_onto(f"{labels}->{labels}", like._structure, entries._structure), rows)
    return like._result(like._structure, rows, zeroed=True)
