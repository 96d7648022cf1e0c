"""Medians and quantiles: of the entries, or of everything that a tensor with a fill value stands for."""

from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.broadcast import spread
from pyhybrid._engine.remembering import built
from pyhybrid._functions import entries, extrema, fills, groups, shapes, sorting
from pyhybrid._functions.elementwise import combined
from pyhybrid._functions.reductions import reduced
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Mask
from pyhybrid._tensor.base import Hybrid, as_plain
from pyhybrid.checks import InputError

#: For each interpolation, how it rounds a rank. The others lie between two values.
_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
_INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)


class _Ranking:
    """The sorted groups along a structural dim. Any fill value must be the same along it.

    Ranks and what they find are plain, and `[..., *other structural sizes, 1, *dense]`.
    """

    def __init__(self, tensor: Hybrid, dim: int) -> None:
        self.dim = dim
        self.last = tensor._structural_dim - 1
        self.tensor = groups.moved_last(tensor, dim)
        self.counts = entries.count(self.tensor, (self.last,))
        self.shape = self.counts.shape[: self.last + 1] + tensor.denseshape
        length = tensor.shape[dim]
        #: How many elements each group has, absent ones included if they stand for a value.
        self.sizes = torch.full_like(self.counts, length) if tensor._has_fill else self.counts

        slots = torch.full_like(self.counts, length) if tensor._is_masked else self.counts
        self.starts = slots.flatten().cumsum(0).view_as(slots) - slots
        values, positions = sorting.sorted_groups(self.tensor._unfilled(), descending=False)
        # A last row serves the groups without entries.
        self.values = self._with_last_row(values, 0)
        self.positions = self._with_last_row(positions, -1)

        #: How many entries come before the fill value.
        self.below = self.counts
        if tensor._has_fill:
            bare = self.tensor._unfilled().detach()
            is_below = combined(lambda x, fill: (x < fill) | fill.isnan(), bare, self.tensor._fills().detach())
            self.below = reduced(is_below, "sum", (self.last,), True)

    def _with_last_row(self, array: Tensor, value: int) -> Tensor:
        rows = array.flatten(0, self.tensor._structure.row_dims - 1)
        return torch.cat([rows, rows.new_full((1, *rows.shape[1:]), value)])

    def _read(self, array: Tensor, ranks: Tensor, fill: Tensor | None) -> Tensor:
        absent = self.sizes - self.counts
        is_stored = (ranks >= 0) & (self.counts > 0) & ((ranks < self.below) | (ranks >= self.below + absent))
        rows = self.starts + torch.where(ranks < self.below, ranks, ranks - absent)
        rows = torch.where(is_stored, rows, len(array) - 1)
        rows = rows.expand(torch.broadcast_shapes(rows.shape, self.shape))
        found = array.gather(0, rows.flatten(0, rows.ndim - array.ndim)).view(rows.shape)
        return found if fill is None else torch.where(is_stored | (self.sizes == 0), found, fill)

    def values_at(self, ranks: Tensor) -> Tensor:
        """Return the value of a rank in each group."""
        return self._read(self.values, ranks, self.tensor._fills() if self.tensor._has_fill else None)

    def positions_at(self, ranks: Tensor) -> Tensor:
        """Return a position that has the value of a rank in each group."""
        if not self.tensor._has_fill:
            return self._read(self.positions, ranks, None)
        absent = extrema.first_absent(self.tensor._structure, self.last)
        return self._read(self.positions, ranks, spread(absent, self.tensor.ndim))

    def unless_nan(self, ranks: Tensor) -> Tensor:
        """Replace the rank in each group that has a NaN by that of a NaN, which sorts last."""
        highest = (self.sizes - 1).to(ranks.dtype)
        return torch.where(self.values_at(self.sizes - 1).isnan(), highest, ranks)

    def result(self, array: Tensor, keepdim: bool) -> Any:
        """Put the dim of size 1 back in its place, or drop it. A masked tensor gives a masked result."""
        added = array.ndim - self.tensor.ndim
        result: Any = array
        if self.tensor._is_masked:
            shape = array.shape[: added + self.last + 1]
            source = self.tensor._structure
            mask = built(lambda: Mask.around(source.tensor.any(-1, keepdim=True).expand(shape)))
            labels = letters(len(shape))
            result = self.tensor._result(mask, array)._following(self.tensor, labels[added:], labels[:-1])
        if keepdim:
            return result.movedim(added + self.last, added + self.dim)
        return result.squeeze(added + self.last)


