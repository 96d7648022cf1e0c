"""Compares whole tensors."""

import functools

import torch
from torch import Tensor

from pyhybrid._functions import elementwise, signatures
from pyhybrid._functions.broadcasting import hybrids_among, lined_up
from pyhybrid._functions.elementwise import Function, Rule
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid.checks import InputError


def equal(input: Hybrid | Tensor, other: Hybrid | Tensor) -> bool:
    """Tell whether the shapes and values are the same, and the masks, if both have one."""
    if not isinstance(other, HybridTensor | Tensor):
        raise InputError(f"other must be a plain, sparse or masked tensor, got a {type(other).__name__}")
    return input.shape == other.shape and _everywhere(torch.eq, input, other)


def allclose(
    input: Hybrid | Tensor, other: Hybrid | Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Tell whether all values are close, and the masks the same, if both have one."""
    return _everywhere(functools.partial(torch.isclose, rtol=rtol, atol=atol, equal_nan=equal_nan), input, other)


def _everywhere(holds: Function, *operands: Hybrid | Tensor) -> bool:
    if all(isinstance(part, HybridTensor) and part._is_masked for part in operands):
        first, second = hybrids_among(lined_up(operands)[0])
        if (first._structure.tensor != second._structure.tensor).any():
            return False
    filled = [
        part._filled_with(0) if isinstance(part, HybridTensor) and not (part._is_masked or part._has_fill) else part
        for part in operands
    ]
    return bool(signatures.all_true(elementwise.combined(holds, *filled, rule=Rule.GENERAL)))
