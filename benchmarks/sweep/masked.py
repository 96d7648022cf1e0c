"""Calls on padded batches."""

import functools
import itertools

import torch
from torch import Tensor

import pyhybrid as ph
from benchmarks.harness import renewed
from benchmarks.sweep.calls import Forms, call, matrix, precise_matrix
from benchmarks.sweep.cases import Case, Inputs, Mode


def _padded(case: Case) -> bool:
    # The batch takes only its size from the case, so the one graph that has every mode stands for all files.
    return matrix(case) and (case.indices is None or Mode.BACKWARD in case.modes)


_masked_call = functools.partial(call, applies=_padded, reads=("M",), gradients=("padded",))


def _zeroed(result: Tensor, padding: Tensor) -> Tensor:
    """Zero a result's padding, in place unless the backward pass needs the result."""
    return result.masked_fill(padding, 0) if result.requires_grad else result.masked_fill_(padding, 0)


def _reduce(aggr: str, dim: int, s: Inputs) -> Forms:
    empty = s.precomputed(lambda: s.padding.all(dim))

    def plain() -> Tensor:
        if aggr == "sum":
            return s.padded.masked_fill(s.padding, 0).sum(dim)
        return _zeroed(s.padded.masked_fill(s.padding, -torch.inf).amax(dim), empty())

    return {"pyhybrid": lambda: s.M.reduce(aggr, dim).data, "masked_fill": plain}


for _aggr, _dim in itertools.product(("sum", "max"), (1, 2)):
    _masked_call(f"masked {_aggr} over dim {_dim}")(functools.partial(_reduce, _aggr, _dim))


@_masked_call("mamamm")
def _(s: Inputs) -> Forms:
    mask = s.argument(s.M.mask)

    def plain() -> Tensor:
        filled = s.padded.masked_fill(s.padding, 0)
        return torch.einsum("bik...,bkj...->bij...", filled, filled)

    return {"pyhybrid": lambda: ph.mamamm(s.M, 2, s.M, 1, mask()).data, "einsum": plain}


@_masked_call("spmamm")
def _(s: Inputs) -> Forms:
    size = s.mask.shape[1]
    # About three neighbours for each node.
    graph, i, k = indices = (s.mask & (torch.rand(s.mask.shape) < 4 / size)).nonzero().T.contiguous()
    weights = s.random(len(graph)).detach()
    A = s.argument(ph.SparseTensor(indices, weights, s.mask.shape), renewed)
    ends = s.precomputed(lambda: (graph * size + i, graph * size + k))
    adjacency = s.precomputed(lambda: torch.zeros_like(s.padded).index_put_((graph, i, k), weights))

    def by_rows() -> Tensor:
        targets, sources = ends()
        rows = s.padded.masked_fill(s.padding, 0).flatten(0, 1)
        return torch.zeros_like(rows).index_add_(0, targets, rows.index_select(0, sources).mul_(weights[:, None]))

    return {
        "pyhybrid": lambda: ph.spmamm(A(), 2, s.M, 1).data,
        "index_add_": by_rows,
        "einsum": lambda: torch.einsum("bik...,bkj...->bij...", adjacency(), s.padded.masked_fill(s.padding, 0)),
    }


@_masked_call("masked softmax", applies=lambda case: _padded(case) and precise_matrix(case))
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: s.M.softmax(2).data,
        "masked_fill": lambda: _zeroed(s.padded.masked_fill(s.padding, -torch.inf).softmax(2), s.padding),
    }


@_masked_call("batched_tensordot", caches=False)
def _(s: Inputs) -> Forms:
    a, b = s.padded.flatten(0, 1), s.padded[0]
    return {
        "pyhybrid": lambda: ph.batched_tensordot(a, 2, 1, b, 2, 0),
        "einsum": lambda: torch.einsum("ik...,kj...->ij...", a, b),
    }
