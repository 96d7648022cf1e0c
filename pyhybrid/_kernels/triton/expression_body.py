"""The loop's body for a task of expressions."""

import torch

from pyhybrid._kernels.expression import NARROW, Kind, Node, ordered
from pyhybrid._kernels.operations import OPERATIONS, Scope, spelled_out
from pyhybrid._kernels.task import NUMBER, Task
from pyhybrid._kernels.triton.body import Block, Body
from pyhybrid._kernels.triton.row_loop import Terms, Variant
from pyhybrid._kernels.triton.writer import CHANNELS, TYPES, all_of, filled

# A sum in a fixed order is unrolled. Over 1,024 channels at once, it would take minutes to compile.
_WIDEST_ORDERED_SUM = 128


def compares_terms(task: Task) -> bool:
    """Tell whether another kernel must find this one's terms again bit for bit, or this one another's."""
    return task.reduction in ("max", "min") or any(map(_may_find_a_term, ordered(task.roots)))


def _may_find_a_term(node: Node) -> bool:
    """An extremum is compared with its terms, and a product counts its zeros. A clamp's bound is neither.

    A softmax subtracts the largest score. Beyond 1e9, a last digit of difference would overflow the exponential.
    """
    if node.operation == "exp":
        return node.arguments[0].operation == "subtract"
    return node.operation == "equal" and not any(one.operation == "constant" and one.datum for one in node.arguments)


class ExpressionBody(Body):
    """Writes the whole kernel when it is made."""

    def __init__(self, task: Task, variant: Variant) -> None:
        super().__init__(task, variant)
        roots = spelled_out(task.roots, "triton")
        channels = [self.own_channels(axis) for axis in range(len(task.channels))]
        totals = [self.new_total(task.accumulator(number), leg.axis) for number, leg in enumerate(task.results)]
        with self.own_heads() as heads:
            row = _Tile(self, self.loop.own, heads, channels)
            nodes = ordered(roots, row.is_given)
            for node in filter(row.is_invariant, nodes):
                row.value(node)
            with self.loop.steps() as tiles:
                scopes = [_Tile(self, terms, heads, channels) for terms in tiles]
                # All of a step's loads come first, so that they are in flight together.
                for scope in scopes:
                    scope.values |= row.values
                    for node in nodes:
                        if node.operation == "read":
                            scope.value(node)
                for scope in scopes:
                    for total, root in zip(totals, roots, strict=True):
                        self.take(total, scope.value(root), all_of(scope.terms.allowed, heads.inside))
        for number, (total, leg) in enumerate(zip(totals, task.results, strict=True)):
            self.store(number, total, heads, channels[leg.axis])


class _Tile(Scope[str]):
    """The variables that hold one tile's values, at one block of the heads and of each axis's channels."""

    def __init__(self, body: Body, terms: Terms, heads: Block, channels: list[Block]) -> None:
        super().__init__()
        self.body = body
        self.task = body.task
        self.named = body.writer.named
        self.terms = terms
        self.heads = heads
        self.channels = channels

    def _summed_width(self, axis: int) -> int:
        """Return how many channels a sum over an axis takes at once."""
        width = self.body.tiling.channels[axis].width
        return min(width, _WIDEST_ORDERED_SUM) if compares_terms(self.task) else width

    def is_given(self, node: Node) -> bool:
        if node.operation == "sum":
            return self.task.channels[int(node.datum)] > self._summed_width(int(node.datum))
        return not node.arguments

    def is_invariant(self, node: Node) -> bool:
        """Tell whether a node is a leaf that is the same for all terms of a row."""
        if node.operation == "read":
            return self.body.loop.is_per_row(self.task.operands[int(node.datum)].role)
        return node.operation in ("constant", "size")

    def given(self, node: Node) -> str:
        body, dtype = self.body, self.task.dtype_of(node.kind)
        if node.operation == "constant":
            return self.named(filled(node.datum, dtype))
        number = int(node.datum)
        if node.operation == "sum":
            return self._sum_of_blocks(node)
        if node.operation == "row":
            return self.named(f"{self.terms.rows[number]}.to(tl.int64)")
        if node.operation == "size":
            return self.named(f"{filled(0, dtype)} + {body.sizes[number]}")
        if self.task.operands[number].role != NUMBER:
            return body.load(number, dtype, self.terms, self.heads, self.channels[node.axis])
        # A float comes as its bits, since Triton would round it to float32.
        word = f"({filled(0, torch.int64)} + operand{number})"
        conversion = ".to(tl.float64, bitcast=True)" * (node.kind is Kind.REAL)
        return self.named(f"{word}{conversion}.to({TYPES[dtype]})")

    def computed(self, node: Node, arguments: list[str]) -> str:
        if node.operation == "cast":
            return self.named(f"{arguments[0]}.to({TYPES[self.task.dtype_of(node.kind)]})")
        if node.operation == "sum":
            return self._across(self._inside(arguments[0], int(node.datum)), int(node.datum))
        form = OPERATIONS[node.operation].triton
        assert form is not None
        return self.named(form.format(*arguments))

    def _inside(self, tile: str, axis: int) -> str:
        """Return a tile with zeros beyond the axis's last channel."""
        inside = self.channels[axis].inside
        return tile if inside is None else self.named(f"tl.where({inside}, {tile}, 0)")

    def _across(self, tile: str, axis: int) -> str:
        if not compares_terms(self.task):
            return self.named(f"tl.sum({tile}, {CHANNELS}, keep_dims=True)")
        # The order of a sum of more than two depends on how the compiler lays the tile out.
        shape = self.body.shape(self._summed_width(axis))
        levels = shape[CHANNELS].bit_length() - 1
        in_pairs = shape[:CHANNELS] + (2,) * levels
        tile = self.named(f"tl.reshape(tl.broadcast_to({tile}, {shape}), {in_pairs})")
        for dim in reversed(range(CHANNELS, CHANNELS + levels)):
            tile = self.named(f"tl.sum({tile}, {dim}, keep_dims=True)")
        # A narrow tile that is reshaped loses its layout, and its users would fetch theirs through shared memory. So
        # the sum goes back to all channels, and a max picks it.
        tile = self.named(f"tl.reshape(tl.broadcast_to({tile}, {in_pairs}), {shape})")
        return self.named(f"tl.max({tile}, {CHANNELS}, keep_dims=True)")

    def _sum_of_blocks(self, node: Node) -> str:
        body, (summand,), axis = self.body, node.arguments, int(node.datum)
        width = self._summed_width(axis)
        narrow = {one: self.value(one) for one in ordered([summand], lambda one: one.axis == NARROW) if not one.axis}
        total = self.named(filled(0, self.task.dtype_of(node.kind), body.shape(width)))
        with body.writer.loop(body.sizes[axis], width) as start:
            channels = list(self.channels)
            channels[axis] = body.channels_from(axis, start, width)
            block = _Tile(body, self.terms, self.heads, channels)
            block.values = narrow
            body.writer.line(f"{total} += {block._inside(block.value(summand), axis)}")
        return self._across(total, axis)
