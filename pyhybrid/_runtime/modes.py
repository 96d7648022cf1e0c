"""What torch is doing around a call: tracing it, transforming it, or simply running it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd import forward_ad

from pyhybrid._runtime import private
from pyhybrid.checks import InputError

_in_operator: ContextVar[bool] = ContextVar("pyhybrid_in_operator", default=False)


def tracing() -> bool:
    """Tell whether something is recording torch's operators, and so must see the kernels as operators too."""
    if not private.operators_are_recorded():
        return False
    return torch.compiler.is_dynamo_compiling() or not _in_operator.get()


def under_transform() -> bool:
    """Tell whether `torch.func` or forward-mode differentiation is at work."""
    return private.transforms_active() or private.forward_mode_active()


def capturing() -> bool:
    """Tell whether a CUDA graph is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def deferring() -> bool:
    """Tell whether to leave plans to the registered operators, which transforms cannot go through."""
    return tracing() and not under_transform()


def untraced[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that needs real tensors, out of sight of any tracer."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(untraced)(function, *arguments)
    token = _in_operator.set(True)
    try:
        return function(*arguments)
    finally:
        _in_operator.reset(token)


def unwrapped(index: torch.Tensor) -> torch.Tensor:
    """Return indices or a mask without the wrapper that `torch.func` puts around every tensor."""
    while private.is_grad_wrapper(index):
        index = private.unwrap(index)
    if private.is_vmap_wrapper(index):
        raise InputError("vmap can map over values, but not over indices or masks; use a batch dim in the tensor")
    return index


def innermost(values: torch.Tensor) -> torch.Tensor:
    """Return the real tensor inside any wrappers of `torch.func`, with the dims of every `vmap`."""
    while private.is_transform_wrapper(values):
        values = private.unwrap(values)
    return values


def starts_with(shape: Sequence[int], rows: tuple[int, ...]) -> bool:
    """Tell whether a shape starts with some sizes. Those that a tracer cannot know are checked when the graph runs."""
    if not tracing() or torch.jit.is_tracing() or len(shape) < len(rows):
        return tuple(shape[: len(rows)]) == rows
    for size, wanted in zip(shape, rows, strict=False):
        if private.is_surely(size != wanted):
            return False
        private.assume(size == wanted)
    return True


def has_derivative(values: torch.Tensor) -> bool:
    """Tell whether either mode of differentiation follows a tensor."""
    if values.requires_grad and torch.is_grad_enabled():
        return True
    return private.forward_mode_active() and forward_ad.unpack_dual(values).tangent is not None


def is_watched(values: torch.Tensor) -> bool:
    """Tell whether autograd, a transform or a tracer must see what is done with a tensor."""
    return tracing() or under_transform() or has_derivative(values)


def outside_modes[T](build: Callable[..., T], *arguments: Any) -> T:
    """Call `build` so that the tensors it makes stay usable outside the current mode or transform."""
    if not (tracing() or torch.is_inference_mode_enabled() or private.transforms_active()):
        return build(*arguments)
    if torch.compiler.is_dynamo_compiling():
        return untraced(outside_modes, build, *arguments)
    with torch.inference_mode(False), private.modes_disabled():
        return untraced(build, *arguments)
