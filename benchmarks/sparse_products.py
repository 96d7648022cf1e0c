"""Products of sparse tensors with each other and with plain ones."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import OURS, Row, Workload, compiled, copy_of, forward_only, nbytes, with_backward
from benchmarks.inputs import Graph, Source, pointers, random_graph
from benchmarks.peers import built_for_the_device, comparable, sparse_times_plain
from pyhybrid import SparseTensor, contract, spmm
from pyhybrid._engine import lookup
from pyhybrid._planning.structures import Pattern

CHANNELS = 128
Message = Callable[[Tensor, Tensor], Tensor]


def join_and_filter(left: Tensor, right: Tensor, target: Tensor, nodes: int) -> Tensor:
    """List the terms of a product onto a target in plain torch, sorted by output. The indices are sorted."""
    starts = F.pad(torch.bincount(right[0], minlength=nodes).cumsum(0), (1, 0))
    counts = starts.diff().index_select(0, left[1])
    i = torch.repeat_interleave(counts)
    shifts = starts.index_select(0, left[1]) + counts - counts.cumsum(0)
    j = torch.arange(len(i), device=i.device) + shifts.index_select(0, i)
    keys, wanted = left[0].index_select(0, i) * nodes + right[1].index_select(0, j), target[0] * nodes + target[1]
    out = torch.searchsorted(wanted, keys).clamp_(max=len(wanted) - 1)
    kept = (wanted.index_select(0, out) == keys).nonzero()[:, 0]
    out, order = out.index_select(0, kept).sort(stable=True)
    kept = kept.index_select(0, order)
    return torch.stack([out, i.index_select(0, kept), j.index_select(0, kept)])


def gather_scatter(
    terms: Tensor, rows: int, aggr: str, message: Message = torch.mul
) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Return the peers' forms of a product whose terms are known and sorted by output."""
    out, i, j = terms.contiguous()
    starts = pointers(out, rows)

    def messages(x: Tensor, y: Tensor) -> Tensor:
        return message(x.index_select(0, i), y.index_select(0, j))

    def plain(x: Tensor, y: Tensor) -> Tensor:
        values = messages(x, y)
        zeros = values.new_zeros(rows, values.shape[1])
        if aggr == "sum":
            return zeros.index_add_(0, out, values)
        return zeros.scatter_reduce_(0, out[:, None].expand_as(values), values, "amax", include_self=False)

    peers = {"index_add_" if aggr == "sum" else "scatter_reduce": plain, "torch.compile": compiled(plain)}
    if torch_scatter := built_for_the_device("torch_scatter"):
        peers["torch_scatter"] = lambda x, y: torch_scatter.segment_csr(messages(x, y), starts, reduce=aggr)
    return peers


def _tuple_product(
    source: Source, square: bool, aggr: str, fresh: bool, backward: bool, molecules: int = 128
) -> Workload:
    nodes, edges, tuples = source.batch(molecules)
    right, shape = tuples if square else edges, (nodes, nodes)
    x, a = torch.randn(tuples.shape[1], CHANNELS), torch.randn(right.shape[1], CHANNELS)
    warm = SparseTensor(tuples, None, shape), SparseTensor(right, None, shape)

    def ours(x: Tensor, a: Tensor) -> Tensor | None:
        if fresh:
            X = SparseTensor(tuples.clone(), x, shape)
            A = X.with_values(a) if square else SparseTensor(edges.clone(), a, shape)
        else:
            X, A = warm[0].with_values(x), warm[1].with_values(a)
        return contract("ik,kj->ij", X, A, onto=X, aggr=aggr).values

    peers = gather_scatter(join_and_filter(tuples, right, tuples, nodes), len(x), aggr)
    return (with_backward if backward else forward_only)({"pyhybrid": ours, **peers}, x, a)


def _beside_a_copy(source: Source) -> Workload:
    """Return X·A on far more than a GPU's cache holds, beside a copy that moves as many bytes as it must."""
    workload = _tuple_product(source, False, "sum", fresh=False, backward=False, molecules=2048)
    contenders = {name: workload.contenders[name] for name in (OURS, "index_add_")}
    copy = copy_of(workload.read + nbytes(contenders[OURS]()), torch.get_default_device())
    return workload._replace(contenders=contenders, yardsticks={"a copy": copy})


