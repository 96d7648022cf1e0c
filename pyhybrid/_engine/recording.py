"""Watches a user's function as it runs on one row for each term, and writes down what it does as a message.

`stand_ins` supplies the tensors that the function gets.
"""

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine.broadcast import common_shape, with_dense_dims
from pyhybrid._engine.calls import Call, Refused, refusal_of, row_index, simple_exponent
from pyhybrid._engine.formulas import Spelling
from pyhybrid._engine.messages import Message, dtype_word
from pyhybrid._kernels.task import NUMBER, SHARED, Shape
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import tracing
from pyhybrid._runtime.precision import widest_float

#: A longer function would take too long to compile.
MOST_STEPS = 200


class Value(NamedTuple):
    """What is known of a tensor with one row for each term."""

    #: How the message's steps refer to it.
    word: str
    #: The shape of a row.
    shape: Shape
    #: That shape with 1 in the dims that no earlier sum has kept. Only those can be summed.
    kept: Shape
    dtype: torch.dtype


class Argument(NamedTuple):
    """One of the function's arguments: the rows of `values` in a role. Missing values are ones."""

    role: int
    values: Tensor | None
    #: Whether it is instead the number of each term's row.
    is_row_number: bool = False
    #: The dtype of the ones.
    dtype: torch.dtype = torch.float32


