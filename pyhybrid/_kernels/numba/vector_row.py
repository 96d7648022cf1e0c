"""Sums one row's products of vectors, with the nonzero coefficients unrolled and a lane for each channel."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pyhybrid._kernels.coefficients import Table
from pyhybrid._kernels.numba.buffers import INT64, address, call
from pyhybrid._kernels.numba.compiler import numba_type
from pyhybrid._kernels.numba.lanes import INT32, Lanes, load, shuffle, store, summed
from pyhybrid._kernels.numba.launch import CPU, Kernel
from pyhybrid._kernels.numba.row_loop import row_kernel
from pyhybrid._kernels.walk import Leg

_REGISTER_BYTES = 64
#: Beyond this many coefficients, compiling them would take too long.
MOST_ENTRIES = 4096


class _Variant(NamedTuple):
    dtype: torch.dtype
    width: int
    #: For each leg, its number of components, and whether it has one vector for all channels.
    sizes: tuple[int, ...]
    narrow: tuple[bool, ...]
    #: A component of each leg, the coefficient's sign, and the number of its magnitude, or -1 for 1.
    #: The magnitudes are arguments, so arrays that differ only in them share a kernel.
    entries: tuple[tuple[int, ...], ...]
    planar: int
    source: int


@functools.lru_cache(maxsize=1024)
def specialise(table: Table, dtype: torch.dtype, legs: tuple[Leg, ...]) -> tuple[Kernel, tuple[Any, ...], int]:
    """Return the kernel, its last arguments, and the work that one term takes."""
    channels = max(leg.channels for leg in legs)
    width = min(1 << (channels.bit_length() - 1), _REGISTER_BYTES // dtype.itemsize)
    magnitudes = {size: n - 1 for n, size in enumerate(dict.fromkeys([1.0, *map(abs, table.values)]))}
    entries = tuple(
        (*components, -1 if value < 0 else 1, magnitudes[abs(value)])
        for components, value in zip(table.components, table.values, strict=True)
    )
    sizes, narrow = tuple(leg.heads for leg in legs), tuple(leg.channels < channels for leg in legs)
    kernel = _kernel(_Variant(dtype, width, sizes, narrow, entries, table.planar, table.source))
    cost = (1 + len(entries) // 2) * -(-channels // width)
    return kernel, (torch.tensor(list(magnitudes)[1:], dtype=dtype, device=CPU), channels), cost


@functools.cache
def _kernel(variant: _Variant) -> Kernel:
    @intrinsic
    def emitted(_: Any, row: Any, item: Any, firsts: Any, seconds: Any, start: Any, stop: Any, payload: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            _Emitter(variant, context, builder, payload, values[-1]).row(*values[:-1])

        return types.none(types.int64, types.int64, firsts, seconds, types.int64, types.int64, payload), emit

    def reduce_row(row: int, item: int, _: bool, firsts: Any, seconds: Any, start: int, stop: int, rest: Any) -> None:
        emitted(row, item, firsts, seconds, start, stop, rest)

    return row_kernel(reduce_row, variant)


class _Emitter:
    """Writes the LLVM code for one row. The payload is the four legs, the magnitudes, and the channel count."""

    def __init__(self, variant: _Variant, context: Any, builder: Any, kinds: Any, payload: Any) -> None:
        self.variant, self.context, self.builder = variant, context, builder
        *self.buffers, self.magnitudes, self.channels = cgutils.unpack_tuple(builder, payload)
        self.read = [leg for leg in (3, 1, 2) if kinds[leg] != types.none]
        # Narrow legs go innermost, where they meet the coefficients as scalars.
        self.read.sort(key=lambda leg: variant.narrow[leg])
        self.wide = self.lanes(variant.width)

    def lanes(self, width: int) -> Lanes:
        return Lanes(numba_type(self.variant.dtype), width, False, "sum")

    def row(self, row: Any, item: Any, firsts: Any, seconds: Any, start: Any, stop: Any) -> None:
        builder, variant, width = self.builder, self.variant, INT64(self.variant.width)
        zero = self.wide.constant(0)
        totals, sums = ([cgutils.alloca_once_value(builder, zero) for _ in range(variant.sizes[0])] for _ in range(2))
        with cgutils.for_range_slice(builder, INT64(0), self.channels, width) as (wanted, _):
            # The last block overlaps the one before it, so that it is whole.
            last = builder.sub(self.channels, width)
            channel = builder.select(builder.icmp_signed("<", wanted, last), wanted, last)
            for total in totals:
                builder.store(zero, total)
            with cgutils.for_range_slice(builder, start, stop, INT64(1)) as (term, _):
                rows = [row, *(self.number(rows, term) for rows in (firsts, seconds))]
                rows.append(rows[variant.source])
                factors = {leg: self.load(leg, rows[leg], channel) for leg in self.read}
                for own, entries in itertools.groupby(variant.entries, key=lambda entry: entry[0]):
                    total = self.polynomial(list(entries), self.read, factors, builder.load(totals[own]))
                    builder.store(total, totals[own])
            results = [builder.load(total) for total in totals]
            if variant.narrow[0]:
                positions = ir.VectorType(INT64, variant.width)(list(range(variant.width)))
                overlap = builder.insert_element(ir.VectorType(INT64, 1)(None), builder.sub(wanted, channel), INT32(0))
                new = builder.icmp_signed(">=", positions, shuffle(builder, overlap, [0] * variant.width))
                for total, result in zip(sums, results, strict=True):
                    builder.store(builder.fadd(builder.load(total), builder.select(new, result, zero)), total)
            else:
                self.store(item, channel, results)
        if variant.narrow[0]:
            self.store(item, None, [summed(builder, self.wide, builder.load(total)) for total in sums])

    def number(self, buffer: Any, index: Any) -> Any:
        value = self.builder.load(address(self.context, self.builder, buffer, index))
        return value if value.type == INT64 else self.builder.sext(value, INT64)

    def polynomial(self, entries: list[tuple[int, ...]], legs: list[int], factors: Any, total: Any) -> Any:
        """Emit `total` plus the entries' products, factored leg by leg. A coefficient of ±1 stays a Python int."""
        builder = self.builder
        if not legs:
            terms = [self.coefficient(*entry[-2:]) for entry in entries]
            return terms[0] if len(terms) == 1 else functools.reduce(builder.fadd, map(self.vector, terms))
        entries = sorted(entries, key=lambda entry: entry[legs[0]])
        for component, group in itertools.groupby(entries, key=lambda entry: entry[legs[0]]):
            operands = [factors[legs[0]][component], self.vector(self.polynomial(list(group), legs[1:], factors, None))]
            operands += [] if total is None else [total]
            count = max(operand.type.count for operand in operands)
            operands = [x if x.type.count == count else shuffle(builder, x, [0] * count) for x in operands]
            if total is None:
                total = builder.fmul(*operands)
            else:
                total = call(builder, f"llvm.fmuladd.{self.lanes(count).suffix}", operands[0].type, *operands)
        return total

    def coefficient(self, sign: int, number: int) -> Any:
        if number < 0:
            return sign
        pointer = address(self.context, self.builder, self.magnitudes, INT64(number))
        value = load(self.builder, self.lanes(1), pointer)
        return value if sign > 0 else self.builder.fneg(value)

    def vector(self, value: Any) -> Any:
        return self.lanes(1).constant(value) if isinstance(value, int) else value

    def places(self, leg: int, row: Any, channel: Any) -> tuple[bool, list[tuple[Lanes, Any, int]]]:
        """Return whether a block of a row needs transposing, and the lanes, pointer and length of each of its runs."""
        builder, variant, size = self.builder, self.variant, self.variant.sizes[leg]

        def run(lanes: int, live: int, start: Any, offset: Any) -> tuple[Lanes, Any, int]:
            index = builder.add(start, offset)
            return self.lanes(lanes), address(self.context, builder, self.buffers[leg], index, INT64(live)), live

        start = builder.mul(row, INT64(size))
        if variant.narrow[leg]:
            return False, [run(1, 1, start, INT64(n)) for n in range(size)]
        start, width = builder.mul(start, self.channels), variant.width
        if leg == variant.planar or size == 1:
            start = builder.add(start, channel)
            return False, [run(width, width, start, builder.mul(INT64(n), self.channels)) for n in range(size)]
        start = builder.add(start, builder.mul(channel, INT64(size)))
        lengths = [(first, min(width, size - first)) for first in range(0, size, width)]
        return True, [
            run(1 << (live - 1).bit_length(), live, start, INT64(lane * size + first))
            for first, live in lengths
            for lane in range(width)
        ]

    def load(self, leg: int, row: Any, channel: Any) -> list[Any]:
        """Emit one vector of channels for each component."""
        builder, width = self.builder, self.variant.width
        transposed, runs = self.places(leg, row, channel)
        vectors = [load(builder, lanes, at, None if live == lanes.width else INT64(live)) for lanes, at, live in runs]
        if not transposed:
            return vectors
        components = []
        for start in range(0, len(vectors), width):
            tile = vectors[start : start + width]
            while tile[0].type.count < width:
                tile = self.paired(tile[::2], tile[1::2], range(2 * tile[0].type.count))
            # Each round moves the lowest bit of an element's position to the top.
            for _ in range(len(tile).bit_length() - 1):
                tile = [x for odd in (0, 1) for x in self.paired(tile[::2], tile[1::2], range(odd, 2 * width, 2))]
            components += tile
        return components

    def store(self, row: Any, channel: Any, components: list[Any]) -> None:
        """Emit the inverse of `load`, for the written leg."""
        builder, width = self.builder, self.variant.width
        transposed, runs = self.places(0, row, channel)
        vectors = [] if transposed else components
        for start in range(0, len(components) if transposed else 0, width):
            count, tile = runs[start][0].width, components[start : start + width]
            tile += tile[-1:] * (count - len(tile))
            zipped = [lane + side for lane in range(width) for side in (0, width)]
            for _ in range(count.bit_length() - 1):
                halves = [
                    self.paired(tile[: count // 2], tile[count // 2 :], zipped[n : n + width]) for n in (0, width)
                ]
                tile = [x for pair in zip(*halves, strict=True) for x in pair]
            vectors += [shuffle(builder, x, range(n, n + count)) for x in tile for n in range(0, width, count)]
        for (lanes, at, live), vector in zip(runs, vectors, strict=True):
            store(builder, lanes, at, vector, None if live == lanes.width else INT64(live))

    def paired(self, firsts: list[Any], seconds: list[Any], picks: Any) -> list[Any]:
        return [shuffle(self.builder, x, picks, y) for x, y in zip(firsts, seconds, strict=True)]
