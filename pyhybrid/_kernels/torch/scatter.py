"""The row kernel on torch_scatter and torch_sparse, under this library's rules for NaN and empty groups."""

import functools
import importlib
import math

import torch
import torch_scatter
from torch import Tensor

from pyhybrid._kernels.fused import flat as contiguous  # noqa: F401  (part of a back end's interface)
from pyhybrid._kernels.task import Operands, Task
from pyhybrid._kernels.torch import rows
from pyhybrid._kernels.walk import Walk
from pyhybrid._runtime import private


def obstacle(device_type: str) -> str | None:
    """Say why this build cannot serve a kind of device, or return None if it can."""
    return (
        "torch_scatter was built for the CPU alone" if device_type != "cpu" and _lacks_cuda("torch_scatter") else None
    )


def _lacks_cuda(package: str) -> bool:
    return getattr(torch.ops, package).cuda_version() == -1


def reduce_rows(walk: Walk, task: Task, operands: Operands) -> list[Tensor]:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    # Its products take atomics on a GPU, in no fixed order.
    if task.dtype.is_complex or (task.reduction == "mul" and walk.device.type != "cpu"):
        return rows.reduce_rows(walk, task, operands)
    if task.factors and walk.grid is None and not rows.may_drift(walk) and _has_torch_sparse(walk.device.type):
        *weights, features = sorted(task.factors, key=lambda number: task.width(task.operands[number]))
        if _is_spmm(task, weights, features):
            return [_spmm(walk, task, operands, weights, features)]
    return rows.reduce_rows(walk, task, operands, _scatter)


@functools.cache
def _has_torch_sparse(device_type: str) -> bool:
    try:
        importlib.import_module("torch_sparse")
    except ImportError, AttributeError:  # It calls `torch.jit.script`, which torch has only if someone put it back.
        return False
    return device_type == "cpu" or not _lacks_cuda("torch_sparse")


def _is_spmm(task: Task, weights: list[int], features: int) -> bool:
    """Tell whether a product adds whole rows of one operand, each with at most one weight."""
    (result,), source = task.results, task.operands[features]
    if result.dtype not in (torch.float32, torch.float64) or task.heads > 1 and not result.per_head:  # noqa: RUF021
        return False
    if any(task.operands[number].role == task.role for number in (*weights, features)):
        return False
    alike = (source.per_head, source.axis) == (result.per_head, result.axis)
    return alike and all(task.width(task.operands[number]) == 1 for number in weights)


def _spmm(walk: Walk, task: Task, operands: Operands, weights: list[int], features: int) -> Tensor:
    import torch_sparse

    def as_rows(number: int) -> Tensor:
        values = operands[number]
        assert isinstance(values, Tensor)
        return values.detach().reshape(-1, task.width(task.operands[number])).to(result.dtype).resolve_neg()

    (result,), role = task.results, task.operands[features].role
    matrix = walk.remember(
        ("matrix", role),
        lambda: torch_sparse.SparseTensor(
            rowptr=walk.starts().long(),
            col=walk.column(role).long(),
            sparse_sizes=(walk.rows, walk.sizes[role]),
            is_sorted=True,
            trust_data=True,
        ),
    )
    for number in weights:
        matrix = matrix.set_value(as_rows(number)[:, 0].index_select(0, walk.column(task.operands[number].role)), "csr")
    return private.untracked_view(torch_sparse.matmul(matrix, as_rows(features)), walk.shapes[task.role] + result.shape)


def _scatter(out: Tensor, owners: Tensor, messages: Tensor, reduction: str, ordered: bool) -> Tensor:
    if not len(owners):
        return out
    messages = messages.contiguous()
    if ordered and reduction != "mul":
        # On the CPU, segment_coo starts its first segment from row 0 of `out`, whichever row that segment is.
        start = int(owners[0]) if owners.is_cpu else 0
        torch_scatter.segment_coo(messages, owners - start, out[start:], reduce=reduction)
    else:
        torch_scatter.scatter(messages, owners, 0, out, reduce=reduction)
    if reduction in ("max", "min") and out.is_floating_point():
        # torch_scatter's comparisons pass over NaN.
        nans = torch_scatter.scatter_sum(messages.isnan().int(), owners, 0, dim_size=len(out))
        out.masked_fill_(nans > 0, math.nan)
    return out
