"""The one place that picks a back end."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import NamedTuple

import torch

from pyhybrid._kernels import threads
from pyhybrid.checks import InputError


class Backend(NamedTuple):
    """Where a back end's kernels are, and what they need."""

    rows: str
    keys: str
    package: str
    devices: tuple[str, ...] | None
    fused: bool
    install: str = ""


#: In order of preference.
BACKENDS = {
    "triton": Backend("triton", "torch.index", "triton", ("cuda",), True, "pip install triton"),
    "numba": Backend("numba", "numba", "numba", ("cpu",), True, "pip install numba"),
    "torch_scatter": Backend(
        "torch.scatter",
        "torch.index",
        "torch_scatter",
        ("cpu", "cuda"),
        False,
        "pip install --no-build-isolation torch_scatter torch_sparse",
    ),
    "torch": Backend("torch.rows", "torch.index", "torch", None, False),
}


class Kernels(NamedTuple):
    """A loaded back end."""

    name: str
    rows: ModuleType
    keys: ModuleType
    fused: bool
    #: Whether it can reduce terms that are not grouped, or not even listed, and keeps large patterns compactly.
    streams: bool


requested: ContextVar[str | None] = ContextVar("pyhybrid_kernels", default=None)

_VARIABLE = "PYHYBRID_KERNELS"
# `os.environ.get` takes a microsecond to miss, which is a tenth of a small call, so the dict behind it is asked
# first. A mock of `os.environ` has none.
_RAW_VARIABLE = _VARIABLE if os.name == "nt" else os.fsencode(_VARIABLE)


@contextlib.contextmanager
def use_kernels(name: str) -> Iterator[None]:
    """Run the calls in a block, and their backward passes, on one back end.

    `name` is `"numba"`, `"triton"`, `"torch_scatter"`, `"torch"`, or `"auto"` for the best one that serves each
    device. The choice holds for the current thread, and overrides the variable `PYHYBRID_KERNELS`.

    >>> with use_kernels("torch"):
    ...     active_kernels("cpu")
    'torch'
    """
    token = requested.set(_checked(name, "the name given to use_kernels"))
    try:
        yield
    finally:
        requested.reset(token)


def active_kernels(device: torch.device | str = "cpu") -> str:
    """Return the name of the back end that a call on `device` would use now.

    >>> with use_kernels("auto"):
    ...     active_kernels("cpu")
    'numba'
    """
    return kernels_for(torch.device(device)).name


def kernels_for(device: torch.device) -> Kernels:
    """Return the requested back end if it serves `device`, and otherwise the best that does."""
    return _load(requested.get() or _from_environment() or "auto", device)


def _from_environment() -> str | None:
    raw = getattr(os.environ, "_data", None)
    if type(raw) is dict and _RAW_VARIABLE not in raw:
        return None
    name = os.environ.get(_VARIABLE)
    return name if isinstance(name, str) else None


def _checked(name: str, source: str) -> str:
    canonical = name.strip().lower() if isinstance(name, str) else None
    if canonical == "auto":
        return canonical
    if canonical not in BACKENDS:
        raise InputError(f"{source} is {name!r}; use one of auto, {', '.join(BACKENDS)}")
    backend = BACKENDS[canonical]
    try:
        _import(backend.package)
    except (ImportError, OSError) as error:
        raise ImportError(
            f"the {canonical!r} kernels need {backend.package}, which failed to import ({error}); "
            f"install it with: {backend.install}"
        ) from error
    return canonical


@functools.cache
def _load(request: str, device: torch.device) -> Kernels:
    request = _checked(request, _VARIABLE)
    if request == "triton" and _import("triton").knobs.runtime.interpret:
        return _loaded(request)  # Triton's interpreter takes CPU tensors.
    return _best(sorted(BACKENDS, key=lambda name: name != request), device)


@functools.cache
def after(name: str, device: torch.device) -> Kernels:
    """Return the next best back end for `device` after `name`, for what that one cannot do."""
    names = list(BACKENDS)
    return _best(names[names.index(name) + 1 :], device)


def plain_torch() -> Kernels:
    """Return the back end that is made of torch's operators alone."""
    return _loaded("torch")


def _best(names: list[str], device: torch.device) -> Kernels:
    return _loaded(next(name for name in names if _serves(name, device.type)))


@functools.cache
def _serves(name: str, device_type: str) -> bool:
    """Tell whether a back end can run on a kind of device. One that is installed for it and cannot says so, once."""
    backend = BACKENDS[name]
    if backend.devices is not None and device_type not in backend.devices:
        return False
    try:
        _import(backend.package)
    except ImportError, OSError:
        return False
    rows = _loaded(name).rows
    reason = rows.obstacle(device_type) if hasattr(rows, "obstacle") else None
    if reason is not None:
        message = f"pyhybrid cannot use its {name!r} kernels on {device_type}, and takes slower ones: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reason is None


def _loaded(name: str) -> Kernels:
    rows, index = (_import(f"pyhybrid._kernels.{module}") for module in BACKENDS[name][:2])
    return Kernels(name, rows, index, BACKENDS[name].fused, hasattr(rows, "reduce_stream"))


def _import(module: str) -> ModuleType:
    with threads.COMPILING:
        return importlib.import_module(module)
