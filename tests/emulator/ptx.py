"""Parses PTX into one list of statements, with all calls inlined."""

import re
from typing import NamedTuple

_IGNORED = re.compile(r"//.*|^\s*\.(?:loc|file|pragma)\s.*|^\s*\.section[\s\S]*", re.MULTILINE)
_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{")
_TABLE = re.compile(r"\.(?:global|const)\s+\.align\s+\d+\s+\.b8\s+([\w$]+)\[(\d+)\]\s*=\s*\{([^}]*)\}")
_LOCAL = re.compile(r"\.local\s+\.align\s+\d+\s+\.b8\s+(\w+)\[(\d+)\]")
_PARAMETER = re.compile(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)")
_LABEL = re.compile(r"[\s{}]*([\w$]+):(?!:)")
_STATEMENT = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")
_LOCAL_NAME = re.compile(r"%[a-zA-Z]+\d+\b|%SPL?\b|\$L\w+")


class Statement(NamedTuple):
    """An instruction, or with the opcode `label`, the place that its operand names."""

    opcode: str
    operands: tuple[str, ...]
    #: The predicate, if there is one, such as `!%p1`.
    guard: str | None = None

    def __str__(self):
        guard = f"@{self.guard} " if self.guard else ""
        return f"{guard}{self.opcode} {', '.join(self.operands)}"


class Kernel(NamedTuple):
    parameters: list[str]
    statements: list[Statement]
    #: The constant arrays in global memory.
    tables: dict[str, bytes]
    #: The size of each array in a thread's local memory.
    local_arrays: dict[str, int]


class _Function(NamedTuple):
    #: Its result's name comes first.
    parameters: list[str]
    body: str


def parsed(text):
    text = _IGNORED.sub("", text)
    functions = {}
    for match in _FUNCTION.finditer(text):
        kind, result, name, parameters = match.groups("")
        names = _PARAMETER.findall(result.strip()) + _PARAMETER.findall(parameters.strip())
        functions["entry" if kind == "entry" else name] = _Function(names, _up_to_closing_brace(text, match.end()))
    tables = {
        name: bytes(map(int, values.split(","))).ljust(int(size), b"\0") for name, size, values in _TABLE.findall(text)
    }
    local_arrays = {name: int(size) for name, size in _LOCAL.findall(text)}
    entry = functions["entry"]
    return Kernel(entry.parameters, list(_inlined(entry.body, functions, "")), tables, local_arrays)


def items(operand):
    """Return the parts of a vector such as `{%r1, %r2}`, of a list in parentheses, or of a single name."""
    return [item.strip() for item in operand.strip("{}() \t\n").split(",")]


def _up_to_closing_brace(text, start):
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace.group() == "{" else -1
        if depth == 0:
            return text[start : brace.start()]
    raise ValueError("a function of the PTX has no end")


def _statements(body):
    for text in body.split(";"):
        while label := _LABEL.match(text):
            yield Statement("label", (label.group(1),))
            text = text[label.end() :]
        # Braces around statements only limit the scope of declarations.
        text = text.lstrip("{} \t\n")
        if text and not text.startswith("."):
            guard, opcode, operands = _STATEMENT.match(text).groups()
            yield Statement(opcode, tuple(_OPERAND.findall(operands)), guard)


def _inlined(body, functions, path):
    for number, statement in enumerate(_statements(body)):
        if statement.opcode.startswith("call"):
            yield from _called(statement, functions, f"{path}_{number}")
        else:
            yield statement


def _called(call, functions, path):
    """Yield a copy of the function with registers and labels of its own, and the caller's names of its parameters."""
    (name,) = [operand for operand in call.operands if not operand.startswith("(")]
    if call.guard or name not in functions:
        raise NotImplementedError(f"the emulator cannot run: {call}")
    arguments = [item for operand in call.operands if operand != name for item in items(operand)]
    body = _LOCAL_NAME.sub(lambda match: match.group() + path, functions[name].body)
    for parameter, argument in zip(functions[name].parameters, arguments, strict=True):
        body = re.sub(rf"\b{parameter}\b", argument, body)
    end = f"$return{path}"
    for statement in _inlined(body, functions, path):
        yield Statement("bra", (end,), statement.guard) if statement.opcode == "ret" else statement
    yield Statement("label", (end,))
