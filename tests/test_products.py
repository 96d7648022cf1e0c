import importlib
import itertools

import pytest
import torch

import pyhybrid
from pyhybrid import (
    InputError,
    MaskedTensor,
    SparseTensor,
    batched_tensordot,
    contract,
    filterind,
    mamamm,
    spmamm,
    spmm,
    spsphadamard,
    spsphadamard_ind,
    spspmm,
    spspmm_ind,
    spspmpnn,
)
from tests import oracle
from tests.oracle import REDUCTIONS, check, close, sample


@pytest.mark.parametrize("aggr", REDUCTIONS)
@pytest.mark.parametrize(("dim", "equation"), [(1, "ij,j->i"), (0, "ij,i->j"), (-1, "ij,j->i")])
def test_spmm(kernels, aggr, dim, equation):
    a, x = sample((4, 3), grad=True), sample(((4, 3)[dim],), (3,), "plain", grad=True)
    check(
        spmm(a.build("sparse"), dim, x.values, aggr), oracle.contract(equation, a, x, aggr=aggr), [a.values, x.values]
    )


@pytest.mark.parametrize(("dim1", "dim2"), list(itertools.product(range(3), range(2))))
def test_spspmm_and_its_indices(kernels, dim1, dim2):
    a, b = sample((3, 3, 3), (3,), grad=True), sample((3, 3), (3,), grad=True)
    left, right = "abc".replace("abc"[dim1], "k"), "de".replace("de"[dim2], "k")
    equation = f"{left},{right}->{(left + right).replace('k', '')}"
    A, B, expected = a.build("sparse"), b.build("sparse"), oracle.contract(equation, a, b)
    check(spspmm(A, dim1, B, dim2), expected, [a.values, b.values])
    ind, bcd = spspmm_ind(A.indices, dim1, B.indices, dim2)
    assert torch.equal(ind, expected.present.nonzero().T)
    assert bcd.dtype == torch.int64
    assert bcd[0].diff().ge(0).all()
    by_hand = torch.zeros(ind.shape[1], 3, dtype=torch.float64).index_add(
        0, bcd[0], A.values[bcd[1]] * B.values[bcd[2]]
    )
    close(by_hand, expected.values[expected.present])
    check(spspmm(A, dim1, B, dim2, bcd=bcd), expected)


@pytest.mark.parametrize("aggr", REDUCTIONS)
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("given", [None, "acd", "bcd"])
def test_spspmm_onto_a_target(kernels, aggr, shuffled, given):
    a, b, target = sample((5, 4), (3,), density=0.4, grad=True), sample((4, 5), (3,), grad=True), sample((5, 5))
    A, B, tar_ind = a.build("sparse"), b.build("sparse"), target.present.nonzero().T
    tar_ind = tar_ind[:, torch.randperm(tar_ind.shape[1])] if shuffled else tar_ind
    ind, bcd = spspmm_ind(A.indices, 1, B.indices, 0)
    extra = {None: {}, "bcd": {"bcd": bcd}, "acd": {"acd": filterind(tar_ind, ind, bcd)}}[given]
    expected = oracle.contract("ik,kj->ij", a, b, aggr=aggr, onto=target.present)
    check(spspmm(A, 1, B, 0, aggr, tar_ind=tar_ind, **extra), expected, [a.values, b.values])


def test_unsorted_indices(kernels):
    indices = torch.tensor([[2, 0, 1], [0, 2, 1]])
    A = SparseTensor(indices, torch.ones(3))
    close(spspmm(A, 1, A, 1).to_dense(), torch.eye(3))
    ind, bcd = spspmm_ind(indices, 1, indices, 1)
    assert (ind.tolist(), bcd.tolist()) == ([[0, 1, 2], [0, 1, 2]], [[0, 1, 2], [1, 2, 0], [1, 2, 0]])


def test_no_matching_pair(kernels):
    A, B = SparseTensor([[0], [0]], [1.0], (2, 2)), SparseTensor([[1], [1]], [1.0], (2, 2))
    assert spspmm(A, 1, B, 0).nnz == spsphadamard(A, B).nnz == 0
    assert spspmm(A, 1, B, 0, "max", tar_ind=A.indices).values.tolist() == [0]
    assert [x.shape for x in spspmm_ind(A.indices, 1, B.indices, 0)] == [(2, 0), (3, 0)]


