"""Cuts the diagonal blocks out of a tensor. Slicing them one by one would give each a gradient of the whole size."""

import itertools
from typing import Any

import torch
from torch import Tensor

from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor


def diagonal_blocks(tensor: Tensor | SparseTensor | MaskedTensor, sizes: list[int], dims: int) -> list[Any]:
    """Return the blocks with the given `sizes` in each of the first `dims` dims."""
    spans = [slice(end - size, end) for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)]
    if isinstance(tensor, Tensor):
        return [_narrowed(rows, span, 1, dims) for rows, span in zip(tensor.split(sizes), spans, strict=True)]

    # The blocks' entries and metadata come from slices of a tensor that has no gradient, and their values from a split.
    if isinstance(tensor, MaskedTensor):
        values = tensor.data
        cut = min(dims, tensor.masked_dim)
    elif tensor.values is None:
        return [tensor[(span,) * dims] for span in spans]
    else:
        values = tensor.values
        cut = min(dims, tensor.sparse_dim)
    detached = tensor.with_values(values.detach())
    blocks: list[Any] = [detached[(span,) * cut] for span in spans]
    if isinstance(tensor, MaskedTensor):
        parts = diagonal_blocks(values, sizes, cut)
    else:
        owners = torch.repeat_interleave(torch.tensor(sizes, device=tensor.device))[tensor.indices[:cut]]
        inside = (owners == owners[0]).all(0)
        parts = list((values if inside.all() else values[inside]).split([block.nnz for block in blocks]))
    return [
        _narrowed(block.with_values(part), span, cut, dims)
        for block, part, span in zip(blocks, parts, spans, strict=True)
    ]


def _narrowed(tensor: Any, span: slice, first: int, last: int) -> Any:
    """Take `span` of the dims from `first` up to `last`."""
    return tensor if first == last else tensor[(slice(None),) * first + (span,) * (last - first)]
