"""Ordinary torch code on sparse tensors: normalising, softmax, indexing, stacking and permuting."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Row, Workload, nbytes, with_backward
from benchmarks.inputs import Source, pointers, random_graph
from benchmarks.sparse_products import installed
from pyhybrid import SparseTensor
from pyhybrid._planning.structures import Pattern


def _normalised(tensor: Any) -> Any:
    low, _ = torch.min(tensor, dim=-1, keepdim=True)
    high, _ = torch.max(tensor, dim=-1, keepdim=True)
    return (tensor - low) / (high - low + 1e-8)


def _fresh(tensor: SparseTensor) -> SparseTensor:
    """Return the same tensor without any cached plan."""
    return tensor._like(Pattern(tensor._structure.tensor, tensor._structure.shape), tensor.values)


def _normalisation(fresh: bool) -> Workload:
    x = torch.randn(64, 512, 4096).mul_(torch.rand(64, 512, 4096) < 0.01)
    t = SparseTensor.from_dense(x)
    contenders = {"pyhybrid": lambda: _normalised(_fresh(t) if fresh else t), "dense torch": lambda: _normalised(x)}
    return Workload(contenders, nbytes(t, t.indices) if fresh else nbytes(t))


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


def _matrices(count: int, edges: int) -> dict[str, list[Any]]:
    """Return the same random matrices in each library's best form."""
    ours = [SparseTensor(random_graph(100_000, edges), None, (100_000, 100_000)) for _ in range(count)]
    ours = [A.with_values(torch.randn(A.nnz)) for A in ours]
    forms = {"pyhybrid": ours, "torch.sparse": [A.to_torch_sparse_coo() for A in ours]}
    if ours[0].device.type == "cpu":
        forms["SciPy"] = [A.to_scipy() for A in ours]
        for matrix in forms["SciPy"]:
            matrix.indices, matrix.indptr = matrix.indices.astype("int32"), matrix.indptr.astype("int32")
    return forms


def _structural(
    ours: Callable[..., Any], by_torch: Callable[..., Any], by_scipy: Callable[..., Any], count: int = 1
) -> Workload:
    forms = {"pyhybrid": ours, "torch.sparse": by_torch, "SciPy": by_scipy}
    contenders = {name: partial(forms[name], *parts) for name, parts in _matrices(count, 2_000_000 // count).items()}
    # Only the entries that are picked must be moved: a value and, as in CSR, one int32 each.
    result = contenders["pyhybrid"]()
    size = nbytes(result) + 4 * result.nnz
    return Workload(contenders, size, size)


def _gather() -> Workload:
    rows = torch.randint(100_000, (20_000,))
    array = rows.numpy(force=True)
    return _structural(lambda A: A[rows], lambda A: A.index_select(0, rows), lambda A: A[array])


def _stack(*matrices: Any) -> Any:
    return torch.stack(matrices)


def _entries(result: Any) -> tuple[Tensor, Tensor]:
    """Return the flat positions and the values of any library's result."""
    if not isinstance(result, SparseTensor):
        result = (SparseTensor.from_torch_sparse_coo if isinstance(result, Tensor) else SparseTensor.from_scipy)(result)
    return result.flatten().indices.cpu(), result.values.cpu()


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
    if scipy := installed("scipy"):
        narrow = torch.narrow_copy
        workloads = {
            "index one row": (lambda A: A[3], lambda A: A[3], lambda A: A[3:4]),
            "slice rows": (lambda A: A[1000:51_000], lambda A: narrow(A, 0, 1000, 50_000), lambda A: A[1000:51_000]),
            "slice columns": (
                lambda A: A[:, 1000:11_000],
                lambda A: narrow(A, 1, 1000, 10_000),
                lambda A: A[:, 1000:11_000],
            ),
            "permute": (lambda A: A.T, lambda A: A.T.coalesce(), lambda A: A.T.tocsr()),
            "permute, fresh plan": (lambda A: _fresh(A).T, lambda A: A.T.coalesce(), lambda A: A.T.tocsr()),
            "stack 16": (_stack, _stack, lambda *parts: scipy.sparse.vstack(parts), 16),
        }
        for name, forms in workloads.items():
            yield Row(f"{name}, 2 million entries", partial(_structural, *forms), 1, None, _entries)
        yield Row("index 20,000 rows, 2 million entries", _gather, 1, None, _entries)