def _plan(source: Source, square: bool) -> Workload:
    nodes, edges, tuples = source.batch(128)
    right = tuples if square else edges

    def ours() -> Any:
        X = Pattern(tuples, (nodes, nodes))
        return lookup.plan_onto("ik,kj->ij", X, X, X if square else Pattern(edges, X.shape))

    join = partial(join_and_filter, tuples, right, tuples, nodes)
    indices = [tuples] if square else [tuples, edges]
    return Workload({"pyhybrid": ours, "join in torch": join}, nbytes(indices), nbytes(join().int()))


def _spmm(nodes: int, edges: int, skew: float, backward: bool) -> Workload:
    indices = random_graph(nodes, edges, skew)
    (row, column), shape = indices, (nodes, nodes)
    A, starts = SparseTensor(indices, None, shape), pointers(row, nodes)
    starts32, column32 = starts.int(), column.int()
    forms = {
        "pyhybrid": lambda w, x: spmm(A.with_values(w), 1, x),
        "embedding_bag": lambda w, x: F.embedding_bag(
            column32, x, starts32, mode="sum", per_sample_weights=w, include_last_offset=True
        ),
        "index_add_": lambda w, x: torch.zeros_like(x).index_add_(0, row, w[:, None] * x.index_select(0, column)),
        "cuSPARSE" if row.is_cuda else "torch CSR": csr_product(starts32, column32, indices, nodes),
    }
    if torch_sparse := built_for_the_device("torch_sparse"):
        matrix = torch_sparse.SparseTensor(row=row, col=column, sparse_sizes=shape, is_sorted=True).fill_cache_()
        forms["torch_sparse"] = lambda w, x: matrix.set_value(w, "coo") @ x
    return (with_backward if backward else forward_only)(forms, torch.randn(len(row)), torch.randn(nodes, 64))


def csr_product(starts: Tensor, column: Tensor, indices: Tensor, nodes: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Return torch's CSR product in its best form: with a cached transpose, and a sampled product for the weights."""
    order = indices[1].argsort(stable=True)
    flipped = pointers(indices[1][order], nodes).int(), indices[0][order].int()

    def matrix(structure: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(
            *structure, weights, (nodes, nodes), device=weights.device, check_invariants=False
        )

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, w: Tensor, x: Tensor) -> Tensor:
            ctx.save_for_backward(w, x)
            return matrix((starts, column), w) @ x

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
            w, x = ctx.saved_tensors
            sampled = torch.sparse.sampled_addmm(matrix((starts, column), w), upstream, x.T, beta=0)
            return sampled.values(), matrix(flipped, w.index_select(0, order)) @ upstream

    return Product.apply


def times_a_vector(graph: Callable[[], Graph]) -> Workload:
    """Return the product of a graph's matrix, with scalar weights, and a vector."""
    indices, nodes = graph()
    A = SparseTensor(indices.to(torch.get_default_device()), torch.randn(indices.shape[1]), (nodes, nodes))
    x = torch.randn(nodes)
    return Workload({"pyhybrid": lambda: A @ x, **sparse_times_plain(A, x)}, nbytes(A, x))


def _listed(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result.listed()


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads."""
    for name, square, warm, fresh in (("X·A", False, 10, 6), ("X·X", True, 20, 25)):
        build = partial(_tuple_product, source, square)
        yield Row(f"{name} onto X, forward", partial(build, "sum", False, False))
        yield Row(f"{name} onto X, with backward", partial(build, "sum", False, True), warm, 2)
        yield Row(
            f"{name} onto X, fresh plan, with backward",
            partial(build, "sum", True, True),
            fresh,
            shown_on_gpu=not square,
        )
        yield Row(f"{name} onto X, max, with backward", partial(build, "max", False, True), 8, 2)
        yield Row(f"{name} onto X, the plan alone", partial(_plan, source, square), 10, None, _listed)
    if torch.get_default_device().type != "cpu":
        yield Row("X·A onto X, 2,048 molecules, beside a copy", partial(_beside_a_copy, source), None, 0.6)
    for name, graph in (("uniform", (100_000, 1_000_000, 1.0)), ("hubs", (20_000, 400_000, 3.0))):
        yield Row(f"spmm, scalar weights, {name}, forward", partial(_spmm, *graph, False), 1)
        yield Row(f"spmm, scalar weights, {name}, with backward", partial(_spmm, *graph, True), 2, 1)
    graphs = {name: partial(source.networks.get, name) for name in source.networks}
    for name, graph in {"uniform": lambda: Graph(random_graph(100_000, 1_000_000), 100_000), **graphs}.items():
        yield Row(f"sparse times a vector, {name}", partial(times_a_vector, graph), 1, None, comparable)
