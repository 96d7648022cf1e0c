"""Diagonals, triangles, blocks and the products that have names of their own, against torch and SciPy."""

import itertools

import pytest
import torch

from pyhybrid import InputError, MaskedTensor, SparseTensor
from tests.conftest import require
from tests.oracle import Dense, close, contract, sample
from tests.variants import BARE, FILLED, LAYOUTS, check, elements, operand

each_matrix = pytest.mark.parametrize(("shape", "dense"), LAYOUTS[1:])


def test_eye():
    for sizes in [(3,), (2, 4), (4, 2), (0,)]:
        torch.testing.assert_close(SparseTensor.eye(*sizes, dtype=torch.int8).to_dense(), torch.eye(*sizes).char())
    assert SparseTensor.eye(2).fill_value is None
    assert SparseTensor.eye(2, fill_value=0).mean() == 0.5


@pytest.mark.parametrize(
    ("diagonals", "offsets", "shape"),
    [
        ([1.0, 2.0], 0, None),
        ([1.0, 2.0], -2, None),
        ([[1.0, 2.0], [3.0, 4.0, 5.0]], [1, 0], None),
        ([1.0, -2.0, 1.0], [-1, 0, 1], (3, 5)),
    ],
)
def test_diags_and_from_csr_agree_with_scipy(diagonals, offsets, shape):
    matrix = require("scipy.sparse").diags_array(diagonals, offsets=offsets, shape=shape).tocsr()
    close(SparseTensor.diags(diagonals, offsets, shape).to_dense(), matrix.toarray())
    close(SparseTensor.from_csr(matrix.indptr, matrix.indices, matrix.data, matrix.shape).to_dense(), matrix.toarray())


def test_constructors_pass_gradients():
    values = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda v: SparseTensor.diags([v, v[0]], [0, -1]).to_dense(), values)
    assert torch.autograd.gradcheck(lambda v: SparseTensor.from_csr([0, 0, 3], [2, 0, 2], v).to_dense(), values)


@pytest.mark.parametrize("form", BARE + FILLED)
@each_matrix
@pytest.mark.parametrize("offset", [0, 1, -2, 20])
def test_diagonal_and_triangles(form, shape, dense, offset):
    t, x, leaves = operand(form, shape, dense)
    x = elements(x)
    for dims in itertools.permutations(range(t.ndim), 2):
        check(torch.diagonal(t, offset, *dims), Dense(*(part.diagonal(offset, *dims) for part in x)), leaves)
    for triangle in (torch.triu, torch.tril):
        present = triangle(x.present, offset) if form == "sparse" and len(dense) < 2 else x.present
        check(triangle(t, offset), Dense(triangle(x.values, offset), present), leaves)


