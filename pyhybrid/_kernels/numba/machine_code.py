"""Turns LLVM code into a C function, by way of a cache of machine code on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from llvmlite import binding, ir

from pyhybrid._kernels import threads

_CHECKSUM_BYTES = 32
#: Each holds a function's memory.
_ENGINES: list[binding.ExecutionEngine] = []


@functools.cache
def processor() -> tuple[str, str]:
    """Return the name of the processor, and its features."""
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


@functools.cache
def has_feature(name: str) -> bool:
    """Tell whether the processor has a feature, by LLVM's name for it."""
    return f"+{name}" in processor()[1].split(",")


@functools.cache
def register_bytes() -> int:
    """Return the size of a vector register."""
    if has_feature("avx512f"):
        return 64
    return 32 if has_feature("avx") else 16


def function_of(module: ir.Module) -> Callable[[int], None]:
    """Return the function `kernel` of a module."""
    text = str(module)
    # The name stands for all that the machine code depends on.
    name = hashlib.sha256(repr((text, processor(), binding.llvm_version_info)).encode()).hexdigest()[:32]
    path = _folder() / f"{name}.kernel"
    with threads.COMPILING:
        machine = _target_machine()
        code = _read(path)
        if code is None:
            code = _compiled(text, machine)
            _write(path, code)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _ENGINES.append(engine)
        return threads.Function(engine.get_function_address("kernel"))


def _target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name, features = processor()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(name, features, opt=2, jit=True)


def _compiled(text: str, machine: binding.TargetMachine) -> bytes:
    module = binding.parse_assembly(text)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The code comes vectorised, and most rows are too short to gain from unrolling.
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _folder() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "pyhybrid")


def _read(path: Path) -> bytes | None:
    """Return cached machine code, unless it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    """Cache machine code, if the folder is writable. Other processes see all of the file or none."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
