"""Every private name of torch that the library uses. `tests/test_private.py` checks what each is assumed to do."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

#: The shared library that links to torch's OpenMP runtime.
EXTENSION_FILE = torch._C.__file__

pytree = _pytree
#: torch's functions written in C++, even if another library has replaced them in `torch`.
builtins = torch._C._VariableFunctions
#: Raises when a graph runs, unless a tensor of one element is true. It does not wait for the device.
assert_async = torch._assert_async
#: Tells a tracer that a condition on sizes holds.
assume = torch._check
#: As a subclass's `__torch_function__`, this leaves every call to torch.
no_torch_function = torch._C._disabled_torch_function_impl
has_storage = torch._C._has_storage
#: Whether a function of `torch.func` is running.
transforms_active = torch._C._are_functorch_transforms_active
is_transform_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
is_grad_wrapper = torch._C._functorch.is_gradtrackingtensor
is_vmap_wrapper = torch._C._functorch.is_batchedtensor
unwrap = torch._C._functorch.get_unwrapped


def operators_are_recorded() -> bool:
    """Tell whether a tracer or a dispatch mode sees torch's operators."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def forward_mode_active() -> bool:
    """Tell whether a `forward_ad.dual_level` is open."""
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def modes_disabled() -> Iterator[None]:
    """Run a block outside `torch.func` and any dispatch mode."""
    with temporarily_clear_interpreter_stack(), _disable_current_modes():
        yield


def forward_mode_enabled() -> contextlib.AbstractContextManager[None]:
    """Let a block take forward derivatives, even inside an autograd function."""
    return forward_ad._set_fwd_grad_enabled(True)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a function's `apply` without the Python around it, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def autograd_setting() -> tuple[object, ...]:
    """Return what changes inside an autograd function, and inside `torch.utils.checkpoint`."""
    return torch._C._is_fwd_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_opaque_to_functions(tensor: Tensor) -> bool:
    """Tell whether an autograd function cannot unwrap a tensor: one of `is_grads_batched` or of `functionalize`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._is_functional_tensor(tensor)


def hollow_tensor(kind: type[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an instance of a subclass without memory, whose `__torch_dispatch__` gets every operator."""
    return Tensor._make_wrapper_subclass(kind, (0,), dtype=dtype, device=device)


def exchange_contents(first: Tensor, second: Tensor) -> None:
    """Make each of two Python objects stand for the other's tensor, with its autograd history."""
    torch._C._swap_tensor_impl(first, second)


def new_size() -> int:
    """Return an unknown size from an operator's fake kernel. `new_dynamic_size` would break the graph by default."""
    return torch._library.fake_impl.allocate_size(torch.library.get_ctx()._shape_env)


def is_surely(condition: bool) -> bool:
    """Tell whether a condition on sizes holds. One on a tracer's sizes must hold for all that they may be."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def write_count(tensor: Tensor) -> int:
    """Return how often a tensor was written in place. One made under `inference_mode` keeps no count."""
    return tensor._version


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Tell whether a tensor is the zeros without memory that autograd may pass as a gradient."""
    return tensor._is_zerotensor()


def untracked_view(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape a fresh tensor. Unlike a view, the result may be written after an autograd function returns it."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def has_hooks(module: torch.nn.Module) -> bool:
    """Tell whether calling a module runs any hook, of its own or a global one."""
    shared = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def break_graph(message: str) -> None:
    """End the graph that Dynamo is tracing."""
    torch._dynamo.graph_break(message)


def constant_when_traced[F: Callable[..., object]](function: F) -> F:
    """Do what `torch.compiler.assume_constant_result` does, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def lazy_clone(tensor: Tensor) -> Tensor:
    """Return a copy that shares the memory until either of the two is written to, or asked for its address."""
    return torch._lazy_clone(tensor)


def shares_lazily(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors still share their memory after `lazy_clone`. Any write ends that, even NumPy's."""
    is_shared, address = torch._C._is_cow_tensor, torch._C._data_address  # type: ignore[attr-defined]
    return is_shared(first) and address(first) == address(second)


def in_search_of_outputs() -> bool:
    """Tell whether `DistributedDataParallel` is looking for the tensors in a module's output."""
    return bool(_running(torch.nn.parallel.distributed._find_tensors))


def weight_of_l1_loss() -> Any:
    """Return the `weight` of the `F.l1_loss` that is running, which torch does not hand to `__torch_function__`."""
    weights = [frame.f_locals["weight"] for frame in _running(torch.nn.functional.l1_loss)]
    return weights[-1] if weights else None


def _running(function: Any) -> list[FrameType]:
    """Return the frames of this thread's calls of a function, the outermost last."""
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code is function.__code__]


#: What `nn.TransformerEncoder` asks of a batch and its padding mask before it takes its path for nested tensors.
can_be_nested = torch._nested_tensor_from_mask_left_aligned
