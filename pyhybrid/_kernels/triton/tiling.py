"""Spreads a task over a GPU's programs. A tile is `[rows, terms, heads, channels]`, and a step takes one or a few.

A program is one warp unless its rows are very long or wide. So it waits for no other warp's rows.
The sizes follow from the H100's registers and latencies, and from the compiled code. None was timed on a GPU.
"""

import math
from typing import NamedTuple

from pyhybrid._kernels.expression import NARROW, ordered
from pyhybrid._kernels.task import NUMBER, SHARED, Leg, Task, per_task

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
# Each of a step's tiles repeats the body's code.
_MOST_TILES = 4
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
    def of(size: int, widest: int) -> Extent:
        """Describe a size, for tiles that hold at most `widest` of it."""
        width = min(1 << (size - 1).bit_length(), widest)
        return Extent(width, math.gcd(size, 8), size == width, size > width)

    def blocks(self, size: int) -> int:
        """Return how many tiles cover a size."""
        return -(-size // self.width)


class Tiling(NamedTuple):
    """The shape of a task's tiles."""

    rows: int
    #: How many of a row's terms a step takes.
    terms: int
    heads: Extent
    #: One for each axis.
    channels: tuple[Extent, ...]
    warps: int
    #: The tiles that a step's terms are spread over.
    tiles: int = 1

    @property
    def tile_terms(self) -> int:
        """How many of a row's terms one tile holds."""
        return self.terms // self.tiles

    @staticmethod
    def of(task: Task, usual: int, longest: int) -> Tiling:
        """Choose the tiles for rows that have `usual` terms on average, and at most `longest`."""
        whole = _filled_with_rows(task)
        slots = whole.rows
        # Triton reduces a tile by sums and extrema alone.
        if longest <= 1 or task.reduction == "mul":
            return whole
        if whole.warps == 1 and usual >= _STEPS_FOR_MORE_WARPS * slots:
            slots *= _WARPS_OF_LONG_ROWS
            return _with_terms(task, whole._replace(rows=slots, warps=_WARPS_OF_LONG_ROWS), slots)
        if slots == 1:
            return whole._replace(terms=2, tiles=2) if _has_room_for_two(task, whole) else whole
        terms = max(count for count in _TERMS_IN_FLIGHT if count <= max(usual, 2))
        return _with_terms(task, whole, min(terms, slots))


def _with_terms(task: Task, whole: Tiling, terms: int) -> Tiling:
    """Trade a tiling's rows for up to so many terms of each."""
    tile_slots = min(whole.rows, _most_slots(task, whole, terms))
    tiles = min(whole.rows // tile_slots, terms, _MOST_TILES)
    tile_terms = min(terms // tiles, tile_slots)
    return whole._replace(rows=tile_slots // tile_terms, terms=tile_terms * tiles, tiles=tiles)


def _most_slots(task: Task, whole: Tiling, terms: int) -> int:
    """Return the most rows times terms of a tile whose values need not move between lanes in the loop.

    Triton gives each load of at least one value for each lane a layout of its own, and converts between them through
    shared memory. It repeats a smaller load in the layout that needs it. So all but the widest loads must be smaller.
    """
    fewer_than_lanes = _LANES * whole.warps // 2
    if max(task.channels) > 1:
        is_loaded_by_head = any(leg.per_head and leg.axis == NARROW for leg in _legs(task))
        return max(fewer_than_lanes // whole.heads.width, 1) if is_loaded_by_head else fewer_than_lanes
    if task.heads > 1:
        return fewer_than_lanes
    # Only the rows' own loads are smaller here, unless each tile has one term of a row.
    return _LANES if terms <= _MOST_TILES else fewer_than_lanes * terms


def _has_room_for_two(task: Task, whole: Tiling) -> bool:
    """Tell whether a second term fits beside a full tile. It shares the totals, and the row's own operands."""
    each = whole.heads.width * max(extent.width for extent in whole.channels) / (_LANES * whole.warps)
    loaded = [leg for leg in _legs(task) if leg.role not in (task.role, SHARED)]
    registers = sum(leg.components * (1 if leg.axis == NARROW else max(each, 1)) for leg in loaded)
    return 2 * registers * task.dtype.itemsize / 4 <= _REGISTERS


def _legs(task: Task) -> list[Leg]:
    """Return those of the tensors that the kernel writes or reads."""
    return [leg for leg in (*task.results, *[task.operands[number] for number in task.reads]) if leg.role != NUMBER]


@per_task
def _filled_with_rows(task: Task) -> Tiling:
    """Return the largest tile that the registers hold, with one term for each row."""
    nodes = ordered(task.roots)
    is_narrow = max(task.channels) == 1
    tiles = sum(leg.components for leg in _legs(task) if is_narrow or leg.axis != NARROW) + len(nodes) // 8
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
