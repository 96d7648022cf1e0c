"""A driver for Triton that compiles for a real GPU, and launches on the emulator."""

import functools
import operator
import struct
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tests.emulator.decoder import decoded
from tests.emulator.machine import LANES, Program

#: The bytes that one program may have, by compute capability.
_SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
_MOST_THREADS = 1024
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_FLOAT_FORMATS = {"fp16": "e", "fp32": "f", "fp64": "d"}


def install(on_launch=None, capability=90):
    """Send all of Triton's launches to the emulator. `on_launch` gets the list of each one's arguments beforehand.

    A tensor is anything with `data_ptr()`, which must be an address on the host, and `nbytes`.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("the emulator runs compiled kernels, so TRITON_INTERPRET must not be set")
    triton.runtime.driver.set_active(_Driver(on_launch, capability))


class _Driver:
    def __init__(self, on_launch, capability):
        self._capability = capability
        self.utils = self
        self.launcher_cls = functools.partial(_Launcher, on_launch)

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, LANES)

    def get_current_device(self):
        # Triton keeps a function's binaries and its target by device.
        return self._capability

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": _SHARED_MEMORY[device], "warpSize": LANES}

    def load_binary(self, name, binary, shared, device):
        """Return handles of the module and the function, the registers, the spills, and the most threads."""
        return name, name, 0, 0, _MOST_THREADS


class _Launcher:
    def __init__(self, on_launch, source, metadata):
        self._on_launch = on_launch
        self._signature = source.signature
        self._constants = source.constants
        self._metadata = metadata

    @functools.cached_property
    def _program(self):
        metadata = self._metadata
        path = get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")
        return Program(decoded(Path(path).read_text()), metadata.num_warps, metadata.shared)

    def __call__(self, x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *arguments):
        if self._on_launch is not None:
            self._on_launch(list(arguments))
        grid = (x, y, z)
        if not all(0 <= size <= largest for size, largest in zip(grid, _LARGEST_GRID, strict=True)):
            raise OverflowError(f"no GPU launches a grid of {grid}")
        words, regions = [], []
        for number, ((name, kind), argument) in enumerate(zip(self._signature.items(), arguments, strict=True)):
            if kind == "constexpr":
                if argument != self._constants[number,]:
                    raise ValueError(f"{name} is {argument}, in a kernel compiled for {self._constants[number,]}")
            elif kind.startswith("*"):
                start = argument.data_ptr()
                words.append(start)
                regions.append((start, start + argument.nbytes))
            else:
                words.append(_word(name, kind, argument))
        self._program.run(grid, words, regions)


def _word(name, kind, number):
    """Return the bits of a number that is passed as a type such as `i32`."""
    if kind in _FLOAT_FORMATS:
        return int.from_bytes(struct.pack(f"<{_FLOAT_FORMATS[kind]}", number), "little")
    values = 1 << int(kind[1:])
    lowest = -values // 2 if kind.startswith("i") and kind != "i1" else 0
    if not lowest <= operator.index(number) < lowest + values:
        raise OverflowError(f"{name} is {number}, which does not fit {kind}")
    return operator.index(number) % values
