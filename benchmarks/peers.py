"""Other libraries' matrices in their best form, and one form in which all libraries' results can be compared."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import graphblas
from benchmarks.harness import GRAPHBLAS, Contender
from benchmarks.inputs import pointers
from examples import torchscript
from pyhybrid import MaskedTensor, SparseTensor


@functools.cache
def installed(package: str) -> Any:
    """Return an optional peer, or None."""
    torchscript.restore()
    return importlib.import_module(package) if importlib.util.find_spec(package) else None


def on_the_cpu(package: str) -> Any:
    """Return an optional peer that runs only on the CPU, or None."""
    return installed(package) if torch.get_default_device().type == "cpu" else None


def built_for_the_device(package: str) -> Any:
    """Return torch_scatter or torch_sparse, or None if it is missing or cannot take the inputs."""
    module = installed(package)
    if module is None or torch.get_default_device().type == "cpu":
        return module
    return None if getattr(torch.ops, package).cuda_version() == -1 else module


def csr_name() -> str:
    """Return the name of the library behind torch's CSR products."""
    if torch.get_default_device().type == "cuda":
        return "cuSPARSE"
    return "MKL" if torch.backends.mkl.is_available() else "torch CSR"


def as_csr(A: SparseTensor) -> Tensor:
    """Return a matrix in torch's CSR layout, with int32 indices."""
    row, column = A.indices
    return torch.sparse_csr_tensor(pointers(row, A.shape[0]).int(), column.int(), A.values.detach(), A.shape)


def as_scipy(A: SparseTensor) -> Any:
    """Return a matrix of scalars as SciPy's CSR, with int32 indices that it knows to be sorted."""
    csr = as_csr(A)
    parts = [part.numpy().copy() for part in (csr.values(), csr.col_indices(), csr.crow_indices())]
    matrix = importlib.import_module("scipy.sparse").csr_array(tuple(parts), shape=tuple(A.shape))
    matrix.has_canonical_format = True
    return matrix


def as_graphblas(A: SparseTensor) -> graphblas.Matrix:
    """Return a matrix of scalars as GraphBLAS stores it, and give GraphBLAS as many threads as torch has."""
    graphblas.use_threads(torch.get_num_threads())
    return graphblas.Matrix.from_coo(*A.indices.numpy(), A.values.detach().numpy(), A.shape)


class Dense(NamedTuple):
    """A result of GraphBLAS that stands for a plain tensor. Its absent entries are filled outside the timing."""

    result: graphblas.Vector | graphblas.Matrix
    fill: float = 0


class OnEntries(NamedTuple):
    """A peer's result that is only values, one row for each entry of a pattern."""

    pattern: SparseTensor
    values: Tensor


def sparse_times_plain(A: SparseTensor, x: Tensor) -> dict[str, Contender]:
    """Return the libraries' products of a matrix of scalars with a plain vector or matrix."""
    csr = as_csr(A)
    peers = {csr_name(): lambda: csr @ x}
    if on_the_cpu("scipy"):
        matrix, array = as_scipy(A), x.numpy()
        peers["SciPy"] = lambda: matrix @ array
    if on_the_cpu(graphblas.PACKAGE):
        left = as_graphblas(A)
        right = (graphblas.Vector if x.ndim == 1 else graphblas.Matrix).from_dense(x.numpy())
        multiply = left.mxv if x.ndim == 1 else left.mxm
        peers[GRAPHBLAS] = lambda: Dense(multiply(right))
    return peers


def squares(A: SparseTensor) -> dict[str, Contender]:
    """Return the libraries' forms of A·A, for a matrix of scalars.

    MKL and SciPy leave each row's columns unsorted, and are not made to sort them. GraphBLAS sorts, as pyhybrid does.
    """
    csr = as_csr(A)
    peers = {csr_name(): lambda: csr @ csr}
    if on_the_cpu("scipy"):
        matrix = as_scipy(A)
        peers["SciPy"] = lambda: matrix @ matrix
    if on_the_cpu(graphblas.PACKAGE):
        stored = as_graphblas(A)
        peers[GRAPHBLAS] = lambda: stored.mxm(stored)
    return peers


def squares_onto_itself(A: SparseTensor, precomputed: Callable[[Contender], Contender]) -> dict[str, Contender]:
    """Return the libraries' forms of A·A on the entries of A. Only GraphBLAS's results are sorted.

    `precomputed` is `functools.cache` where the transpose may be kept between calls.
    """
    peers = {}
    if on_the_cpu("scipy"):
        matrix, ones = as_scipy(A), as_scipy(A.with_values(torch.ones_like(A.values)))
        peers["SciPy"] = lambda: (matrix @ matrix).multiply(ones)
    if on_the_cpu(graphblas.PACKAGE):
        stored = as_graphblas(A)
        transposed = precomputed(stored.transpose)
        peers[GRAPHBLAS] = lambda: stored.mxm(stored, mask=stored)
        peers[f"{GRAPHBLAS}, dot products"] = lambda: stored.mxm(transposed(), mask=stored, transposed="right")
    return peers


def comparable(result: Any) -> Any:
    """Return any library's result as flat tensors: of a sparse one, the positions and values of its nonzero entries."""
    library = type(result).__module__.partition(".")[0]
    if isinstance(result, Dense):
        return comparable(result.result.to_dense(result.fill))
    if isinstance(result, OnEntries):
        return comparable(result.pattern.with_values(result.values))
    if isinstance(result, list | tuple):
        return [comparable(part) for part in result]
    if isinstance(result, MaskedTensor):
        return comparable((result.data, result.mask))
    if isinstance(result, SparseTensor):
        return _nonzero_entries(result.indices, result.values, result.sparseshape)
    if library == "scipy":
        listed = result.tocoo()
        return _nonzero_entries(listed.coords, listed.data, listed.shape)
    if isinstance(result, graphblas.Vector | graphblas.Matrix):
        return _nonzero_entries(*result.to_coo(), result.shape)
    if library == "numpy":
        return torch.from_numpy(result).flatten()
    if result.layout is torch.sparse_csr:
        rows = torch.repeat_interleave(result.crow_indices().diff())
        return _nonzero_entries([rows, result.col_indices()], result.values(), result.shape[:2])
    if result.layout is torch.sparse_coo:
        return _nonzero_entries(result._indices(), result._values(), result.shape[: result.sparse_dim()])
    return result.detach().cpu().flatten()


def _nonzero_entries(coordinates: Any, values: Any, shape: Sequence[int]) -> list[Tensor]:
    # Libraries differ in whether they store zeros, and in the order of their entries.
    values = torch.as_tensor(values).detach().cpu()
    positions = torch.zeros(len(values), dtype=torch.int64, device="cpu")
    for part, size in zip(coordinates, shape, strict=True):
        positions.mul_(size).add_(torch.as_tensor(part).cpu())
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    kept = values.any(1).nonzero()[:, 0]
    if (positions[1:] < positions[:-1]).any():
        kept = kept[positions[kept].argsort(stable=True)]
    return [positions[kept], values[kept]]
