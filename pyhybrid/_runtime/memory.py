"""Allocation of results, refusal of those that cannot fit, and the check of memory that a kernel is given."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from pathlib import Path

import torch

from pyhybrid._runtime import private
from pyhybrid._runtime.modes import tracing

TOO_DENSE = "keep it sparse: contract takes onto=, and for sparse tensors it and the reductions take return_sparse=True"

STRIDED = "is strided"

# Below this, looking up the limit would cost more than it could save.
_ALWAYS_FITS = 1 << 27

_HUGE_PAGES_FROM = 1 << 22 if hasattr(mmap, "MADV_HUGEPAGE") else float("inf")


def empty(shape: int | tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Allocate a tensor that is about to be written in full.

    The first write to a fresh page costs more than most kernels do. Asking Linux for huge pages, as
    NumPy does, makes it a fifth of that.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    real = tensor.is_cpu and type(tensor) is torch.Tensor and not torch.compiler.is_dynamo_compiling()
    if real and tensor.nbytes >= _HUGE_PAGES_FROM and private.has_storage(tensor) and not tracing():
        start = tensor.data_ptr() & -mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def flaw_for_kernels(tensor: torch.Tensor) -> str | None:
    """Say why a CPU kernel may not use `numel()` elements from `data_ptr()` on, or return None if it may."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {kind.__name__}, which need not have memory of its own"
    if not tensor.is_cpu:
        return f"is on {tensor.device}"
    if tensor.is_nested or not private.has_storage(tensor) or private.is_symbolic_zero(tensor):
        return "has no plain memory"
    if tensor.is_conj() or tensor.is_neg():
        return "is yet to be conjugated or negated"
    if exceeds_storage(tensor):
        return "has more elements than its storage, which was resized or freed"
    return None if tensor.is_contiguous() else STRIDED


def exceeds_storage(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor reaches past its memory, as it does after `untyped_storage().resize_(0)`."""
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return span > 0 and tensor.untyped_storage().nbytes() < (span + int(tensor.storage_offset())) * tensor.itemsize


def require(nbytes: int, device: torch.device, what: str, remedy: str) -> None:
    """Raise MemoryError if `nbytes` is more than `device` can hold."""
    if not isinstance(nbytes, int) or torch.compiler.is_dynamo_compiling() or nbytes < _ALWAYS_FITS:
        return
    limit = capacity(device)
    if nbytes > limit:
        raise MemoryError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, and {device} can give {limit / 1e9:,.1f} GB; {remedy}"
        )


def capacity(device: torch.device) -> int:
    """Return the most bytes that this process could get on `device`."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":
        return 1 << 40
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    for kind, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        cap = resource.getrlimit(kind)[0]
        if cap != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError):
                cap -= page * int(Path("/proc/self/statm").read_text().split()[field])
            limits.append(cap)
    return min(limits)
