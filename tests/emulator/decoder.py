"""Turns a kernel's statements into the machine's instructions, whose operands are all numbers of registers."""

import ctypes
import re

from tests.emulator import ptx
from tests.emulator.machine import SPECIAL_REGISTERS, Code, Flow, Instruction, Type, handler

_TYPE = re.compile(r"pred|(bf|[bsuf])(\d+)(x2)?")
_LITERAL = re.compile(r"0[fd]([0-9A-F]+)|(-?(?:0[xX][0-9a-fA-F]+|\d+))U?")
_ROUNDINGS = {"rn": 0, "rz": 1, "rm": 2, "rp": 3, "rni": 0, "rzi": 1, "rmi": 2, "rpi": 3}
#: These become fields of an instruction.
_FLAGS = {"ftz", "sat", *_ROUNDINGS}
#: These change nothing here. Any other modifier is a part of the handler's name, so an unknown one is an error.
_IGNORED = {"approx", "full", "sync", "aligned", "uni", "nc", "volatile", "m8n8", "x1", "x2", "x4", "v2", "v4"}
_OF_WHOLE_WARPS = {"shfl", "redux", "vote", "ldmatrix", "stmatrix"}
_LARGEST_ALIGNMENT = 16


def decoded(text):
    return _Decoder(ptx.parsed(text)).code()


def _type(name):
    if name == "pred":
        return Type(b"u", 1)
    kind, bits, _ = _TYPE.fullmatch(name).groups()
    return Type({"b": b"u", "bf": b"B"}.get(kind, kind.encode()), int(bits))


class _Decoder:
    def __init__(self, kernel):
        self._kernel = kernel
        self._registers = {name: number for number, name in enumerate([*SPECIAL_REGISTERS, *kernel.parameters])}
        self._constants = {}
        self._tables = {name: ctypes.create_string_buffer(table, len(table)) for name, table in kernel.tables.items()}
        self._addresses = {"global_smem": 0} | {name: ctypes.addressof(one) for name, one in self._tables.items()}
        self._local_bytes = 0
        for name, size in kernel.local_arrays.items():
            self._addresses[name] = self._local_bytes
            self._local_bytes += size + -size % _LARGEST_ALIGNMENT
        self._instructions = []
        self._sources = []
        self._statement = None

    def code(self):
        labels = {}
        for statement in [*self._kernel.statements, ptx.Statement("ret", ())]:
            self._statement = statement
            if statement.opcode == "label":
                labels[statement.operands[0]] = len(self._instructions)
            else:
                self._decode(statement.opcode, list(statement.operands))
        for instruction, source in zip(self._instructions, self._sources, strict=True):
            if instruction.flow == Flow.BRANCH:
                instruction.target = labels[source.operands[0]]
        tables = list(self._tables.values())
        return Code(self._instructions, self._sources, len(self._registers), self._constants, tables, self._local_bytes)

    def _register(self, name):
        """Return a name's register. A literal or an array's address gets one that holds it."""
        if name not in self._registers:
            number = self._registers[name] = len(self._registers)
            if literal := _LITERAL.fullmatch(name):
                self._constants[number] = int(literal[1], 16) if literal[1] else int(literal[2], 0) % 2**64
            elif name in self._addresses:
                self._constants[number] = self._addresses[name]
            elif not re.fullmatch(r"[%\w$]+(\+\d+)?", name):
                raise NotImplementedError(f"the emulator cannot read {name} in: {self._statement}")
        return self._registers[name]

    def _append(self, instruction):
        if guard := self._statement.guard:
            instruction.guard = self._register(guard.lstrip("!"))
            instruction.is_guard_negated = guard.startswith("!")
        self._instructions.append(instruction)
        self._sources.append(self._statement)

    def _decode(self, opcode, operands):
        name, *modifiers = opcode.split(".")
        if name == "bra":
            self._append(Instruction(flow=Flow.BRANCH))
        elif name in ("ret", "exit"):
            self._append(Instruction(flow=Flow.EXIT))
        elif opcode == "bar.warp.sync":
            self._append(Instruction(flow=Flow.WHOLE_WARP))
        elif opcode in ("bar.sync", "barrier.sync") and operands == ["0"]:
            self._append(Instruction(flow=Flow.BARRIER))
        elif name in ("ld", "st") and modifiers[0].startswith("param"):
            self._parameter(name, modifiers[-1], operands)
        elif name in ("ld", "st", "ldmatrix", "stmatrix"):
            values, address = operands if name.startswith("ld") else reversed(operands)
            self._emit(opcode, [*_base_and_offset(address), *ptx.items(values)])
        elif name == "mov":
            self._move(modifiers[-1], *map(ptx.items, operands))
        elif "16x2" in opcode:
            self._in_halves(opcode, operands)
        else:
            self._emit(opcode, operands)

    def _parameter(self, name, type_name, operands):
        """Keep each field of a parameter in a register."""
        values, address = operands if name == "ld" else reversed(operands)
        base, offset = _base_and_offset(address)
        for number, value in enumerate(ptx.items(values)):
            position = int(offset) + number * _type(type_name).bits // 8
            field = f"{base}+{position}" if position else base
            self._move(type_name, *(([value], [field]) if name == "ld" else ([field], [value])))

    def _move(self, type_name, targets, sources):
        parts = max(len(targets), len(sources))
        if parts == 1:
            self._emit(f"mov.{type_name.replace('f', 'b')}", targets + sources)
        elif len(targets) == 1:
            self._emit(f"pack.b{_type(type_name).bits // parts}", targets + sources)
        else:
            self._emit(f"unpack.b{_type(type_name).bits // parts}", sources + targets)

    def _in_halves(self, opcode, operands):
        """Run an instruction on pairs of 16-bit values as two."""
        target, *sources = operands
        if opcode.startswith("cvt"):
            halves = [[sources[1]], [sources[0]]]
        else:
            halves = [[f"{half}{number}" for number in range(len(sources))] for half in ("low", "high")]
            for source, low, high in zip(sources, *halves, strict=True):
                self._emit("unpack.b16", [source, low, high])
        results = target.split("|") if "|" in target else ["low", "high"]
        for result, half in zip(results, halves, strict=True):
            self._emit(opcode.replace("16x2", "16"), [result, *half])
        if "|" not in target:
            self._emit("pack.b16", [target, *results])

    def _emit(self, opcode, operands):
        name, *modifiers = opcode.replace("::cta", "").split(".")
        types = [_type(one) for one in modifiers if _TYPE.fullmatch(one)]
        words = [one for one in modifiers if not (_TYPE.fullmatch(one) or one in _FLAGS or one in _IGNORED)]
        if name == "cvt" and {"rni", "rzi", "rmi", "rpi"} & set(modifiers):
            words.append("whole")
        is_float = bool(types) and types[-1].kind in b"fB" and name not in ("ld", "st", "selp")
        function = handler("_".join(["float" if is_float else "integer", name, *words]))
        if function is None:
            raise NotImplementedError(f"the emulator cannot run: {self._statement}")
        instruction = Instruction(
            handler=function,
            flow=Flow.WHOLE_WARP if name in _OF_WHOLE_WARPS else Flow.PLAIN,
            result=types[0],
            source=types[-1],
            rounding=sum(_ROUNDINGS.get(one, 0) for one in modifiers),
            flushes="ftz" in modifiers,
            saturates="sat" in modifiers,
            count=len(operands),
        )
        instruction.operands[: len(operands)] = [self._register(operand) for operand in operands]
        self._append(instruction)


def _base_and_offset(address):
    base, _, offset = address.strip("[]").partition("+")
    return base.strip(), offset.strip() or "0"
