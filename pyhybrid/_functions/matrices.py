"""`@` and linear layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions import fills, shapes
from pyhybrid._functions.elementwise import combined
from pyhybrid._planning.equations import letters
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.contraction import multiply


def matmul(input: Any, other: Any) -> Any:
    """Multiply matrices, with leading dims as batch dims.

    Two tensors without fill values that have equally many structural dims, two or more, are
    matrices in the last two of those, and their dense dims broadcast. Otherwise torch's rules hold.
    """
    a, b = (part if isinstance(part, HybridTensor) else checks.tensor(part, "an operand") for part in (input, other))
    if not a.ndim or not b.ndim:
        raise InputError(f"@ needs at least one dim in each operand, got shapes {list(a.shape)} and {list(b.shape)}")
    counts = [len(part._structure.shape) if isinstance(part, HybridTensor) else part.ndim for part in (a, b)]
    if all(isinstance(part, HybridTensor) and part._fill is None for part in (a, b)) and counts[0] == counts[1] > 1:
        return _contracted(a, b, counts[0], counts[1], "ik", "kj")
    if a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise InputError(
            f"the shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied as matrices; "
            "to contract a sparse dim and broadcast the dense ones, use spmm or contract"
        )
    if isinstance(a, HybridTensor) and a.dense_dim and isinstance(b, Tensor) and b.ndim <= 2:
        return fills.mapped(a, b.__rmatmul__, linear=True)
    # The columns of the second operand can stay a dense dim, which the kernels vectorise.
    columns = int(b.ndim > 1 and (isinstance(b, Tensor) or b.dense_dim > 0))
    a = a if isinstance(a, Tensor) else shapes.with_structural(a, a.ndim)
    b = b if isinstance(b, Tensor) else shapes.with_structural(b, b.ndim - columns)
    return _contracted(a, b, a.ndim, b.ndim - columns, "ik"[-a.ndim :], "k" if columns or b.ndim == 1 else "kj")


def _contracted(a: Any, b: Any, left_dims: int, right_dims: int, left: str, right: str) -> Any:
    batches = a.shape[: left_dims - len(left)], b.shape[: right_dims - len(right)]
    count = max(len(batches[0]), len(batches[1]))
    labels = []
    for side, batch in enumerate(batches):
        other = (1,) * count + tuple(batches[1 - side])
        # A batch dim of size 1 broadcasts: under a label of its own it is summed over, which changes nothing.
        own = [(side + 1) * count * (batch[back] == 1 != other[back]) + count + back for back in range(-len(batch), 0)]
        labels.append("".join([letters(1, number) for number in own]))
    out = letters(count) + (left + right).replace("k", "")
    names = ("", "the left operand", "the right operand")
    return multiply(f"{labels[0]}{left},{labels[1]}{right}->{out}", a, b, None, "sum", None, names)


def linear(input: Any, weight: Any, bias: Tensor | None = None) -> Any:
    """Apply `F.linear` to the last dim. If that is sparse or masked, this is a product over its entries."""
    if isinstance(input, HybridTensor) and input.dense_dim and isinstance(weight, Tensor):
        if input.shape[-1] != weight.shape[-1]:
            raise InputError(f"the last dim has size {input.shape[-1]}, but the weight takes {weight.shape[-1]}")
        return fills.mapped(input, lambda values: F.linear(values, weight, bias), linear=bias is None)
    result = matmul(input, weight.t())
    if bias is None:
        return result
    return result + bias if isinstance(result, Tensor) else combined(torch.add, result, bias)