@pytest.mark.parametrize("form", BARE)
@pytest.mark.parametrize(("shape", "dense"), LAYOUTS[1:4])
@pytest.mark.parametrize("offset", [0, 2, -1])
def test_setting_and_removing_a_diagonal(form, shape, dense, offset):
    t, x, leaves = operand(form, shape, dense)
    on = torch.ones(shape, dtype=torch.bool).triu(offset).tril(offset)
    check(t.remove_diagonal(offset), Dense(x.values, x.present & ~on), leaves)

    new = sample((*shape[:-2], int(on.sum()) // shape[0] if len(shape) > 2 else int(on.sum())), dense, grad=True)
    values = x.values.index_put((on,), new.values.reshape(-1, *dense))
    check(t.set_diagonal(new.values, offset), Dense(values, x.present | on), [*leaves, new.values])
    present = x.present.index_put((on,), new.present.flatten())
    check(t.set_diagonal(new.build("masked"), offset), Dense(values, present), [*leaves, new.values])
    check(t.set_diagonal(offset=offset), Dense(x.values.index_put((on,), x.values.new_ones(())), x.present | on))


def test_derived_matrices_share_their_entries_between_calls():
    t = sample((5, 5)).build("sparse")
    for call in (SparseTensor.set_diagonal, SparseTensor.remove_diagonal, SparseTensor.triu):
        assert call(t)._structure is call(2 * t)._structure


@pytest.mark.parametrize("form", [*BARE, "zero"])
def test_block_diag(form):
    tensors, references, leaves = zip(*[operand(form, shape) for shape in [(2, 3), (4,), (0, 2), (3, 1)]], strict=True)
    plain = sample((2, 2), kind="plain", grad=True)
    references = [*references, plain]
    if form == "masked":
        present = ~torch.block_diag(*[~x.present for x in references])
    else:
        present = torch.block_diag(*[x.present for x in references])
    expected = Dense(torch.block_diag(*[x.values for x in references]), present)
    check(torch.block_diag(*tensors, plain.values), expected, [plain.values, *itertools.chain(*leaves)])


@pytest.mark.parametrize("form", BARE)
def test_block_diag_carries_edge_features(form):
    a, b = sample((2, 2), (3,)).build(form), sample((3, 3), (3,)).build(form)
    joined = torch.block_diag(a, b)
    assert torch.equal(joined[:2, :2], a)
    assert torch.equal(joined[2:, 2:], b)


@pytest.mark.parametrize("form", [*BARE, "zero"])
@pytest.mark.parametrize("layout", [((3, 2), ()), ((3,), ()), ((3,), (2,)), ((2, 2, 2), ())])
def test_kron(form, layout):
    (a, x, first), (b, y, second) = operand(form, (3, 4)), operand(form, *layout)
    y = elements(y)
    expected = Dense(torch.kron(x.values, y.values), torch.kron(x.present, y.present.contiguous()))
    result = torch.kron(a, b)
    check(result, expected, first + second)
    assert getattr(result, "fill_value", None) == (0 if form == "zero" else None)
    present = torch.kron(torch.ones(y.values.shape, dtype=torch.bool), x.present)
    check(y.values.kron(a), Dense(torch.kron(y.values, x.values), present), first + second)


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_sparse_mm(reduce):
    a, x, leaves = operand("sparse", (4, 5))
    y = sample((5,), (3,), "plain", ties=False, grad=True)
    expected = contract("ik,k->i", x, y, aggr=reduce.removeprefix("a"))
    check(torch.sparse.mm(a, y.values, reduce), expected, [*leaves, y.values])


@pytest.mark.parametrize("kinds", list(itertools.product(["sparse", "plain"], repeat=3))[:-1])
@pytest.mark.parametrize("addmm", [torch.addmm, torch.sparse.addmm])
def test_addmm(kinds, addmm):
    xs = [sample(shape, kind=kind, grad=True) for shape, kind in zip([(3, 2), (3, 4), (4, 2)], kinds, strict=True)]
    expected = torch.addmm(*[x.values * x.present for x in xs], beta=2, alpha=-3)
    result = addmm(*[x.build(kind) for x, kind in zip(xs, kinds, strict=True)], beta=2, alpha=-3)
    check(result.to_dense(), Dense(expected, torch.tensor(True)), [x.values for x in xs])


def test_addmm_on_a_mask_and_without_its_input():
    rows = MaskedTensor([[1.0, 2.0], [torch.nan, 0]], [True, False])
    assert torch.addmm(torch.ones(2), rows, torch.eye(2)).tolist() == [[2, 3], [None, None]]
    close(torch.addmm(torch.tensor(torch.nan), SparseTensor.eye(2), torch.eye(2), beta=0), torch.eye(2))


def test_huge_shapes_stay_sparse():
    t = SparseTensor([[0, 5, 9], [0, 7, 2]], [1.0, 2.0, 3.0], (10**9, 10**9))
    assert [x.nnz for x in (t.triu(), t.remove_diagonal(), torch.block_diag(t, t), t.kron(t))] == [2, 2, 6, 9]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: SparseTensor.diags([1, 2], [0, 1]), "pass a shape"),
        (lambda t: SparseTensor.diags([[1, 2], [3, 4]], [0, 1]), "diagonal 1 has 2 values"),
        (lambda t: SparseTensor.diags([[1], [2]], [0, 0]), "offset of its own"),
        (lambda t: SparseTensor.from_csr([0, 2, 1], [0]), "must rise from 0"),
        (lambda t: SparseTensor.from_csr([0, 1, 3], [1, 0, 2], [1.0, 2.0]), "each of 3 col_indices"),
        (lambda t: SparseTensor.from_csr([0, 1], [0], shape=(2, 2)), "describe 1 rows"),
        (lambda t: SparseTensor.from_csr([0, 1], [5], shape=(1, 2)), "out of range"),
        (lambda t: t.set_diagonal(torch.ones(2)), "must broadcast"),
        (lambda t: t.long().set_diagonal(0.5), "can hold"),
        (lambda t: t[0].triu(), "at least 2 dims"),
        (lambda t: t.diagonal(0, 1, -1), "repeats a dim"),
        (lambda t: torch.block_diag(t, t.with_fill(1)), "fill value of 0 or None"),
        (lambda t: torch.kron(t, t.to_masked()), "one kind"),
        (lambda t: torch.addmm(torch.ones(2, 3, 3), t, t), "must broadcast"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call(SparseTensor.eye(3))