class Recording:
    """The steps so far. A subclass says which tensors are the terms' rows, and what calls on them return."""

    def __init__(self, rows: Sequence[Shape], device: torch.device) -> None:
        self.rows = rows
        self.device = device
        self.steps: list[str] = []
        self.operands: list[Tensor | float] = []
        self.roles: list[int] = []
        #: What stopped the recording.
        self.reason: str | None = None
        #: The values whose memory another one shares.
        self._aliased: list[str] = []
        self._follows_gradients = torch.is_grad_enabled()

    def value_of(self, thing: object) -> Value | None:
        """Return what is known of a tensor, if it has one row for each term."""
        raise NotImplementedError

    def count(self, is_asked: bool) -> int:
        """Return the number of terms. Unless a call asks for that or names it, another may do."""
        raise NotImplementedError

    def attempt(self, call: Call, count: int | None = None) -> object:
        """Return a result like that of the call, in dtype and shape of a row; given a `count`, from that many rows."""
        raise NotImplementedError

    def publish(self, call: Call, result: object, values: Sequence[Value]) -> object:
        """Return what the function gets from a call, given what `attempt` returned."""
        raise NotImplementedError

    def overwrite(self, call: Call, value: Value) -> object:
        """Note what a call wrote into its first argument, and return that."""
        raise NotImplementedError

    def is_rows(self, thing: object) -> bool:
        """Tell whether a tensor is known to have a row for each term, after a stop."""
        raise NotImplementedError

    def mark(self, rows: Tensor) -> None:
        """Note that it has."""
        raise NotImplementedError

    def is_watching(self) -> bool:
        """Tell whether calls are recorded at this point of the function."""
        raise NotImplementedError

    def stop(self, reason: str) -> None:
        """Give up fusing. From here on, the terms' rows are real."""
        self.reason = reason

    def listed[T](self, things: T) -> T:
        """Return arguments or results with the terms' real rows in them, after a stop."""
        return things

    def message(self, results: Sequence[Value]) -> Message:
        """Return the message with these results."""
        last = " ".join(["result", *[value.word for value in results]])
        return Message(";".join([*self.steps, last]), tuple(self.roles))

    def leaf(self, argument: Argument) -> Value:
        """Describe one of the function's arguments."""
        if argument.is_row_number:
            return self._step(["row", f"#{argument.role}"], (), (), torch.int64)
        if argument.values is None:
            return self._step(["product"], (), (), argument.dtype)
        shape = tuple(argument.values.shape[len(self.rows[argument.role]) :])
        return Value(self._operand(argument.values, argument.role), shape, (1,) * len(shape), argument.values.dtype)

    def handle(self, call: Call) -> object:
        """Record a call if it can be fused, and otherwise stop and run it."""
        if self.reason is None:
            if not self._touches(call.given) or not (self.is_watching() or call.is_in_place):
                return call.run()
            found = self._recorded(call)
            if not isinstance(found, Refused):
                return found[0]
            self.stop(f"{getattr(call.function, '__name__', 'a function')} {found.reason}")
        return self._on_real_rows(call)

    def _on_real_rows(self, call: Call) -> object:
        """Run a call. Rows go on broadcasting with each other as they do when fused, and not with the axis of terms."""
        call = Call(call.function, *self.listed((call.arguments, call.keywords)))
        rows = [thing for thing in call.given if isinstance(thing, Tensor) and self.is_rows(thing)]
        if not rows or not isinstance(call.meaning, Spelling):
            return call.run()
        tensors = [thing for thing in call.given if isinstance(thing, Tensor) and thing.ndim]
        ndim = max([tensor.ndim for tensor in tensors if private.is_surely(tensor.shape[0] == rows[0].shape[0])])

        def aligned(thing: object) -> object:
            return with_dense_dims(thing, 1, ndim - 1) if isinstance(thing, Tensor) and self.is_rows(thing) else thing

        result = call.mapped(aligned).run()
        if isinstance(result, Tensor) and result.ndim == ndim:
            self.mark(result)
        return result

    def _touches(self, things: Sequence[object]) -> bool:
        for thing in things:
            if self._touches(thing) if isinstance(thing, list | tuple) else self.value_of(thing) is not None:
                return True
        return False

    def _operand(self, values: Tensor | float, role: int) -> str:
        self.operands.append(values)
        self.roles.append(role)
        return f"a{len(self.operands) - 1}"

    def _step(self, words: list[str], shape: Shape, kept: Shape, dtype: torch.dtype) -> Value:
        self.steps.append(" ".join([*words, dtype_word(dtype)]))
        if self._follows_gradients and not torch.is_grad_enabled():
            self.steps.append(f"detach {len(self.steps) - 1}")
        return Value(str(len(self.steps) - 1), shape, kept, dtype)

    def _recorded(self, call: Call) -> list[object] | Refused:
        meaning, first = call.meaning, self.value_of(call.get(0, "input"))
        if len(self.steps) > MOST_STEPS:
            return Refused(f"comes after {MOST_STEPS} other operations")
        if isinstance(meaning, Spelling):
            return self._elementwise(call, meaning)
        if meaning == "cast" and first is None:
            return [self.attempt(call)]  # another tensor takes the dtype of the terms'
        if meaning is None or first is None:
            return Refused("is not an operation that can be fused")
        if meaning == "cast":
            return self._cast(call, first)
        if self._touches([*call.arguments[1:], *[x for key, x in call.keywords.items() if key != "input"]]):
            return Refused("is not fused with these arguments")
        if meaning in ("size", "query"):
            return [self.attempt(call, self.count(True) if meaning == "size" else None)]
        if meaning == "dropout" and call.get(1, "p") and call.get(2, "training"):
            return Refused("draws a random number for each term")
        if meaning in ("contiguous", "dropout"):
            return [call.get(0, "input")]
        if meaning in ("reshape", "regroup", "index"):
            return self._rearranged(call, first, meaning)
        return self._split(call, first) if meaning == "split" else self._over_axis(call, first, meaning)

    def _elementwise(self, call: Call, spelling: Spelling) -> list[object] | Refused:
        keywords = {key: thing for key, thing in call.keywords.items() if thing is not None and key != "inplace"}
        named = [*spelling.positional[: len(call.arguments)], *keywords]
        if len(call.arguments) > len(spelling.positional) or not spelling.takes(named):
            return Refused("is not fused with these arguments")
        given = [*call.arguments, *keywords.values()]
        terms = [value for value in map(self.value_of, given) if value is not None]
        ndim = max([len(value.shape) for value in terms], default=0)
        target = self.value_of(call.get(0, "input"))
        if call.is_in_place and not self._is_writable(target, ndim):
            return Refused("writes to a tensor that others may see")
        refusal = refusal_of(spelling, given, [thing for thing in given if self.value_of(thing) is None], ndim)
        if refusal is not None:
            return refusal

        # Rows broadcast with each other, never with the axis of terms.
        call = call.mapped(lambda thing: self._with_dims(thing, ndim))
        result = self.attempt(call)
        assert isinstance(result, Tensor)
        if result.dtype is not torch.bool and not result.is_floating_point() and result.dtype.itemsize < 4:
            return Refused(f"gives {result.dtype}, whose overflow is not imitated")
        # torch rounds a number to the dtype of what it is compared with.
        compared = terms[0].dtype if result.dtype is torch.bool and terms[0].dtype.is_floating_point else None
        words = [spelling.name]
        for name, thing in zip(named, given, strict=True):
            exponent = simple_exponent(thing) if name == "exponent" else None
            words.append(f"{name}=" + (self._word(thing, ndim, compared) if exponent is None else f"#{exponent}"))
        kept = common_shape((1,) * ndim, *[value.kept for value in terms])
        value = self._step(words, tuple(result.shape[1:]), kept, result.dtype)
        if spelling.name in ("detach", "expand_as"):
            self._aliased += [terms[0].word, value.word]
        return [self.overwrite(call, value) if call.is_in_place else self.publish(call, result, [value])]

    def _is_writable(self, value: Value | None, ndim: int) -> bool:
        """Tell whether writing in place is no more than giving a tensor a new value."""
        if value is None or value.word in self._aliased or len(value.shape) < ndim:
            return False
        return torch.is_grad_enabled() or not self._follows_gradients

    def _with_dims(self, thing: object, ndim: int) -> object:
        value = self.value_of(thing)
        if value is None or len(value.shape) == ndim:
            return thing
        return self._with_dims(self.handle(Call(torch.unsqueeze, (thing, 1), {})), ndim)

    def _word(self, thing: object, ndim: int, rounded: torch.dtype | None) -> str:
        """Return how a step refers to an argument. Numbers and captured tensors become operands."""
        value = self.value_of(thing)
        if value is not None:
            return value.word
        if thing is None or isinstance(thing, str):
            return f"#{thing!r}"
        if isinstance(thing, Tensor):
            captured = thing[0] if thing.ndim > ndim else thing
            # The function may go on to write to a buffer.
            return self._operand(captured.to(self.device, copy=not captured.requires_grad), SHARED)
        number: float = thing  # type: ignore[assignment]
        is_float = not isinstance(thing, numbers.Integral | torch.SymInt)
        if not tracing():
            if rounded is not None:
                number, is_float = torch.tensor(float(number), dtype=rounded, device="cpu").item(), True
            return self._operand(float(number) if is_float else int(number), NUMBER)
        # As a tensor, a number may change without a new graph.
        dtype = widest_float(self.device) if is_float else torch.int64
        tensor = torch.ones((), dtype=dtype, device=self.device) * number
        return self._operand(tensor if rounded is None else tensor.to(rounded), SHARED)

    def _cast(self, call: Call, value: Value) -> list[object] | Refused:
        result = self.attempt(call)
        assert isinstance(result, Tensor)
        widens = result.dtype.is_floating_point or (result.dtype is torch.int64 and not value.dtype.is_floating_point)
        if result.device != self.device or not (widens or result.dtype in (torch.bool, value.dtype)):
            return Refused("changes the device, or rounds to integers")
        if result.dtype is value.dtype and not call.keywords.get("copy"):
            return [call.arguments[0]]
        if (
            value.word.isdigit()
            and self.steps[int(value.word)].startswith("clone")
            and value.dtype.itemsize < result.itemsize
        ):
            return Refused("undoes a cast, whose rounding is not imitated")
        return [self.publish(call, result, [self._step(["clone", value.word], value.shape, value.kept, result.dtype)])]

    def _over_axis(self, call: Call, value: Value, name: str) -> list[object] | Refused:
        dim = call.get(2 if name == "norm" else 1, "dim", "axis")
        dims = list(dim) if isinstance(dim, list | tuple) else [dim]
        if not value.shape or dims not in ([-1], [len(value.shape)]):
            return Refused("is fused only over the last axis of a row")
        if value.kept[-1] != 1:
            return Refused("runs over an axis that an earlier sum has kept")
        if name == "norm" and call.get(1, "p", "ord") not in (None, 2, "fro"):
            return Refused("is fused only as the Euclidean norm")
        if call.keywords.get("out") is not None or call.keywords.get("dtype") is not None:
            return Refused("is not fused with these arguments")
        result = self.attempt(call)
        assert isinstance(result, Tensor)
        shape = (*value.shape[:-1], 1)
        value = self._step([name, value.word], shape, shape, result.dtype)
        return [self.publish(call, result, [self._viewed(value, tuple(result.shape[1:]))])]

    def _viewed(self, value: Value, shape: Shape) -> Value:
        """Add or drop dims of size 1."""
        if len(shape) == len(value.shape) and shape == value.shape:
            return value
        remaining = [kept for kept, size in zip(value.kept, value.shape, strict=True) if size != 1]
        kept = tuple([1 if size == 1 else remaining.pop(0) for size in shape])
        letters = "".join(["." if size == 1 else "x" for size in shape])
        return self._step(["view", value.word, f"#{letters!r}"], shape, kept, value.dtype)

    def _rearranged(self, call: Call, value: Value, meaning: str) -> list[object] | Refused:
        index = row_index(call.arguments[1], len(value.shape)) if meaning == "index" else ()
        if index is None:
            return Refused("picks among the terms")
        count = self.count(meaning == "reshape")
        result = self.attempt(call, count)
        assert isinstance(result, Tensor)
        if not result.ndim or result.dtype is not value.dtype or not private.is_surely(result.shape[0] == count):
            return Refused("changes the axis of terms")
        shape = tuple(result.shape[1:])
        is_whole = all(item is None or item is ... or item == slice(None) for item in index)
        if is_whole and [size for size in shape if size != 1] == [size for size in value.shape if size != 1]:
            view = self._viewed(value, shape)
            self._aliased += [value.word, view.word]
            return [self.publish(call, result, [view])]
        if not value.word.startswith("a"):
            return Refused("is fused only on the function's own arguments, unless it adds or drops dims of size 1")
        return [self.publish(call, result, [self._part(value, index, shape)])]

    def _split(self, call: Call, value: Value) -> list[object] | Refused:
        dim = call.get(2, "dim")
        if not isinstance(dim, int) or dim % (1 + len(value.shape)) == 0 or not value.word.startswith("a"):
            return Refused("is fused only along the rows of the function's own arguments")
        dim, start, parts = dim % (1 + len(value.shape)), 0, []
        results = self.attempt(call)
        assert isinstance(results, tuple | list)
        for result in results:
            stop = start + result.shape[dim]
            parts.append(self._part(value, (slice(None),) * (dim - 1) + (slice(start, stop),), tuple(result.shape[1:])))
            start = stop
        return [self.publish(call, results, parts)]

    def _part(self, value: Value, index: tuple[object, ...], shape: Shape) -> Value:
        """Index and reshape the rows of an operand, before the terms read them."""
        values, role = self.operands[int(value.word[1:])], self.roles[int(value.word[1:])]
        assert isinstance(values, Tensor)
        part = values[(slice(None),) * len(self.rows[role]) + index]  # type: ignore[index]
        leaf = self.leaf(Argument(role, part.reshape(self.rows[role] + shape)))
        self._aliased += [value.word, leaf.word]
        return leaf
