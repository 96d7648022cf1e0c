"""Norms and normalisations against torch's own, called on each group of valid entries."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyhybrid import InputError, MaskedTensor, SparseTensor
from tests.oracle import Dense, check, close, sample

KINDS = ["sparse", "masked"]
ORDERS = [2, 1, 0, 3, 0.5, -1, math.inf, -math.inf]


def dense(result):
    return result if isinstance(result, torch.Tensor) else result.to_dense()


def agree(result, expected, leaves=()):
    check(dense(result), Dense(expected, None), leaves)


def by_row(function, values, present):
    """Apply a function to each row's entries and their mask, and put the results in their places."""
    rows = [
        torch.zeros_like(row).index_put((valid,), function(row[valid], valid)) if valid.any() else 0 * row
        for row, valid in zip(values, present, strict=True)
    ]
    return Dense(torch.stack(rows), present)


def with_empty_row(*dense_shape):
    x = sample((4, 6), dense_shape, ties=False, grad=True)
    x.present[1] = False
    return x


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", ORDERS)
def test_vector_norm(order, kind):
    x = with_empty_row(3)
    norm = torch.linalg.vector_norm
    rows = [row[valid] if valid.any() else 0 * row[:1] for row, valid in zip(*x, strict=True)]
    agree(norm(x.build(kind), order, 1), torch.stack([norm(row, order, 0) for row in rows]), [x.values])
    agree(x.build(kind).norm(order, (1, 2)), torch.stack([norm(row, order) for row in rows]), [x.values])
    check(torch.norm(x.build(kind), order, -1, True), Dense(norm(x.values, order, -1, True), x.present), [x.values])
    total = norm(x.build(kind), order)
    assert isinstance(total, torch.Tensor)
    agree(total, norm(x.values[x.present], order), [x.values])


@pytest.mark.parametrize("fill", [0, 0.5])
@pytest.mark.parametrize("order", ORDERS)
def test_norms_count_a_fill_value(order, fill):
    x = with_empty_row()
    filled, whole = x.build("sparse").with_fill(fill), x.values.where(x.present, fill)
    leaves = [x.values] if order > 0 else []
    for dim in (0, 1, None):
        agree(torch.linalg.vector_norm(filled, order, dim), torch.linalg.vector_norm(whole, order, dim), leaves)
    agree(F.normalize(filled, abs(order)), F.normalize(whole, abs(order)), leaves)


