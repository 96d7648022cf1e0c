"""Says which plain matrix products are better left to a back end's own kernel than to `torch.mm`."""

from types import ModuleType

import torch
from torch import Tensor, nn

from pyhybrid._kernels.choice import kernels_for
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import tracing

#: The fewest multiplications that pay for arranging the weight.
LEAST_WORK = 1 << 24
# Outside these, a register would be mostly empty, or a panel of the weight would not stay in the cache.
_SIZES = range(32, 2049)


def kernels_of(rows: Tensor, weight: Tensor) -> ModuleType | None:
    """Return the module that should multiply `[rows, inputs]` by the transpose of `[outputs, inputs]`, if any."""
    if tracing():  # A tracer sees no kernel.
        return None
    if rows.ndim != 2 or not (is_readable(rows) and is_readable(weight)) or weight.shape[1:] != rows.shape[1:]:
        return None
    if rows.numel() * weight.shape[0] < LEAST_WORK or rows.shape[0] < max(weight.shape) // 2:
        return None
    if any(size not in _SIZES for size in weight.shape):
        return None
    matrices = getattr(kernels_for(rows.device).rows, "matrices", None)
    return matrices if matrices is not None and matrices.is_faster_than_torch() else None


def is_readable(values: Tensor) -> bool:
    """Tell whether a tensor is plain float32 on the CPU."""
    if type(values) not in (Tensor, nn.Parameter) or values.dtype is not torch.float32 or not values.is_cpu:
        return False
    return memory.flaw_for_kernels(values) in (None, memory.STRIDED)
