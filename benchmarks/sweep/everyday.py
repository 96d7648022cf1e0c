"""Entries, matrices, order, losses, norms and attention.

To keep the sweep short, each call takes only the case that fits it best: scalars for a matrix, channels for a layer.
"""

import functools
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pyhybrid as ph
from benchmarks.peers import OnEntries, installed
from benchmarks.sweep.calls import Forms, call
from benchmarks.sweep.cases import Inputs
from benchmarks.sweep.reductions import exponentials

_HEADS = 4
_FEATURES = 16


_matrix_call = functools.partial(call, applies=lambda case: case.name == "1 channel", caches=False)
_layer_call = functools.partial(call, applies=lambda case: case.name == "17 channels", caches=False)
_masked_call = functools.partial(_layer_call, reads=("M",), gradients=("padded",))


def _scipy() -> Any:
    return importlib.import_module("scipy.sparse")


def _coo(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Wrap sorted entries, with no check."""
    return torch.sparse_coo_tensor(indices, values, shape + values.shape[1:], is_coalesced=True, check_invariants=False)


def _where(s: Inputs, flags: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coordinates and the places of the flagged entries."""
    places = flags.nonzero()[:, 0]
    return s.indices.index_select(1, places), places


def _moved(s: Inputs, indices: Tensor, places: Tensor) -> Tensor:
    return _coo(indices, s.weights.index_select(0, places), s.shape)


@_matrix_call("filter")
def _(s: Inputs) -> Forms:
    flags = torch.rand(s.nnz) < 0.7
    return {"pyhybrid": lambda: s.W.filter(flags), "index_select": lambda: _moved(s, *_where(s, flags))}


@_matrix_call("triu", caches=True)
def _(s: Inputs) -> Forms:
    kept = s.precomputed(lambda: _where(s, s.column >= s.row))
    return {
        "pyhybrid": lambda: s.W.triu(),
        "index_select": lambda: _moved(s, *kept()),
        **s.libraries(lambda A: _scipy().triu(A, format="csr"), lambda A: A.triu()),
    }


@_matrix_call("flip", caches=True)
def _(s: Inputs) -> Forms:
    @s.precomputed
    def flipped() -> tuple[Tensor, Tensor]:
        rows, order = (s.shape[0] - 1 - s.row).sort(stable=True)
        return torch.stack([rows, s.column[order]]), order

    by_scipy = s.libraries(lambda A: A[::-1])
    return {"pyhybrid": lambda: s.W.flip(0), "index_select": lambda: _moved(s, *flipped()), **by_scipy}


@_matrix_call("set_diagonal", caches=True)
def _(s: Inputs) -> Forms:
    nodes = torch.arange(min(s.shape))
    loops = _coo(torch.stack([nodes, nodes]), s.weights.new_ones(len(nodes)), s.shape)
    others = s.precomputed(lambda: _where(s, s.row != s.column))

    def by_scipy(A: Any) -> Any:
        A = A.copy()
        A.setdiag(1)
        return A

    forms = {"pyhybrid": lambda: s.W.set_diagonal(1), "torch.sparse": lambda: _moved(s, *others()) + loops}
    return forms | s.libraries(by_scipy)


@_matrix_call("block_diag", reads=("A", "B"))
def _(s: Inputs) -> Forms:
    other = s.B.indices
    shift = torch.tensor(s.shape)[:, None]
    shape = tuple(2 * size for size in s.shape)
    return {
        "pyhybrid": lambda: torch.block_diag(s.A, s.B),
        "cat": lambda: _coo(torch.cat([s.indices, other + shift], 1), torch.cat([s.values, s.other_values]), shape),
        **s.libraries(lambda A, B: _scipy().block_diag([A, B], "csr"), both=True),
    }


@_matrix_call("kron")
def _(s: Inputs) -> Forms:
    block = torch.tensor([2.0, 3.0])
    small = ph.SparseTensor([[0, 1], [1, 0]], block)
    places = small.indices

    def by_sorting() -> Tensor:
        indices = (2 * s.indices[:, :, None] + places[:, None]).flatten(1)
        values = torch.outer(s.weights, block).flatten()
        return torch.sparse_coo_tensor(
            indices, values, [2 * size for size in s.shape], check_invariants=False
        ).coalesce()

    return {
        "pyhybrid": lambda: torch.kron(s.W, small),
        **s.by_sorting(by_sorting),
        **s.libraries(lambda A: _scipy().kron(A, _scipy().csr_array([[0, 2], [3, 0]], dtype=A.dtype), "csr")),
    }


def _order_in_rows(s: Inputs, descending: bool = False) -> Tensor:
    """Return the entries in the order of their rows, and then of their weights."""
    order = s.weights.argsort(descending=descending, stable=True)
    return order[s.row[order].argsort(stable=True)]


@_matrix_call("sort", caches=True)
def _(s: Inputs) -> Forms:
    return {"pyhybrid": lambda: s.W.sort(1).values.values, "two sorts": lambda: s.weights[_order_in_rows(s)]}


@_matrix_call("topk")
def _(s: Inputs) -> Forms:
    leading = s.precomputed(lambda: (torch.arange(s.nnz) - s.starts[s.row] < 3).nonzero()[:, 0])
    return {
        "pyhybrid": lambda: s.W.topk(3, 1).values.values,
        "two sorts": lambda: s.weights[_order_in_rows(s, descending=True)[leading()]],
    }


@_matrix_call("median")
def _(s: Inputs) -> Forms:
    def by_sorting() -> Tensor:
        counts = s.starts.diff()
        middles = s.starts[:-1] + (counts - 1) // 2
        return s.weights[_order_in_rows(s)[middles]].masked_fill(counts == 0, 0)

    return {"pyhybrid": lambda: s.W.median(1).values, "two sorts": by_sorting}


@_matrix_call("cumsum")
def _(s: Inputs) -> Forms:
    def by_differences() -> OnEntries:
        # In float32, the total of all earlier rows would drown a row's own sums.
        totals = s.weights.cumsum(0, dtype=torch.float64)
        return OnEntries(s.W, (totals - F.pad(totals, (1, 0))[s.starts[:-1]][s.row]).to(s.weights.dtype))

    return {"pyhybrid": lambda: s.W.cumsum(1), "one cumsum": by_differences}


def _row_norms(s: Inputs) -> Tensor:
    return s.weights.new_zeros(s.shape[0]).index_add_(0, s.row, s.weights.square()).sqrt()


@_matrix_call("norm")
def _(s: Inputs) -> Forms:
    by_scipy = s.libraries(lambda A: _scipy().linalg.norm(A, axis=1))
    return {"pyhybrid": lambda: s.W.norm(dim=1), "index_add_": lambda: _row_norms(s), **by_scipy}


@_matrix_call("normalize")
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: F.normalize(s.W, dim=1).values,
        "index_add_": lambda: s.weights / _row_norms(s).clamp_min(1e-12).index_select(0, s.row),
    }


