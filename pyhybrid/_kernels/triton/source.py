"""Writes the Triton source of the one loop behind every product, reduction and gradient on a GPU.

A program owns a tile of rows by channels, for one head, and steps through the rows' terms together.
So each value has one writer and a fixed order of additions. Loops use `while`, because Triton's
interpreter cannot take the `range` of a computed value on NumPy 2.4.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from pyhybrid._kernels.expression import NARROW, Kind, Node, ordered
from pyhybrid._kernels.fused import roles_to_find
from pyhybrid._kernels.operations import OPERATIONS, Scope, spelled_out
from pyhybrid._kernels.task import NUMBER, SHARED, Coefficients, Leg, Task, neutral
from pyhybrid._kernels.walk import Form

#: A tile takes as many steps as its longest row, so rows are cut shorter than on the CPU.
PIECE = 128
# Four warps, with 16 bytes of float32 for each thread to load at a step.
_TILE = 512
_WIDEST = 128
# Each block of channels repeats the sums over channels, so these tasks take wider ones.
_WIDEST_WITH_SUMS = 1024
# A sum in a fixed order is unrolled. Over 1,024 channels at once, it would take minutes to compile.
_WIDEST_ORDERED_SUM = 32
_TYPES = {torch.bool: "tl.int1", torch.int64: "tl.int64", torch.float32: "tl.float32", torch.float64: "tl.float64"}


class Tiling(NamedTuple):
    """How a task is spread over programs."""

    rows: int
    #: The channels in a block of each axis.
    widths: tuple[int, ...]
    #: The number of blocks of the results' channels.
    blocks: int
    #: Whether one program sweeps over all heads, or all blocks, because the result is their sum.
    sums_heads: bool
    sums_blocks: bool

    @staticmethod
    def of(task: Task) -> "Tiling":
        """Choose the tiles."""
        has_sums = any(node.operation == "sum" for node in ordered(task.roots))
        widest = _WIDEST_WITH_SUMS if has_sums else _WIDEST
        widths = tuple(min(1 << (size - 1).bit_length(), widest) for size in task.channels)
        written = [leg.axis for leg in task.results] if task.roots else range(len(widths))
        blocks = max(-(-task.channels[axis] // widths[axis]) for axis in written)
        sums_heads = task.heads > 1 and not task.results[0].per_head
        sums_blocks = not task.roots and task.results[0].axis == NARROW
        return Tiling(min(max(_TILE // max(widths), 1), 128), widths, blocks, sums_heads, sums_blocks)


def compares_terms(task: Task) -> bool:
    """Tell whether another kernel must find this one's terms again bit for bit, or this one another's."""
    return task.reduction in ("max", "min") or any(node.operation == "equal" for node in ordered(task.roots))


class Source:
    """The text of a function `reduce_rows`. Its arguments are those of the CPU's loop, in that order."""

    def __init__(self, task: Task, form: Form, in_pieces: bool) -> None:
        self.task = task
        self.form = form
        self.in_pieces = in_pieces
        self.tiling = Tiling.of(task)
        self.roles = roles_to_find(form, task.role, task.roles)
        #: The arguments that are 64-bit numbers, whose values must not cause a compile.
        self.numbers: list[str] = []
        #: The lists and masks, whose alignment must not either.
        self.lists: list[str] = []
        self._lines: list[str] = []
        self._depth = 1
        self._names = (f"v{number}" for number in itertools.count())
        parameters = [f"{name}: tl.int64" if name in self.numbers else name for name in self._parameters()]
        self._find_rows()
        if isinstance(task.message, Coefficients):
            self._vector_products(task.message)
        else:
            self._expressions()
        self.text = "\n".join([f"def reduce_rows({', '.join(parameters)}):", *self._lines, ""])

    def _parameters(self) -> list[str]:
        task, form = self.task, self.form
        self.numbers.append("count")
        if form.axes is not None:
            self.numbers.append("span")
            for axis in self._axes("outer") + self._axes("inner"):
                self.numbers += [f"{axis}_size", f"{axis}_group", *[f"{axis}_stride{role}" for role in self.roles]]
        self.lists += ["pieces"] * self.in_pieces + ["pointers"] * (form.pointers is not None)
        self.lists += [f"column{role}" for role in self.roles if form.columns[role] is not None]
        self.lists += [f"mask{role}" for role in form.masked]
        names = [*self.numbers, *self.lists, "heads", "blocks"]
        self.numbers += ["heads", "blocks"]
        self.numbers += [f"operand{number}" for number in task.reads if task.operands[number].role == NUMBER]
        names += [f"channels{axis}" for axis in range(1, len(task.channels))] + ["magnitudes"] * (not task.roots)
        return names + [f"result{n}" for n in range(len(task.results))] + [f"operand{n}" for n in task.reads]

    def _axes(self, side: str) -> list[str]:
        assert self.form.axes is not None
        return [f"{side}{number}" for number in range(self.form.axes[side == "inner"])]

    def line(self, text: str) -> None:
        """Write a statement."""
        self._lines.append("    " * self._depth + text)

    def named(self, expression: str) -> str:
        """Assign an expression to a new variable, and return its name."""
        name = next(self._names)
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def loop(self, stop: str, step: int = 1) -> Iterator[str]:
        """Repeat a block, which gets the counter's name."""
        counter = self.named("tl.program_id(0) * 0")
        self.line(f"while {counter} < {stop}:")
        self._depth += 1
        yield counter
        self.line(f"{counter} += {step}")
        self._depth -= 1

    def filled(self, value: float, dtype: torch.dtype, rows: int = 1, channels: int = 1) -> str:
        """Return the expression for a constant tile."""
        number = f"float('{value}')" if dtype.is_floating_point else int(value)
        return f"tl.full(({rows}, {channels}), {number}, {_TYPES[dtype]})"

    def _find_rows(self) -> None:
        """Find the tile's rows, and how many steps each takes."""
        tiling, line = self.tiling, self.line
        line("program = tl.program_id(0).to(tl.int64)")
        if not tiling.sums_blocks:
            line("block = program % blocks")
            line("program = program // blocks")
        if not tiling.sums_heads:
            line("head = program % heads")
            line("program = program // heads")
        line(f"item = program * {tiling.rows} + tl.arange(0, {tiling.rows})[:, None]")
        line("exists = item < count")
        line("row = tl.load(pieces + 2 * item, exists, 0)" if self.in_pieces else "row = item")
        line("low = tl.load(pieces + 2 * item + 1, exists, 0)" if self.in_pieces else "low = item * 0")
        line("group = row")
        if self.form.axes is not None:
            for name in ("group", *[f"base{role}" for role in self.roles]):
                line(f"{name} = item * 0")
            line("position = row")
            self._locate("outer", "position", "base")
        if self.form.pointers is None:
            line("start = group")
            line("candidates = exists.to(tl.int64)")
        else:
            line("start = tl.load(pointers + group, exists, 0).to(tl.int64)")
            line("candidates = tl.load(pointers + group + 1, exists, 0) - start")
        if self.form.axes is not None:
            line("candidates = candidates * span")
        if self.task.role in self.form.masked:
            line(f"candidates = tl.where(tl.load(mask{self.task.role} + row, exists, 0) != 0, candidates, 0)")
        # A long row is left to its pieces, so no tile waits long for one of its rows.
        if self.in_pieces:
            line(f"steps = tl.minimum(candidates - low, {PIECE})")
        else:
            line(f"steps = tl.where(candidates > {PIECE}, 0, candidates)")
        line("most = tl.max(steps).to(tl.int32)")
        line("reached = item < 0")

    def _locate(self, side: str, position: str, offsets: str) -> None:
        """Add a flat position's offsets on some axes, and leave in it what is over for a further axis."""
        axes = self._axes(side)
        for axis in reversed(axes):
            is_last = axis == axes[0] and (side == "outer" or not self.form.listed)
            along = position if is_last else self.named(f"{position} % {axis}_size")
            if not is_last:
                self.line(f"{position} = {position} // {axis}_size")
            if side == "outer":
                self.line(f"group += {along} * {axis}_group")
            for role in self.roles:
                self.line(f"{offsets}{role} += {along} * {axis}_stride{role}")

    @contextlib.contextmanager
    def terms(self) -> Iterator[None]:
        """Repeat a block for each step, with `allowed` and each role's `row` set."""
        line = self.line
        with self.loop("most") as step:
            line(f"allowed = {step} < steps")
            line(f"term = low + {step}")
            for role in self.roles:
                line(f"row{role} = item * 0" if self.form.axes is None else f"row{role} = base{role}")
            if self.form.axes is not None:
                self._locate("inner", "term", "row")
            for role in self.roles:
                if self.form.listed:
                    stored = self.form.columns[role] is not None
                    line(
                        f"row{role} += "
                        + (f"tl.load(column{role} + start + term, allowed, 0)" if stored else "start + term")
                    )
                if role in self.form.masked:
                    line(f"allowed &= tl.load(mask{role} + row{role}, allowed, 0) != 0")
            line("reached |= allowed")
            yield

    def row_of(self, role: int) -> str:
        """Return the expression for a term's row in a role."""
        return {self.task.role: "row", SHARED: "(item * 0)"}.get(role, f"row{role}")

    def is_one_block(self, axis: int) -> bool:
        """Tell whether a tile holds all channels of an axis."""
        return self.task.channels[axis] <= self.tiling.widths[axis]

    def summed_width(self, axis: int) -> int:
        """Return how many channels a sum over an axis takes at once."""
        width = self.tiling.widths[axis]
        return min(width, _WIDEST_ORDERED_SUM) if compares_terms(self.task) else width

    def channels(self, axis: int, start: str, width: int | None = None) -> str:
        """Return the variable of a block's channel numbers."""
        return self.named(f"{start} + tl.arange(0, {width or self.tiling.widths[axis]})[None, :]")

    def place(self, leg: Leg, row: str, channel: str, live: str, component: int = 0) -> tuple[str, str]:
        """Return the expressions for a tile's offsets in a tensor, and for its mask."""
        offsets = f"({row} * heads + head)" if leg.per_head else row
        if leg.planar or (leg.axis == NARROW and leg.components > 1):
            offsets = f"({offsets} * {leg.components} + {component})"
        if leg.axis == NARROW:
            return offsets, live
        offsets = f"({offsets} * channels{leg.axis} + {channel})"
        if leg.components > 1 and not leg.planar:
            offsets = f"({offsets} * {leg.components} + {component})"
        return offsets, f"{live} & ({channel} < channels{leg.axis})"

    def load(self, number: int, channel: str, dtype: torch.dtype, component: int = 0) -> str:
        """Return the variable of an operand's tile."""
        leg = self.task.operands[number]
        live = "exists" if leg.role in (self.task.role, SHARED) else "allowed"
        offsets, mask = self.place(leg, self.row_of(leg.role), channel, live, component)
        conversion = " != 0" if dtype is torch.bool else f".to({_TYPES[dtype]})"
        return self.named(f"tl.load(operand{number} + {offsets}, {mask}, 0){conversion}")

    def _expressions(self) -> None:
        task, tiling = self.task, self.tiling
        roots = spelled_out(task.roots, "triton")
        channels = [
            self.channels(axis, "0" if self.is_one_block(axis) else f"block * {width}")
            for axis, width in enumerate(tiling.widths)
        ]
        totals = []
        for number, leg in enumerate(task.results):
            dtype = task.accumulator(number)
            totals.append(
                self.named(self.filled(neutral(task.reduction, dtype), dtype, tiling.rows, tiling.widths[leg.axis]))
            )
        with self.loop("heads") if tiling.sums_heads else contextlib.nullcontext("head") as head:
            self.line(f"head = {head}")
            scope = _Tile(self, channels)
            for node in ordered(roots, scope.is_given):
                if scope.is_invariant(node):
                    scope.value(node)
            with self.terms():
                for total, root in zip(totals, roots, strict=True):
                    self._take(total, scope.value(root))
        for number, (total, leg) in enumerate(zip(totals, task.results, strict=True)):
            if task.reduction in ("max", "min") and not self.in_pieces:
                total = f"tl.where(reached, {total}, 0)"
            live = "(exists & (block == 0))" if self.is_one_block(leg.axis) else "exists"
            offsets, mask = self.place(leg, "item", channels[leg.axis], live)
            self.line(f"tl.store(result{number} + {offsets}, {total}, {mask})")

    def _take(self, total: str, term: str) -> None:
        """Take a term into a running result. NaN wins a max or min."""
        reduction = self.task.reduction
        if reduction == "sum":
            self.line(f"{total} += tl.where(allowed, {term}, 0)")
        elif reduction == "mul":
            self.line(f"{total} *= tl.where(allowed, {term}, 1)")
        else:
            better = f"({term} {'>' if reduction == 'max' else '<'} {total}) | ({term} != {term})"
            self.line(f"{total} = tl.where(allowed & ({better}), {term}, {total})")

    def _vector_products(self, coefficients: Coefficients) -> None:
        task, tiling, (own,) = self.task, self.tiling, self.task.results
        axis = len(task.channels) - 1
        zeros = self.filled(0, task.dtype, tiling.rows, tiling.widths[axis])
        totals = [self.named(zeros) for _ in range(own.components)]
        magnitudes = [self.named(f"tl.load(magnitudes + {n})") for n in range(len(coefficients.magnitudes()))]
        with self.loop("blocks") if tiling.sums_blocks else contextlib.nullcontext("block") as block:
            channel = self.channels(axis, f"{block} * {tiling.widths[axis]}")
            with self.terms():
                factors = [
                    [self.load(number, channel, task.dtype, component) for component in range(leg.components)]
                    for number, leg in enumerate(task.operands)
                ]
                live = f"allowed & ({channel} < channels{axis})" if axis else "allowed"
                for written, entries in itertools.groupby(coefficients.outline(), lambda entry: entry.components[0]):
                    products = []
                    for entry in entries:
                        chosen = [some[n] for some, n in zip(factors, entry.components[1:], strict=True)]
                        chosen += [] if entry.magnitude is None else [magnitudes[entry.magnitude]]
                        products.append(self.named("-" * entry.is_negative + " * ".join(chosen)))
                    for product in products[1:]:
                        self.line(f"{products[0]} += {product}")
                    self.line(f"{totals[written]} += tl.where({live}, {products[0]}, 0)")
        for component, total in enumerate(totals):
            offsets, mask = self.place(own, "item", channel, "exists", component)
            total = f"tl.sum({total}, 1, keep_dims=True)" if tiling.sums_blocks else total
            self.line(f"tl.store(result0 + {offsets}, {total}, {mask})")


