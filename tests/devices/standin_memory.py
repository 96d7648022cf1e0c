"""The stand-in's tensors are plain `torch.Tensor`s whose storage points into that of a CPU tensor."""

import contextlib

import torch

from tests.devices import counts

NAME = "standin"
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_refused_dtypes = set()


@contextlib.contextmanager
def without_float64():
    """Refuse to hold float64 and complex128, as Apple's MPS does."""
    _refused_dtypes.update((torch.float64, torch.complex128))
    try:
        yield
    finally:
        _refused_dtypes.clear()


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def on_device(host):
    """Return a device tensor with the memory of a CPU tensor."""
    return _with_flags(point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host), host)


def on_host(tensor):
    """Return a CPU tensor with the memory of a device tensor."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_flags(host, tensor)


def point_at(tensor, host):
    """Give a device tensor the memory, shape and strides of a CPU tensor."""
    if host.dtype in _refused_dtypes:
        raise TypeError(f"this device has no {host.dtype} ({counts.place()})")
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.host = memory  # keeps it alive
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    with torch._C._AutoDispatchBelowADInplaceOrView():
        as_on_cpu(set_storage, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def as_on_cpu(operator, *args, **kwargs):
    """Run the CPU's kernel on the device tensors themselves. That suits operators that touch no values."""
    return operator.redispatch(_CPU_KERNEL, *args, **kwargs)


def _with_flags(tensor, like):
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor
