"""Builds the interpreter in the C files, and calls it. The structures mirror those of `machine.h`."""

import ctypes
import enum
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from triton.runtime.cache import get_cache_manager

LANES = 32
#: The first registers. The kernel's parameters come next.
SPECIAL_REGISTERS = ["%tid.x", "%laneid", "carry", *[f"%{name}.{dim}" for name in ("ctaid", "nctaid") for dim in "xyz"]]
_FLAGS = ["-O2", "-shared", "-fPIC", "-ffp-contract=off", "-frounding-math", "-fno-math-errno", "-fwrapv"]


class KernelFault(RuntimeError):
    """A kernel did what is an error, or undefined, on a GPU."""


class Flow(enum.IntEnum):
    PLAIN = 0
    WHOLE_WARP = 1
    BARRIER = 2
    BRANCH = 3
    EXIT = 4


class Type(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_char), ("bits", ctypes.c_uint8))


class Instruction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("result", Type),
        ("source", Type),
        *[(name, ctypes.c_int) for name in ("flow", "target", "guard", "is_guard_negated")],
        *[(name, ctypes.c_int) for name in ("rounding", "flushes", "saturates", "count")],
        ("operands", ctypes.c_int * 6),
    )


class _Pairs(ctypes.Structure):
    _fields_ = (("words", ctypes.POINTER(ctypes.c_uint64)), ("count", ctypes.c_int))

    @staticmethod
    def of(pairs):
        words = [word for pair in pairs for word in pair]
        return _Pairs((ctypes.c_uint64 * len(words))(*words), len(words) // 2)


class _Launch(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.POINTER(Instruction)),
        *[(name, _Pairs) for name in ("constants", "parameters", "regions")],
        ("grid", ctypes.c_int * 3),
        *[(name, ctypes.c_int) for name in ("warps", "registers", "shared_bytes", "local_bytes")],
        ("fault", ctypes.c_char_p),
        *[(name, ctypes.c_int) for name in ("position", "program", "thread")],
    )


class Code(NamedTuple):
    """A decoded kernel."""

    instructions: list[Instruction]
    #: The statement that each instruction came from.
    sources: list
    registers: int
    #: The value of each register that stands for a literal.
    constants: dict[int, int]
    #: Buffers that it may read besides its arguments.
    tables: list
    local_bytes: int


class Program:
    """A kernel that is ready to run."""

    def __init__(self, code, warps, shared_bytes):
        self._code = code
        self._tables = [(ctypes.addressof(table), ctypes.addressof(table) + len(table)) for table in code.tables]
        self._fields = {
            "code": (Instruction * len(code.instructions))(*code.instructions),
            "constants": _Pairs.of(code.constants.items()),
            "warps": warps,
            "registers": code.registers,
            "shared_bytes": shared_bytes,
            "local_bytes": code.local_bytes,
        }

    def run(self, grid, words, regions):
        """Run every program of a grid. `words` are the arguments, and `regions` the ranges of valid addresses."""
        parameters = _Pairs.of(enumerate(words, len(SPECIAL_REGISTERS)))
        launch = _Launch(grid=grid, parameters=parameters, regions=_Pairs.of(regions + self._tables), **self._fields)
        _library().run(ctypes.byref(launch))
        if launch.fault is not None:
            place = f"thread {launch.thread} of program {launch.program}"
            raise KernelFault(f"{launch.fault.decode()} in {place}: {self._code.sources[launch.position]}")


@functools.cache
def handler(name):
    """Return the address of the C function that runs an instruction, or None."""
    return ctypes.cast(getattr(_library(), name, None), ctypes.c_void_p).value


@functools.cache
def _library():
    files = sorted(Path(__file__).parent.glob("*.[ch]"))
    key = hashlib.sha256(b"".join([*map(Path.read_bytes, files), *map(str.encode, _FLAGS)]))
    cache, name = get_cache_manager(key.hexdigest()), "emulator.so"
    if not cache.has_file(name):
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, name)
            sources = [file for file in files if file.suffix == ".c"]
            subprocess.run([os.environ.get("CC", "cc"), *_FLAGS, *sources, "-o", built, "-lm"], check=True)
            cache.put(built.read_bytes(), name)
    return ctypes.CDLL(cache.get_file(name))
