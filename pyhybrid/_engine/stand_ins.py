"""The tensors that a user's function gets in place of one row for each term."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyhybrid._engine.calls import Call, Function
from pyhybrid._engine.recording import Argument, Recording, Value
from pyhybrid._kernels.task import Shape
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import tracing

#: Computes an argument for every term, given why that is needed.
Lister = Callable[[Argument, str], Tensor]


class Watching(TorchFunctionMode):
    """Hands every call of torch's functions to a recording."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        return self.recording.handle(Call(func, args, kwargs or {}))


class Observer(Recording):
    """For Dynamo, which traces the function on listed terms. If all is fused, the compiler drops that as dead code."""

    def __init__(self, rows: Sequence[Shape], device: torch.device, lister: Lister) -> None:
        super().__init__(rows, device)
        self._lister = lister
        self._tensors: list[Tensor] = []
        self._values: list[Value] = []

    def stand_in(self, argument: Argument, value: Value) -> Tensor:
        """Return what a function gets for an argument."""
        self._tensors.append(self._lister(argument, ""))
        self._values.append(value)
        return self._tensors[-1]

    def value_of(self, thing: object) -> Value | None:
        if isinstance(thing, Tensor):
            for tensor, value in zip(self._tensors[::-1], self._values[::-1], strict=True):
                if tensor is thing:
                    return value
        return None

    def count(self, is_asked: bool) -> int:
        return self._tensors[0].shape[0]

    def attempt(self, call: Call, count: int | None = None) -> object:
        return call.run()

    def publish(self, call: Call, result: object, values: Sequence[Value]) -> object:
        self._tensors += list(result) if isinstance(result, list | tuple) else [result]  # type: ignore[list-item]
        self._values += list(values)
        return result

    def overwrite(self, call: Call, value: Value) -> object:
        return self.publish(call, call.get(0, "input"), [value])

    def is_rows(self, thing: object) -> bool:
        return self.value_of(thing) is not None

    def mark(self, rows: Tensor) -> None:
        self._tensors.append(rows)
        self._values.append(self._values[0])

    def is_watching(self) -> bool:
        # This is all that shows of an autograd function, which must keep its own backward. Its result stops the fusion.
        return torch.is_grad_enabled() or not self._follows_gradients


class Restart(BaseException):
    """The stand-ins cannot become real where they are, so the function must run again on real rows."""


class _StandIn(Tensor):
    """A tensor without values. Code that computes with one behind the mode's back, as TorchScript does, fails."""

    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> object:
        raise RuntimeError("the rows of the terms were used where torch does not show it")


class _Slot:
    """A stand-in, which the function may have dropped."""

    def __init__(self, stand_in: Tensor, value: Value, example: Tensor) -> None:
        self.stand_in = weakref.ref(stand_in)
        self.value = value
        #: A tensor like it without rows, on which torch itself works out dtypes and shapes.
        self.example = example
        self.real = example

    def become(self, real: Tensor) -> None:
        """Turn the stand-in itself into the real rows, so that they reach whatever code holds it."""
        stand_in = self.stand_in()
        # A tracer follows a tensor by its Python object, so there the mode substitutes the real one in each call.
        if stand_in is not None and stand_in is not real and not tracing():
            private.exchange_contents(stand_in, real)
            stand_in.__class__ = Tensor
            real = stand_in
        self.real = real


class _Done(NamedTuple):
    """A recorded call, with slots in place of stand-ins."""

    call: Call
    results: list[_Slot]
    with_gradients: bool


