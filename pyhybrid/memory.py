"""Refusal of results that cannot fit, before anything is allocated."""

import contextlib
import os
import sys
from pathlib import Path

import torch

# Below this, looking up the limit would cost more than it could save.
_ALWAYS_FITS = 1 << 27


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