@_masked_call("masked gather", gradients=())
def _(s: Inputs) -> Forms:
    index = torch.randint(s.mask.shape[2], s.padded.shape)

    def plain() -> Tensor:
        return s.padded.gather(2, index).masked_fill_(s.padding.expand_as(index).gather(2, index), 0)

    return {"pyhybrid": lambda: s.M.gather(2, index).data, "gather": plain}


@_masked_call("masked mse_loss")
def _(s: Inputs) -> Forms:
    target = torch.randn_like(s.padded)
    count = s.precomputed(lambda: s.mask.sum() * s.case.width)
    return {
        "pyhybrid": lambda: F.mse_loss(s.M, target),
        "masked_fill": lambda: (s.padded - target).masked_fill_(s.padding, 0).square().sum() / count(),
        "indexing": lambda: F.mse_loss(s.padded[s.mask], target[s.mask]),
    }


@_masked_call("masked cross_entropy")
def _(s: Inputs) -> Forms:
    labels = torch.randint(s.case.width, s.mask.shape)

    def by_ignoring() -> Tensor:
        scores = s.padded.masked_fill(s.padding, 0).flatten(0, 2)
        return F.cross_entropy(scores, labels.masked_fill(~s.mask, -100).flatten())

    return {
        "pyhybrid": lambda: F.cross_entropy(s.M.flatten(0, 2), labels.flatten()),
        "ignore_index": by_ignoring,
        "indexing": lambda: F.cross_entropy(s.padded[s.mask], labels[s.mask]),
    }


@_masked_call("masked attention")
def _(s: Inputs) -> Forms:
    def ours() -> Tensor:
        return F.scaled_dot_product_attention(s.M, s.M, s.M).data

    def plain() -> Tensor:
        tokens = s.padded.masked_fill(s.padding, 0)
        return F.scaled_dot_product_attention(tokens, tokens, tokens, s.mask[:, :, None]).masked_fill(s.padding, 0)

    return {"pyhybrid": ours, "attn_mask": plain}


@_layer_call("attention over a sparse mask", reads=())
def _(s: Inputs) -> Forms:
    pairs = ph.SparseTensor(s.indices, shape=s.shape)
    queries = torch.randn(s.shape[0], _HEADS, _FEATURES)
    keys, values = torch.randn(2, s.shape[1], _HEADS, _FEATURES)

    def ours() -> Tensor:
        heads_first = [part.transpose(0, 1) for part in (queries, keys, values)]
        return F.scaled_dot_product_attention(*heads_first, pairs).transpose(0, 1)

    def by_edges() -> Tensor:
        scores = (queries.index_select(0, s.row) * keys.index_select(0, s.column)).sum(-1, keepdim=True)
        _, weights, totals = exponentials(scores / _FEATURES**0.5, s.row, s.shape[0])
        messages = values.index_select(0, s.column).mul_(weights / totals.index_select(0, s.row))
        return torch.zeros_like(queries).index_add_(0, s.row, messages)

    return {"pyhybrid": ours, "index_add_": by_edges}


@_layer_call("scatter by an index of several dims", caches=True)
def _(s: Inputs) -> Forms:
    size = s.shape[0]
    source = s.values
    given = torch.randint(size, source.shape)
    index = s.argument(given)
    forms = {
        "pyhybrid": lambda: ph.torch_scatter_reduce(0, source, index(), size),
        "scatter_add_": lambda: source.new_zeros(size, source.shape[1]).scatter_add_(0, given, source),
    }
    if torch_scatter := installed("torch_scatter"):
        forms["torch_scatter"] = lambda: torch_scatter.scatter(source, given, 0, dim_size=size)
    return forms
