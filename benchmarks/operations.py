"""Ordinary torch code on sparse tensors: normalising, softmax, indexing, stacking and permuting."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks import graphblas
from benchmarks.harness import GRAPHBLAS, Row, Workload, first_call, nbytes, renewed, with_backward
from benchmarks.inputs import Source, pointers, random_graph
from benchmarks.peers import as_graphblas, as_scipy, comparable, installed, on_the_cpu
from pyhybrid import SparseTensor


def _normalised(tensor: Any) -> Any:
    low, _ = torch.min(tensor, dim=-1, keepdim=True)
    high, _ = torch.max(tensor, dim=-1, keepdim=True)
    return (tensor - low) / (high - low + 1e-8)


def _normalisation(fresh: bool) -> Workload:
    x = torch.randn(64, 512, 4096).mul_(torch.rand(64, 512, 4096) < 0.01)
    t = SparseTensor.from_dense(x)
    peers = {"dense torch": lambda: _normalised(x)}
    if fresh:
        return first_call(_normalised, lambda: [renewed(t)], peers, nbytes(t, t.indices))
    return Workload({"pyhybrid": lambda: _normalised(t), **peers}, nbytes(t))


def _softmax(*heads: int) -> Workload:
    nodes, softmax = 100_000, installed("torch_geometric").utils.softmax
    indices = random_graph(nodes, 1_000_000)
    A, starts = SparseTensor(indices, None, (nodes, nodes)), pointers(indices[0], nodes)
    forms = {
        "pyhybrid": lambda x: torch.softmax(A.with_values(x), 1).values,
        "PyG, index": lambda x: softmax(x, indices[0], num_nodes=nodes),
        "PyG, ptr": lambda x: softmax(x, ptr=starts),
    }
    return with_backward(forms, torch.randn(A.nnz, *heads))


class _Spellings(NamedTuple):
    """An operation in each library. Each takes a list of matrices and some row numbers, and gives a sorted result."""

    ours: Callable[..., Any]
    torch: Callable[..., Any]
    scipy: Callable[..., Any]
    graphblas: Callable[..., Any]
    matrices: int = 1


_STRUCTURAL = {
    "index one row": _Spellings(
        lambda A, _: A[0][3], lambda A, _: A[0][3], lambda A, _: A[0][3:4], lambda A, _: A[0].row(3)
    ),
    "slice rows": _Spellings(
        lambda A, _: A[0][1000:51_000],
        lambda A, _: A[0].narrow_copy(0, 1000, 50_000),
        lambda A, _: A[0][1000:51_000],
        lambda A, _: A[0].extract(slice(1000, 51_000)),
    ),
    "slice columns": _Spellings(
        lambda A, _: A[0][:, 1000:11_000],
        lambda A, _: A[0].narrow_copy(1, 1000, 10_000),
        lambda A, _: A[0][:, 1000:11_000],
        lambda A, _: A[0].extract(columns=slice(1000, 11_000)),
    ),
    "permute": _Spellings(
        lambda A, _: A[0].T, lambda A, _: A[0].T.coalesce(), lambda A, _: A[0].T.tocsr(), lambda A, _: A[0].transpose()
    ),
    "stack 16": _Spellings(
        lambda A, _: torch.stack(A),
        lambda A, _: torch.stack(A),
        lambda A, _: installed("scipy").sparse.vstack(A),
        lambda A, _: graphblas.Matrix.vstack(A),
        matrices=16,
    ),
    "index 20,000 rows": _Spellings(
        lambda A, rows: A[0][rows],
        lambda A, rows: A[0].index_select(0, rows),
        lambda A, rows: A[0][rows],
        lambda A, rows: A[0].extract(rows),
    ),
}


def csr_bytes(A: SparseTensor) -> int:
    """Return what must be moved of a tensor's entries: the values and, as in CSR, one int32 each."""
    return nbytes(A) + 4 * A.nnz


def structural(name: str, first: bool = False, entries: int = 2_000_000) -> Workload:
    """Return an operation that only moves entries, on the same random matrices in each library's best form."""
    nodes, spellings = 100_000, _STRUCTURAL[name]
    patterns = [random_graph(nodes, entries // spellings.matrices) for _ in range(spellings.matrices)]
    matrices = [SparseTensor(indices, torch.randn(indices.shape[1]), (nodes, nodes)) for indices in patterns]
    picked = torch.randint(nodes, (20_000,))
    peers = {"torch.sparse": partial(spellings.torch, [A.to_torch_sparse_coo() for A in matrices], picked)}
    if on_the_cpu("scipy"):
        peers["SciPy"] = partial(spellings.scipy, [as_scipy(A) for A in matrices], picked.int().numpy())
    if on_the_cpu(graphblas.PACKAGE):
        peers[GRAPHBLAS] = partial(spellings.graphblas, [as_graphblas(A) for A in matrices], picked.numpy())
    size = csr_bytes(spellings.ours(matrices, picked))
    workload = first_call(spellings.ours, lambda: [[renewed(A) for A in matrices], picked.clone()], peers, size, size)
    return workload if first else workload._replace(prepare=None)


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads."""
    for name, fresh in (("", False), (", fresh plans", True)):
        yield Row(
            f"min-max normalisation, 1% full{name}",
            partial(_normalisation, fresh),
            10,
            None,
            lambda t: t[::16].to_dense(),
        )
    if installed("torch_geometric"):
        yield Row("softmax, 1 million entries, with backward", _softmax, 3, 2)
        yield Row("softmax, 8 heads, with backward", partial(_softmax, 8), 3, 2)
    for name in _STRUCTURAL:
        yield Row(f"{name}, 2 million entries", partial(structural, name), 1, None, comparable)
