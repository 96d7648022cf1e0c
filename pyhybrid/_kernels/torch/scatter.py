"""The row kernel on torch_scatter and torch_sparse, under this library's rules for NaN and empty groups."""

import functools
import importlib.util
import math

import torch
import torch_scatter
from torch import Tensor

from pyhybrid._kernels.torch import rows as eager
from pyhybrid._kernels.walk import Operands, Task, Triple, Walk
from pyhybrid._runtime import private


def reduce_rows(walk: Walk, task: Task, operands: Operands, gate: Triple | None) -> Tensor:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    if task.dtype.is_complex:
        return eager.reduce_rows(walk, task, operands, gate)
    plain_sum = task.reduction == "sum" and gate is None and walk.grid is None and not eager.may_drift(walk)
    if plain_sum and task.table is None and task.dtype in (torch.float32, torch.float64) and _has_torch_sparse():
        (first, second), (own, first_leg, second_leg) = operands, task.legs
        if second is not None and second_leg == own and math.prod(first_leg) == 1:
            return _spmm(walk, task, first, walk.first, second, "second")
        if first is not None and first_leg == own and math.prod(second_leg) == 1:
            return _spmm(walk, task, second, walk.second, first, "first")
    return eager.reduce_rows(walk, task, operands, gate, _scatter)


@functools.cache
def _has_torch_sparse() -> bool:
    return importlib.util.find_spec("torch_sparse") is not None


def _spmm(walk: Walk, task: Task, weights: Tensor | None, weight_rows: Tensor, dense: Tensor, side: str) -> Tensor:
    import torch_sparse

    dense = dense.reshape(-1, math.prod(task.legs[0])).to(task.dtype).resolve_neg()
    matrix = walk.remember(
        side,
        lambda: torch_sparse.SparseTensor(
            rowptr=walk.pointers.long(),
            col=getattr(walk, side).long(),
            sparse_sizes=(walk.rows, len(dense)),
            is_sorted=True,
            trust_data=True,
        ),
    )
    if weights is not None:
        matrix = matrix.set_value(weights.detach().reshape(-1).index_select(0, weight_rows).to(task.dtype), "csr")
    return private.untracked_view(torch_sparse.matmul(matrix, dense.detach()), task.shape)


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