def _fill_varies(tensor: Hybrid, dim: int) -> bool:
    return tensor._has_fill_tensor and tensor._fills().shape[dim] != 1


def median(input: Hybrid, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return `(values, indices)` along `dim`, or else the median of all. Of two middle values, it is the lower."""
    if dim is None:
        return as_plain(median(shapes.flatten(input), 0).values)
    dim = checks.dim(dim, input.ndim, "dim")
    if dim >= input._structural_dim:
        # torch's median reads beyond the memory of an expanded tensor, such as a fill value.
        pair = sorting.on_dense_dim(input, lambda values: values.contiguous().median(dim - input.ndim, keepdim))
    elif _fill_varies(input, dim):
        pair = fills.written_out(input, "median").median(dim, keepdim)
    else:
        ranking = _Ranking(input, dim)
        ranks = ranking.unless_nan((ranking.sizes - 1) // 2)
        pair = ranking.result(ranking.values_at(ranks), keepdim), ranking.result(ranking.positions_at(ranks), keepdim)
    return torch.return_types.median(pair)


def quantile(
    input: Hybrid, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Any:
    """Return the quantiles `q` along `dim`, or else of all. A vector of them becomes the first dim."""
    shares = _shares(q, input)
    if interpolation not in _INTERPOLATIONS:
        raise InputError(f"interpolation is {interpolation!r}; use one of {', '.join(_INTERPOLATIONS)}")
    if dim is None:
        found = as_plain(quantile(shapes.flatten(input), shares, 0, interpolation=interpolation))
        return found.reshape(shares.shape + (1,) * input.ndim) if keepdim else found
    dim = checks.dim(dim, input.ndim, "dim")

    def plain(values: Tensor) -> Tensor:
        if not values.numel():
            # torch refuses this, but it is all that a tensor without entries has. A sum has the shape of a quantile.
            sums = values.sum(dim - input.ndim, keepdim)
            return sums.expand(shares.shape + sums.shape)
        return values.quantile(shares, dim - input.ndim, keepdim, interpolation=interpolation)

    if dim >= input._structural_dim:
        if not shares.ndim:
            return fills.mapped(input, plain)
        return shapes.movedim(fills.mapped(input, lambda values: plain(values).movedim(0, -1)), -1, 0)
    if _fill_varies(input, dim):
        return plain(fills.written_out(input, "quantile"))
    ranking = _Ranking(input, dim)
    return ranking.result(_interpolated(ranking, spread(shares, shares.ndim + input.ndim), interpolation), keepdim)


def _shares(q: float | Tensor, tensor: Hybrid) -> Tensor:
    if tensor.dtype not in (torch.float32, torch.float64):
        raise InputError(f"quantile needs float32 or float64 values, and got {tensor.dtype}; convert with .float()")
    shares = torch.as_tensor(q, dtype=tensor.dtype, device=tensor.device)
    if shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
        raise InputError(f"q is {q}; it must be a number from 0 to 1, or a vector of them")
    return shares


def _interpolated(ranking: _Ranking, shares: Tensor, interpolation: str) -> Tensor:
    ranks = ranking.unless_nan(shares * (ranking.sizes - 1).clamp_min(0))

    def values_at(whole: Tensor) -> Tensor:
        # float32 may round the highest rank of a long group up.
        return ranking.values_at(torch.minimum(whole.long(), ranking.sizes - 1))

    if interpolation in _ROUNDINGS:
        return values_at(_ROUNDINGS[interpolation](ranks))
    lower = ranks.detach().floor()
    weights = ranks - lower if interpolation == "linear" else torch.full_like(ranks, 0.5)
    return torch.lerp(values_at(lower), values_at(ranks.ceil()), weights)
