"""Sorting, top-k, quantiles and scans, against torch on each group's entries."""

import itertools

import numpy as np
import pytest
import torch

from pyhybrid import InputError, MaskedTensor, SparseTensor
from tests.oracle import Dense, close, sample
from tests.variants import BARE, FILLED, check, each_layout, elements, operand

each_form = pytest.mark.parametrize("form", BARE + FILLED)


def by_group(x, dim, size, function, in_place=False):
    """Call `function(entries, their positions)` on each group, and put what it returns at the front, or in place."""
    values, present = (part.movedim(dim, -1) for part in elements(x))
    out = torch.zeros(*values.shape[:-1], size, dtype=torch.float64)
    reached = torch.zeros(out.shape, dtype=torch.bool)
    for group in itertools.product(*map(range, values.shape[:-1])):
        (positions,) = present[group].nonzero().T
        if len(positions):
            found = function(values[group][positions], positions).reshape(-1).double()
            places = (*group, positions if in_place else slice(len(found)))
            out[places], reached[places] = found, True
    return Dense(out.movedim(-1, dim), reached.movedim(-1, dim))


@each_form
@each_layout
@pytest.mark.parametrize("descending", [False, True])
def test_sort(form, shape, dense, descending):
    t, x, leaves = operand(form, shape, dense, ties=True)
    options = {"descending": descending, "stable": True}
    for dim, size in enumerate(t.shape):
        result = torch.sort(t, dim, descending)
        check(result.values, by_group(x, dim, size, lambda v, _: v.sort(**options).values), leaves)
        positions = by_group(x, dim, size, lambda v, at: at[v.argsort(**options)])
        check(result.indices, positions)
        check(t.argsort(axis=dim, descending=descending), positions)


@each_form
@each_layout
@pytest.mark.parametrize("largest", [False, True])
def test_topk(form, shape, dense, largest):
    t, x, leaves = operand(form, shape, dense)
    for dim in range(t.ndim):
        values, indices = torch.topk(t, 2, dim, largest)
        expected = by_group(x, dim, 2, lambda v, _: v.topk(min(2, len(v)), largest=largest).values)
        check(values, expected, leaves)
        check(torch.gather(t, dim, indices), expected, leaves)


@pytest.mark.parametrize("form", BARE)
@each_layout
def test_keep_topk_breaks_ties_by_position(form, shape, dense):
    t, x, leaves = operand(form, shape, dense, ties=True)
    for dim, size in enumerate(t.shape):
        ranks = by_group(x, dim, size, lambda v, _: v.argsort(descending=True, stable=True).argsort(), in_place=True)
        check(t.keep_topk(2, dim), Dense(x.values, ranks.present & (ranks.values < 2)), leaves)


@each_form
@each_layout
def test_median(form, shape, dense):
    t, x, leaves = operand(form, shape, dense)
    for dim in range(t.ndim):
        values, indices = torch.median(t, dim, keepdim=True)
        expected = by_group(x, dim, 1, lambda v, _: v.median(0).values)
        check(values, expected, leaves)
        check(t.median(dim).values, Dense(*(part.squeeze(dim) for part in expected)))
        close(x.values.gather(dim, indices.to_dense().clamp_min(0)).where(expected.present, 0), expected.values)
    close(t.median(), x.values[x.present].median())


@each_form
@each_layout
@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantile(form, shape, dense, interpolation):
    t, x, leaves = operand(form, shape, dense)
    q = torch.tensor([0, 0.3, 0.5, 1], dtype=torch.float64)
    for dim in range(t.ndim):
        expected = by_group(x, dim, 4, lambda v, _: v.quantile(q, interpolation=interpolation))
        expected = Dense(*(part.movedim(dim, 0) for part in expected))
        check(torch.quantile(t, q, dim, interpolation=interpolation), expected, leaves)
        one = Dense(*(part[1].unsqueeze(dim) for part in expected))
        check(t.quantile(0.3, dim, True, interpolation=interpolation), one)
    close(t.quantile(q, interpolation=interpolation), x.values[x.present].quantile(q, interpolation=interpolation))


@each_form
@each_layout
@pytest.mark.parametrize("scan", [torch.cumsum, torch.cumprod])
def test_scans(form, shape, dense, scan):
    t, x, leaves = operand(form, shape, dense, ties=True)
    for dim, size in enumerate(t.shape):
        check(scan(t, dim), by_group(x, dim, size, lambda v, _: scan(v, 0), in_place=True), leaves)


