"""Collects the lines and parameters of a Triton function."""

import contextlib
import itertools
from collections.abc import Iterator

import torch

TYPES = {
    torch.bool: "tl.int1",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}
#: The dims of a tile. Triton gives neighbouring lanes the last dims, unless it sees that another is contiguous. In
#: this order, strided loads are laid out as contiguous ones are, and neighbouring lanes read from the same row.
ROWS, TERMS, HEADS, CHANNELS = range(4)


class Writer:
    """A function in the making. Its parameters are those that its code asks for, and then the `given` ones."""

    def __init__(self, index: torch.dtype) -> None:
        #: The type of sizes and of the numbers of rows. Offsets in tensors are 64-bit in any case.
        self.index = TYPES[index]
        #: What is the same in each launch on one walk, with each number's type.
        self.fixed: dict[str, str | None] = {}
        #: The results and the operands, likewise.
        self.given: dict[str, str | None] = {}
        self._lines: list[str] = []
        self._depth = 1
        self._names = (f"v{number}" for number in itertools.count())

    def number(self, name: str) -> str:
        """Ask for a size, and return its name."""
        self.fixed[name] = self.index
        return name

    def array(self, name: str) -> str:
        """Ask for a list or a mask, and return its name."""
        self.fixed[name] = None
        return name

    def line(self, text: str) -> None:
        """Write a statement."""
        self._lines.append("    " * self._depth + text)

    def named(self, expression: str) -> str:
        """Assign an expression to a new variable, and return its name."""
        name = next(self._names)
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def loop(self, stop: str, step: int = 1) -> Iterator[str]:
        """Repeat a block, which gets the counter's name.

        This is a `while`, because Triton's interpreter cannot take the `range` of a computed value on NumPy 2.4.
        """
        counter = self.named(f"(tl.program_id(0) * 0).to({self.index})")
        self.line(f"while {counter} < {stop}:")
        self._depth += 1
        yield counter
        self.line(f"{counter} += {step}")
        self._depth -= 1

    def text(self, name: str) -> str:
        """Return the function's source."""
        parameters = [f"{one}: {kind}" if kind else one for one, kind in (self.fixed | self.given).items()]
        return "\n".join([f"def {name}({', '.join(parameters)}):", *self._lines, ""])


def filled(value: float, dtype: torch.dtype, shape: tuple[int, ...] = (1, 1, 1, 1)) -> str:
    """Return the expression for a constant tile."""
    number = f"float('{value}')" if dtype.is_floating_point else int(value)
    return f"tl.full({shape}, {number}, {TYPES[dtype]})"


def counting(dim: int, count: int, allows_vectors: bool = True) -> str:
    """Return the expression for 0, 1, ... along one dim of a tile."""
    numbers = f"tl.arange(0, {count})"
    if count > 1 and not allows_vectors:
        numbers = f"tl.max_contiguous({numbers}, 1)"
    return f"{numbers}[{', '.join(':' if other == dim else 'None' for other in range(4))}]"


def all_of(*conditions: str | None) -> str:
    """Return the expression for the conjunction of those conditions that there are."""
    return " & ".join(f"({condition})" for condition in conditions if condition)
