"""Spreads a task over a GPU's programs. A tile is `[rows, terms, heads, channels]`, and a step takes one.

A program is one warp unless its rows are very long or wide. So it needs no barrier, and waits for no other's rows.
The sizes follow from the H100's registers and latencies, and from the compiled code. None was timed on a GPU.
"""

import math
from typing import NamedTuple

from pyhybrid._kernels.expression import NARROW, ordered
from pyhybrid._kernels.task import NUMBER, Task, per_task

_LANES = 32
#: The registers of a thread that hold operands and totals. Addresses and intermediate values take as many again.
_REGISTERS = 48
#: One load of 16 bytes for each lane of a warp, in float32.
_WIDEST = 128
# Each block of channels repeats the sums over channels, so these tasks take wider ones.
_WIDEST_WITH_SUMS = 1024
# Each term in flight needs 64-bit addresses of its own.
_MOST_SLOTS = 4 * _LANES
# Few choices, so that batches of slightly different shapes share their kernels.
_TERMS_IN_FLIGHT = (2, 8, 32, 128)
_STEPS_FOR_MORE_WARPS = 64
_WARPS_OF_LONG_ROWS = 4


class Extent(NamedTuple):
    """What a kernel is compiled for, of a number of heads or channels."""

    #: How many a tile holds.
    width: int
    #: A divisor of the number, which lets the compiler load vectors.
    unit: int
    #: Whether the number is `width`, and whether it is more.
    is_exact: bool
    is_split: bool

    @staticmethod
    def of(size: int, widest: int) -> "Extent":
        """Describe a size, for tiles that hold at most `widest` of it."""
        width = min(1 << (size - 1).bit_length(), widest)
        return Extent(width, math.gcd(size, 8), size == width, size > width)

    def blocks(self, size: int) -> int:
        """Return how many tiles cover a size."""
        return -(-size // self.width)


class Tiling(NamedTuple):
    """The shape of a task's tiles."""

    rows: int
    terms: int
    heads: Extent
    #: One for each axis.
    channels: tuple[Extent, ...]
    warps: int

    @staticmethod
    def of(task: Task, usual: int, longest: int) -> "Tiling":
        """Choose the tiles for rows that have `usual` terms on average, and at most `longest`."""
        whole = _filled_with_rows(task)
        slots = whole.rows
        # Triton reduces a tile by sums and extrema alone.
        if longest <= 1 or task.reduction == "mul":
            return whole
        if whole.warps == 1 and usual >= _STEPS_FOR_MORE_WARPS * slots:
            return whole._replace(rows=1, terms=slots * _WARPS_OF_LONG_ROWS, warps=_WARPS_OF_LONG_ROWS)
        terms = min(max(count for count in _TERMS_IN_FLIGHT if count <= max(usual, 2)), slots)
        return whole._replace(rows=slots // terms, terms=terms)


@per_task
def _filled_with_rows(task: Task) -> Tiling:
    """Return the largest tile that the registers hold, with one term for each row."""
    nodes = ordered(task.roots)
    legs = [leg for leg in (*task.results, *[task.operands[number] for number in task.reads]) if leg.role != NUMBER]
    is_narrow = max(task.channels) == 1
    tiles = sum(leg.components for leg in legs if is_narrow or leg.axis != NARROW) + len(nodes) // 8
    each = _REGISTERS * 4 // (task.dtype.itemsize * max(tiles, 1))
    values = _LANES * _power_of_two_up_to(min(max(each, 1), 16))

    widest = _WIDEST if task.roots else min(values, _WIDEST)
    if any(node.operation == "sum" for node in nodes):
        widest = _WIDEST_WITH_SUMS
    channels = tuple(Extent.of(size, widest) for size in task.channels)
    width = max(extent.width for extent in channels)
    heads = Extent.of(task.heads, max(min(values, _WIDEST) // width, 1))
    width *= heads.width
    slots = min(max(values // width, 1), _MOST_SLOTS)
    return Tiling(slots, 1, heads, channels, max(width // max(values, _WIDEST), 1))


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def sums_heads(task: Task) -> bool:
    """Tell whether the results are sums over the heads, so that one program must sweep over all."""
    return task.heads > 1 and not task.results[0].per_head


def sums_channels(task: Task) -> bool:
    """Tell the same of the channels, for a product of vectors."""
    return not task.roots and task.results[0].axis == NARROW


def written_axes(task: Task) -> list[int]:
    """Return the axes whose blocks of channels are spread over programs, or swept."""
    return [leg.axis for leg in task.results] if task.roots else [len(task.channels) - 1]
