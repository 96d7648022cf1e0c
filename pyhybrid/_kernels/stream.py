"""Terms that a kernel takes in the order in which they come, adding each to its result in memory.

That needs no sorting, and for a product of two sparse operands no list of terms. It pays where a row has few values.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._kernels.task import Shape, Task

#: The most values in a row. Wider rows are reduced faster in registers, even after a sort.
WIDEST = 4


class Adjacency(NamedTuple):
    """A sparse structure as a matrix in CSR, all int32."""

    pointers: Tensor
    #: The column at each position.
    keys: Tensor
    #: The entry at each position, unless they are in order.
    entries: Tensor | None = None


class Paths(NamedTuple):
    """The terms of a sparse product: an entry `(i, k)` of the first operand, `(k, j)` of the second, and `(i, j)`.

    The keys of the second operand rise within each row.
    """

    target: Adjacency
    first: Adjacency
    second: Adjacency
    #: A bound above every `j`.
    columns: int
    #: Whether the target may lack the end of a path.
    is_restricted: bool
    #: For each `i` and last for all, the most terms that the rows before it can have.
    work: Tensor
    #: The first operand's role, 1 or 2. The second has the other.
    first_role: int = 1


@dataclass(eq=False)
class Stream:
    """A plan's terms, for writing the rows of `role`. Every index is known to be in range."""

    role: int
    #: The shape of each role's rows, and last that of `SHARED`.
    shapes: tuple[Shape, ...]
    device: torch.device
    #: The number of terms, or for paths the most there can be.
    terms: int
    #: The paths, or for each role the row that each term names, as in a `Walk`.
    source: Paths | tuple[Tensor | None, ...]

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of rows in each role."""
        return tuple(math.prod(shape) for shape in self.shapes)


def can_stream(task: Task) -> bool:
    """Tell whether a task's rows are narrow enough."""
    is_narrow = task.heads == 1 and all(0 < size <= WIDEST for size in task.channels)
    return is_narrow and bool(task.roots) and not task.dtype.is_complex
