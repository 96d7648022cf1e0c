"""A stand-in for a GPU, `standin:0`, which runs torch's CPU kernels on host memory.

Like CUDA, it refuses mixed devices and `.numpy()`, and autograd runs its backward passes on a thread of their own. It
reports launches and waits to `counts`. It shows nothing of speed, streams or races, and it lacks `torch.sparse`,
autocast and `torch.compile`. A process cannot get rid of it again, so it runs only `tests/devices`.
"""

import contextlib
import functools
import os
import weakref

import torch
from torch.utils import backend_registration

from pyhybrid._kernels.choice import BACKENDS
from tests.devices import counts, cuda_rules
from tests.devices.standin_memory import NAME, as_on_cpu, is_on_device, on_device, on_host, point_at

_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_ALLOCATIONS = {"empty", "empty_strided", "resize_", "set_"}
# A registration lasts as long as its library.
_libraries = []


@functools.cache
def install():
    """Register the device, make pyhybrid treat it as it does CUDA, and return it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    _register_operators()
    _register_pinning()
    _allow_copies_of_storages()
    _launch_triton_on_host()
    BACKENDS["triton"] = BACKENDS["triton"]._replace(devices=(*BACKENDS["triton"].devices, NAME))
    return torch.device(NAME, 0)


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.standin`. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        counts.wait("synchronise")

    def device(self, device):
        return contextlib.nullcontext()


def _library(namespace):
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


def _register_operators():
    kernels = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU"):
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            touches_no_values = packet in _VIEWS or name == "set_.source_Storage_storage_offset"
            kernels[name] = functools.partial(as_on_cpu if touches_no_values else _run, operator)
    kernels["_copy_from"] = _copy
    kernels["_efficientzerotensor"] = lambda size, dtype=None, **_: on_device(torch.zeros(size, dtype=dtype))
    # torch leaves these to a new device, and picks among several kernels on the CPU.
    kernels["convolution"] = functools.partial(_run, torch.ops.aten.convolution.default)
    kernels["convolution_backward"] = functools.partial(_run, torch.ops.aten.convolution_backward.default)

    aten = _library("aten")
    for name, kernel in kernels.items():
        aten.impl(name, kernel, "PrivateUse1")
    for flag in ("Conjugate", "Negative"):  # Resolving a flag copies, which would resolve the flag.
        aten.impl("_copy_from", torch.library.fallthrough_kernel, flag)
    _library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def _run(operator, /, *args, **kwargs):
    """Run an operator's CPU kernel on the memory of its arguments."""
    name = operator.overloadpacket.__name__
    with torch._C.DisableTorchFunction():
        cuda_rules.check(name, args)
        if name not in _ALLOCATIONS:
            counts.launch(name)
        for _ in range(cuda_rules.waits(name, args, kwargs)):
            counts.wait(name)
        if _has_number_for_tensor(operator, args):
            operator = operator.overloadpacket
        call = _HostCall(name)
        return call.lifted(operator(*map(call.lowered, args), **{key: call.lowered(x) for key, x in kwargs.items()}))


def _has_number_for_tensor(operator, args):
    """Tell whether torch has unwrapped a number, as in `x + 1`, which the same overload would not take back."""
    return any(
        isinstance(value, int | float | complex) and isinstance(parameter.type, torch.TensorType)
        for value, parameter in zip(args, operator._schema.arguments, strict=False)
    )


class _HostCall:
    """Takes one call's arguments to the host, and its results back."""

    def __init__(self, name):
        self.name = name
        self.pairs = []

    def lowered(self, value, is_listed=False):
        if isinstance(value, list | tuple):
            return [self.lowered(item, is_listed=True) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if is_on_device(value):
            self.pairs.append((value, on_host(value)))
            return self.pairs[-1][1]
        if isinstance(value, torch.Tensor) and value.ndim and not (is_listed and self.name in cuda_rules.INDEXING):
            self.refuse(value)
        return value

    def lifted(self, result):
        if isinstance(result, list | tuple):
            return type(result)(map(self.lifted, result))
        if not isinstance(result, torch.Tensor):
            return result
        for tensor, host in self.pairs:
            if host is result:  # It was written in place, and perhaps resized.
                return tensor if _layout(tensor) == _layout(host) else point_at(tensor, host)
        if self.name.endswith("_"):  # A CPU tensor without dims may be read, but not written.
            self.refuse(result)
        return on_device(result)

    def refuse(self, tensor):
        devices = f"{self.name} got {NAME}:0 and {tensor.device}"
        raise RuntimeError(f"Expected all tensors to be on the same device, but {devices} ({counts.place()})")


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr()


def _copy(source, target, non_blocking=False):
    if source.numel():
        if not is_on_device(target):
            counts.wait("download")
        elif is_on_device(source):
            counts.launch("copy_")
        elif not non_blocking:
            counts.wait("upload")
    with torch._C.DisableTorchFunction():
        written, read = (on_host(tensor) if is_on_device(tensor) else tensor.detach() for tensor in (target, source))
        written.copy_(read)
    return target


def _register_pinning():
    """Pinning makes a copy, and remembers its storage."""
    pinned = weakref.WeakSet()

    def pin(tensor, device=None):
        copy = tensor.clone()
        pinned.add(copy.untyped_storage())
        return copy

    aten = _library("aten")
    aten.impl("_pin_memory", pin, "CPU")
    aten.impl("is_pinned", lambda tensor, device=None: tensor.untyped_storage() in pinned, "CPU")


def _allow_copies_of_storages():
    """`copy.deepcopy` clones storages, which would need an allocator in C++."""
    clone = torch.UntypedStorage.clone

    def clone_anywhere(storage):
        if storage.device.type != NAME:
            return clone(storage)
        return on_device(torch.empty(0, dtype=torch.uint8).set_(clone(storage.host))).untyped_storage()

    torch.UntypedStorage.clone = clone_anywhere


def _note_triton_launch(arguments):
    if any(isinstance(argument, torch.Tensor) and not is_on_device(argument) for argument in arguments):
        raise ValueError(f"Pointer argument cannot be accessed from Triton (cpu tensor?) ({counts.place()})")
    counts.launch("triton")


def _launch_triton_on_host():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(function, *arguments, **options):
        _note_triton_launch(arguments)
        return interpret(function, *[on_host(x) if is_on_device(x) else x for x in arguments], **options)

    InterpretedFunction.run = run
