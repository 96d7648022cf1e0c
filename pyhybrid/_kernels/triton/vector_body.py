"""The loop's body for a product of vectors, unrolled for its table. It loads each component once for each term."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

from pyhybrid._kernels.task import Coefficients, Entry, Task
from pyhybrid._kernels.triton.body import Block, Body
from pyhybrid._kernels.triton.row_loop import Terms, Variant
from pyhybrid._kernels.triton.tiling import sums_channels
from pyhybrid._kernels.triton.writer import all_of

#: Beyond this many coefficients, compiling them would take too long.
MOST_ENTRIES = 1024


class VectorBody(Body):
    """Writes the whole kernel when it is made."""

    def __init__(self, task: Task, variant: Variant) -> None:
        super().__init__(task, variant)
        assert isinstance(task.message, Coefficients)
        writer, axis = self.writer, len(task.channels) - 1
        totals = [self.new_total(task.dtype, axis) for _ in range(task.results[0].components)]
        count = len(task.message.magnitudes())
        self._magnitudes = [writer.named(f"tl.load({writer.array('magnitudes')} + {n})") for n in range(count)]
        with self.own_heads() as heads, self._channels(axis) as channels, self.loop.steps() as tiles:
            loaded = [self._factors(terms, heads, channels) for terms in tiles]
            for terms, factors in zip(tiles, loaded, strict=True):
                live = all_of(terms.allowed, heads.inside, channels.inside)
                for written, entries in itertools.groupby(task.message.outline(), lambda entry: entry.components[0]):
                    self.take(totals[written], self._sum(entries, factors), live)
        for component, total in enumerate(totals):
            self.store(0, total, heads, channels, component)

    @contextlib.contextmanager
    def _channels(self, axis: int) -> Iterator[Block]:
        extent = self.tiling.channels[axis]
        if sums_channels(self.task) and extent.is_split:
            with self.writer.loop(self.sizes[axis], extent.width) as start:
                yield self.channels_from(axis, start, extent.width)
        else:
            yield self.own_channels(axis)

    def _factors(self, terms: Terms, heads: Block, channels: Block) -> list[list[str]]:
        """Load each component of each operand."""
        dtype = self.task.dtype
        return [
            [self.load(number, dtype, terms, heads, channels, component) for component in range(leg.components)]
            for number, leg in enumerate(self.task.operands)
        ]

    def _sum(self, entries: Iterable[Entry], factors: list[list[str]]) -> str:
        total = None
        for entry in entries:
            chosen = [some[n] for some, n in zip(factors, entry.components[1:], strict=True)]
            chosen += [] if entry.magnitude is None else [self._magnitudes[entry.magnitude]]
            product = "-" * entry.is_negative + " * ".join(chosen)
            total = self.writer.named(product if total is None else f"{total} + {product}")
        assert total is not None
        return total
