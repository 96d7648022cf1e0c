"""Reads what Triton compiled, with the `cuobjdump` that it ships."""

import contextlib
import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?(\S+)\s*([^;]*);")


class Binary(NamedTuple):
    """Facts about one kernel."""

    #: The name of its folder in Triton's cache comes from this.
    key: str
    target: str
    warps: int
    registers: int
    #: The bytes of a thread's stack, where spilled registers go.
    stack: int
    #: How many instructions wait for a whole program, and how many are atomic.
    barriers: int
    atomics: int
    #: The machine's opcodes in the loop over terms.
    loop: list[str]
    #: The bytes of each load in that loop, for one thread.
    loads: list[int]
    #: The most bytes that a thread has asked for there, before it needs any of them.
    in_flight: int


class _Instruction(NamedTuple):
    address: int
    guard: str
    opcode: str
    operands: str


@contextlib.contextmanager
def recorded():
    """Collect a `Binary` for each kernel that is first launched in a block."""
    binaries, hooks = [], triton.knobs.runtime.kernel_load_end_hook

    def record(module, function, name, files, key):
        binaries.append(_binary(files[f"{name}.cubin"], json.loads(Path(files[f"{name}.json"]).read_text())))

    hooks.add(record)
    try:
        yield binaries
    finally:
        hooks.remove(record)


def _binary(path, metadata):
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", path]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    code = [_Instruction(int(address, 16), *rest) for address, *rest in _INSTRUCTION.findall(text)]
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", text).groups()
    loop = _loop(code)
    return Binary(
        key=metadata["hash"],
        target=re.search(r"code for (sm_\d+)", text)[1],
        warps=metadata["num_warps"],
        registers=int(registers),
        stack=int(stack),
        barriers=sum(one.opcode.startswith("BAR") for one in code),
        atomics=sum(bool(re.match(r"ATOM|REDG?\.", one.opcode)) for one in code),
        loop=[one.opcode for one in loop],
        loads=[_bytes(one.opcode) for one in loop if one.opcode.startswith("LDG")],
        in_flight=_in_flight(loop),
    )


def _loop(code):
    """Return the longest run of instructions that ends in a conditional branch back to its start."""
    jumps = [(int(one.operands.split()[-1], 16), one.address) for one in code if one.guard and one.opcode == "BRA"]
    start, end = max(jumps, key=lambda jump: jump[1] - jump[0], default=(1, 0))
    return [one for one in code if start <= one.address <= end]


def _bytes(opcode):
    bits = re.search(r"\.[US]?(8|16|64|128)\b", opcode)
    return int(bits[1]) // 8 if bits else 4


def _in_flight(loop):
    pending, most = [], 0
    for instruction in loop:
        named = [int(number) for number in re.findall(r"\bR(\d+)", instruction.operands)]
        pending = [(targets, size) for targets, size in pending if targets.isdisjoint(named)]
        if instruction.opcode.startswith("LDG"):
            size = _bytes(instruction.opcode)
            pending.append((set(range(named[0], named[0] + max(size // 4, 1))), size))
            most = max(most, sum(size for _, size in pending))
    return most
