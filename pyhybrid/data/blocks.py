"""Joins the graphs' sparse tensors along the diagonal, and turns such a tensor into its blocks or a stack of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyhybrid.sparse import SparseTensor


def fit_together(blocks: Sequence[SparseTensor]) -> bool:
    """Tell whether tensors are alike but for their sparse sizes. What lies between the blocks cannot have a fill."""
    kinds = {(block.sparse_dim, block.denseshape, block._has_fill) for block in blocks}
    return len(kinds) == 1 and blocks[0].sparse_dim > 0 and all(block._nonzero_fill() is None for block in blocks)


def joined(blocks: Sequence[SparseTensor], starts: Tensor, shape: Sequence[int]) -> SparseTensor:
    """Return one tensor with each block at its row of `starts`, which rise in dim 0."""
    shifts = starts.T.repeat_interleave(starts.new_tensor([block.nnz for block in blocks]), 1)
    indices = torch.cat([block._structure.tensor for block in blocks], 1) + shifts
    has_values = any(block.values is not None for block in blocks)
    values = torch.cat([block._stored() for block in blocks]) if has_values else None
    return SparseTensor(indices, values, shape, fill_value=0 if blocks[0]._has_fill else None)


def separated(whole: SparseTensor, starts: Tensor, counts: list[int], shapes: list[list[int]]) -> list[SparseTensor]:
    """Undo `joined`, for blocks with `counts` entries and the sparse `shapes`."""
    indices = whole._structure.tensor.split(counts, 1)
    values = [None] * len(counts) if whole.values is None else whole.values.split(counts)
    return [
        SparseTensor(coordinates - start[:, None], rows, shape, fill_value=whole.fill_value)
        for coordinates, rows, start, shape in zip(indices, values, starts, shapes, strict=True)
    ]


def stacked(whole: SparseTensor, starts: Tensor, widths: Sequence[int]) -> SparseTensor:
    """Return the blocks along a new first dim, padded to the sparse shape `widths`. The entries keep their order."""
    indices = whole._structure.tensor
    graphs = torch.searchsorted(starts[:, 0].contiguous(), indices[0], right=True) - 1
    coordinates = torch.cat([graphs[None], indices - starts.T[:, graphs]])
    return SparseTensor(coordinates, whole.values, (len(starts), *widths), fill_value=whole.fill_value)
