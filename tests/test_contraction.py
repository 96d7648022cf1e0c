import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyhybrid import InputError, MaskedTensor, SparseTensor, contract
from tests import oracle
from tests.oracle import KINDS, REDUCTIONS, sample

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int32, torch.int64]


def compare(equation, kinds, sizes, dense=((3,), (3,)), aggr="sum", onto=None, dtype=torch.float64, density=0.6):
    inputs, out = equation.split("->")
    grad = dtype.is_floating_point or dtype.is_complex
    a, b = (
        sample([sizes[label] for label in labels], shape, kind, dtype, density, grad=grad)
        for labels, shape, kind in zip(inputs.split(","), dense, kinds, strict=True)
    )
    target = onto and sample([sizes[label] for label in out], kind=onto)
    result = contract(equation, a.build(kinds[0]), b.build(kinds[1]), onto=target and target.build(onto), aggr=aggr)
    expected = oracle.contract(equation, a, b, aggr=aggr, onto=target and target.present)
    oracle.check(result, expected, [a.values, b.values] if grad else ())
    return result


SIZES = {"i": 4, "j": 3, "k": 5, "b": 2, "l": 2}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("aggr", REDUCTIONS)
def test_every_reduction_and_dtype(kernels, aggr, dtype):
    if dtype.is_complex and aggr in ("max", "min"):
        with pytest.raises(InputError, match="needs real values"):
            compare("ik,kj->ij", ("sparse", "sparse"), SIZES, aggr=aggr, dtype=dtype)
        return
    result = compare("ik,kj->ij", ("sparse", "sparse"), SIZES, aggr=aggr, onto="sparse", dtype=dtype)
    integer_mean = aggr == "mean" and dtype in (torch.int32, torch.int64)
    assert result.dtype == (torch.float32 if integer_mean else dtype)


@pytest.mark.parametrize("onto", [None, *KINDS])
@pytest.mark.parametrize("kinds", list(itertools.product(KINDS, KINDS)), ids="-".join)
def test_every_pairing(kernels, kinds, onto):
    result = compare("bik,bkj->bij", kinds, SIZES, onto=onto)
    kind = onto or ("sparse" if kinds == ("sparse", "sparse") else "masked" if "masked" in kinds else "plain")
    assert type(result) is {"sparse": SparseTensor, "masked": MaskedTensor, "plain": torch.Tensor}[kind]


@pytest.mark.parametrize("aggr", REDUCTIONS)
@pytest.mark.parametrize("kinds", [("masked", "masked"), ("sparse", "masked"), ("sparse", "plain")], ids="-".join)
def test_reductions_with_padded_operands(kernels, kinds, aggr):
    compare("bik,bkj->bij", kinds, SIZES, aggr=aggr, onto="masked" if "masked" in kinds else None)


@pytest.mark.parametrize("aggr", ["sum", "max", "mul", "any"])
@pytest.mark.parametrize(
    "dense",
    [((), ()), ((), (3,)), ((2, 1), (2, 3)), ((3,), (2, 3)), ((2, 1), (3,)), ((2, 1, 2), (1, 3, 2)), ((0,), (1,))],
    ids=str,
)
def test_dense_shapes_broadcast_at_the_right(kernels, dense, aggr):
    compare("ik,kj->ij", ("sparse", "sparse"), SIZES, dense, aggr, "sparse")


@pytest.mark.parametrize("channels", [2, 17, 64, 130, 256])
def test_any_number_of_channels(kernels, channels):
    compare("ij,j->i", ("sparse", "plain"), SIZES, ((), (channels,)), dtype=torch.float32)


@st.composite
def problems(draw):
    left, right = (draw(st.text("ijkl", min_size=1, max_size=3)) for _ in range(2))
    onto = draw(st.sampled_from([None, *KINDS]))
    pool = sorted(set(left + right + ("b" if onto else "")))
    out = "".join(draw(st.lists(st.sampled_from(pool), unique=True, max_size=3)))
    sizes = {label: draw(st.sampled_from([3, 2, 4, 1, 3, 2, 0])) for label in "ijklb"}
    kinds = draw(st.tuples(*[st.sampled_from(["sparse", *KINDS])] * 2))
    return f"{left},{right}->{out}", kinds, sizes, onto


@given(problems(), st.sampled_from(["sum", "sum", "mean", "max", "any"]), st.integers(0, 99))
def test_random_equations(kernels, problem, aggr, seed):
    torch.manual_seed(seed)
    equation, kinds, sizes, onto = problem
    compare(equation, kinds, sizes, aggr=aggr, onto=onto)


