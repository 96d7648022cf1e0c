"""`@` and linear layers."""

from typing import Any, cast

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.broadcast import common_shape
from pyhybrid._engine.linear import linear as linear_map
from pyhybrid._functions import fills, shapes
from pyhybrid._functions.elementwise import dense_if_sparse
from pyhybrid._planning.equations import letters
from pyhybrid._runtime.cache import memoized
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.contraction import contract, multiply


def matmul(input: object, other: object) -> Any:
    """Multiply the last two dims of the whole shapes as matrices, with torch's rules for the other dims."""
    a = _operand(input)
    b = _operand(other)
    left, right = a.shape, b.shape
    # The columns of the second operand can stay a dense dim, which the kernels vectorise.
    columns = int(len(right) > 1 and (isinstance(b, Tensor) or b.dense_dim > 0))
    equation = _equation(left, right, columns)
    if isinstance(a, HybridTensor):
        if a.dense_dim and isinstance(b, Tensor) and len(right) <= 2:
            return fills.mapped(a, b.__rmatmul__, linear=True)
        a = shapes.with_structural(a, len(left))
    if isinstance(b, HybridTensor):
        b = shapes.with_structural(b, len(right) - columns)
    return multiply(equation, (a, b), ("", "the left operand", "the right operand"))


@memoized
def _equation(left: torch.Size, right: torch.Size, columns: int) -> str:
    """Check the shapes of a matrix product, and label all their dims but the last `columns` of the right one."""
    if not left or not right:
        raise InputError(f"@ needs at least one dim in each operand, got shapes {list(left)} and {list(right)}")
    if left[-1] != right[max(len(right) - 2, 0)]:
        raise InputError(
            f"the shapes {list(left)} and {list(right)} cannot be multiplied as matrices; "
            'for a product over sparse or masked dims, channel by channel, use contract("...ik,...kj->...ij", a, b), '
            "or spmm with plain features"
        )
    batches = left[:-2], right[:-2]
    count = len(common_shape(*batches, what="batch shapes"))
    labels = []
    for side, batch in enumerate(batches):
        other = (1,) * count + tuple(batches[1 - side])
        # A batch dim of size 1 broadcasts: under a label of its own it is summed over, which changes nothing.
        own = [(side + 1) * count * (batch[back] == 1 != other[back]) + count + back for back in range(-len(batch), 0)]
        labels.append("".join([letters(1, number) for number in own]))
    i, j = "i" * (len(left) > 1), "j" * (len(right) > 1 and not columns)
    return f"{labels[0]}{i}k,{labels[1]}k{j}->{letters(count)}{i}{j}"


def _operand(value: object) -> Hybrid | Tensor:
    return value if isinstance(value, HybridTensor) else checks.tensor(value, "an operand")


def _with_dims(name: str, input: object, other: object, dims: tuple[int, int]) -> Any:
    """Multiply operands that must have `dims` dims, and no batch dim that broadcasts."""
    a = _operand(input)
    b = _operand(other)
    if (a.ndim, b.ndim) != dims or a.shape[:-2] != b.shape[:-2]:
        raise InputError(
            f"{name} takes tensors of {dims[0]} and {dims[1]} dims with equal batch sizes, got shapes {list(a.shape)} "
            f"and {list(b.shape)}; use matmul to broadcast, or contract for a product channel by channel"
        )
    return matmul(a, b)


def mm(input: object, mat2: object) -> Any:
    """Multiply two matrices."""
    return _with_dims("mm", input, mat2, (2, 2))


def sparse_mm(sparse: object, dense: object, reduce: str = "sum") -> Any:
    """See `torch.sparse.mm`, which can also average each row's terms, or take their extremum."""
    reduction = checks.reduction(reduce, "reduce")
    if reduction == "sum":
        return mm(sparse, dense)
    a = _operand(sparse)
    b = _operand(dense)
    if not isinstance(a, HybridTensor) or not isinstance(b, Tensor) or (a.ndim, b.ndim) != (2, 2):
        raise InputError(f"with reduce={reduce!r}, mm takes a sparse or masked matrix and a plain one")
    return contract("ik,k->i", shapes.with_structural(a, 2), b, aggr=reduction)


def addmm(input: object, mat1: object, mat2: object, *, beta: complex = 1, alpha: complex = 1) -> Any:
    """Return `beta * input + alpha * mat1 @ mat2`. As in torch, a `beta` of 0 ignores `input`, even if it has NaN."""
    product = mm(mat1, mat2)
    added: Any = _operand(input)
    if common_shape(added.shape, product.shape, what="shapes") != product.shape:
        raise InputError(f"input has shape {list(added.shape)}; it must broadcast to {list(product.shape)}")
    if alpha != 1:
        product = product * alpha
    if beta == 0:
        return product
    if beta != 1:
        added = added * beta
    if isinstance(added, Tensor) or isinstance(product, Tensor):
        return dense_if_sparse(added) + dense_if_sparse(product)
    return added + product


def bmm(input: object, mat2: object) -> Any:
    """Multiply two batches of matrices."""
    return _with_dims("bmm", input, mat2, (3, 3))


def mv(input: object, vec: object) -> Any:
    """Multiply a matrix and a vector."""
    return _with_dims("mv", input, vec, (2, 1))


def linear(input: Hybrid | Tensor, weight: Hybrid | Tensor, bias: Hybrid | Tensor | None = None) -> Any:
    """Apply `F.linear` to the last dim. If that is sparse or masked, this is a product over its entries."""
    weight = _operand(weight)
    if bias is not None:
        bias = _operand(bias)
    on_entries = isinstance(input, HybridTensor) and input.dense_dim
    if on_entries and isinstance(weight, Tensor) and not isinstance(bias, HybridTensor):
        if input.shape[-1] != weight.shape[-1]:
            raise InputError(f"the last dim has size {input.shape[-1]}, but the weight takes {weight.shape[-1]}")
        return fills.mapped(cast(Hybrid, input), lambda values: linear_map(values, weight, bias), linear=bias is None)

    result = matmul(input, weight.t() if isinstance(weight, Tensor) else shapes.t(weight))
    if bias is None:
        return result
    if isinstance(result, HybridTensor) and not (result._is_masked or result._has_fill):
        # The outputs that no term reaches still get their bias.
        result = result._filled_with(0)
    return result + bias
