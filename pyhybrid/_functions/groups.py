"""Runs a function of padded rows along the last structural dim of either kind of tensor.

A masked tensor is such rows already. A sparse tensor's groups are put in buckets by length, and padded to the longest
in each. That at most doubles them, and takes a call for each power of two.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine.broadcast import spread
from pyhybrid._engine.remembering import derived
from pyhybrid._functions import shapes
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime.modes import outside_modes
from pyhybrid._tensor.base import Hybrid

#: Takes values, flags that broadcast over them and are False at the padding, and a dim. Keeps the values' shape.
PaddedFunction = Callable[[Tensor, Tensor, int], Tensor]


class Runs(NamedTuple):
    """The runs of a pattern's entries that agree in their leading coordinates."""

    #: The first entry of each run.
    starts: Tensor
    #: The run of each entry.
    owners: Tensor

    def firsts(self) -> Tensor:
        """Return the first entry of each entry's run."""
        return self.starts.index_select(0, self.owners)

    def ranks(self) -> Tensor:
        """Return the place of each entry in its run."""
        return torch.arange(len(self.owners), device=self.owners.device) - self.firsts()


def runs_of(pattern: Pattern, count: int) -> Runs:
    """Return the runs over the first `count` coordinates."""
    return outside_modes(derived, _runs, pattern, count)


def _runs(pattern: Pattern, count: int) -> Runs:
    leading = pattern.tensor[:count]
    is_first = torch.ones(pattern.rows, dtype=torch.bool, device=pattern.device)
    is_first[1:] = (leading[:, 1:] != leading[:, :-1]).any(0)
    return Runs(is_first.nonzero()[:, 0], is_first.cumsum(0) - 1)


class _Buckets(NamedTuple):
    """The slots of all buckets, one bucket after another."""

    #: The entry in each slot. Padding names the last of its group.
    entries: Tensor
    #: For each bucket, `[groups, width]` flags that are False at the padding.
    valid: list[Tensor]
    #: The slot of each entry.
    slots: Tensor


def _bucketed(pattern: Pattern) -> _Buckets:
    starts = runs_of(pattern, len(pattern.shape) - 1).starts
    sizes = starts.diff(append=starts.new_tensor(pattern.rows))
    powers = sizes.float().log2().ceil().long()
    entries = []
    valid = []
    for power in powers.bincount().nonzero()[:, 0].tolist():
        chosen = powers == power
        lengths = sizes[chosen, None]
        ranks = torch.arange(int(lengths.max()), device=pattern.device)
        entries.append((starts[chosen, None] + torch.minimum(ranks, lengths - 1)).flatten())
        valid.append(ranks < lengths)

    joined = torch.cat(entries)
    used = torch.cat([flags.flatten() for flags in valid]).nonzero()[:, 0]
    return _Buckets(joined, valid, torch.empty_like(used).scatter_(0, joined[used], used))


def apply(tensor: Hybrid, function: PaddedFunction) -> Tensor:
    """Call `function` on the groups along the last structural dim, and return its result at each entry."""
    structure = tensor._structure
    values = tensor._stored()
    if isinstance(structure, Mask):
        return function(values, spread(structure.tensor, values.ndim), len(structure.shape) - 1)
    if not structure.rows[0]:
        return function(values, spread(values.new_empty(0, dtype=torch.bool), values.ndim), 0)

    buckets = outside_modes(derived, _bucketed, structure)
    padded = values.index_select(0, buckets.entries).split([valid.numel() for valid in buckets.valid])
    results = [
        function(rows.unflatten(0, valid.shape), spread(valid, values.ndim + 1), 1).flatten(0, 1)
        for rows, valid in zip(padded, buckets.valid, strict=True)
    ]
    return torch.cat(results).index_select(0, buckets.slots)


def moved_last[H: Hybrid](tensor: H, dim: int) -> H:
    """Make `dim` the last structural dim."""
    return shapes.movedim(tensor, dim, tensor._structural_dim - 1)


def along(tensor: Hybrid, dim: int, function: PaddedFunction) -> Tensor:
    """Like `apply`, along any structural dim."""
    if tensor._is_masked:
        return function(tensor._stored(), spread(tensor._structure.tensor, tensor.ndim), dim)
    moved = moved_last(tensor, dim)
    result = moved._like(moved._structure, apply(moved, function))
    return shapes.movedim(result, tensor._structural_dim - 1, dim)._stored()
