"""Products of a sparse tensor with plain ones."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pyhybrid as ph
from benchmarks import peers
from benchmarks.sparse_products import csr_product
from benchmarks.sweep.calls import Forms, call, matrix, moderate_matrix
from benchmarks.sweep.cases import Inputs, Mode
from benchmarks.sweep.reductions import exponentials


def _summed(s: Inputs, message: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return s.zeros(s.shape[0]).index_add_(0, s.row, message(s.values, s.x.index_select(0, s.column)))


def _with_scalar_weights(s: Inputs) -> Forms:
    """Return the peers of `W @ x`."""
    column, starts, x = s.column.int(), s.starts.int(), s.x.reshape(len(s.x), -1)
    bags = partial(F.embedding_bag, column, x, starts, mode="sum", include_last_offset=True)
    forms = {"embedding_bag": partial(bags, per_sample_weights=s.weights)}
    if s.suits_libraries:
        # One column goes to their routines for a vector.
        forms |= peers.sparse_times_plain(s.W, x.squeeze(1))
    elif s.mode is Mode.BACKWARD and s.shape[0] == s.shape[1]:
        forms[peers.csr_name()] = partial(csr_product(starts, column, s.indices, s.shape[0]), s.weights, x)
    return forms


@call("spmm, vector values", matrix, reads=("values", "x"), gradients=("values", "x"))
def _(s: Inputs) -> Forms:
    forms = {"pyhybrid": lambda: ph.spmm(s.A, 1, s.x), "index_add_": partial(_summed, s, torch.mul)}
    return forms | _with_scalar_weights(s) if s.scalar else forms


@call("@, scalar values", matrix, reads=("weights", "x"), gradients=("weights", "x"))
def _(s: Inputs) -> Forms:
    return {"pyhybrid": lambda: s.W @ s.x, **_with_scalar_weights(s)}


@call("einsum", moderate_matrix, reads=("weights", "x"), gradients=("weights", "x"))
def _(s: Inputs) -> Forms:
    equation = "ij,jc->ic" if s.dense else "ij,j->i"
    return {"pyhybrid": lambda: torch.einsum(equation, s.W, s.x), **_with_scalar_weights(s)}


@call("fused message", moderate_matrix, reads=("values", "x"), gradients=("values", "x"))
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: ph.spmm(s.A, 1, s.x, product=lambda a, x: torch.relu(a + x)),
        "index_add_": partial(_summed, s, lambda a, gathered: gathered.add_(a).relu_()),
    }


@call("score=", moderate_matrix, reads=("values", "x"), gradients=("values", "x"))
def _(s: Inputs) -> Forms:
    def plain() -> Tensor:
        gathered = s.x.index_select(0, s.column)
        _, weights, totals = exponentials(s.values * gathered, s.row, s.shape[0])
        # Only an empty row's total is below 1.
        return s.zeros(s.shape[0]).index_add_(0, s.row, weights * gathered) / totals.clamp_min(0.5)

    return {
        "pyhybrid": lambda: ph.contract("ij,j->i", s.A, s.x, score=torch.mul, product=lambda _, x: x),
        "index_add_": plain,
    }


@call("contract, sampled", matrix, reads=("x", "y"), gradients=("x", "y"))
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: ph.contract("i,j->ij", s.y, s.x, onto=s.A).values,
        "index_select": lambda: s.y.index_select(0, s.row).mul_(s.x.index_select(0, s.column)),
    }


@call(
    "Bilinear.dot",
    lambda case: matrix(case) and len(case.dense) == 1 and case.width < 64,
    reads=("values", "x"),
    gradients=("values", "x"),
)
def _(s: Inputs) -> Forms:
    dot = ph.Bilinear.dot(s.dense[0])
    return {
        "pyhybrid": lambda: ph.spmm(s.A, 1, s.x, product=dot),
        "index_add_": lambda: s.x.new_zeros(s.shape[0]).index_add_(
            0, s.row, (s.values * s.x.index_select(0, s.column)).sum(1)
        ),
    }


@call("unpooling", reads=("x",), gradients=("x",))
def _(s: Inputs) -> Forms:
    last = len(s.shape) - 1
    return {
        "pyhybrid": lambda: s.A.unpooling_fromdense1dim(last, s.x).values,
        "index_select": lambda: s.x.index_select(0, s.column),
    }
