"""Products of more than two operands: attention on graphs and on triangles, and MTTKRP."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import OURS, Row, Workload, compiled, with_backward, without_padding
from benchmarks.inputs import Source, pointers
from benchmarks.peers import installed
from benchmarks.sparse_products import join_and_filter
from pyhybrid import MaskedTensor, SparseTensor, contract

HEADS, WIDTH = 8, 16
_SCALE = WIDTH**-0.5
_RANK = 32
_ALL_PAIRS_OF = 16
#: Up to here a dense attention with a mask is a peer to reckon with.
_MOST_NODES_FOR_DENSE = 8192

#: Takes a workload's inputs, and returns each term's score `[terms, heads]` and value `[terms, heads, width]`.
Terms = Callable[..., tuple[Tensor, Tensor]]


def _features(count: int, *rows: int) -> list[Tensor]:
    return [torch.randn(*rows, HEADS, WIDTH) for _ in range(count)]


def _dot(q: Tensor, k: Tensor) -> Tensor:
    return (q * k).sum(-1, keepdim=True) * _SCALE


def _listed_attention(terms: Terms, out: Tensor, rows: int) -> dict[str, Callable[..., Tensor]]:
    """Return the peers' forms of an attention whose terms are known, and sorted by their output row `out`."""
    starts = pointers(out, rows)
    wide = out[:, None].expand(-1, HEADS)

    def plain(*inputs: Tensor) -> Tensor:
        scores, values = terms(*inputs)
        peaks = scores.new_zeros(rows, HEADS).scatter_reduce_(0, wide, scores.detach(), "amax", include_self=False)
        weights = (scores - peaks.index_select(0, out)).exp()
        totals = torch.zeros_like(peaks).index_add_(0, out, weights)
        sums = values.new_zeros(rows, HEADS, WIDTH).index_add_(0, out, weights[..., None] * values)
        # Dividing the rows is cheaper than dividing the terms. Only an empty row's total is below 1.
        return sums / totals.clamp_min(0.5)[..., None]

    peers = {"index_add_": plain, "torch.compile": compiled(plain)}
    if geometric := installed("torch_geometric"):

        def by_geometric(*inputs: Tensor) -> Tensor:
            scores, values = terms(*inputs)
            weights = geometric.utils.softmax(scores, ptr=starts)
            return geometric.utils.segment(weights[..., None] * values, starts)

        peers["PyG"] = by_geometric
    return peers


