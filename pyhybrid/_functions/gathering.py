"""`gather`, where the input, the index or both may lack entries."""

from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions import entries, indexing, shapes
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Mask
from pyhybrid._tensor.base import Hybrid, HybridTensor, as_plain
from pyhybrid.checks import InputError


def gather(input: Hybrid | Tensor, dim: int, index: Hybrid | Tensor, *, sparse_grad: bool = False) -> Any:
    """Read `input` at the positions along `dim` that `index` holds. Where either lacks an entry, the result does."""
    dim = checks.dim(dim, input.ndim, "dim")
    if not isinstance(index, HybridTensor):
        index = checks.tensor(index, "index")
    elif index._has_fill:
        index = index.to_dense()
    others = [place for place in range(input.ndim) if place != dim]
    if index.ndim != input.ndim or any(index.shape[place] > input.shape[place] for place in others):
        raise InputError(
            f"index has shape {list(index.shape)}; it must have as many dims as {list(input.shape)}, "
            f"and be no larger, except in dim {dim}"
        )
    positions = index if isinstance(index, Tensor) else index._entries()
    positions = checks.indices(positions, "index", ("size",) * positions.ndim).long()
    if positions.numel():
        checks.in_range(int(positions.min()), int(positions.max()), input.shape[dim], "index", f"dim {dim}")

    if isinstance(index, Tensor):
        return _gathered(input, dim, positions)
    if not index._is_masked:
        return _gathered_at_entries(input, dim, index._like(index._structure, positions))
    found = _gathered(input, dim, positions)
    if isinstance(found, Tensor) or found._has_fill:
        return index._like(index._structure, as_plain(found))
    return entries.filtered(found, entries.presence(shapes.with_structural(index, found._structural_dim)))


def _gathered(source: Hybrid | Tensor, dim: int, index: Tensor) -> Hybrid | Tensor:
    if isinstance(source, Tensor):
        return source.gather(dim, index)
    if not source._is_masked:
        ranges = [torch.arange(size, device=index.device) for size in index.shape]
        grid = list(torch.meshgrid(*ranges, indexing="ij"))
        return indexing.getitem(source, (*grid[:dim], index, *grid[dim + 1 :]))

    if dim < source._structural_dim:
        # The elements of one entry may come from different entries.
        source = shapes.with_structural(source, source.ndim)
        mask = Mask.of(source._structure.tensor.gather(dim, index), "the mask")
        labels = letters(source.ndim)
        result = source._like(mask, source._stored().gather(dim, index))
        if result._members is None:
            return result
        # A stack's members cannot be told apart any more along the gathered dim.
        return result._following(source, labels, labels.replace(labels[dim], "_"))
    source = indexing.getitem(source, tuple([slice(size) for size in index.shape[: source._structural_dim]]))
    return source._like(source._structure, source._stored().gather(dim, index))


def _gathered_at_entries(source: Hybrid | Tensor, dim: int, index: Hybrid) -> Hybrid:
    index = shapes.with_structural(index, index.ndim)
    columns = index._structure.tensor.unbind()
    key = (*columns[:dim], index._stored(), *columns[dim + 1 :])
    if isinstance(source, Tensor):
        return index._like(index._structure, source[key])
    found = indexing.getitem(source, key)
    result = index._like(index._structure, found.to_dense())
    return result if found._has_fill else entries.kept(result, entries.presence(found).to_dense())
