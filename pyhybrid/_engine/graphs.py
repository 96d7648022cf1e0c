"""Stand-ins for plans while a program is traced.

A tracer cannot build a plan, and must not specialise on one. So the graph gets the tensors of the
structures and the name of what to derive from them, and the operators in `operators` look the plan
up, or build it, each time the graph runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine import encoding
from pyhybrid._engine.messages import Message
from pyhybrid._kernels.task import Operands, Shape, Task
from pyhybrid._planning.plan import Plan
from pyhybrid._planning.structures import AnyStructure, Full, Mask, Pattern

#: Before an equation, these stand for its plan's terms as a pattern, and for the plan of each row's first term.
TERMS = "*"
FIRST_TERMS = "^"


class Recipe(NamedTuple):
    """An equation or the name of a derivation, and its structures as the arguments of an operator."""

    #: The name, then one word for each structure: its kind and its number of dims.
    text: str
    tensors: list[Tensor]
    sizes: list[int]

    @staticmethod
    def of(name: str, structures: Sequence[AnyStructure | None], device: torch.device) -> Recipe:
        """Describe structures. There is always one tensor, which gives the device."""
        if torch.jit.is_tracing():
            raise RuntimeError("TorchScript cannot record pyhybrid's kernels; use torch.export or torch.compile")
        words, tensors = [name], []
        sizes: list[int] = []
        for structure in structures:
            if structure is None:
                words.append("none:0")
                continue
            if isinstance(structure, Pattern):
                words.append(f"{'pattern' if structure.canonical else 'listing'}:{len(structure.shape)}")
            else:
                words.append(f"{'mask' if isinstance(structure, Mask) else 'full'}:{len(structure.shape)}")
            tensors += [] if isinstance(structure, Full) else [structure.tensor]
            sizes += structure.shape
        # Generated code carries the text, and not every file is written as UTF-8.
        text = " ".join(words)
        spare = [letter for letter in _LETTERS if letter not in name]
        for label in dict.fromkeys(name):
            if not label.isascii():
                text = text.replace(label, spare.pop())
        return Recipe(text, tensors or [torch.empty(0, device=device)], sizes)

    def marked(self, mark: str) -> Recipe:
        """Describe something that follows from a plan."""
        return Recipe(mark + self.text, self.tensors, self.sizes)

    def resolve(self) -> tuple[str, list[Any]]:
        """Return the name and the structures, validated unless they are ones that already exist."""
        name, *words = self.text.split()
        tensors, start, structures = iter(self.tensors), 0, list[Any]()
        for word in words:
            kind, dims = word.split(":")
            shape, start = tuple(self.sizes[start : start + int(dims)]), start + int(dims)
            if kind in ("none", "full"):
                structures.append(None if kind == "none" else Full(shape, self.tensors[0].device))
            else:
                structures.append(
                    (Mask if kind == "mask" else Pattern).restored(next(tensors), shape, kind != "listing")
                )
        return name, structures


_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


class DeferredPlan:
    """What the layers above need of a plan: its shapes, and a way to run it."""

    def __init__(self, recipe: Recipe, shapes: Sequence[Shape]) -> None:
        self.recipe = recipe
        self.device = recipe.tensors[0].device
        self.shapes = tuple(shapes)

    def remember[T](self, key: object, build: Callable[[], T]) -> T:
        """Return `build()`. What a graph computes, it computes at each run."""
        return build()

    def first_terms(self) -> DeferredPlan:
        """Return the plan of the first term of each row."""
        return DeferredPlan(self.recipe.marked(FIRST_TERMS), self.shapes)

    def run(self, task: Task, operands: Operands) -> list[Tensor]:
        """Put a run of the kernel in the graph."""
        text, sizes = encoding.encode(task, self.shapes)
        return torch.ops.pyhybrid.run([operands[number] for number in task.reads], text, sizes, *self.recipe)

    def reduce_message(self, message: Message, operands: Operands, reduction: str, widen: bool) -> Tensor:
        """Put a whole reduction in Dynamo's graph. The operator breaks it into runs, which Dynamo could not trace."""
        rows = [size for shape in self.shapes for size in shape], [len(shape) for shape in self.shapes]
        arguments = list(operands), message.text, list(message.roles), reduction, widen
        return torch.ops.pyhybrid.reduce_message(*arguments, *rows, *self.recipe)


AnyPlan = Plan | DeferredPlan


def entries(recipe: Recipe, shape: Shape, count: int | None = None, canonical: bool = True) -> Pattern:
    """Put the derivation of a pattern in the graph. Unless `count` is given, its size depends on the data."""
    return Pattern(torch.ops.pyhybrid.entries(*recipe, len(shape), count), shape, canonical)
