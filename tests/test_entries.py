"""Choosing, counting and listing entries."""

import numpy as np
import pytest
import torch

from pyhybrid import InputError, MaskedTensor, SparseTensor
from tests.oracle import Dense, close, sample
from tests.variants import BARE, check, each_layout, elements, operand

each_kind = pytest.mark.parametrize("form", BARE)


@each_kind
@each_layout
def test_filter_by_any_kind_of_condition(form, shape, dense):
    t, x, leaves = operand(form, shape, dense)
    check(t.filter(t > 0), Dense(x.values, x.fullmask & (x.values > 0)), leaves)
    for sizes in (shape, (*shape[:-1], 1)):
        flags = Dense(torch.rand(sizes) < 0.6, torch.rand(sizes) < 0.8)
        check(t.filter(flags.values), Dense(x.values, x.present & flags.values), leaves)
        for kind in BARE:
            check(t.filter(flags.build(kind)), Dense(x.values, x.present & flags.values & flags.present), leaves)
        filled = flags.build("sparse").with_fill(True)
        check(t.filter(filled), Dense(x.values, x.present & (flags.values | ~flags.present)), leaves)


def test_filter_by_a_flag_for_each_entry_keeps_the_fill():
    t = SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0], fill_value=9)
    assert t.filter([True, False, True]).tolist() == [[1, 9], [9, 3]]
    assert SparseTensor([[0, 2]]).filter([False, True]).values is None


@each_kind
@each_layout
def test_drop_zeros(form, shape, dense):
    t, x, leaves = operand(form, shape, dense, ties=True)
    check(t.drop_zeros(), Dense(x.values, x.present & (x.values != 0).reshape(*shape, -1).any(-1)), leaves)


@each_kind
@each_layout
@pytest.mark.parametrize("kind", BARE)
def test_without_and_with_mask(form, shape, dense, kind):
    t, x, leaves = operand(form, shape, dense)
    other = sample(shape, (2,))
    check(t.without(other.build(kind)), Dense(x.values, x.present & ~other.present), leaves)
    expected = Dense(x.values.where(x.fullmask, 0), other.present)
    for mask in (other.present, other.build(kind), Dense(other.present, torch.ones_like(x.present)).build(kind)):
        check(t.with_mask(mask), expected, leaves)


def test_with_mask_stores_the_fill():
    assert SparseTensor([[0]], [1.0], (3,), fill_value=7).with_mask([True, True, False]).values.tolist() == [1, 7]


@each_kind
@each_layout
def test_count(form, shape, dense):
    t, x, _ = operand(form, shape, dense)
    present = elements(x).present
    torch.testing.assert_close(t.count(), present.sum())
    for dim in range(t.ndim):
        torch.testing.assert_close(t.count(axis=dim), present.sum(dim))
        torch.testing.assert_close(t.count(dim, keepdim=True), present.sum(dim, keepdim=True))


@each_kind
@pytest.mark.parametrize("sizes", [[(2,), (0,), (3,)], [(2, 3), (1, 1), (3, 2)]])
def test_to_list_and_lengths_undo_the_constructors(form, sizes):
    members = [torch.randn(*size, 2, requires_grad=True) for size in sizes]
    batch = MaskedTensor.from_list(members)
    t = batch.to_sparse() if form == "sparse" else batch
    torch.testing.assert_close(t.to_list(), members)
    assert torch.equal(MaskedTensor.from_lengths(batch.data, t.lengths()), batch)
    close(torch.autograd.grad(t.to_list()[2].square().sum(), members[2])[0], 2 * members[2])


def test_to_list_closes_gaps_but_lengths_refuses_them():
    t = MaskedTensor([[1, 2, 3]], [[False, True, True]])
    assert t.to_list()[0].tolist() == [2, 3]
    with pytest.raises(InputError, match="gap"):
        t.lengths()


@each_layout
def test_tolist(shape, dense):
    x = sample(shape, dense)
    array = np.ma.array(x.values.numpy(), mask=~elements(x).present.numpy())
    assert x.build("masked").tolist() == x.build("masked").bfloat16().tolist() == array.tolist()
    assert x.build("sparse").tolist() == array.filled(0).tolist()
    assert MaskedTensor(1.0, False).tolist() is None


def test_huge_shapes_stay_sparse():
    t = SparseTensor([[0, 5, 9], [0, 7, 9]], [1.0, 0.0, -1.0], (10**12, 10**12))
    assert t.filter(t > 0).nnz == t.without(t.drop_zeros()).nnz == t.with_mask(t < 0).nnz == 1
    assert t.count() == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.filter(t), "pass booleans"),
        (lambda t: t.filter([True, False]), "flag for each of 3 entries"),
        (lambda t: t.with_fill(1).drop_zeros(), "fill value of 0 or None"),
        (lambda t: t.without(t[:2]), r"sizes of \[3, 3\]"),
        (lambda t: t.with_mask([True] * 3), "first 2 or more"),
        (lambda t: t[None].to_list(), "do not form a block"),
        (lambda t: t.with_fill(0).to_list(), r"with_fill\(None\)"),
        (lambda t: t[0].lengths(), "batch dim"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call(SparseTensor.eye(3))
