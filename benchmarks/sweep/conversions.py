"""Building sparse tensors, and converting them to and from other forms.

Each peer makes a matrix of its own library from the same source, or the same result from such a matrix. All sort.
"""

import torch
from torch import Tensor

from benchmarks import graphblas, peers
from benchmarks.harness import GRAPHBLAS, renewed
from benchmarks.peers import installed, on_the_cpu
from benchmarks.sweep.calls import Forms, call, matrix, new_pattern, scalar_matrix
from benchmarks.sweep.cases import Case, Inputs
from pyhybrid import MaskedTensor, SparseTensor


def _convertible(case: Case) -> bool:
    # A conversion works on the indices, so wide values would add time to the sweep and nothing to its findings.
    return matrix(case) and new_pattern(case) and case.width < 20


def _for_scipy(case: Case) -> bool:
    return scalar_matrix(case) and bool(on_the_cpu("scipy"))


def _from_unsorted(s: Inputs) -> Forms:
    """Return the peers that sort entries and add up duplicates."""
    indices, values = s.shuffled
    shape = s.shape + s.dense
    forms = s.by_sorting(lambda: torch.sparse_coo_tensor(indices.clone(), values, shape).coalesce())
    if not s.scalar or not values.is_cpu:
        return forms
    (row, column), array = indices.numpy(), values.flatten().numpy()
    if scipy := installed("scipy"):
        narrow = tuple(indices.int().numpy())
        forms["SciPy"] = lambda: scipy.sparse.coo_array((array, narrow), s.shape).tocsr()
    if installed(graphblas.PACKAGE):
        graphblas.use_threads(torch.get_num_threads())
        forms[GRAPHBLAS] = lambda: graphblas.Matrix.from_coo(row, column, array, s.shape)
    return forms


# Indices that come again would be recognised, so these two copy them in every call, as torch.sparse does here.
@call("constructor", reads=("shuffled",), caches=False)
def _(s: Inputs) -> Forms:
    indices, values = s.shuffled
    return {"pyhybrid": lambda: SparseTensor(indices.clone(), values, s.shape), **_from_unsorted(s)}


@call("from_edge_index", lambda case: _convertible(case) and case.entries < 1e6, reads=("shuffled",), caches=False)
def _(s: Inputs) -> Forms:
    indices, values = s.shuffled
    forms = {"pyhybrid": lambda: SparseTensor.from_edge_index(indices.clone(), values, s.shape), **_from_unsorted(s)}
    if geometric := installed("torch_geometric"):
        pattern = SparseTensor(indices.clone(), None, s.shape)
        forms["PyG"] = lambda: peers.OnEntries(pattern, geometric.utils.coalesce(indices, values, max(s.shape))[1])
    return forms


@call("to_edge_index", _convertible, reads=("indices",))
def _(s: Inputs) -> Forms:
    # Here and below, the peer too makes sure that a write to one tensor's indices cannot reach the other.
    coo = s.coo[0]
    return {"pyhybrid": lambda: s.A.to_edge_index(), "torch.sparse": lambda: (coo.indices().clone(), coo.values())}


@call("to_torch_sparse_coo", _convertible, reads=("indices",))
def _(s: Inputs) -> Forms:
    shape = s.shape + s.dense
    return {
        "pyhybrid": lambda: s.A.to_torch_sparse_coo(),
        "torch.sparse": lambda: torch.sparse_coo_tensor(s.indices.clone(), s.values, shape, is_coalesced=True),
    }


@call("from_torch_sparse_coo", _convertible, reads=("indices",))
def _(s: Inputs) -> Forms:
    coo, given = s.coo[0], s.argument(s.coo[0])
    return {
        "pyhybrid": lambda: SparseTensor.from_torch_sparse_coo(given()),
        "torch.sparse": lambda: torch.sparse_coo_tensor(
            coo.indices().clone(), coo.values(), coo.shape, is_coalesced=True, check_invariants=True
        ),
    }


@call("to_torch_sparse_csr", _convertible, reads=("indices",))
def _(s: Inputs) -> Forms:
    return {"pyhybrid": lambda: s.A.to_torch_sparse_csr(), "torch.sparse": s.coo[0].to_sparse_csr}


@call("from_torch_sparse_csr", _convertible, reads=("column",))
def _(s: Inputs) -> Forms:
    csr = peers.as_csr(s.A)
    given = s.argument(csr)
    return {"pyhybrid": lambda: SparseTensor.from_torch_sparse_csr(given()), "torch.sparse": csr.to_sparse_coo}


@call("to_scipy", _for_scipy, reads=("weights",))
def _(s: Inputs) -> Forms:
    export = s.libraries(lambda A: A.copy(), lambda A: A.to_scipy())
    return {"pyhybrid": lambda: s.W.to_scipy(), **export}


@call("from_scipy", _for_scipy, reads=("weights",))
def _(s: Inputs) -> Forms:
    csr = peers.as_scipy(s.W)
    given = s.argument(csr, lambda matrix: matrix.copy())
    forms = {"pyhybrid": lambda: SparseTensor.from_scipy(given()), "SciPy": csr.copy}
    return forms | s.libraries(graphblas=lambda _: graphblas.Matrix.from_scipy(csr))


@call("to_dense and from_dense", matrix, reads=("M",), caches=False)
def _(s: Inputs) -> Forms:
    A = s.M.to_sparse()
    indices = tuple(A.indices)

    def plain() -> Tensor:
        dense = A.values.new_zeros(A.shape).index_put_(indices, A.values)
        return dense[dense.reshape(*A.sparseshape, -1).any(-1).nonzero(as_tuple=True)]

    return {"pyhybrid": lambda: SparseTensor.from_dense(A.to_dense(), 3).values, "index_put_": plain}


@call("masked to sparse", _convertible, reads=("M",), gradients=("padded",))
def _(s: Inputs) -> Forms:
    valid = s.precomputed(lambda: s.mask.flatten().nonzero()[:, 0])
    return {
        "pyhybrid": lambda: s.M.to_sparse().values,
        "index_select": lambda: s.padded.flatten(0, 2).index_select(0, valid()),
    }


@call("sparse to masked", _convertible, reads=("M",))
def _(s: Inputs) -> Forms:
    A = s.M.to_sparse()
    given, indices = s.argument(A, renewed), tuple(A.indices)
    mask = s.precomputed(lambda: torch.zeros_like(s.mask).index_put_(indices, torch.tensor(True)))

    def ours() -> MaskedTensor:
        return given().to_masked()

    return {"pyhybrid": ours, "index_put_": lambda: (A.values.new_zeros(A.shape).index_put_(indices, A.values), mask())}
