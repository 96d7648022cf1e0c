"""Products of two sparse tensors, and PygHO's lists of their terms."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import pyhybrid as ph
from benchmarks import peers
from benchmarks.sparse_products import join_and_filter
from benchmarks.sweep.calls import Forms, call, new_pattern
from benchmarks.sweep.cases import Case, Inputs


def _few_terms(case: Case) -> bool:
    """Tell whether torch can list the terms of A·A in a fraction of a second."""
    return case.terms <= 5e6


def _all_terms(s: Inputs) -> tuple[Tensor, Tensor]:
    """Return the indices of A·A and its terms, as `spspmm_ind` does."""
    counts = s.starts.diff()[s.column]
    i = torch.repeat_interleave(counts)
    j = torch.arange(len(i)) + (s.starts[s.column] + counts - counts.cumsum(0))[i]
    keys, order = (s.row[i] * s.shape[1] + s.column[j]).sort(stable=True)
    keys, out = keys.unique_consecutive(return_inverse=True)
    return torch.stack([keys // s.shape[1], keys % s.shape[1]]), torch.stack([out, i[order], j[order]])


def _terms_onto_itself(s: Inputs) -> Tensor:
    return join_and_filter(s.indices, s.indices, s.indices, s.shape[0])


def _summed(s: Inputs, terms: Tensor, rows: int) -> Tensor:
    out, i, j = terms
    return s.zeros(rows).index_add_(0, out, s.values.index_select(0, i) * s.values.index_select(0, j))


def _peers_onto_itself(s: Inputs, terms: Callable[[], Tensor]) -> Forms:
    pattern = s.A
    forms = {"index_add_": lambda: peers.OnEntries(pattern, _summed(s, terms(), s.nnz))}
    return forms | peers.squares_onto_itself(s.W, s.precomputed) if s.scalar else forms


@call("spspmm onto a pattern", lambda case: case.terms <= 2e7, gradients=("values",))
def _(s: Inputs) -> Forms:
    target = s.argument(s.A.indices)
    return {
        "pyhybrid": lambda: ph.spspmm(s.A, 1, s.A, 0, tar_ind=target()),
        **_peers_onto_itself(s, s.precomputed(partial(_terms_onto_itself, s))),
    }


@call("spspmpnn", _few_terms, gradients=("values",))
def _(s: Inputs) -> Forms:
    out, i, j = terms = _terms_onto_itself(s)
    acd = s.argument(terms)

    def plain() -> Tensor:
        a, b, c = (s.values.index_select(0, index) for index in (i, j, out))
        return s.zeros(s.nnz).index_add_(0, out, c.addcmul_(a, b))

    return {
        "pyhybrid": lambda: ph.spspmpnn(s.A, 1, s.A, 0, s.A, acd(), lambda a, b, c, _: a * b + c).values,
        "index_add_": plain,
    }


# With scalar weights, most of the cases with channels would be one and the same.
@call(
    "sparse @ sparse",
    lambda case: case.terms <= 2e7 and (case.width < 10 or case.dtype is torch.float64 or bool(case.threads)),
    reads=("weights",),
    gradients=("weights",),
)
def _(s: Inputs) -> Forms:
    forms = {"pyhybrid": lambda: s.W @ s.W}
    if s.suits_libraries:
        return forms | peers.squares(s.W)
    indices, (out, i, j) = _all_terms(s)
    return forms | {
        "index_add_": lambda: s.weights.new_zeros(indices.shape[1]).index_add_(
            0, out, s.weights.index_select(0, i) * s.weights.index_select(0, j)
        )
    }


@call("spspmm, unrestricted", lambda case: case.width > 1 and case.terms * case.width <= 4e7, gradients=("values",))
def _(s: Inputs) -> Forms:
    listed = s.precomputed(partial(_all_terms, s))

    def plain() -> Tensor:
        indices, terms = listed()
        return _summed(s, terms, indices.shape[1])

    return {"pyhybrid": lambda: ph.spspmm(s.A, 1, s.A, 0).values, "index_add_": plain}


def _listable(case: Case) -> bool:
    return _few_terms(case) and new_pattern(case)


@call("spspmm_ind", _listable, reads=("indices",), caches=False)
def _(s: Inputs) -> Forms:
    return {"pyhybrid": lambda: ph.spspmm_ind(s.indices, 1, s.indices, 0), "join in torch": partial(_all_terms, s)}


@call("filterind", _listable, reads=("indices",), caches=False)
def _(s: Inputs) -> Forms:
    indices, terms = _all_terms(s)

    def plain() -> Tensor:
        wanted, keys = s.row * s.shape[1] + s.column, indices[0] * s.shape[1] + indices[1]
        places = torch.searchsorted(wanted, keys).clamp_(max=s.nnz - 1)
        kept = (wanted.index_select(0, places) == keys).index_select(0, terms[0]).nonzero()[:, 0]
        out, i, j = (row.index_select(0, kept) for row in terms)
        return torch.stack([places.index_select(0, out), i, j])

    return {"pyhybrid": lambda: ph.filterind(s.indices, indices, terms), "searchsorted": plain}
