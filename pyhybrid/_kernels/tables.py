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
    #: Whether the first dim never falls.
    grouped: bool


class Groups(NamedTuple):
    """Two columns ordered by a key: group `g` is the positions `pointers[g]` to `pointers[g + 1]`."""

    pointers: Tensor
    first: Tensor
    second: Tensor
    #: The most in one group. None if finding that out would wait for a device.
    longest: int | None


class Runs(NamedTuple):
    """The result of a stable sort. Both columns of `groups` hold the original positions."""

    distinct: Tensor
    #: For each sorted position, the number of its run.
    owners: Tensor
    groups: Groups


class Cost(NamedTuple):
    """The peak memory for each term of some list, and what to tell someone whose list cannot fit.

    The sizes are measured as resident memory; `tests/test_estimates.py` keeps them honest.
    """

    nbytes: int
    remedy: str = "work on fewer entries at a time"


def require_terms(count: int, device: torch.device, cost: Cost, exact: bool = True) -> None:
    """Refuse a list of terms that cannot be built. Unless `exact`, more than `count` are to come."""
    what = f"{'' if exact else 'the first '}{count:,} pairs of matching entries"
    memory.require(cost.nbytes * count, device, what, cost.remedy)


FEWER_TERMS = "ask for fewer entries of the result, or split the batch"