class Lazy(Recording):
    """Outside Dynamo, the function gets stand-ins, which become real at the first call that cannot be fused."""

    def __init__(self, rows: Sequence[Shape], device: torch.device, lister: Lister, counter: Callable[[], int]) -> None:
        super().__init__(rows, device)
        self._lister = lister
        self._counter = counter
        self._count: int | None = None
        self._slots: dict[int, _Slot] = {}
        self._arguments: list[tuple[Argument, _Slot]] = []
        self._done: list[_Done] = []
        self._rows = WeakIdKeyDictionary()
        self._setting = private.autograd_setting()

    def stand_in(self, argument: Argument, value: Value) -> Tensor:
        """Return what a function gets for an argument."""
        stand_in, slot = self._new(value)
        self._arguments.append((argument, slot))
        return stand_in

    def is_held(self) -> bool:
        """Tell whether any stand-in is still alive."""
        return any(slot.stand_in() is not None for slot in self._slots.values())

    def _new(self, value: Value, example: Tensor | None = None) -> tuple[Tensor, _Slot]:
        stand_in = private.hollow_tensor(_StandIn, value.dtype, self.device)
        if example is None:
            example = torch.empty((0, *value.shape), dtype=value.dtype, device=self.device)
        slot = self._slots[id(stand_in)] = _Slot(stand_in, value, example)
        return stand_in, slot

    def _slot_of(self, thing: object) -> _Slot | None:
        slot = self._slots.get(id(thing))
        return slot if slot is not None and slot.stand_in() is thing else None

    def value_of(self, thing: object) -> Value | None:
        slot = self._slot_of(thing)
        return None if slot is None else slot.value

    def count(self, is_asked: bool) -> int:
        if not is_asked:
            return 2  # Counting a masked product's terms takes a run of the kernel.
        if self._count is None:
            self._count = self._counter()
        return self._count

    def is_rows(self, thing: object) -> bool:
        return thing in self._rows

    def mark(self, rows: Tensor) -> None:
        self._rows[rows] = None

    def is_watching(self) -> bool:
        if private.autograd_setting() != self._setting:
            raise Restart
        return True

    def attempt(self, call: Call, count: int | None = None) -> object:
        def example(thing: object) -> object:
            slot = self._slot_of(thing)
            if slot is None:
                return thing
            if count is not None:
                return torch.empty((count, *slot.value.shape), dtype=slot.value.dtype, device="meta")
            return slot.example

        return call.mapped(example).run()

    def publish(self, call: Call, result: object, values: Sequence[Value]) -> object:
        example = result if isinstance(result, Tensor) and not (result.is_meta or result.requires_grad) else None
        stand_ins, slots = zip(*[self._new(value, example) for value in values], strict=True)
        self._note(call, list(slots))
        return stand_ins[0] if isinstance(result, Tensor) else stand_ins

    def overwrite(self, call: Call, value: Value) -> object:
        stand_in = call.get(0, "input")
        self._slots[id(stand_in)].value = value
        self._note(call, [])
        return stand_in

    def _note(self, call: Call, results: list[_Slot]) -> None:
        def kept(thing: object) -> object:
            is_buffer = isinstance(thing, Tensor) and not thing.requires_grad
            return self._slot_of(thing) or (thing.clone() if is_buffer else thing)  # type: ignore[attr-defined]

        self._done.append(_Done(call.mapped(kept), results, torch.is_grad_enabled()))

    def stop(self, reason: str) -> None:
        super().stop(reason)
        with torch.set_grad_enabled(self._follows_gradients):
            for argument, slot in self._arguments:
                slot.become(self._lister(argument, reason))
        for call, slots, with_gradients in self._done:
            with torch.set_grad_enabled(with_gradients):
                result = call.mapped(lambda thing: thing.real if isinstance(thing, _Slot) else thing).run()
            for slot, real in zip(slots, result if isinstance(result, tuple) else [result], strict=False):
                assert isinstance(real, Tensor)
                # A call that changes nothing may return its argument, which is another stand-in.
                slot.become(real.view_as(real) if self._slot_of(real) else real)
        for slot in self._slots.values():
            self.mark(slot.real)
        self._arguments.clear()
        self._done.clear()
        if not tracing():
            self._slots.clear()

    def listed[T](self, things: T) -> T:
        if not self._slots:
            return things
        return private.pytree.tree_map(lambda thing: slot.real if (slot := self._slot_of(thing)) else thing, things)
