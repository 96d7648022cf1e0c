"""Compiles a loop into a C function that any number of threads can enter.

The function takes one block of int64: the next part to claim, the number of parts done, the
number of parts, and then the loop's arguments. Each thread claims parts until none is left.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from pyhybrid._kernels import threads
from pyhybrid._kernels.numba.buffers import INT64, Buffer

_HEADER = 3
_SIGNATURE = types.void(types.CPointer(types.int64))
# Nothing is allocated in a kernel, so it needs no runtime.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
# Bound anew for each kernel, as globals: Numba cannot cache a closure over compiled functions.
_loop: Any = None
_unpack: Any = None


def numba_type(dtype: torch.dtype) -> types.Type:
    """Return the Numba type in which a kernel sees elements of `dtype`."""
    bits = {torch.bool: types.uint8, torch.bfloat16: types.uint16}
    return bits.get(dtype) or getattr(types, str(dtype).removeprefix("torch."))


def compile_loop(loop: Callable[..., None], kinds: tuple[Any, ...]) -> CFunc:
    """Return the cfunc for `loop`.

    Each of `kinds` describes an argument: a dtype for a tensor, `int`, or None.
    """
    # One name for each variant gives each its own cache file and symbols. Variants that shared a name
    # would overwrite each other's entries when several processes compile at once.
    tag = hashlib.sha256(repr((_fingerprint(), kinds)).encode()).hexdigest()[:16]
    name = f"{loop.__name__}_{tag}"
    with threads.COMPILING, _jit_enabled():
        inner = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(_renamed(loop, f"{name}_loop"))
        entry = _renamed(_entry, name, _loop=inner, _unpack=_unpacker(kinds))
        try:
            return _compile_with_cache(entry)
        except RuntimeError, OSError, ValueError:  # Numba finds no folder for this module, or cannot write there
            return numba.cfunc(_SIGNATURE, **_OPTIONS)(entry)


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """Compile in spite of `NUMBA_DISABLE_JIT`, which people set to debug their own code. Ours cannot run as Python."""
    numba.config.reload_config()  # or the compiler would, and undo the change
    disabled = numba.config.DISABLE_JIT
    numba.config.DISABLE_JIT = 0
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


def _compile_with_cache(entry: FunctionType) -> CFunc:
    """Load a function from Numba's cache, or compile it and store it there.

    Numba runs whatever its files hold. So a checksum lies beside them, and files that don't match it are deleted.
    """
    folder = Path(FunctionCache(entry).cache_path)
    checksum = folder / f"{entry.__name__}.sha256"

    def files() -> list[Path]:
        return sorted(folder.glob(f"*.{entry.__name__}-*.nb[ic]"))

    def digest() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in files())).digest()

    if not checksum.exists() or checksum.read_bytes() != digest():
        for path in files():
            path.unlink(missing_ok=True)
    compiled = numba.cfunc(_SIGNATURE, cache=True, **_OPTIONS)(entry)
    if not compiled.cache_hits:
        with contextlib.suppress(OSError):
            checksum.write_bytes(digest())
    return compiled


def _entry(block: Any) -> None:
    arguments = _unpack(block)
    part = _increment(block, 0)
    while part < block[2]:
        _loop(part, block[2], *arguments)
        _increment(block, 1)
        part = _increment(block, 0)


@functools.cache
def _fingerprint() -> tuple[object, ...]:
    """Describe what a kernel depends on. Numba itself watches only the file of the outermost function."""
    kernels = importlib.resources.files("pyhybrid._kernels")  # which may lie in a zip file
    modules = [*(kernels / "numba").iterdir(), kernels / "walk.py"]
    sources = b"".join(module.read_bytes() for module in sorted(modules, key=str) if module.is_file())
    processor = numba.config.CPU_NAME or binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return hashlib.sha256(sources).digest(), processor, numba.config.BOUNDSCHECK, sys.version, numba.__version__


def _renamed(function: Any, name: str, **bound: Any) -> Any:
    copy = FunctionType(function.__code__, function.__globals__ | bound, name, None, function.__closure__)
    copy.__qualname__ = name
    return copy


@intrinsic
def _increment(_: Any, block: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), INT64(1), "monotonic")

    return types.int64(block, types.int64), emit


def _unpacker(kinds: tuple[Any, ...]) -> Any:
    result = types.Tuple(
        [types.none if kind is None else types.int64 if kind is int else Buffer(numba_type(kind)) for kind in kinds]
    )

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = (builder.load(builder.gep(values[0], [INT64(n)])) for n in range(_HEADER, _HEADER + 2 * len(kinds)))
        arguments = []
        for kind in result:
            if kind == types.none:
                arguments.append(context.get_dummy_value())
            elif kind == types.int64:
                arguments.append(next(words))
            else:
                data = builder.inttoptr(next(words), context.get_data_type(kind.dtype).as_pointer())
                arguments.append(cgutils.make_anonymous_struct(builder, [data, next(words)]))
        return context.make_tuple(builder, result, arguments)

    return intrinsic(lambda _, block: (result(block), emit))
