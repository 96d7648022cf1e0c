"""Stand-ins for plans while a program is traced.

A tracer cannot build a plan, and must not specialise on one. So the graph gets the tensors of the
structures and the name of what to derive from them, and the operators in `library` look the plan
up, or build it, each time the graph runs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine.autograd import Call
from pyhybrid._kernels.walk import Operands, Triple
from pyhybrid._planning.plan import Shape
from pyhybrid._planning.structures import AnyStructure, Full, Mask, Pattern


class Recipe(NamedTuple):
    """An equation or the name of a derivation, and its structures as the arguments of an operator."""

    #: The name, then one word for each structure: its kind and its number of dims.
    text: str
    tensors: list[Tensor]
    sizes: list[int]

    @staticmethod
    def of(name: str, structures: Sequence[AnyStructure | None], device: torch.device) -> "Recipe":
        """Describe structures. There is always one tensor, which gives the device."""
        if torch.jit.is_tracing():
            raise RuntimeError("torch.jit.trace cannot record pyhybrid's kernels; use torch.export or torch.compile")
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

    def __init__(self, recipe: Recipe, rows: Sequence[Shape]) -> None:
        self.recipe, self.device = recipe, recipe.tensors[0].device
        self.shapes = (rows[0], rows[1], rows[2] if len(rows) > 2 else ())

    def remember(self, key: object, build: Any) -> Any:
        """Return `build()`. What a graph computes, it computes at each run."""
        return build()

    def reduce(self, call: Call, operands: Operands, gate: Triple | None) -> Tensor:
        """Put a run of the kernel in the graph."""
        return reduce(self.recipe, call, operands, gate)


def reduce(recipe: Recipe, call: Call, operands: Operands, gate: Triple | None) -> Tensor:
    """Call the operator `pyhybrid::reduce`."""
    legs = [size for leg in call.form.legs for size in leg]
    arguments = call.form.shapes[call.role], legs, call.role, call.reduction, call.dtype, call.form.table
    return torch.ops.pyhybrid.reduce(*(*operands, None)[:3], *(gate or (None, None, None)), *recipe, *arguments)


def entries(recipe: Recipe, shape: Shape, count: int | None = None, canonical: bool = True) -> Pattern:
    """Put the derivation of a pattern in the graph. Unless `count` is given, its size depends on the data."""
    return Pattern(torch.ops.pyhybrid.entries(*recipe, len(shape), count), shape, canonical)
