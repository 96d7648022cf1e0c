"""What sparse and masked tensors share."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyhybrid import InputError, SparseTensor
from tests import oracle
from tests.oracle import REDUCTIONS, Dense, check, close, sample


@pytest.fixture(params=["sparse", "masked"])
def kind(request):
    return request.param


def reduced(tensor, aggr, dims, **keywords):
    extra = {"return_sparse": True} if isinstance(tensor, SparseTensor) else {}
    return tensor.reduce(aggr, dims, **extra, **keywords)


@pytest.mark.parametrize("aggr", REDUCTIONS)
@pytest.mark.parametrize(("dims", "out"), [(0, "jk"), ([2, 0], "j"), (-2, "ij"), (None, ""), ([], "ijk")])
def test_reductions(kernels, kind, aggr, dims, out):
    x = sample((3, 4, 2), (3,), grad=True)
    expected = oracle.contract(f"ijk->{out}", x, aggr=aggr)
    check(reduced(x.build(kind), aggr, dims), expected, [x.values])
    if kind == "sparse":
        check(x.build(kind).reduce(aggr, dims), expected, [x.values])


@given(
    st.lists(st.sampled_from([2, 3, 1, 3, 0]), min_size=4, max_size=4),
    st.sets(st.integers(0, 3), min_size=1),
    st.sampled_from(REDUCTIONS),
    st.booleans(),
)
def test_dense_dims_reduce_with_the_others(kind, shape, dims, aggr, keepdim):
    x = sample(shape[:2], shape[2:], grad=True)
    out = "".join(label for dim, label in enumerate("ijkl") if dim not in dims)
    expected = oracle.contract(f"ijkl->{out}", Dense(x.values, x.fullmask.expand(shape)), aggr=aggr)
    result = reduced(x.build(kind), aggr, dims, keepdim=keepdim)
    if keepdim:
        assert list(result.shape) == [1 if dim in dims else size for dim, size in enumerate(shape)]
    values = expected.values.where(expected.present, 0)
    check(result.to_dense().view(values.shape), expected._replace(values=values), [x.values])


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_named_reductions_take_dim_or_dims(kind, name):
    x = sample((3, 4))
    expected = oracle.contract("ij->i", x, aggr=name)
    by_dim = getattr(x.build(kind), name)(dim=1)
    check(by_dim.values if name in ("max", "min") else by_dim, expected)
    check(getattr(x.build(kind), name)(dims=torch.tensor([1])), expected)
    with pytest.raises(InputError, match="pass one"):
        getattr(x.build(kind), name)(1, dim=1)


@pytest.mark.parametrize(("alias", "name"), [("add", "sum"), ("prod", "mul"), ("amax", "max"), ("amin", "min")])
def test_aliases(alias, name):
    x = sample((3, 4))
    check(x.build("sparse").reduce(alias, 1), oracle.contract("ij->i", x, aggr=name))


@pytest.mark.parametrize("dims", [None, (0, 1)])
@pytest.mark.parametrize(
    ("values", "dtype", "aggr", "expected", "result_dtype"),
    [
        ([1] * 1000, torch.bfloat16, "sum", 1000, torch.bfloat16),
        ([40000] * 3, torch.float16, "mean", 40000, torch.float16),
        ([1, 2], torch.int64, "mean", 1.5, torch.float32),
        ([100, 100], torch.int8, "sum", 200, torch.int64),
        ([100, 7], torch.int8, "max", 100, torch.int8),
        ([True, True], torch.bool, "sum", 2, torch.int64),
        ([True, False], torch.bool, "min", False, torch.bool),
        ([-5, -2], torch.float32, "max", -2, torch.float32),
        ([1, torch.inf], torch.float32, "max", torch.inf, torch.float32),
        ([-torch.inf], torch.float32, "max", -torch.inf, torch.float32),
        ([torch.inf], torch.float32, "min", torch.inf, torch.float32),
        ([1, torch.nan, 2], torch.float32, "max", torch.nan, torch.float32),
        ([torch.nan, 1], torch.float32, "min", torch.nan, torch.float32),
    ],
)
def test_one_group(kernels, kind, values, dtype, aggr, expected, result_dtype, dims):
    x = Dense(torch.tensor([*values, 1], dtype=dtype)[:, None], torch.arange(len(values) + 1) < len(values))
    result = reduced(x.build(kind), aggr, dims).to_dense().reshape(())
    assert result.dtype == result_dtype
    torch.testing.assert_close(result, torch.tensor(expected, dtype=result_dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dims", "message"), [(3, "out of range for a tensor with 3 dims"), ([0, -3], "repeats a dim"), (0.5, "integer")]
)
def test_bad_dims(kind, dims, message):
    with pytest.raises(InputError, match=message):
        sample((2, 2), (2,)).build(kind).sum(dims)


@pytest.mark.parametrize(
    ("dims", "equation"), [([0, 1], "iik->ik"), ([0, 2], "iji->ij"), ([2, 0], "iji->ji"), (None, "iii->i")]
)
def test_diag(kernels, kind, dims, equation):
    x = sample((3, 4, 2), (3,), grad=True)
    expected = oracle.contract(equation, x)
    check(x.build(kind).diag(dims), expected, [x.values])
    if kind == "sparse":
        check(x.build(kind).diag(dims, return_sparse=True), expected, [x.values])
    with pytest.raises(InputError, match="is a dense dim"):
        x.build(kind).diag([0, -1])


@pytest.mark.parametrize("target_kind", ["sparse", "masked"])
@pytest.mark.parametrize(("dims", "source", "shape"), [(1, "ik", (3, 2)), ([0, 2], "j", (4,)), ([], "ijk", (3, 4, 2))])
def test_unpooling(kernels, kind, target_kind, dims, source, shape):
    x, target = sample(shape, (3,), grad=True), sample((3, 4, 2), (5,))
    expected = oracle.contract(f"{source}->ijk", x, onto=target.present)
    check(x.build(kind).unpooling(dims, target.build(target_kind)), expected, [x.values])


def test_unpooling_from_a_plain_tensor(kernels, kind):
    x, target = sample((4,), (3,), "plain", grad=True), sample((3, 4))
    expected = oracle.contract("j->ij", x, onto=target.present)
    check(target.build(kind).unpooling_fromdense1dim(1, x.values), expected, [x.values])
    with pytest.raises(InputError, match="X has size 4 in dim 0, but this tensor has size 3"):
        target.build(kind).unpooling_fromdense1dim(0, x.values)
    with pytest.raises(InputError, match="name the dims that are new"):
        target.build(kind).unpooling(0, target.build(kind))


def zero_filled(x):
    return x.values.where(x.fullmask, 0)


def test_add_takes_the_union(kernels, kind):
    x, y = sample((4, 4), (4, 1), grad=True), sample((4, 4), (3,), grad=True)
    expected = Dense(zero_filled(x) + zero_filled(y)[:, :, None], x.present | y.present)
    for samesparse in (None, False):
        check(x.build(kind).add(y.build(kind), samesparse), expected, [x.values, y.values])
    with pytest.raises(InputError, match="samesparse is True, but tarX has other entries"):
        x.build(kind).add(y.build(kind), True)
    check(x.build(kind).add(x.build(kind), True), x._replace(values=2 * x.values), [x.values])


def test_catvalue(kernels, kind):
    x, y, z = (sample((4, 4), (size,), grad=True) for size in (1, 2, 3))
    expected = Dense(torch.cat([zero_filled(t) for t in (x, y, z)], -1), x.present | y.present | z.present)
    check(x.build(kind).catvalue((t.build(kind) for t in (y, z)), False), expected, [x.values, y.values, z.values])
    check(x.build(kind).catvalue(x.build(kind), True), x._replace(values=x.values.repeat(1, 1, 2)))
    with pytest.raises(InputError, match="give scalar values an axis"):
        x.build(kind).catvalue(sample((4, 4)).build(kind))
    with pytest.raises(InputError, match="structural shape"):
        x.build(kind).catvalue(sample((4, 5), (1,)).build(kind))
    with pytest.raises(InputError, match="got a Tensor"):
        x.build(kind).catvalue(x.values)


def test_applying_functions(kind):
    x = sample((2, 3, 4), (2,), grad=True)
    check(x.build(kind).tuplewiseapply(torch.exp), x._replace(values=x.values.exp()), [x.values])
    flags = []
    result = x.build(kind).diagonalapply(lambda values, flag: flags.append(flag) or values + 5 * flag[..., None])
    check(result, x._replace(values=x.values + 5 * torch.eye(3, 4)[..., None]), [x.values])
    assert [flag.dtype for flag in flags] == [torch.int64]
    with pytest.raises(InputError, match="the result of func has shape"):
        x.build(kind).tuplewiseapply(torch.sum)


def test_to_returns_a_new_tensor_and_casts_only_the_values(kind):
    x = sample((3, 3), (2,))
    tensor = x.build(kind)
    for moved in (tensor.to(torch.float32), tensor.to("cpu", torch.float32), tensor.to(torch.ones(1))):
        assert (moved.dtype, tensor.dtype) == (torch.float32, torch.float64)
        assert torch.equal(oracle.present(moved).cpu(), x.present.cpu())
    assert tensor.to(tensor.device, True) is not tensor
    close(tensor.to(device=tensor.device, non_blocking=True).to_dense(), zero_filled(x))
    assert tensor.to("meta").device.type == "meta"
