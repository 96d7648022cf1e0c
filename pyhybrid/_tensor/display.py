"""The text that shows a tensor."""

import numpy as np
import torch
from torch import Tensor

from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime.modes import tracing, under_transform

_SHOWN = 6


def described(name: str, facts: dict[str, object], structure: Pattern | Mask, values: Tensor | None) -> str:
    """Return a heading of facts, and then the first entries, each as its coordinates and value."""
    lines = [f"{name}({', '.join(f'{key}={brief(value)}' for key, value in facts.items())})"]
    if structure.tensor.is_meta or tracing() or under_transform():
        return lines[0]
    masked = isinstance(structure, Mask)
    points = (structure.tensor.nonzero() if masked else structure.tensor.T)[: _SHOWN + 1].tolist()
    for number, point in enumerate(points[:_SHOWN]):
        value = "" if values is None else f": {brief(values[tuple(point) if masked else number])}"
        lines.append(f"  ({', '.join(map(str, point))}){value}")
    return "\n".join(lines + ["  ..."] * (len(points) > _SHOWN))


def brief(value: object) -> str:
    """Return a value on one line."""
    if not isinstance(value, Tensor) or value.is_meta:
        return str(value)
    array = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return " ".join(np.array2string(array, precision=4, threshold=6, edgeitems=2, separator=", ").split())
