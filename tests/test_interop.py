"""Construction, and conversion to and from the real packages."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyhybrid import InputError, MaskedTensor, SparseTensor, spmm
from tests.conftest import require
from tests.oracle import check, close, sample


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor])
def test_indices_and_points_in_any_container(wrap):
    expected = [[0, 3, 0], [4, 5, 0]]
    close(SparseTensor(wrap([[0, 1, 1], [1, 0, 1]]), wrap([3, 4, 5]), (2, 3)).to_dense(), expected)
    close(SparseTensor.from_points(wrap([[1, 1], [0, 1], [1, 0]]), wrap([5, 3, 4]), (2, 3)).to_dense(), expected)
    assert SparseTensor.from_points(wrap([]), wrap([]), (2, 3)).nnz == 0


def test_the_repr_lists_coordinates_and_values():
    assert repr(SparseTensor([[0, 1], [2, 0]], [3, 4], (2, 3))).splitlines()[1:] == ["  (0, 2): 3", "  (1, 0): 4"]
    assert repr(MaskedTensor([[1, 2], [3, 4]], [False, True])).splitlines()[1:] == ["  (1): [3, 4]"]
    assert repr(SparseTensor([range(100)])).splitlines()[-2:] == ["  (5)", "  ..."]


def test_padding_a_list():
    items = [torch.randn(2, 2, 3, requires_grad=True), torch.randn(1, 1, 3), torch.randn(0, 2, 3)]
    padded = MaskedTensor.from_list(items)
    assert (padded.shape, padded.masked_dim) == ((3, 2, 2, 3), 3)
    close(padded.sum([1, 2]).data, torch.stack([item.sum((0, 1)) for item in items]))
    close(torch.autograd.grad(padded.data.sum(), items[0])[0], torch.ones(2, 2, 3))
    assert torch.equal(MaskedTensor.from_lengths(padded.data, [[2, 2], [1, 1], [0, 2]]).mask, padded.mask)
    assert [MaskedTensor.from_list(items[:1], count).masked_dim for count in (None, 3)] == [2, 3]
    assert MaskedTensor(items[1]).mask.all()


def test_sparse_and_masked():
    x = sample((3, 4), (2,), grad=True)
    check(x.build("sparse").to_masked(), x, [x.values])
    check(x.build("masked").to_sparse(), x, [x.values])
    assert x.build("sparse").with_fill(1).to_masked().mask.all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_own_kinds():
    x = sample((3, 4), grad=True)
    csr = x.build("sparse").to_torch_sparse_csr()
    assert csr.layout is torch.sparse_csr
    close(csr.to_dense(), x.values * x.present)
    check(SparseTensor.from_torch_sparse_csr(csr), x, [x.values])
    batch = torch.stack([torch.eye(3), 2 * torch.eye(3).flip(0)])
    close(SparseTensor.from_torch_sparse_csr(batch.to_sparse_csr()).to_dense(), batch)
    x = sample((3, 4), (2,), grad=True)
    theirs = x.build("masked").to_torch_masked()
    close(theirs.to_tensor(0), x.values * x.fullmask)
    check(MaskedTensor.from_torch_masked(theirs, 2), x, [x.values])


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "lil", "dia", "bsr", "dok"])
def test_scipy(form):
    mmread = require("scipy.io").mmread
    matrix = mmread(
        io.StringIO("%%MatrixMarket matrix coordinate real symmetric\n3 3 3\n1 1 2\n3 1 -1.5\n3 2 4\n"), spmatrix=False
    )
    A, x = SparseTensor.from_scipy(matrix.asformat(form)), np.arange(6.0).reshape(3, 2)
    close(A @ x, matrix @ x)
    assert ((A @ A.T).to_scipy() != matrix @ matrix.T).nnz == 0
    A.to_scipy().data[:] = 0
    close(SparseTensor.from_scipy(torch.stack([A, A]).to_scipy())[1].to_dense(), matrix.toarray())


def test_torch_sparse():
    require("torch_sparse")
    x, dense = sample((3, 4), grad=True), torch.randn(4, 2, dtype=torch.float64)
    theirs = x.build("sparse").to_torch_sparse()
    close(theirs @ dense, x.build("sparse") @ dense)
    check(SparseTensor.from_torch_sparse(theirs), x, [x.values])


@pytest.mark.parametrize("weighted", [False, True])
def test_messages_flow_as_in_pyg(weighted):
    layer = require("torch_geometric.nn").SimpleConv()
    edges, x = torch.tensor([[2, 0, 0, 0], [1, 1, 1, 3]]), torch.randn(4, 3)
    weights = torch.randn(4) if weighted else None
    A = SparseTensor.from_edge_index(edges, weights)
    close(spmm(A, 0, x), layer(x, edges, weights))
    close(spmm(A, 0, x), layer(x, *A.to_edge_index()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: SparseTensor([[0, 1], [2, 0], [1, 1]], [3, 4, 5], (2, 3)),
            r"indices\.T or use SparseTensor.from_points",
        ),
        (lambda: SparseTensor([[0, 1], [2, 0], [1, 1]], None, (2, 3)), "from_points"),
        (lambda: SparseTensor([[1], [0]], [0.4], (2,)), "too few dims"),
        (lambda: SparseTensor.from_points([[0, 1, 1], [1, 0, 1]], [3, 4, 5]), "one row for each of 2 entries"),
        (lambda: SparseTensor.from_edge_index([[0, 1], [1, 2], [2, 0]]), r"edge_index\.T"),
        (lambda: SparseTensor.from_scipy(np.eye(2)), "from_dense"),
        (lambda: SparseTensor.from_torch_sparse_csr(torch.eye(2)), "to_sparse_csr"),
        (lambda: SparseTensor([[0]]).to_edge_index(), "2 sparse dims"),
        (lambda: SparseTensor([[0]], fill_value=1).to_torch_sparse_coo(), "fill value of 0 or None"),
        (lambda: MaskedTensor.from_list([]), "at least one"),
        (lambda: MaskedTensor.from_list([torch.ones(1, 2), torch.ones(1, 3)], 2), "need 3 to 3"),
        (lambda: MaskedTensor.from_lengths(torch.ones(2, 2), [1, 3]), "between 0 and"),
        (lambda: MaskedTensor.from_lengths(torch.ones(2, 2), [1]), "does not fit"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("pointers", [[0, 3, 2], [1, 1, 2], [0, 1, 5], [0, -1, 2], [0, 2]])
def test_damaged_row_pointers_are_refused(pointers):
    matrix = torch.sparse_csr_tensor(pointers, [0, 1], [1.0, 2.0], (2, 2), check_invariants=False)
    with pytest.raises(InputError, match=r"row pointers (must rise from 0 to 2|describe 1)"):
        SparseTensor.from_torch_sparse_csr(matrix)


@pytest.mark.parametrize("is_large", [False, True])
def test_compressed_rows_give_what_their_coordinates_do(request, is_large):
    if is_large:
        request.getfixturevalue("as_if_large")

    @given(st.lists(st.lists(st.integers(-1, 6), max_size=4), min_size=1, max_size=6), st.booleans())
    def agree(rows, is_tidy):
        if is_tidy:
            rows = [sorted(set(row) - {-1, 6}) for row in rows]
        pointers = torch.tensor([0, *map(len, rows)]).cumsum(0)
        columns = torch.tensor([column for row in rows for column in row], dtype=torch.int64)
        values, shape = torch.randn(len(columns)), (len(rows), 6)
        if any(column in (-1, 6) for column in columns.tolist()):
            with pytest.raises(InputError, match=r"holds (-1|6)"):
                SparseTensor.from_csr(pointers, columns, values, shape)
            return
        expected = SparseTensor(torch.stack([torch.repeat_interleave(pointers.diff()), columns]), values, shape)
        found = SparseTensor.from_csr(pointers, columns, values, shape)
        pointers.zero_()
        columns.zero_()
        assert torch.equal(found, expected)

    agree()


def test_sorted_rows_stay_compressed():
    sparse = require("scipy.sparse")
    matrix = sparse.random_array((3000, 2000), density=0.02, format="csr", rng=0)
    A, expected = SparseTensor.from_scipy(matrix), matrix.toarray()
    assert A._structure.has_pointers
    assert not A._structure.compact._derived
    matrix.indices[:] = matrix.data[:] = 0
    close(A.to_dense(), expected)


def test_a_subclass_gets_compressed_rows_as_indices():
    class Flipped(SparseTensor):
        def __init__(self, indices, values, shape):
            super().__init__(indices.flip(0), values, shape[::-1])

    assert Flipped.from_csr([0, 1, 1], [2], [5.0], (2, 3)).to_dense().tolist() == [[0, 0], [0, 0], [5, 0]]
