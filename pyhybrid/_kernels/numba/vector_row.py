"""Writes the code that sums products of vectors over one row's terms, with a lane for each channel."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from pyhybrid._kernels.expression import NARROW
from pyhybrid._kernels.numba.row_loop import Row
from pyhybrid._kernels.numba.simd import INT64, Buffer, Code, Lanes, element_of, sums
from pyhybrid._kernels.task import Coefficients, Entry, Leg, Task

_BLOCK_BYTES = 64
#: Beyond this many coefficients, compiling them would take too long.
MOST_ENTRIES = 4096


def width_of(task: Task) -> int:
    """Return the number of channels in a block."""
    return min(1 << (max(task.channels).bit_length() - 1), _BLOCK_BYTES // task.dtype.itemsize)


def arguments_of(task: Task) -> list[int]:
    """Return the words that `VectorRow` takes before the tensors."""
    assert isinstance(task.message, Coefficients)
    magnitudes = torch.tensor(task.message.magnitudes(), dtype=task.dtype, device="cpu")
    return [max(task.channels), *magnitudes.view(_bits_of(task)).tolist()]


def _bits_of(task: Task) -> torch.dtype:
    return torch.int64 if task.dtype is torch.float64 else torch.int32


class _Run(NamedTuple):
    """Neighbouring values in memory, and the number of lanes that hold them."""

    start: Lanes
    length: int
    lanes: int


class VectorRow:
    """Takes a task's channel count, magnitudes, result and operands from the block, and writes a row's body."""

    def __init__(self, code: Code, task: Task) -> None:
        assert isinstance(task.message, Coefficients)
        self.code = code
        self.task = task
        self.entries = task.message.outline()
        self.element = element_of(task.dtype)
        self.width = width_of(task)
        self.channels = code.next_integer()
        self.magnitudes = [code.next_word() for _ in task.message.magnitudes()]
        self.result = code.next_buffer(task.results[0].dtype)
        self.operands = [code.next_buffer(leg.dtype) for leg in task.operands]

    def __call__(self, row: Row) -> None:
        """Write the body."""
        code, legs, (own,) = self.code, self.task.operands, self.task.results
        zero = code.filled(self.element, self.width, 0)
        # Narrow legs go innermost, where they meet the coefficients as scalars. Weights go outermost.
        order = sorted(range(len(legs)), key=lambda number: (legs[number].axis == NARROW, not legs[number].planar))
        over_channels = [code.variable(zero) for _ in range(own.components if own.axis == NARROW else 0)]
        with code.loop(0, self.channels, self.width) as wanted:
            # The last block overlaps the one before it, so that it is whole.
            channel = wanted.at_most(self.channels - self.width)
            totals = [code.variable(zero) for _ in range(own.components)]
            with code.loop(0, row.length) as slot:
                term = row.term(slot)
                factors = [
                    self._load(buffer, leg, term.rows[leg.role], channel)
                    for buffer, leg in zip(self.operands, legs, strict=True)
                ]
                for component, entries in itertools.groupby(self.entries, key=lambda entry: entry.components[0]):
                    total = totals[component]
                    total.set(self._polynomial(list(entries), order, factors, total.get()))
            results = [total.get() for total in totals]
            if own.axis != NARROW:
                self._store(row.target, channel, results)
            positions = Lanes(code.builder, code.filled(INT64, self.width, 0).value.type(list(range(self.width))))
            is_new = positions >= (wanted - channel).repeated(self.width)
            for total, result in zip(over_channels, results, strict=False):
                total.set(total.get() + is_new.select(result, 0))
        if own.axis == NARROW:
            self._store(row.target, code.integer(0), [sums([total.get()]) for total in over_channels])

    def _polynomial(
        self, entries: list[Entry], order: list[int], factors: list[list[Lanes]], total: Lanes | None
    ) -> Lanes:
        """Return `total` plus the entries' products, factored operand by operand."""
        if not order:
            (entry,) = entries
            return -self._magnitude(entry) if entry.is_negative else self._magnitude(entry)
        operand = order[0]

        def component_of(entry: Entry) -> int:
            return entry.components[1 + operand]

        for component, group in itertools.groupby(sorted(entries, key=component_of), key=component_of):
            parts = [factors[operand][component], self._polynomial(list(group), order[1:], factors, None)]
            parts += [] if total is None else [total]
            count = max(part.count or 1 for part in parts)
            first, second, *addend = [part if part.count == count else part.repeated(count) for part in parts]
            total = first.times_plus(second, *addend) if addend else first * second
        assert total is not None
        return total

    def _magnitude(self, entry: Entry) -> Lanes:
        if entry.magnitude is None:
            return self.code.filled(self.element, 1, 1)
        word = Lanes(self.code.builder, self.code.builder.load(self.magnitudes[entry.magnitude]))
        return word.to(element_of(_bits_of(self.task))).bits_as(self.element).repeated(1)

    def _runs(self, leg: Leg, row: Lanes, channel: Lanes) -> tuple[bool, list[_Run]]:
        """Return whether a block of a row needs transposing, and its runs."""
        size, width = leg.components, self.width
        start = row * size
        if leg.axis == NARROW:
            return False, [_Run(start + component, 1, 1) for component in range(size)]
        start = start * self.channels
        if leg.planar or size == 1:
            return False, [_Run(start + channel + self.channels * n, width, width) for n in range(size)]
        start = start + channel * size
        lengths = [(first, min(width, size - first)) for first in range(0, size, width)]
        return True, [
            _Run(start + (lane * size + first), length, 1 << (length - 1).bit_length())
            for first, length in lengths
            for lane in range(width)
        ]

    def _load(self, buffer: Buffer, leg: Leg, row: Lanes, channel: Lanes) -> list[Lanes]:
        """Return one vector of channels for each component."""
        width = self.width
        transposed, runs = self._runs(leg, row, channel)
        vectors = []
        for number, run in enumerate(runs):
            # A run may take lanes from the next channel's vector, which one load does and three don't.
            is_followed = transposed and number % width < width - 1
            length = run.lanes if is_followed else run.length
            vectors.append(buffer.load(run.start, self.element, length).padded(run.lanes))
        if not transposed:
            return vectors
        components = []
        for start in range(0, len(vectors), width):
            tile = vectors[start : start + width]
            while (tile[0].count or 1) < width:
                tile = _paired(tile[::2], tile[1::2], range(2 * (tile[0].count or 1)))
            # Each round moves the lowest bit of an element's position to the top.
            for _ in range(len(tile).bit_length() - 1):
                tile = [x for odd in (0, 1) for x in _paired(tile[::2], tile[1::2], range(odd, 2 * width, 2))]
            components += tile
        return components

    def _store(self, row: Lanes, channel: Lanes, components: list[Lanes]) -> None:
        """Do the inverse of `_load`, for the result."""
        width = self.width
        transposed, runs = self._runs(self.task.results[0], row, channel)
        vectors = [] if transposed else components
        for start in range(0, len(components) if transposed else 0, width):
            count, tile = runs[start].lanes, components[start : start + width]
            tile += tile[-1:] * (count - len(tile))
            zipped = [lane + side for lane in range(width) for side in (0, width)]
            for _ in range(count.bit_length() - 1):
                halves = [_paired(tile[: count // 2], tile[count // 2 :], zipped[n : n + width]) for n in (0, width)]
                tile = [x for pair in zip(*halves, strict=True) for x in pair]
            vectors += [x.pick(range(n, n + count)) for x in tile for n in range(0, width, count)]
        for run, vector in zip(runs, vectors, strict=True):
            self.result.store(run.start, vector.pick(range(run.length)))


def _paired(firsts: list[Lanes], seconds: list[Lanes], picks: Iterable[int]) -> list[Lanes]:
    return [first.pick(picks, second) for first, second in zip(firsts, seconds, strict=True)]
