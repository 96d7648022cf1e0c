"""A message as text, and its lowering to a task for operands of given shapes.

The text is what a cache is keyed by and a traced graph carries. It lists steps, separated by `;`,
and names no sizes or values. Each step is a name, arguments and perhaps `@dtype`:

    add a0 a1 @float32;relu 0 @float32;result 1

An argument is an operand (`a0`), an earlier step (`0`), or a Python literal (`#None`), perhaps after
`keyword=`. A name is one of `formulas`, or one of these:

    view 3 #'.x'   Step 3 with dims of size 1 (`.`) added or dropped. Each `x` is the next of its other dims
    drop 3         Step 3 without its last dim, of size 1
    row #1         The number of the term's row in role 1
    result 4 5     The last step: the product, and perhaps a score
"""

import ast
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine.broadcast import common_shape
from pyhybrid._engine.formulas import FORMULAS, OVER_AXIS
from pyhybrid._kernels import expression
from pyhybrid._kernels.expression import NARROW, Kind, Node
from pyhybrid._kernels.task import OUT, Leg, Shape, Task, accumulator, kind_of, read
from pyhybrid._runtime.cache import memoized


class Message(NamedTuple):
    """What to compute for each term, from operands in these roles."""

    text: str
    roles: tuple[int, ...]


@memoized
def applying(formula: str, roles: tuple[int, ...], dtype: torch.dtype | None = None) -> Message:
    """Return the message that is one formula of all operands."""
    words = [formula, *[f"a{number}" for number in range(len(roles))]]
    if dtype is not None:
        words.append(dtype_word(dtype))
    return Message(" ".join(words) + ";result 0", roles)


def dtype_word(dtype: torch.dtype) -> str:
    """Return a step's last word."""
    return f"@{dtype}".replace("torch.", "")


class Source(NamedTuple):
    """The operand behind one of a task's legs."""

    operand: int
    #: If it has some of the heads' dims and lacks others: the shape of a row before it is expanded to the leg's.
    unexpanded: Shape | None = None


class Lowered(NamedTuple):
    """A task that sums the product, and any score, and where its operands come from."""

    task: Task
    sources: tuple[Source, ...]
    #: Whether the message's operands are the task's, as they are.
    is_direct: bool

    def arranged(self, operands: Sequence[Tensor | float], rows: Sequence[Shape]) -> Sequence[Tensor | float]:
        """Return the task's operands, given the message's and the shape of each role's rows."""
        if self.is_direct:
            return operands
        arranged = []
        for (number, unexpanded), leg in zip(self.sources, self.task.operands, strict=True):
            values = operands[number]
            if isinstance(values, Tensor):
                values = values.to(leg.dtype)
                if unexpanded is not None:
                    leading = rows[leg.role] if leg.role >= OUT else ()
                    values = values.reshape(leading + unexpanded).expand(leading + leg.shape)
            arranged.append(values)
        return arranged


def lowered_as(task: Task, sources: Sequence[Source], dtypes: Sequence[torch.dtype]) -> Lowered:
    """Describe a task whose legs come from `sources` among operands of these dtypes."""
    is_direct = list(sources) == [Source(number) for number in range(len(dtypes))]
    return Lowered(task, tuple(sources), is_direct and [leg.dtype for leg in task.operands] == list(dtypes))


#: For each dim of a value: None for a size of 1, or else a dim of the results, or `-1 - n` for the `n`th summed size.
Places = tuple[int | None, ...]


class _Step(NamedTuple):
    name: str
    #: By keyword or position, the number of a step, or a literal in a list.
    arguments: dict[str | int, int | list[object]]
    shape: Shape
    dtype: torch.dtype

    @property
    def inputs(self) -> list[int]:
        return [argument for argument in self.arguments.values() if isinstance(argument, int)]

    def literal(self, key: str | int) -> object:
        argument = self.arguments[key]
        assert isinstance(argument, list)
        return argument[0]


