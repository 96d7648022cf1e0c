"""A product of vectors as a message, and its lowering to a task."""

import json
import math
from collections.abc import Sequence

import torch

from pyhybrid._engine.broadcast import common_shape, padded
from pyhybrid._engine.messages import Lowered, Message, Source, dtype_word, lowered_as
from pyhybrid._kernels.task import OUT, Coefficients, Leg, Shape, Task, accumulator
from pyhybrid.checks import InputError

#: What the text of such a message starts with.
MARK = "vectors "
_NAMES = ("the first operand", "the second operand", "the weights")
_WEIGHTS = 2


def product_of_vectors(table: str, sizes: Sequence[int], dtype: torch.dtype, roles: tuple[int, ...]) -> Message:
    """Return the message for two operands and perhaps weights. `table` and `sizes` are as in `presets`."""
    return Message(f"{MARK}{dtype_word(dtype)} {' '.join([str(size) for size in sizes])} {table}", roles)


def coefficients_of(table: str, operands: int) -> Coefficients:
    """Decode a table. Without weights, the paths are added."""
    values: dict[tuple[int, ...], float] = {}
    for *components, value in json.loads(table):
        key = tuple(components[: 1 + operands])
        values[key] = values.get(key, 0.0) + value
    return Coefficients(tuple(sorted(values)), tuple(values[key] for key in sorted(values)))


def lower(message: Message, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> Lowered:
    """Return the task, for operands whose rows have these shapes. The dims before the vectors' are channels."""
    _, dtype_name, *numbers, table = message.text.split()
    dtype, (result_size, *sizes) = getattr(torch, dtype_name[1:]), map(int, numbers)
    own = [_channels(number, tuple(shape), sizes[number]) for number, shape in enumerate(shapes)]
    full = common_shape(*own)
    channels = (1,) if math.prod(full) == 1 else (1, math.prod(full))
    legs, sources = [], []
    for number, has in enumerate(own):
        is_narrow, planar = math.prod(has) == 1, number == _WEIGHTS
        is_whole = is_narrow or padded(has, len(full)) == full
        shape, unexpanded = (_row(part, sizes[number], planar) for part in (full, padded(has, len(full))))
        # The kernels convert as they read, between dtypes that they accumulate alike.
        stored = dtypes[number] if accumulator(dtypes[number]) is accumulator(dtype) else dtype
        axis = 0 if is_narrow else 1
        legs.append(
            Leg(
                message.roles[number], stored, shapes[number] if is_whole else shape, False, axis, sizes[number], planar
            )
        )
        sources.append(Source(number, None if is_whole else unexpanded))
    result = Leg(OUT, dtype, (*full, result_size), False, len(channels) - 1, result_size)
    task = Task("sum", coefficients_of(table, len(legs)), tuple(legs), (result,), accumulator(dtype), 1, channels)
    return lowered_as(task, sources, dtypes)


def _row(channels: Shape, size: int, planar: bool) -> Shape:
    return (size, *channels) if planar else (*channels, size)


def _channels(number: int, shape: Shape, size: int) -> Shape:
    """Check that an operand's rows hold vectors of a size, and return their other dims."""
    vector, channels = (shape[:1], shape[1:]) if number == _WEIGHTS else (shape[-1:], shape[:-1])
    if vector != (size,):
        wanted = f"[{size} paths, *channels]" if number == _WEIGHTS else f"[*channels, {size}]"
        raise InputError(f"{_NAMES[number]}: the dense shape is {list(shape)}, and this product takes {wanted}")
    return channels
