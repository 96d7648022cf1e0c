"""Functions of each entry, on one pattern or two."""

import torch

import pyhybrid as ph
from benchmarks.peers import finished
from benchmarks.sweep.calls import Forms, call
from benchmarks.sweep.cases import Inputs


@call("+ on two patterns", reads=("A", "B"))
def _(s: Inputs) -> Forms:
    forms = {"pyhybrid": lambda: s.A + s.B, "torch.sparse": lambda: (s.coo[0] + s.coo[1]).coalesce()}
    return forms | s.libraries(lambda A, B: A + B, lambda A, B: finished(A.ewise_add(B, "plus")), both=True)


@call("spsphadamard", reads=("A",))
def _(s: Inputs) -> Forms:
    forms = {"pyhybrid": lambda: ph.spsphadamard(s.A, s.B), **s.by_sorting(lambda: (s.coo[0] * s.coo[1]).coalesce())}
    return forms | s.libraries(lambda A, B: A.multiply(B), lambda A, B: finished(A.ewise_mult(B, "times")), both=True)


@call("elementwise", gradients=("values",), caches=False)
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: torch.relu(2 * s.A + s.A).values,
        "on the values": lambda: torch.relu(2 * s.values + s.values),
    }


@call("catvalue", lambda case: bool(case.dense), gradients=("values",), caches=False)
def _(s: Inputs) -> Forms:
    return {"pyhybrid": lambda: s.A.catvalue(s.A).values, "on the values": lambda: torch.cat([s.values, s.values], -1)}
