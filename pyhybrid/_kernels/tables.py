"""What the index kernels take and return."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._runtime import memory

#: The first position of a dim to keep, the end, the step, and whether the dim itself stays.
Bound = tuple[int, int, int, bool]


class Survey(NamedTuple):
    """Facts about `[dims, entries]` coordinates, with at least one entry."""

    lows: list[int]
    highs: list[int]
    #: Whether the columns are in strictly rising lexicographic order.
    canonical: bool


class Groups(NamedTuple):
    """Two columns ordered by a key: group `g` is the positions `pointers[g]` to `pointers[g + 1]`."""

    pointers: Tensor
    first: Tensor
    second: Tensor
    longest: int


class Runs(NamedTuple):
    """The result of a stable sort. Both columns of `groups` hold the original positions."""

    distinct: Tensor
    #: For each sorted position, the number of its run.
    owners: Tensor
    groups: Groups


def require_terms(count: int, device: torch.device, remedy: str, exact: bool = True) -> None:
    """Refuse a list of terms that cannot be built, at three int64 a term."""
    what = f"the product's {'' if exact else 'first '}{count:,} terms"
    memory.require(24 * count, device, what, remedy)


FEWER_TERMS = "use a sparser target for onto=, or split the batch"
