"""Reductions of sparse tensors, and of plain ones by an index."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

import pyhybrid as ph
from benchmarks import graphblas
from benchmarks.peers import Dense, installed
from benchmarks.sweep.calls import Forms, call, matrix, precise_matrix
from benchmarks.sweep.cases import Inputs


def _wide(index: Tensor, values: Tensor) -> Tensor:
    return index.view(-1, *(1,) * (values.ndim - 1)).expand_as(values)


def _scattered(values: Tensor, index: Tensor, size: int, aggr: str, starts: Tensor | None) -> Forms:
    """Return the peers of a reduction by index."""
    wide, shape = _wide(index, values), (size, *values.shape[1:])
    name = {"max": "amax", "min": "amin", "mul": "prod"}.get(aggr, aggr)
    start = values.new_ones if aggr == "mul" else values.new_zeros
    neutral = aggr in ("sum", "mul")
    forms = {"scatter_reduce": lambda: start(shape).scatter_reduce_(0, wide, values, name, include_self=neutral)}
    if aggr == "sum":
        forms["index_add_"] = lambda: start(shape).index_add_(0, index, values)
    if starts is not None and aggr != "mul" and (torch_scatter := installed("torch_scatter")):
        forms["torch_scatter"] = lambda: torch_scatter.segment_csr(values, starts, reduce=aggr)
    return forms


def _reduce(aggr: str, last: bool, s: Inputs) -> Forms:
    dims = list(range(len(s.shape) - 1)) if last else list(range(1, len(s.shape)))
    peers = _scattered(s.values, s.column if last else s.row, s.shape[-last], aggr, None if last else s.starts)
    monoid = {"sum": "plus", "mul": "times"}.get(aggr, aggr)

    def by_graphblas(A: graphblas.Matrix) -> Dense:
        return Dense(A.reduce(monoid, dims[0]), int(aggr == "mul"))

    # SciPy's other reductions count the absent entries, and GraphBLAS has no mean.
    by_scipy = (lambda A: A.sum(dims[0])) if aggr == "sum" else None
    libraries = s.libraries(by_scipy, None if aggr == "mean" else by_graphblas)
    return {"pyhybrid": lambda: s.A.reduce(aggr, dims), **peers, **libraries}


for _aggr, _last in (("sum", False), ("sum", True), ("mean", False), ("max", False), ("min", True), ("mul", False)):
    _name = f"sparse {_aggr} to the {'last' if _last else 'first'} dim"
    call(_name, gradients=("values",))(functools.partial(_reduce, _aggr, _last))


@call("torch_scatter_reduce", reads=("values", "column"), gradients=("values",))
def _(s: Inputs) -> Forms:
    size, index = s.shape[-1], s.argument(s.column)
    return {
        "pyhybrid": lambda: ph.torch_scatter_reduce(0, s.values, index(), size),
        **_scattered(s.values, s.column, size, "sum", None),
    }


def exponentials(scores: Tensor, row: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's peak, the exponentials of the scores less their peak, and each row's total of those."""
    peaks = scores.new_zeros(rows, *scores.shape[1:])
    peaks.scatter_reduce_(0, _wide(row, scores), scores.detach(), "amax", include_self=False)
    weights = (scores - peaks.index_select(0, row)).exp_()
    return peaks, weights, torch.zeros_like(peaks).index_add_(0, row, weights)


@call("softmax", precise_matrix, gradients=("values",))
def _(s: Inputs) -> Forms:
    def plain() -> Tensor:
        _, weights, totals = exponentials(s.values, s.row, s.shape[0])
        return weights / totals.index_select(0, s.row)

    forms = {"pyhybrid": lambda: s.A.softmax(1).values, "index_add_": plain}
    if geometric := installed("torch_geometric"):
        forms["PyG, ptr"] = functools.partial(geometric.utils.softmax, s.values, ptr=s.starts)
        forms["PyG, index"] = functools.partial(geometric.utils.softmax, s.values, s.row, num_nodes=s.shape[0])
    return forms


@call("logsumexp", precise_matrix, gradients=("values",))
def _(s: Inputs) -> Forms:
    def plain() -> Tensor:
        peaks, _, totals = exponentials(s.values, s.row, s.shape[0])
        return totals.masked_fill_(totals == 0, 1).log() + peaks

    return {"pyhybrid": lambda: s.A.reduce("logsumexp", 1, empty=0), "index_add_": plain}


@call("torch.max with positions", lambda case: matrix(case) and bool(installed("torch_scatter")))
def _(s: Inputs) -> Forms:
    segment_max = installed("torch_scatter").segment_max_csr
    columns = s.precomputed(lambda: F.pad(s.column, (0, 1), value=-1))

    def peer() -> list[Tensor]:
        values, entries = segment_max(s.values, s.starts)
        return [values, columns()[entries]]

    return {"pyhybrid": lambda: list(torch.max(s.A, 1)), "torch_scatter": peer}


@call("var", matrix, gradients=("values",))
def _(s: Inputs) -> Forms:
    sizes = s.precomputed(lambda: s.starts.diff().clamp_min(1).view(-1, *(1,) * len(s.dense)).to(s.values.dtype))

    def plain() -> Tensor:
        counts = sizes()
        mean = s.zeros(s.shape[0]).index_add_(0, s.row, s.values) / counts
        return s.zeros(s.shape[0]).index_add_(0, s.row, (s.values - mean.index_select(0, s.row)).square_()) / counts

    return {"pyhybrid": lambda: s.A.var(1, correction=0), "index_add_": plain}
