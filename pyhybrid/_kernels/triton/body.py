"""What the bodies of the loop share: a program's heads and channels, its loads, and its totals."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from pyhybrid._kernels.expression import NARROW
from pyhybrid._kernels.task import NUMBER, Leg, Task, neutral
from pyhybrid._kernels.triton.row_loop import Items, RowLoop, Terms, Variant
from pyhybrid._kernels.triton.tiling import Extent, sums_channels, sums_heads, written_axes
from pyhybrid._kernels.triton.writer import CHANNELS, HEADS, TERMS, TYPES, Writer, all_of, counting, filled


class Block(NamedTuple):
    """Some consecutive heads or channels."""

    numbers: str
    #: Which of them exist, unless all do.
    inside: str | None


class Body:
    """The start of a kernel. A subclass writes the rest."""

    def __init__(self, task: Task, variant: Variant) -> None:
        self.task = task
        self.tiling = tiling = variant.tiling
        self.writer = writer = Writer(variant.index_dtype)
        self._is_final = variant.items in (Items.ROWS, Items.PLACED_ROWS)
        # A thread loads interleaved components one by one. Vectors of another operand would lie in other lanes.
        legs = (*task.results, *task.operands)
        self._allows_vectors = not any(leg.axis != NARROW and leg.components > 1 and not leg.planar for leg in legs)
        writer.given |= dict.fromkeys(f"result{number}" for number in range(len(task.results)))
        for number in task.reads:
            writer.given[f"operand{number}"] = "tl.int64" if task.operands[number].role == NUMBER else None
        self.heads = self._size("heads", tiling.heads)
        #: The number of channels on each axis.
        self.sizes = [self._size(f"channels{axis}", extent) for axis, extent in enumerate(tiling.channels)]

        self._tile = writer.named(f"tl.program_id(0).to({writer.index})")
        is_split = any(tiling.channels[axis].is_split for axis in written_axes(task))
        #: Which block of channels and of heads this program has, if several programs share a row.
        self._channel_block = self._digit("channel_blocks") if is_split and not sums_channels(task) else None
        self._head_block = self._digit("head_blocks") if tiling.heads.is_split and not sums_heads(task) else None
        self.loop = RowLoop(writer, task, variant, self._tile)

    def _size(self, name: str, extent: Extent) -> str:
        if extent.is_exact:
            return str(extent.width)
        return self.writer.named(f"{self.writer.number(f'{name}_units')} * {extent.unit}")

    def _digit(self, name: str) -> str:
        """Take a digit off the program's number."""
        base = self.writer.number(name)
        digit, self._tile = self.writer.named(f"{self._tile} % {base}"), self.writer.named(f"{self._tile} // {base}")
        return digit

    def _block(self, dim: int, start: str, width: int, size: str) -> Block:
        numbers = self.writer.named(f"{start} + {counting(dim, width, self._allows_vectors)}")
        return Block(numbers, None if size.isdigit() else self.writer.named(f"{numbers} < {size}"))

    def channels_from(self, axis: int, start: str, width: int) -> Block:
        """Return a block of an axis's channels."""
        return self._block(CHANNELS, start, width, self.sizes[axis])

    def own_channels(self, axis: int) -> Block:
        """Return those that this program writes."""
        extent = self.tiling.channels[axis]
        start = f"{self._channel_block} * {extent.width}" if extent.is_split and self._channel_block else "0"
        return self.channels_from(axis, start, extent.width)

    @contextlib.contextmanager
    def own_heads(self) -> Iterator[Block]:
        """Run a block for the heads of this program, which sweeps over all if the results are their sums."""
        extent = self.tiling.heads
        if sums_heads(self.task) and extent.is_split:
            with self.writer.loop(self.heads, extent.width) as start:
                yield self._block(HEADS, start, extent.width, self.heads)
        else:
            start = f"{self._head_block} * {extent.width}" if self._head_block else "0"
            yield self._block(HEADS, start, extent.width, self.heads)

    def shape(self, channels: int) -> tuple[int, ...]:
        """Return that of a whole tile."""
        return self.tiling.rows, self.tiling.tile_terms, self.tiling.heads.width, channels

    def _place(self, leg: Leg, row: str, heads: Block, channels: Block, component: int) -> tuple[str, list[str | None]]:
        """Return the expression for a tile's offsets in a tensor, and the conditions for them to be in a row."""
        dims: list[tuple[str, Block]] = []
        if leg.axis != NARROW:
            dims.append((self.sizes[leg.axis], channels))
        if leg.components > 1:
            dims.insert(0 if leg.planar else len(dims), (str(leg.components), Block(str(component), None)))
        if leg.per_head and self.task.heads > 1:
            dims.insert(0, (self.heads, heads))
        within, stride = "0", "1"
        for size, block in dims:
            within, stride = f"({within} * {size} + {block.numbers})", f"{stride} * {size}"
        return f"({row}.to(tl.int64) * ({stride}) + {within})", [block.inside for _, block in dims]

    def load(
        self, number: int, dtype: torch.dtype, terms: Terms, heads: Block, channels: Block, component: int = 0
    ) -> str:
        """Return the variable of an operand's tile."""
        leg = self.task.operands[number]
        if self.loop.is_per_row(leg.role):
            terms = self.loop.own
        offsets, inside = self._place(leg, terms.rows[leg.role], heads, channels, component)
        live = all_of(terms.allowed, *inside)
        conversion = " != 0" if dtype is torch.bool else f".to({TYPES[dtype]})"
        return self.writer.named(f"tl.load(operand{number} + {offsets}, {live}, 0){conversion}")

    def new_total(self, dtype: torch.dtype, axis: int) -> str:
        """Return the variable of a running result. Each of a tile's terms has its own."""
        start = neutral(self.task.reduction, dtype)
        return self.writer.named(filled(start, dtype, self.shape(self.tiling.channels[axis].width)))

    def take(self, total: str, term: str, live: str) -> None:
        """Take a step's terms into a running result. NaN wins a max or min."""
        reduction, line = self.task.reduction, self.writer.line
        if reduction == "sum":
            line(f"{total} += tl.where({live}, {term}, 0)")
        elif reduction == "mul":
            line(f"{total} *= tl.where({live}, {term}, 1)")
        else:
            better = f"({term} {'>' if reduction == 'max' else '<'} {total}) | ({term} != {term})"
            line(f"{total} = tl.where({all_of(live, better)}, {term}, {total})")

    def store(self, number: int, total: str, heads: Block, channels: Block, component: int = 0) -> None:
        """Finish a running result, and write it."""
        task, leg = self.task, self.task.results[number]
        total = self._over_terms(total, task.accumulator(number))
        for dim in [HEADS] * sums_heads(task) + [CHANNELS] * sums_channels(task):
            total = f"tl.sum({total}, {dim}, keep_dims=True)"
        if task.reduction in ("max", "min") and self._is_final:
            total = f"tl.where({self.loop.reached()}, {total}, 0)"
        if leg.dtype is torch.bool:
            total = f"{total} != 0"
        offsets, inside = self._place(leg, self.loop.target, heads, channels, component)
        if self._channel_block and not self.tiling.channels[leg.axis].is_split:
            inside.append(f"{self._channel_block} == 0")
        self.writer.line(f"tl.store(result{number} + {offsets}, {total}, {all_of(self.loop.is_written, *inside)})")

    def _over_terms(self, total: str, dtype: torch.dtype) -> str:
        if self.tiling.tile_terms == 1:
            return total
        reduced = f"tl.{self.task.reduction}({total}, {TERMS}, keep_dims=True)"
        if self.task.reduction == "sum" or not dtype.is_floating_point:
            return reduced
        # Triton's extrema pass over NaN.
        nans = self.writer.named(f"tl.sum(tl.where({total} != {total}, {total}, 0), {TERMS}, keep_dims=True)")
        return f"tl.where({nans} != {nans}, {nans}, {reduced})"