class _Tile(Scope[str]):
    """The variables that hold one step's values, at one block of each axis's `channels`."""

    def __init__(self, source: Source, channels: list[str]) -> None:
        super().__init__()
        self.source = source
        self.task = source.task
        self.channels = channels

    def is_given(self, node: Node) -> bool:
        if node.operation == "sum":
            return self.task.channels[int(node.datum)] > self.source.summed_width(int(node.datum))
        return not node.arguments

    def is_invariant(self, node: Node) -> bool:
        """Tell whether a node is a leaf that is the same for all terms of a row."""
        if node.operation == "read":
            return self.task.operands[int(node.datum)].role in (self.task.role, SHARED, NUMBER)
        return node.operation in ("constant", "size")

    def given(self, node: Node) -> str:
        source, dtype = self.source, self.task.dtype_of(node.kind)
        if node.operation == "constant":
            return source.named(source.filled(node.datum, dtype))
        number = int(node.datum)
        if node.operation == "sum":
            return self._sum_of_blocks(node)
        if node.operation == "row":
            return source.row_of(number)
        if node.operation == "size":
            return source.named(f"{source.filled(0, dtype)} + channels{number}")
        if self.task.operands[number].role != NUMBER:
            return source.load(number, self.channels[node.axis], dtype)
        # A float comes as its bits, since Triton would round it to float32.
        word = f"({source.filled(0, torch.int64)} + operand{number})"
        conversion = ".to(tl.float64, bitcast=True)" * (node.kind is Kind.REAL)
        return source.named(f"{word}{conversion}.to({_TYPES[dtype]})")

    def computed(self, node: Node, arguments: list[str]) -> str:
        if node.operation == "cast":
            return self.source.named(f"{arguments[0]}.to({_TYPES[self.task.dtype_of(node.kind)]})")
        if node.operation == "sum":
            return self._across(self._inside(arguments[0], int(node.datum)), int(node.datum))
        form = OPERATIONS[node.operation].triton
        assert form is not None
        return self.source.named(form.format(*arguments))

    def _inside(self, tile: str, axis: int) -> str:
        """Return a whole tile, with zeros beyond the axis's last channel."""
        return self.source.named(f"tl.where(exists & ({self.channels[axis]} < channels{axis}), {tile}, 0)")

    def _across(self, tile: str, axis: int) -> str:
        source, width = self.source, self.source.summed_width(axis)
        if not compares_terms(self.task):
            return source.named(f"tl.sum({tile}, 1, keep_dims=True)")
        # The order of a longer sum depends on how the compiler lays the tile out.
        while width > 1:
            width //= 2
            tile = source.named(f"tl.sum(tl.reshape({tile}, ({source.tiling.rows}, {width}, 2)), 2)")
        return tile

    def _sum_of_blocks(self, node: Node) -> str:
        source, (summand,), axis = self.source, node.arguments, int(node.datum)
        width = source.summed_width(axis)
        narrow = {one: self.value(one) for one in ordered([summand], lambda one: one.axis == NARROW) if not one.axis}
        total = source.named(source.filled(0, self.task.dtype_of(node.kind), source.tiling.rows, width))
        with source.loop(f"channels{axis}", width) as start:
            channels = source.channels(axis, start, width)
            block = _Tile(source, [*self.channels[:axis], channels, *self.channels[axis + 1 :]])
            block.values = narrow
            source.line(f"{total} += {block._inside(block.value(summand), axis)}")
        return self._across(total, axis)
