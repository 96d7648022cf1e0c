"""Calls that move entries or compute on indices. All libraries' results are sorted."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import pyhybrid as ph
from benchmarks import graphblas
from benchmarks.peers import Dense, OnEntries, installed
from benchmarks.sweep.calls import Forms, call, matrix, new_pattern
from benchmarks.sweep.cases import Inputs, Mode


def _gathered(s: Inputs, move: Callable[[ph.SparseTensor], ph.SparseTensor]) -> Forms:
    """Return a peer that knows where `move` takes each entry, and only gathers the values."""
    moved = move(s.A.with_values(torch.arange(s.nnz)))
    return {"index_select": lambda: OnEntries(moved, s.values.index_select(0, moved.values))}


@call("diag", matrix, reads=(), gradients=("values",))
def _(s: Inputs) -> Forms:
    @s.precomputed
    def diagonal() -> tuple[Tensor, Tensor]:
        entries = (s.row == s.column).nonzero()[:, 0]
        return s.row[entries], entries

    def plain() -> Tensor:
        rows, entries = diagonal()
        return s.zeros(min(s.shape)).index_copy_(0, rows, s.values.index_select(0, entries))

    libraries = s.libraries(lambda A: A.diagonal(), lambda A: Dense(A.diagonal()))
    return {"pyhybrid": lambda: s.A.diag(), "index_copy_": plain, **libraries}


@call("permute", lambda case: len(case.shape) > 1, gradients=("values",))
def _(s: Inputs) -> Forms:
    forms = {"pyhybrid": lambda: s.A.transpose(0, 1)}
    if s.mode is Mode.FIRST:
        forms |= s.by_sorting(lambda: s.coo[0].transpose(0, 1).coalesce())
    else:
        forms |= _gathered(s, lambda A: A.transpose(0, 1))
    return forms | s.libraries(lambda A: A.T.tocsr(), lambda A: A.transpose())


@call("index rows", reads=(), gradients=("values",))
def _(s: Inputs) -> Forms:
    rows = torch.randperm(s.shape[0])[: s.shape[0] // 3].sort().values
    given, array = s.argument(rows), rows.numpy(force=True)
    forms = {"pyhybrid": lambda: s.A[given()]}
    if s.mode is Mode.BACKWARD:
        return forms | _gathered(s, lambda A: A[rows])
    forms |= s.by_sorting(lambda: s.coo[0].index_select(0, rows).coalesce())
    return forms | s.libraries(lambda A: A[array], lambda A: A.extract(array))


@call("cat", reads=("A", "B"), gradients=("values", "other_values"))
def _(s: Inputs) -> Forms:
    forms = {"pyhybrid": lambda: torch.cat([s.A, s.B])}
    if s.mode is Mode.BACKWARD:
        # The peer joins the indices and the values by itself, so that its gradients are plain tensors too.
        others, shift = s.B.indices, torch.tensor([s.shape[0]] + [0] * (len(s.shape) - 1))[:, None]

        def plain() -> Tensor:
            torch.cat([s.indices, others], 1)[:, s.nnz :].add_(shift)
            return torch.cat([s.values, s.other_values])

        return forms | {"torch.cat": plain}
    libraries = s.libraries(
        lambda A, B: installed("scipy").sparse.vstack([A, B]),
        lambda A, B: graphblas.Matrix.vstack([A, B]),
        both=True,
    )
    return forms | {"torch.sparse": lambda: torch.cat(s.coo), **libraries}


@call("hash and decode", new_pattern, reads=("indices",), caches=False)
def _(s: Inputs) -> Forms:
    def plain() -> Tensor:
        keys = functools.reduce(lambda key, dim: key * s.shape[dim] + s.indices[dim], range(1, len(s.shape)), s.row)
        return torch.stack(torch.unravel_index(keys, s.shape))

    return {"pyhybrid": lambda: ph.decodehash_tight(ph.indicehash_tight(s.indices, s.shape), s.shape), "torch": plain}


@call("ptr2batch", new_pattern, reads=("starts",), caches=False)
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: ph.ptr2batch(s.starts, s.nnz),
        "repeat_interleave": lambda: torch.repeat_interleave(s.starts.diff(), output_size=s.nnz),
    }