@pytest.mark.parametrize(
    "equation", ["ilk,kj->ij", "ik,kjl->ij", "ikl,lkj->ij", "ki,jk->ji", "ij,ij->ij", "i,j->ij", "ii,ij->j", "ij,k->kb"]
)
def test_sparse_joins_of_every_form(kernels, equation):
    compare(equation, ("sparse", "sparse"), SIZES, onto="sparse")


@pytest.mark.parametrize("dense", [((), ()), ((2,), (3, 1))], ids=str)
def test_dims_that_only_plain_operands_have(kernels, dense):
    compare("ik,jk->ij", ("plain", "plain"), SIZES, dense, onto="sparse")
    compare("ij,bjk->bik", ("sparse", "plain"), SIZES, dense[::-1], aggr="max")
    compare("ki,ij->jk", ("plain", "sparse"), SIZES, dense)


@pytest.mark.parametrize("kind", ["sparse", "masked"])
@pytest.mark.parametrize(("left", "right"), [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,))])
def test_batch_dims_broadcast(kind, left, right):
    a, b = sample((*left, 3, 4)), sample((*right, 4, 2))
    expected = a.values.where(a.present, 0) @ b.values.where(b.present, 0)
    oracle.close(contract("...ik,...kj->...ij", a.build(kind), b.build(kind)).to_dense(), expected)


def test_a_plain_operand_has_as_many_batch_dims_as_the_sparse_one():
    a, x = sample((2, 3, 4)), torch.randn(2, 4, 5, dtype=torch.float64)
    oracle.close(contract("...ij,...j->...i", a.build("sparse"), x), a.values.where(a.present, 0) @ x)


@pytest.mark.parametrize("kinds", [("sparse", "sparse"), ("masked", "sparse"), ("plain", "masked")], ids="-".join)
def test_a_function_as_the_product(kernels, kinds):
    a, b = sample((4, 5), (3,), kinds[0], grad=True), sample((5, 3), (3,), kinds[1], grad=True)
    result = contract("ik,kj->ij", a.build(kinds[0]), b.build(kinds[1]), aggr="max", product=lambda x, y: x * y.exp())
    expected = oracle.contract("ik,kj->ij", a, b._replace(values=b.values.exp()), aggr="max")
    oracle.check(result, expected, [a.values, b.values])


def test_dtypes_promote():
    A = SparseTensor([[0, 0], [0, 1]], [True, True])
    assert contract("ij,j->i", A, torch.tensor([True, True])).tolist() == [2]
    assert contract("ij,ij->ij", A, A).dtype == torch.bool
    assert contract("ij,j->i", A.to(torch.int32), torch.ones(2, dtype=torch.float16)).dtype == torch.float16
    assert contract("ij,j->i", A.to(torch.float16), torch.ones(2, dtype=torch.bfloat16)).dtype == torch.float32
    assert contract("ij,j->i", SparseTensor(A.indices), torch.tensor([2**53, 1])).tolist() == [2**53 + 1]


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,j", "must name its operands and a result"),
        ("ij->i", "names 1 operands, but got 2"),
        ("i1,1->i", "only letters"),
        ("ij,j->ii", "repeats a label"),
        ("ijk,j->i", "names 3 dims of operand 1, which has 2"),
        ("i,i->i", "names 1 dims of operand 1, which has 2"),
        ("ij,j->k", "'k' in the result but in no operand"),
        ("ij,i->j", "operand 1 has size 2 in dim 0, but operand 2 has size 3 in dim 0"),
    ],
)
def test_bad_equations(equation, message):
    with pytest.raises(InputError, match=message):
        contract(equation, SparseTensor([[0], [0]], None, (2, 3)), torch.ones(3))


def test_bad_operands():
    A = SparseTensor([[0], [0]], torch.ones(1, 4), (2, 3))
    with pytest.raises(InputError, match=r"dense shapes \[4\] and \[5\] do not broadcast"):
        contract("ij,j->i", A, torch.ones(3, 5))
    with pytest.raises(InputError, match="operand 2 must be a SparseTensor, a MaskedTensor or a Tensor, got a list"):
        contract("ij,j->i", A, [1, 2, 3])
    with pytest.raises(InputError, match="aggr is 'median'"):
        contract("ij,j->i", A, torch.ones(3), aggr="median")
    with pytest.raises(InputError, match="different devices"):
        contract("ij,j->i", A, torch.ones(3, device="meta"))
    with pytest.raises(InputError, match="one row a term"):
        contract("ij,j->i", A, torch.ones(3), product=lambda x, y: x.sum())
