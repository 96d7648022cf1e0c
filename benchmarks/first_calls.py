"""Calls that find nothing cached: a new pattern, mask or index each time.

Every library starts from its own stored format, built outside the timing, and from nothing else.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import graphblas, operations, peers
from benchmarks.harness import GRAPHBLAS, Contender, Row, Workload, first_call, nbytes, renewed
from benchmarks.inputs import Graph, Source, random_graph
from benchmarks.peers import as_graphblas, comparable, on_the_cpu
from benchmarks.sparse_products import join_and_filter
from pyhybrid import MaskedTensor, SparseTensor, contract, spspmm, torch_scatter_reduce

#: A·A should be 2× as fast as its peers from this mean degree on, as on Facebook, and below it 1.5×, as on PubMed.
_HIGH_DEGREE = 16


def _weighted(indices: Tensor, nodes: int) -> SparseTensor:
    # Positive values never cancel, so that no library drops an entry. Equal ones would let GraphBLAS store just one.
    return SparseTensor(indices.to(torch.get_default_device()), torch.rand(indices.shape[1]) + 0.5, (nodes, nodes))


def _uncached(compute: Contender) -> Contender:
    return compute


def _product(A: SparseTensor, ours: Callable[[SparseTensor], SparseTensor], others: dict[str, Contender]) -> Workload:
    """Return a product of A with itself, which may take twice the memory of its result's values and int32 indices."""
    result = ours(renewed(A))
    workload = first_call(ours, lambda: [renewed(A)], others, operations.csr_bytes(A), operations.csr_bytes(result))
    return workload._replace(memory_limit=2 * (nbytes(result) + 8 * result.nnz))


def _matmul(A: SparseTensor) -> SparseTensor:
    return A @ A


def _onto_itself(A: SparseTensor) -> SparseTensor:
    return contract("ik,kj->ij", A, A, onto=A)


def _square(graph: Graph) -> Workload:
    A = _weighted(*graph)
    return _product(A, _matmul, peers.squares(A))


def _min_plus(graph: Graph) -> Workload:
    A = _weighted(*graph)
    stored = as_graphblas(A)
    ours = partial(contract, "ik,kj->ij", aggr="min", product=torch.add)
    return _product(A, lambda A: ours(A, A), {GRAPHBLAS: lambda: stored.mxm(stored, "min_plus")})


def _square_onto_itself(graph: Graph) -> Workload:
    A = _weighted(*graph)
    return _product(A, _onto_itself, peers.squares_onto_itself(A, _uncached))._replace(memory_limit=None)


def _with_backward(graph: Graph, onto: bool) -> Workload:
    """Return A·A and the gradient of A. GraphBLAS has no autograd, so its gradient is written out. It sorts both."""
    A, forward = _weighted(*graph), _onto_itself if onto else _matmul
    result = forward(renewed(A))
    upstream = result.with_values(torch.rand(result.nnz) + 0.5)
    leaf = A.with_values(A.values.clone().requires_grad_())

    def ours(A: SparseTensor) -> list[SparseTensor]:
        out = forward(A)
        return [out, A.with_values(*torch.autograd.grad(out.values, A.values, upstream.values))]

    coo, coo_upstream = A.to_torch_sparse_coo().requires_grad_(), upstream.to_torch_sparse_coo()

    def by_torch() -> list[Tensor]:
        out = torch.sparse.mm(coo, coo)
        out = out.sparse_mask(coo_upstream) if onto else out
        return [out, *torch.autograd.grad(out, coo, coo_upstream)]

    others = {"torch.sparse": by_torch}
    if on_the_cpu(graphblas.PACKAGE):
        stored, stored_upstream = as_graphblas(A), as_graphblas(upstream)

        def by_hand() -> list[object]:
            out = stored.mxm(stored, mask=stored if onto else None)
            gradient = stored_upstream.mxm(stored, mask=stored, transposed="right", wait=False)
            return [out, stored.mxm(stored_upstream, mask=stored, transposed="left", add_to=gradient)]

        others[GRAPHBLAS] = by_hand
    read, written = operations.csr_bytes(A) + nbytes(upstream), operations.csr_bytes(result) + nbytes(A)
    return first_call(ours, lambda: [renewed(leaf)], others, read, written)