def test_masked_tensors_agree_with_numpy():
    x = sample((6, 7), ties=False)
    array = np.ma.array(x.values.numpy(), mask=~x.present.numpy())
    t = x.build("masked")
    assert t.sort(0).values.tolist() == np.ma.sort(array, 0).tolist()
    assert torch.allclose(t.cumsum(1), MaskedTensor(array.cumsum(1)))
    assert torch.allclose(t.quantile(0.5, 1), MaskedTensor(np.ma.median(array, 1)))


@pytest.mark.parametrize("form", BARE)
def test_entries_that_are_not_finite_stay_apart_from_padding(form):
    values = torch.tensor([[0, torch.nan, torch.inf, 0, -torch.inf], [1, 2, 0, 0, 3]])
    t = Dense(values, values != 0).build(form)
    assert t.argsort().to_dense().tolist() == [[4, 2, 1, 0, 0], [0, 1, 4, 0, 0]]
    assert t.argsort(descending=True).to_dense()[0].tolist() == [1, 2, 4, 0, 0]
    close(t.median(1).values.to_dense(), [torch.nan, 2])
    close(t.quantile(0.25, 1).to_dense(), [torch.nan, 1.5])
    close(t.cumsum(1).to_dense()[1], [1, 3, 0, 0, 6])


@pytest.mark.parametrize("form", [*BARE, "zero"])
@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_no_entries(form, shape):
    t, _, _ = operand(form, shape, density=0)
    for result in (t.sort().values, t.topk(2).values, t.keep_topk(1), t.cumsum(1), t.median(1)[0], t.quantile(0.5, 1)):
        assert len(result) == shape[0]
        assert not result.to_dense().any()


@pytest.mark.parametrize("form", BARE)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16])
def test_dtypes_are_torchs(form, dtype):
    x = sample((3, 4), dtype=dtype, density=2)
    for call in (lambda t: t.sort(dim=0)[0], lambda t: t.cumsum(0), lambda t: t.cumprod(1, dtype=torch.float32)):
        torch.testing.assert_close(call(x.build(form)).to_dense(), call(x.values))


def test_huge_shapes_stay_sparse():
    t = SparseTensor([[0, 0, 2], [5, 10**12 - 1, 7]], [3.0, -1.0, 2.0], (3, 10**12))
    assert t.sort().indices.values.tolist() == [10**12 - 1, 5, 7]
    assert t.cumsum(1).values.tolist() == [3, 2, 2]
    assert t.with_fill(0).topk(2).values.tolist() == [[3, 0], [0, 0], [2, 0]]
    assert t.with_fill(1).median(1).values.tolist() == [1, 1, 1]
    with pytest.raises(InputError, match=r"whole shape.*with_fill\(None\)"):
        t.with_fill(0).cumsum(1)


@pytest.mark.parametrize("form", BARE)
@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.sort(0).values,
        lambda t: t.cumprod(1),
        lambda t: t.quantile(0.4, 1),
        lambda t: t.keep_topk(2),
        lambda t: t.filter(t > 0).flip(1).set_diagonal(2.0).triu(),
    ],
)
def test_second_derivatives_transforms_and_compilation(form, function):
    x = sample((3, 4), ties=False, grad=True)

    def call(values):
        return function(Dense(values, x.present).build(form)).to_dense()

    assert torch.autograd.gradgradcheck(call, x.values, fast_mode=True)
    close(torch.func.jacrev(call)(x.values), torch.autograd.functional.jacobian(call, x.values))
    torch.compiler.reset()
    close(torch.compile(function, backend="eager")(x.build(form).detach()).to_dense(), call(x.values))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.topk(4), "k is 4, but dim 1 has size 3"),
        (lambda t: t.quantile(1.5), "from 0 to 1"),
        (lambda t: t.long().quantile(0.5), "float32 or float64"),
        (lambda t: t.quantile(0.5, interpolation="cubic"), "use one of linear"),
        (lambda t: t.sort(2), "out of range"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call(SparseTensor.eye(3))


@pytest.mark.parametrize("q", [0.5, [0.25, 0.75]])
@pytest.mark.parametrize("keepdim", [False, True])
def test_quantile_along_a_dense_dim_without_entries(q, keepdim):
    x = SparseTensor(torch.zeros(1, 0, dtype=torch.long), torch.zeros(0, 3), (2,), fill_value=5)
    close(x.quantile(q, 1, keepdim).to_dense(), x.to_dense().quantile(torch.tensor(q), 1, keepdim))
