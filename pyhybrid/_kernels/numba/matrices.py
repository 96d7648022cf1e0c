"""Products of a tall float32 matrix: with a small one, and the transpose of one with another.

Both keep a tile of the result in registers.
"""

import functools
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid._kernels import fused
from pyhybrid._kernels.numba import machine_code
from pyhybrid._kernels.numba.launch import CHECKED, empty, fixed_parts, pack, parts_for, run
from pyhybrid._kernels.numba.row_loop import Parts
from pyhybrid._kernels.numba.simd import FLOAT, Buffer, Code, Extent, Lanes

_LANES = machine_code.register_bytes() // 4
# A tile takes three quarters of the vector registers.
_TILE_ROWS = 6
_PANEL = _LANES * (4 if _LANES == 16 else 2)
#: Rows that share one pass over a weight too large for the second-level cache.
_BLOCK_ROWS = 8 * _TILE_ROWS
#: The rows that a transposed product takes at a time. A panel of them stays in the first-level cache.
_CHUNK = 128


class _Matrix(NamedTuple):
    """Where a tile's operand is: element `(row, step)` lies at `start + row * row_stride + step * step_stride`."""

    buffer: Buffer
    start: Lanes
    row_stride: Lanes | int
    step_stride: Lanes | int


class _Tile:
    """Writes the code for `width` columns of some rows. Rows past the last repeat it, so that none needs a mask."""

    def __init__(self, code: Code, first: Lanes, rows: Lanes, width: int) -> None:
        self.code = code
        self.rows = [(first + row).at_most(rows - 1) for row in range(_TILE_ROWS)]
        self.runs = [(offset, min(_LANES, width - offset)) for offset in range(0, width, _LANES)]
        self.totals = [[code.variable(code.filled(FLOAT, length, 0)) for _, length in self.runs] for _ in self.rows]

    def multiply(self, left: _Matrix, right: _Matrix, steps: Lanes, coming: Lanes | None = None) -> None:
        """Add up the products over some steps. Meanwhile, fetch as much of `left` from `coming` on."""
        with self.code.loop(0, steps) as step:
            if coming is not None:
                left.buffer.prefetch(coming + step * _TILE_ROWS, 1)
            start = right.start + step * right.step_stride
            vectors = [right.buffer.load(start + offset, FLOAT, length) for offset, length in self.runs]
            for row, totals in zip(self.rows, self.totals, strict=True):
                factor = left.buffer.load(left.start + row * left.row_stride + step * left.step_stride, FLOAT)
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(factor.repeated(vector.count or 1).times_plus(vector, total.get()))

    def places(self, out: _Matrix) -> Iterator[Lanes]:
        """Yield where each register belongs."""
        return (out.start + row * out.row_stride + offset for row in self.rows for offset, _ in self.runs)

    def write(self, out: _Matrix, addend: _Matrix) -> None:
        """Store the tile plus another, which may be the one that it replaces."""
        totals = [total.get() for some in self.totals for total in some]
        pairs = zip(totals, self.places(addend), strict=True)
        sums = [total + addend.buffer.load(place, FLOAT, total.count) for total, place in pairs]
        for lanes, place in zip(sums, self.places(out), strict=True):
            out.buffer.store(place, lanes)


@functools.cache
def _linear_kernel(leftover: int) -> Callable[[int], None]:
    code = Code(CHECKED)
    parts = Parts(code)
    count, inputs, outputs, block, addend_stride = (code.next_integer() for _ in range(5))
    rows, panels, addend, out = (code.next_buffer(torch.float32) for _ in range(4))
    blocks = (count + block - 1) // block
    with parts.claimed() as part, code.loop(blocks * part // parts.count, blocks * (part + 1) // parts.count) as number:
        for column, width in code.blocks(outputs, Extent(leftover, False), _PANEL):
            with code.loop(number * block, (number * block + block).at_most(count), _TILE_ROWS) as first:
                tile, target = _Tile(code, first, count, width), _Matrix(out, column, outputs, 1)
                for place in tile.places(target):
                    out.prefetch(place, 1)
                tile.multiply(
                    _Matrix(rows, code.integer(0), inputs, 1),
                    _Matrix(panels, column * inputs, 1, _PANEL),
                    inputs,
                    (first + block) * inputs,
                )
                tile.write(target, _Matrix(addend, column, addend_stride, 1))
    return machine_code.function_of(code.module)


def linear(rows: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + addend`. That is a bias, or else a contiguous matrix, which is written to."""
    (count, inputs), outputs = rows.shape, weight.shape[0]
    panels = F.pad(weight, (0, 0, 0, -outputs % _PANEL)).reshape(-1, _PANEL, inputs).mT.contiguous()
    is_in_place = addend is not None and addend.ndim == 2
    addend = weight.new_zeros(outputs) if addend is None else addend if is_in_place else fused.flat(addend)
    out = addend if is_in_place else empty((count, outputs), torch.float32)
    block = _TILE_ROWS if weight.nbytes <= 1 << 18 else _BLOCK_ROWS
    parts = parts_for(count * weight.numel() // 128, 4)
    words, given = array("q", (0, 0, parts, count, inputs, outputs, block, outputs * is_in_place)), fused.flat(rows)
    pack(words, (given, panels, addend, out))
    run(_linear_kernel(outputs % _PANEL), words, "the matrix product")
    return out


@functools.cache
def _transposed_kernel(leftover: int) -> Callable[[int], None]:
    code = Code(CHECKED)
    parts = Parts(code)
    count, outputs, inputs = (code.next_integer() for _ in range(3))
    left, right, out = (code.next_buffer(torch.float32) for _ in range(3))
    panel = code.scratch(torch.float32, _CHUNK * _PANEL)
    with parts.claimed() as part:
        position, end = code.variable(count * part // parts.count), count * (part + 1) // parts.count
        with code.while_below(position, end) as start:
            steps = (end - start).at_most(_CHUNK)
            for column, width in code.blocks(inputs, Extent(leftover, False), _PANEL):
                # Rows that lie a power of two apart would evict each other.
                with code.loop(0, steps) as step:
                    panel.store(step * _PANEL, right.load((start + step) * inputs + column, FLOAT, width))
                with code.loop(0, outputs, _TILE_ROWS) as first:
                    tile = _Tile(code, first, outputs, width)
                    factors = _Matrix(left, start * outputs, 1, outputs), _Matrix(panel, code.integer(0), 1, _PANEL)
                    tile.multiply(*factors, steps)
                    target = _Matrix(out, part * outputs * inputs + column, inputs, 1)
                    tile.write(target, target)
            position.set(start + _CHUNK)
    return machine_code.function_of(code.module)


def transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right`. Each part of the rows has a sum of its own, whatever the number of threads."""
    (count, outputs), (other_count, inputs) = left.shape, right.shape
    if count != other_count:
        raise RuntimeError(f"a gradient of {count} rows does not fit an input of {other_count}; was that resized?")
    parts = fixed_parts(max(count // (4 * max(outputs, inputs)), 2))
    sums = empty((parts, outputs, inputs), torch.float32).zero_()
    words = array("q", (0, 0, parts, count, outputs, inputs))
    given = fused.flat(left), fused.flat(right)
    pack(words, (*given, sums))
    run(_transposed_kernel(inputs % _PANEL), words, "the matrix product")
    return fused.merged(sums, "sum").clone()


@functools.cache
def is_faster_than_torch() -> bool:
    """Tell whether the processor is AMD's and has AVX-512. There torch's MKL takes twice as long."""
    return machine_code.processor()[0].startswith("znver") and machine_code.has_feature("avx512f")