def _dot_product(source: Source) -> Workload:
    edges, nodes = source.network
    row, column = edges = edges.to(torch.get_default_device())
    A = SparseTensor(edges, None, (nodes, nodes))

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return contract("ij,i,j,j->i", A, q, k, v, score=lambda _, q, k, v: _dot(q, k), product=lambda _, q, k, v: v)

    def terms(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return _dot(q.index_select(0, row), k.index_select(0, column))[..., 0], v.index_select(0, column)

    forms = {OURS: ours, **_listed_attention(terms, row, nodes)}
    if nodes <= _MOST_NODES_FOR_DENSE:
        bias = torch.full((nodes, nodes), -math.inf).index_put_((row, column), torch.zeros(()))

        def dense(*inputs: Tensor) -> Tensor:
            by_head = [tensor.transpose(0, 1)[None] for tensor in inputs]
            return F.scaled_dot_product_attention(*by_head, attn_mask=bias)[0].transpose(0, 1)

        forms["dense attention"] = dense
    upstream, *inputs = _features(4, nodes)
    return with_backward(forms, *inputs, upstream=upstream)


def _gatv2(source: Source) -> Workload:
    edges, nodes = source.network
    row, column = edges = edges.to(torch.get_default_device())
    A = SparseTensor(edges, None, (nodes, nodes))

    def ours(left: Tensor, right: Tensor, att: Tensor) -> Tensor:
        def score(_: Tensor, left: Tensor, right: Tensor) -> Tensor:
            return (F.leaky_relu(left + right, 0.2) * att).sum(-1, keepdim=True)

        return contract("ij,i,j->i", A, left, right, score=score, product=lambda _, left, right: right)

    def terms(left: Tensor, right: Tensor, att: Tensor) -> tuple[Tensor, Tensor]:
        neighbours = right.index_select(0, column)
        return (F.leaky_relu(left.index_select(0, row) + neighbours, 0.2) * att).sum(-1), neighbours

    upstream, left, right = _features(3, nodes)
    forms = {OURS: ours, **_listed_attention(terms, row, nodes)}
    return with_backward(forms, left, right, _SCALE * torch.randn(HEADS, WIDTH), upstream=upstream)


def _triangular(equation: str, *operands: SparseTensor | MaskedTensor) -> SparseTensor | MaskedTensor:
    return contract(
        equation, *operands, onto=operands[0], score=lambda q, k, u, v: _dot(q, k), product=lambda q, k, u, v: u * v
    )


def _sparse_triangular(X: SparseTensor, *inputs: Tensor) -> Tensor:
    return _triangular("ik,kj,ik,kj->ij", *map(X.with_values, inputs)).values


def _listed_triangular(tuples: Tensor, nodes: int) -> dict[str, Callable[..., Tensor]]:
    out, first, second = join_and_filter(tuples, tuples, tuples, nodes)

    def terms(q: Tensor, k: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        scores = _dot(q.index_select(0, first), k.index_select(0, second))[..., 0]
        return scores, u.index_select(0, first) * v.index_select(0, second)

    return _listed_attention(terms, out, tuples.shape[1])


def _on_tuples(source: Source) -> Workload:
    nodes, _, tuples = source.batch(128)
    X = SparseTensor(tuples, None, (nodes, nodes))
    upstream, *inputs = _features(5, X.nnz)
    forms = {OURS: partial(_sparse_triangular, X), **_listed_triangular(tuples, nodes)}
    return with_backward(forms, *inputs, upstream=upstream)


def _on_all_pairs(source: Source, layout: str) -> Workload:
    """Give each contender the same numbers in its own layout: padded, or one row a pair."""
    mask = source.padded(_ALL_PAIRS_OF)[1]
    present = mask.diagonal(0, 1, 2)
    bias = torch.zeros(present.shape).masked_fill_(~present, -math.inf)[:, None, :, None, None]

    def dense(q: Tensor, k: Tensor, u: Tensor, v: Tensor) -> Tensor:
        # The dims are batch, i, k, j, head and width.
        weights = (_dot(q[:, :, :, None], k[:, None])[..., 0] + bias).softmax(2)
        return (weights[..., None] * u[:, :, :, None] * v[:, None]).sum(2)

    def masked(*inputs: Tensor) -> Tensor:
        return _triangular("bik,bkj,bik,bkj->bij", *[MaskedTensor(tensor, mask) for tensor in inputs]).data

    upstream, *inputs = padded = [tensor * mask[..., None, None] for tensor in _features(5, *mask.shape)]
    forms = {OURS: masked, "dense": dense, "dense torch.compile": compiled(dense)}
    on_padded = without_padding(with_backward(forms, *inputs, upstream=upstream), padded, mask)

    nodes = int(present.sum())
    numbers = present.flatten().cumsum(0).view_as(present) - 1
    graph, row, column = mask.nonzero().T
    pairs = torch.stack([numbers[graph, row], numbers[graph, column]])
    X = SparseTensor(pairs, None, (nodes, nodes))
    forms = {OURS: partial(_sparse_triangular, X), **_listed_triangular(pairs, nodes)}
    on_rows = with_backward(forms, *[tensor[mask] for tensor in inputs], upstream=upstream[mask])

    chosen = on_padded if layout == "masked" else on_rows
    return chosen._replace(contenders=on_padded.contenders | on_rows.contenders | {OURS: chosen.contenders[OURS]})


def _one_row_a_pair(source: Source, results: list[Tensor]) -> list[Tensor]:
    mask = source.padded(_ALL_PAIRS_OF)[1]
    return [tensor[mask] if tensor.ndim > 3 else tensor for tensor in results]


def mttkrp(shape: tuple[int, ...], entries: int) -> Workload:
    """Return the product of a random sparse tensor with a factor for each mode but the first."""
    T = SparseTensor(torch.stack([torch.randint(size, (entries,)) for size in shape]), torch.randn(entries), shape)
    labels = "ijkl"[: len(shape)]
    row, *columns = T.indices.clone()
    weights = T.values[:, None]

    def plain(*factors: Tensor) -> Tensor:
        terms = weights
        for factor, column in zip(factors, columns, strict=True):
            terms = terms * factor.index_select(0, column)
        return terms.new_zeros(shape[0], _RANK).index_add_(0, row, terms)

    forms = {
        OURS: partial(contract, f"{labels},{','.join(labels[1:])}->i", T),
        "index_add_": plain,
        "torch.compile": compiled(plain),
    }
    factors = [torch.randn(size, _RANK) for size in shape[1:]]
    workload = with_backward(forms, *factors, upstream=torch.randn(shape[0], _RANK))
    return workload._replace(read=workload.read + weights.nbytes)


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads."""
    yield Row("dot-product attention, with backward", partial(_dot_product, source), 30, 2)
    yield Row("GATv2 attention, with backward", partial(_gatv2, source), 20, 2)
    yield Row("triangular attention, molecules, with backward", partial(_on_tuples, source), 20, 2)
    for layout in ("sparse", "masked"):
        name = f"triangular attention, all pairs, {layout}, with backward"
        yield Row(name, partial(_on_all_pairs, source, layout), 1.5, 2, partial(_one_row_a_pair, source))
    for shape in ((10_000, 8000, 6000), (10_000, 8000, 6000, 500)):
        yield Row(f"MTTKRP, {len(shape)} modes, with backward", partial(mttkrp, shape, 1_000_000), 4, 2)