def _parsed(text: str, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> list[_Step]:
    """Return the operands and then the steps, each with its shape and dtype."""
    steps = [_Step("operand", {}, tuple(shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    for line in text.split(";"):
        name, *words = line.split()
        dtype = getattr(torch, words.pop()[1:]) if words and words[-1].startswith("@") else None
        arguments: dict[str | int, int | list[object]] = {}
        for position, word in enumerate(words):
            keyword, _, value = word.rpartition("=")
            if value.startswith("#"):
                arguments[keyword or position] = [ast.literal_eval(value[1:])]
            else:
                arguments[keyword or position] = int(value[1:]) if value.startswith("a") else len(shapes) + int(value)
        step = _Step(name, arguments, (), torch.int64)
        inputs = [steps[number] for number in step.inputs]
        if dtype is None:
            dtype = promoted([one.dtype for one in inputs])
        steps.append(step._replace(shape=_shape(step, [one.shape for one in inputs]), dtype=dtype))
    return steps


def promoted(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """Return the dtype of a product. Without factors, it is made of ones."""
    # An export would record each call of `promote_types`.
    distinct = list(dict.fromkeys(dtypes))
    return functools.reduce(torch.promote_types, distinct) if distinct else torch.get_default_dtype()


def _shape(step: _Step, inputs: list[Shape]) -> Shape:
    if step.name == "view":
        sizes = (size for size in inputs[0] if size != 1)
        return tuple(next(sizes) if letter == "x" else 1 for letter in str(step.literal(1)))
    if step.name == "drop":
        return inputs[0][:-1]
    if step.name in OVER_AXIS:
        return (*inputs[0][:-1], 1)
    return common_shape(*inputs) if inputs else ()


def lower(message: Message, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> Lowered:
    """Return the task of a message, for operands whose rows have these shapes."""
    return _Lowering(message, shapes, dtypes).lowered


class _Lowering:
    """Sees every value as `[heads, channels]`, and turns the steps into nodes.

    The results' dims are split into heads and channels. The channels are the trailing dims that each operand
    either has or lacks throughout, and that no sum keeps. What is summed has channels of its own.
    """

    def __init__(self, message: Message, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> None:
        self.roles = message.roles
        self.steps = _parsed(message.text, shapes, dtypes)
        self.frame = self.steps[-1].shape
        self.summed: list[int] = []
        #: For each step, the ways in which its dims are used. An outer product uses an operand in two.
        self.uses: list[dict[Places, None]] = [{} for _ in self.steps]
        whole = tuple(None if size == 1 else dim for dim, size in enumerate(self.frame))
        self.uses[-1][whole] = None
        for step, uses in zip(self.steps[::-1], self.uses[::-1], strict=True):
            for places in uses:
                for number in step.inputs:
                    self.uses[number][self._places_of(number, step, places)] = None
        self.split = self._first_channel_dim(whole)
        self.channels = [1]

        # Numbers and captured tensors don't raise the precision, as they don't in torch.
        computed = [step.dtype for step, role in zip(self.steps, self.roles, strict=False) if role >= OUT]
        computed += [step.dtype for step in self.steps[len(shapes) :]]
        self.dtype = promoted(
            [accumulator(dtype) for dtype in computed if kind_of(dtype) is Kind.REAL] or [torch.float32]
        )
        self.legs: list[Leg] = []
        self.sources: list[Source] = []
        self.nodes: dict[tuple[int, Places], Node] = {}
        for number, step in enumerate(self.steps[:-1]):
            for places in self.uses[number]:
                self.nodes[number, places] = self._node(number, step, places)

        results: list[tuple[Node, Leg]] = []
        for number in self.steps[-1].inputs:
            places = self._places_of(number, self.steps[-1], whole)
            # A score keeps its own channels. The product takes those of both.
            results.append((self.nodes[number, places], self._result(places if results else whole, number)))
        heads = math.prod(self.frame[: self.split])
        task = Task("sum", (), tuple(self.legs), (), self.dtype, heads, tuple(self.channels))
        self.lowered = lowered_as(task.writing("sum", *results), self.sources, dtypes)

    def _places_of(self, number: int, user: _Step, places: Places) -> Places:
        """Return where the dims of a step lie, given those of a step that uses it."""
        shape = self.steps[number].shape
        if user.name in ("view", "drop"):
            taken = (place for place in places if place is not None)
            return tuple(None if size == 1 else next(taken) for size in shape)
        if user.name in OVER_AXIS and shape[-1] != 1:
            return (*places[:-1], -1 - _position(self.summed, shape[-1]))
        return tuple(
            None if size == 1 else place for size, place in zip(shape, places[len(places) - len(shape) :], strict=True)
        )

    def _first_channel_dim(self, whole: Places) -> int:
        dims = [dim for dim in whole if dim is not None]
        leaves = [places for uses in self.uses[: len(self.roles)] for places in uses]
        kept = {
            place
            for step, uses in zip(self.steps, self.uses, strict=True)
            if step.name in OVER_AXIS and self.steps[step.inputs[0]].shape[-1] != 1
            for places in uses
            for place in places
        }
        heads = [dim for dim in dims if dim in kept or any((dim in one) != (dims[-1] in one) for one in leaves)]
        return max(heads, default=-1) + 1

    def _axis(self, places: Places) -> int:
        """Return the axis of a value's channels. Those of one size are one axis."""
        last = [place for place in places if place is not None][-1:]
        if not last or 0 <= last[0] < self.split:
            return NARROW
        return _position(
            self.channels, self.summed[-1 - last[0]] if last[0] < 0 else math.prod(self.frame[self.split :])
        )

    def _result(self, places: Places, number: int) -> Leg:
        axis, heads = self._axis(places), self.frame[: self.split]
        shape = self.frame if axis != NARROW else heads + (1,) * (len(self.frame) - self.split)
        return Leg(OUT, self.steps[number].dtype, shape, self.split > 0, axis)

    def _node(self, number: int, step: _Step, places: Places) -> Node:
        if step.name == "operand":
            return self._leaf(number, step, places)
        if step.name == "row":
            return expression.row(int(str(step.literal(0))))
        values = {
            key: self.nodes[argument, self._places_of(argument, step, places)]
            if isinstance(argument, int)
            else argument[0]
            for key, argument in step.arguments.items()
        }
        first = values.get(0)
        if step.name in ("view", "drop"):
            assert isinstance(first, Node)
            return first
        if step.name in OVER_AXIS:
            assert isinstance(first, Node)
            axis = self._axis(self._places_of(step.inputs[0], step, places)[-1:])
            return OVER_AXIS[step.name](first, axis)
        keywords = {key: value for key, value in values.items() if isinstance(key, str)}
        node = FORMULAS[step.name](*[value for key, value in values.items() if key not in keywords], **keywords)
        return expression.cast(node, kind_of(step.dtype))

    def _leaf(self, number: int, step: _Step, places: Places) -> Node:
        heads = tuple(size if dim in places else 1 for dim, size in enumerate(self.frame[: self.split]))
        axis, per_head = self._axis(places), any(dim in places for dim in range(self.split))
        dtype = self.dtype if self.dtype.is_complex and not step.dtype.is_complex else step.dtype
        leg, source = Leg(self.roles[number], dtype, step.shape, per_head, axis), Source(number)
        if per_head and heads != self.frame[: self.split]:
            leg = leg._replace(shape=(*self.frame[: self.split], self.channels[axis]))
            source = Source(number, (*heads, self.channels[axis]))
        known = list(zip(self.legs, self.sources, strict=True))
        if (leg, source) not in known:
            known.append((leg, source))
            self.legs.append(leg)
            self.sources.append(source)
        return read(known.index((leg, source)), leg)


def _position(sizes: list[int], size: int) -> int:
    """Return where a size is in a list, adding it if need be."""
    if size not in sizes:
        sizes.append(size)
    return sizes.index(size)