def padded_product(size: int, scattered: bool) -> Workload:
    """Return `@` of two masked matrices. Their valid entries are a leading block, or else scattered."""
    if scattered:
        masks = torch.rand(2, size, size) < 0.75
    else:
        valid = torch.arange(size) < size * 7 // 8
        masks = (valid[:, None] & valid).repeat(2, 1, 1)
    x, y = torch.randn(2, size, size)

    def ours(left: Tensor, right: Tensor) -> MaskedTensor:
        return MaskedTensor(x, left) @ MaskedTensor(y, right)

    def plain(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return x.where(left, 0) @ y.where(right, 0), left.float() @ right.float() > 0

    others = {"two matrix products": partial(plain, *masks)}
    return first_call(ours, lambda: [mask.clone() for mask in masks], others, nbytes(x[masks[0]], y[masks[1]], masks))


def scatter(count: int, groups: int) -> Workload:
    """Return the sums of scalars by an unsorted index."""
    values, index = torch.randn(count), torch.randint(groups, (count,))
    others = {
        "index_add_": lambda: values.new_zeros(groups).index_add_(0, index, values),
        "scatter_add_": lambda: values.new_zeros(groups).scatter_add_(0, index, values),
        "bincount": lambda: torch.bincount(index, values, groups),
    }
    ours = partial(torch_scatter_reduce, 0, values, dim_size=groups)
    return first_call(ours, lambda: [index.clone()], others, nbytes(values, index))


def _named_product(graph: Callable[[], Graph], with_terms: bool, first: bool) -> Workload:
    """Return PygHO's spelling of A·A onto A. Peers get the terms if pyhybrid does, or has met these indices before."""
    scalars = _weighted(*graph())
    A, indices = scalars.with_values(scalars.values[:, None]), scalars.indices.clone()
    join = partial(join_and_filter, indices, indices, indices, A.shape[0])
    terms, values = join(), A.values
    known = with_terms or not first

    def plain() -> Tensor:
        out, i, j = terms if known else join()
        return torch.zeros_like(values).index_add_(0, out, values.index_select(0, i) * values.index_select(0, j))

    def ours(A: SparseTensor, tar_ind: Tensor, acd: Tensor | None) -> SparseTensor:
        return spspmm(A, 1, A, 0, tar_ind=tar_ind, acd=acd)

    def operands() -> list[object]:
        return [renewed(A), indices.clone(), terms.clone() if with_terms else None]

    others = {"index_add_": lambda: peers.OnEntries(A, plain()), **peers.squares_onto_itself(scalars, _uncached)}
    read = nbytes(values, indices, [terms] if with_terms else []) if first else nbytes(values)
    workload = first_call(ours, operands, others, read)
    return workload if first else workload._replace(prepare=None)


def look_up(nodes: int, entries: int, count: int) -> Workload:
    """Return the values at some pairs of a row and a column, half of which are stored."""
    A = _weighted(random_graph(nodes, entries), nodes).with_fill(0)
    stored = A.indices[:, torch.randint(A.nnz, (count // 2,))]
    pairs = torch.cat([stored, torch.randint(nodes, (2, count // 2))], 1)[:, torch.randperm(count)]
    matrix, (row, column) = peers.as_scipy(A), pairs.int().numpy()
    others = {"SciPy": lambda: matrix[row, column]}
    return first_call(lambda A, i, j: A[i, j], lambda: [renewed(A), *pairs.clone()], others, nbytes(pairs) + 4 * count)


def _as_plain(result: object) -> Tensor:
    return comparable(result.to_dense() if isinstance(result, SparseTensor) else result)


def _row(name: str, build: Callable[[], Workload], target: float, shown_on_gpu: bool = False) -> Row:
    return Row(f"first call, {name}", build, target, None, comparable, shown_on_gpu=shown_on_gpu)


def _products(name: str, graph: Graph) -> Iterator[Row]:
    crowded = graph.edge_index.shape[1] >= _HIGH_DEGREE * graph.num_nodes
    yield _row(f"A·A, {name}", partial(_square, graph), 2 if crowded else 1.5, shown_on_gpu=True)
    yield _row(f"A·A with backward, {name}", partial(_with_backward, graph, False), 1, shown_on_gpu=True)
    if on_the_cpu(graphblas.PACKAGE):
        yield _row(f"A·A, min-plus, {name}", partial(_min_plus, graph), 1.5)
    if on_the_cpu(graphblas.PACKAGE) or on_the_cpu("scipy"):
        yield _row(f"A·A onto A, {name}", partial(_square_onto_itself, graph), 2)
    yield _row(f"A·A onto A with backward, {name}", partial(_with_backward, graph, True), 1)


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads."""
    for name, graph in source.networks.items():
        yield from _products(name, graph)
    yield _row("padded 1024 × 1024 @", partial(padded_product, 1024, False), 1, shown_on_gpu=True)
    yield _row("1024 × 1024 @ with a random mask", partial(padded_product, 1024, True), 1)
    yield _row("scatter of ten million scalars", partial(scatter, 10_000_000, 700_000), 1, shown_on_gpu=True)

    def tuples() -> Graph:
        batch = source.batch(128)
        return Graph(batch.tuples, batch.nodes)

    for name, graph in (("random", lambda: Graph(random_graph(70_000, 900_000), 70_000)), ("molecules", tuples)):
        for argument, with_terms in (("tar_ind", False), ("acd", True)):
            build = partial(_named_product, graph, with_terms)
            yield _row(f"spspmm with {argument}, 1 channel, {name}", partial(build, True), 1)
            again = f"spspmm with the same {argument} again, 1 channel, {name}"
            yield Row(again, partial(build, False), 1, None, comparable)
    if on_the_cpu("scipy"):
        for name in ("permute", "stack 16", "index 20,000 rows"):
            yield _row(f"{name}, 2 million entries", partial(operations.structural, name, first=True), 1)
        build = partial(look_up, 100_000, 2_000_000, 4096)
        yield _row("look up 4,096 pairs, 2 million entries", build, 1)._replace(canonical=_as_plain)