@pytest.mark.parametrize("order", [None, "fro", 1, -1, math.inf, -math.inf])
def test_matrix_norms(order):
    x = sample((2, 4, 5), ties=False, grad=True)
    whole = x.values * x.present
    for ours in (x.build("sparse").with_fill(0), MaskedTensor(whole)):
        agree(torch.linalg.norm(ours, order, (2, 1)), torch.linalg.norm(whole, order, (2, 1)), [x.values])
        check(torch.linalg.norm(ours[0], order), Dense(torch.linalg.norm(whole[0], order), None), [x.values])
        agree(torch.linalg.matrix_norm(ours, order or "fro"), torch.linalg.matrix_norm(whole, order or "fro"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_norm_of_zeros_has_no_gradient(kind):
    zeros = Dense(torch.zeros(2, 3, requires_grad=True), torch.ones(2, 3, dtype=torch.bool))
    for order in (2, 0.5, 3):
        assert not torch.autograd.grad(zeros.build(kind).norm(order), zeros.values)[0].any()


@pytest.mark.parametrize("kind", KINDS)
def test_dtypes_of_norms(kind):
    large = Dense(torch.full((1, 9), 300.0, dtype=torch.float16), torch.ones(1, 9, dtype=torch.bool)).build(kind)
    torch.testing.assert_close(large.norm(), torch.tensor(900.0, dtype=torch.float16))
    assert large.norm(dtype=torch.float64).dtype is torch.float64
    assert F.normalize(0 * large).to_dense().tolist() == [[0] * 9]
    x = sample((3, 4), dtype=torch.complex128, ties=False, grad=True)
    agree(x.build(kind).norm(), x.values[x.present].norm(), [x.values])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_normalize(order, kind):
    x = with_empty_row(3)
    for dim in (1, 2):
        expected = F.normalize(x.values * x.fullmask, order, dim)
        check(F.normalize(x.build(kind), order, dim), Dense(expected, x.present), [x.values])


def test_huge_shapes_stay_sparse():
    x = SparseTensor([[0, 0, 9], [4, 4, 9], [0, 1, 1]], [3.0, 4.0, -2.0], (10**7, 10**7, 2))
    close(F.normalize(x, dim=-1).values, [0.6, 0.8, -1])
    close(F.layer_norm(x, (2,), eps=1e-12).values, [-1, 1, 0])


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize(
    "kinds", [("sparse", "sparse"), ("plain", "sparse"), ("masked", "masked"), ("masked", "plain")]
)
@pytest.mark.parametrize("shape", [(4, 6), (1, 6), (4, 1)], ids=str)
def test_cosine_similarity(shape, kinds, dim):
    a = sample((4, 6), (3,), kinds[0], ties=False, grad=True)
    b = sample(shape, (3,), kinds[1], ties=False, grad=True)
    masks = [a.fullmask & b.fullmask] * 2 if "masked" in kinds else [a.fullmask, b.fullmask]
    expected = F.cosine_similarity(a.values * masks[0], b.values * masks[1], dim)
    agree(nn.CosineSimilarity(dim)(a.build(kinds[0]), b.build(kinds[1])), expected, [a.values, b.values])


def randomised(module):
    for parameter in module.double().parameters():
        nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layer", [nn.LayerNorm, nn.RMSNorm])
def test_normalising_whole_rows(layer, kind):
    x = with_empty_row(3)
    module = randomised(layer(3))
    expected = Dense(module(x.values), x.present)
    leaves = [x.values, *module.parameters()]
    check(module(x.build(kind)), expected, leaves)
    there_and_back = x.build(kind).transpose(1, 2).transpose(1, 2)
    check(module(there_and_back), Dense(expected.values, x.fullmask.expand(4, 6, 3)), leaves)
    agree(
        module(there_and_back.with_fill(0) if kind == "sparse" else MaskedTensor(there_and_back.to_dense())),
        module(x.values * x.fullmask),
        leaves,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_normalising_rows_with_gaps(kind):
    x = with_empty_row()
    weight, bias = randomised(nn.LayerNorm(6)).parameters()
    leaves = [x.values, weight, bias]
    expected = by_row(lambda row, valid: F.layer_norm(row, row.shape, weight[valid], bias[valid]), *x)
    check(torch.layer_norm(x.build(kind), (6,), weight, bias), expected, leaves)
    expected = by_row(lambda row, valid: F.rms_norm(row, row.shape, weight[valid]), *x)
    check(torch.rms_norm(x.build(kind), (6,), weight), expected, leaves)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(9,), (3, 5)], ids=str)
@pytest.mark.parametrize("options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}], ids=str)
def test_batch_norm(options, shape, kind):
    ours = randomised(nn.BatchNorm1d(4, **options))
    theirs = copy.deepcopy(ours)
    theirs.weight, theirs.bias = ours.weight, ours.bias
    for training in (True, True, False):
        x = sample(shape, (4,), ties=False, grad=True)
        result = ours.train(training)(x.build(kind).movedim(-1, 1)).movedim(1, -1)
        rows = theirs.train(training)(x.values[x.present])
        agree(result, torch.zeros_like(x.values).index_put((x.present,), rows), [x.values, *ours.parameters()])
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_a_channel_with_too_few_entries_takes_the_running_statistics(kind):
    values = torch.tensor([[1.0, 5.0, 0.0], [3.0, 0.0, 0.0]], requires_grad=True)
    module = nn.BatchNorm1d(3, eps=1e-12, momentum=0.5)
    result = module(Dense(values, values != 0).build(kind))
    close(result.to_dense(), [[-1, 5, 0], [1, 0, 0]])
    close(module.running_mean, [1, 0, 0])
    close(module.running_var, [1.5, 1, 1])
    result.sum().backward()
    assert all(leaf.grad.isfinite().all() for leaf in (values, *module.parameters()))


def test_batch_norm_counts_a_fill_value():
    x = torch.randn(6, 3, 2).relu()
    ours, theirs = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    agree(ours(SparseTensor.from_dense(x)), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_norms_compile_to_one_graph():
    x = with_empty_row(3)
    batch_norm = nn.BatchNorm1d(3).double()

    def model(x):
        similarity = F.cosine_similarity(x, F.normalize(F.rms_norm(x, (3,))), -1)
        return similarity.norm() + F.layer_norm(batch_norm(x.mT), (6,)).norm(3)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    # For the second kind, Dynamo makes the numbers that changed symbolic.
    for kind in ("sparse", "masked"):
        results = [function(x.build(kind)) for function in (compiled, model)]
        close(*results)
        close(*[torch.autograd.grad(result.square().sum(), x.values)[0] for result in results])


A = SparseTensor([[0], [1]], [1.0], (2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: A.long().norm(), "floating-point"),
        (lambda: A.norm("nuc"), "singular"),
        (lambda: torch.linalg.norm(A, 2), "singular"),
        (lambda: torch.linalg.norm(A[None], 1), "vector_norm"),
        (lambda: F.layer_norm(A, (3,)), "end of the shape"),
        (lambda: F.rms_norm(A, (2,), torch.ones(1)), "weight has shape"),
        (lambda: nn.BatchNorm1d(3)(A), "running_mean has shape"),
        (lambda: F.batch_norm(A, None, None), "only in training"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