@pytest.mark.large
def test_a_star(kernels):
    leaves = torch.arange(1, 100_001)
    spokes = torch.stack([torch.zeros_like(leaves), leaves])
    A = SparseTensor(torch.cat([spokes, spokes.flip(0)], 1))
    for equation in ("ik,kj->ij", "ki,jk->ij", "ik,kj->ji"):
        assert not contract(equation, A, A, onto=A).values.any()
    with pytest.raises(
        MemoryError, match=r"10,000,\d00,00\d (pairs of matching )?entries.* would take \d+\.0 GB.*onto="
    ):
        spspmm(A, 1, A, 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.large
def test_products_on_a_graph_with_hubs(kernels, seed):
    torch.manual_seed(seed)
    weight = torch.rand(400) ** 6
    a, b, c = ((torch.rand(400, 400) < 0.01 + weight[:, None] + weight).float() for _ in range(3))
    A, B, C = (SparseTensor(x.nonzero().T, None, x.shape) for x in (a, b, c))
    close(contract("ik,kj->ij", A, B, onto=C).to_dense(), a @ b * c)
    close(contract("ki,jk->ji", A, B, onto=C).to_dense(), b @ a * c)


@pytest.mark.parametrize("given", [False, True])
def test_spspmpnn(kernels, given):
    a, b, c = (sample((4, 4), (3,), grad=True) for _ in range(3))
    A, B, C = (x.build("sparse") for x in (a, b, c))
    acd = filterind(C.indices, *spspmm_ind(A.indices, 1, B.indices, 0)).flip(1) if given else None

    def message(x, y, z, target):
        assert torch.equal(z, C.values[target])
        assert acd is None or torch.equal(target, acd[0])
        return x * y * z

    expected = oracle.contract("ik,kj->ij", a, b, aggr="mean", onto=c.present)
    result = spspmpnn(A, 1, B, 0, C, acd, message, "mean")
    check(result, expected._replace(values=expected.values * c.values), [a.values, b.values, c.values])


@pytest.mark.parametrize("given", [False, True])
def test_spsphadamard(kernels, given):
    a, b = sample((4, 5), grad=True), sample((4, 5), (3,), grad=True)
    A, B = a.build("sparse"), b.build("sparse")
    b2a = spsphadamard_ind(A.indices, B.indices) if given else None
    check(spsphadamard(A, B, b2a), oracle.contract("ij,ij->ij", a, b), [a.values, b.values])
    check(spsphadamard(B, B), b._replace(values=b.values**2), [b.values])


def test_bad_terms(kernels):
    A = SparseTensor([[0, 1], [1, 0]], [1.0, 2.0])
    for call, message in [
        (lambda: spspmm(A, 1, A, 0, tar_ind=A.indices, acd=torch.tensor([[0], [2], [0]])), "acd holds 2, out of range"),
        (lambda: spspmm(A, 1, A, 0, tar_ind=A.indices, acd=torch.tensor([[-1], [0], [0]])), "acd holds -1"),
        (lambda: spspmm(A, 1, A, 0, tar_ind=A.indices, acd=A.indices), r"must be \[3, terms\]"),
        (lambda: spspmm(A, 1, A, 0, acd=torch.zeros(3, 1, dtype=torch.long)), "without tar_ind"),
        (lambda: spspmm(A, 1, A, 0, bcd=torch.tensor([[2], [0], [0]])), "bcd holds 2"),
        (lambda: spspmm(A, 1, A, 0, tar_ind=torch.tensor([[0, 0], [1, 1]])), "only 1 of them distinct"),
        (lambda: spspmm(A, 1, A, 0, tar_ind=torch.tensor([[0], [2]])), "tar_ind holds 2"),
        (lambda: spspmm(A, 1, A, 0, tar_ind=torch.tensor([[0]])), "the result has 2 sparse dims"),
        (lambda: spspmm(A, 1, SparseTensor([[2], [0]]), 0), "A has size 2 in dim 1, but B has size 3 in dim 0"),
        (lambda: spspmm(A, 2, A, 0), "dim1 is 2, out of range"),
        (lambda: spmm(A.to_dense(), 1, torch.ones(2)), "A must be a SparseTensor"),
        (lambda: spsphadamard(A, A, torch.tensor([1, 0])), "b2a is not spsphadamard_ind"),
        (lambda: spsphadamard_ind(torch.tensor([[0, 0]]), torch.tensor([[0]])), "only 1 of them distinct"),
        (lambda: filterind(A.indices, A.indices, torch.tensor([[2], [0], [0]])), "bcd holds 2"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("dim1", "dim2", "equation"), [(1, 2, "bkj,bik->bij"), (2, 1, "bik,bkj->bij"), (2, 2, "bjk,bik->bij")]
)
def test_spmamm(kernels, aggr, dim1, dim2, equation):
    a, b, mask = sample((2, 3, 3), (3,), grad=True), sample((2, 3, 3), (3,), grad=True), torch.rand(2, 3, 3) < 0.5
    for given, onto in ((None, b.present), (mask, mask)):
        result = spmamm(a.build("sparse"), dim1, b.build("masked"), dim2, given, aggr)
        check(result, oracle.contract(equation, a, b, aggr=aggr, onto=onto), [a.values, b.values])


def test_spmamm_to_another_shape_is_valid_where_a_term_lands(kernels):
    b = sample((2, 3), (3,))
    for a, equation in ((sample((2, 5, 3), density=0.3), "bik,bk->bi"), (sample((5, 3), density=0.3), "ik,bk->bi")):
        check(spmamm(a.build("sparse"), -1, b.build("masked"), 1), oracle.contract(equation, a, b))


@pytest.mark.parametrize("aggr", ["max", "sum"])
def test_spmamm_ignores_padding(kernels, aggr):
    A = SparseTensor([[0, 0], [0, 0], [0, 1]], [1.0, 1.0], (1, 1, 2))
    assert spmamm(A, 2, MaskedTensor([[-1.0, 9.0]], [[True, False]]), 1, aggr=aggr).data.item() == -1


@pytest.mark.parametrize(
    ("dim1", "dim2", "batched", "equation"),
    [(2, 1, True, "bik,bkj->bij"), (1, 2, True, "bki,bjk->bij"), (0, 2, False, "kab,cdk->abcd")],
)
def test_mamamm(kernels, dim1, dim2, batched, equation):
    a, b = sample((3, 3, 3), (3,), grad=True), sample((3, 3, 3), (3,), grad=True)
    for mask in (None, torch.rand((3,) * (4 - batched)) < 0.5):
        result = mamamm(a.build("masked"), dim1, b.build("masked"), dim2, mask, batched)
        check(result, oracle.contract(equation, a, b, onto=mask), [a.values, b.values])


def test_mamamm_broadcasts_a_batch_of_one_and_checks_the_mask(kernels):
    a, b = sample((1, 3, 4), (3,)), sample((2, 4, 2), (3,))
    A, B = a.build("masked"), b.build("masked")
    check(mamamm(A, 2, B, 1), oracle.contract("zik,bkj->bij", a, b))
    for arguments, message in [
        ((2, B, 1, b.present), "A has size 3 in dim 1, but mask has size 4"),
        ((2, B, 1, b.present[0]), "the result has 3 masked dims"),
        ((0, B, 1), "the batch dim"),
    ]:
        with pytest.raises(InputError, match=message):
            mamamm(A, *arguments)


@pytest.mark.parametrize("size", [1, pytest.param(80, marks=pytest.mark.large)])
def test_padding_never_meets_an_infinity(kernels, size):
    mask = torch.ones(1, size, size + 1, dtype=torch.bool)
    mask[..., -1] = False
    other = torch.ones(1, size + 1, size)
    other[:, -1] = torch.inf
    result = mamamm(MaskedTensor(mask.float(), mask), 2, MaskedTensor(other, other > 0), 1)
    close(result.data, torch.full((1, size, size), size))


@pytest.mark.parametrize("dense", [(), (2,)])
def test_large_masked_products(kernels, dense):
    a, b = (sample((2, 90, 90), dense, density=0.9, grad=True) for _ in range(2))
    mask = torch.rand(2, 90, 90) < 0.9
    values = torch.einsum("bik...,bkj...->bij...", *(x.values.where(x.fullmask, 0) for x in (a, b)))
    check(mamamm(a.build("masked"), 2, b.build("masked"), 1, mask), oracle.Dense(values, mask), [a.values, b.values])


def test_batched_tensordot(kernels):
    a, b = torch.randn(2, 3, 4, 5, 1, dtype=torch.float64), torch.randn(6, 3, 7, dtype=torch.float64)
    close(batched_tensordot(a, 3, 1, b, 2, 1), torch.einsum("akbh,ckd->abchd", a[..., 0], b))
    with pytest.raises(InputError, match="catdim1 is 9"):
        batched_tensordot(a, 9, 1, b, 2, 1)


def test_pygho_module_paths():
    exported = set()
    for name in importlib.import_module("pyhybrid.backend").__all__:
        module = importlib.import_module(f"pyhybrid.backend.{name}")
        assert all(getattr(module, member) is getattr(pyhybrid, member) for member in module.__all__)
        exported |= set(module.__all__)
    assert len(exported) == 22
