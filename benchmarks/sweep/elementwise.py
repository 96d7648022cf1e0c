"""Functions of each entry, on one pattern or two."""

import torch
from torch import Tensor

import pyhybrid as ph
from benchmarks.peers import OnEntries
from benchmarks.sweep.calls import Forms, call
from benchmarks.sweep.cases import Inputs, Mode


def _places(s: Inputs, entries: ph.SparseTensor, among: ph.SparseTensor) -> Tensor:
    """Return where the entries of one tensor are in another, which has them all."""
    return torch.searchsorted(*(ph.indicehash_tight(X.indices, s.shape) for X in (among, entries)))


@call("+ on two patterns", reads=("A", "B"), gradients=("values", "other_values"))
def _(s: Inputs) -> Forms:
    forms = {"pyhybrid": lambda: s.A + s.B}
    if s.mode is not Mode.FIRST:
        union = s.A + s.B
        left, right = _places(s, s.A, union), _places(s, s.B, union)
        forms["index_add_"] = lambda: OnEntries(
            union, s.zeros(union.nnz).index_copy_(0, left, s.values).index_add_(0, right, s.other_values)
        )
    if s.mode is not Mode.BACKWARD:
        forms["torch.sparse"] = lambda: (s.coo[0] + s.coo[1]).coalesce()
    return forms | s.libraries(lambda A, B: A + B, lambda A, B: A.add(B), both=True)


@call("spsphadamard", reads=("A",), gradients=("values", "other_values"))
def _(s: Inputs) -> Forms:
    forms = {"pyhybrid": lambda: ph.spsphadamard(s.A, s.B)}
    if s.mode is Mode.FIRST:
        forms |= s.by_sorting(lambda: (s.coo[0] * s.coo[1]).coalesce())
    else:
        common = ph.spsphadamard(s.A, s.B)
        left, right = _places(s, common, s.A), _places(s, common, s.B)
        forms["index_select"] = lambda: OnEntries(
            common, s.values.index_select(0, left).mul_(s.other_values.index_select(0, right))
        )
    return forms | s.libraries(lambda A, B: A.multiply(B), lambda A, B: A.multiply(B), both=True)


@call("elementwise", gradients=("values",), caches=False)
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: torch.relu(2 * s.A + s.A).values,
        "on the values": lambda: torch.relu(2 * s.values + s.values),
    }


@call("catvalue", lambda case: bool(case.dense), gradients=("values",), caches=False)
def _(s: Inputs) -> Forms:
    return {"pyhybrid": lambda: s.A.catvalue(s.A).values, "on the values": lambda: torch.cat([s.values, s.values], -1)}
