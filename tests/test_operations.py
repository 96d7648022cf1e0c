"""torch's functions, operators and indexing, against torch itself on the dense tensor."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from pyhybrid import InputError, MaskedTensor, SparseTensor, contract, spmm
from tests import chains, oracle
from tests.oracle import Dense, check, close, sample


def normalised(tensor):
    low, _ = torch.min(tensor, dim=-1, keepdim=True)
    high, _ = torch.max(tensor, dim=-1, keepdim=True)
    return (tensor - low) / (high - low + 1e-8)


@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_random_chains_equal_the_dense_oracle(seed):
    chains.run(seed)


def test_chains_on_every_back_end(kernels):
    for seed in range(8 if kernels == "triton" else 60):
        chains.run(seed)


@pytest.mark.parametrize("shape", [(7,), (4, 5), (2, 3, 2, 4)])
def test_normalisation_stays_sparse_and_equals_the_dense_one(shape):
    x = (torch.randn(shape, dtype=torch.float64) * (torch.rand(shape) < 0.6)).requires_grad_()
    t = SparseTensor.from_dense(x)
    result, expected = normalised(t), normalised(x)
    assert (type(result), result.nnz) == (SparseTensor, t.nnz)
    close(result.to_dense(), expected)
    actual, wanted = (torch.autograd.grad(out.sin().sum(), x)[0] for out in (result.to_dense(), expected))
    close(actual, wanted * (x != 0))


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_normalisation_without_a_fill_value_takes_the_entries(kind):
    x = Dense(torch.tensor([[2.0, 9, 4, 3], [9, 9, 9, 9]]), torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0]]).bool())
    check(normalised(x.build(kind)), x._replace(values=torch.tensor([[0, 0, 1, 0.5], [0, 0, 0, 0]])))


def test_row_mean_of_the_identity():
    close(torch.mean(SparseTensor(torch.arange(4).expand(2, 4)), 1), [1] * 4)
    close(torch.mean(SparseTensor.from_dense(torch.eye(4)), 1), [0.25] * 4)


@pytest.mark.parametrize(
    "build", [lambda v: SparseTensor([range(len(v))], v), MaskedTensor, lambda v: SparseTensor([[0]], v[None])]
)
@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (torch.logsumexp, [-torch.inf], [-torch.inf]),
        (torch.logsumexp, [-torch.inf, 2], [2]),
        (torch.softmax, [-torch.inf, -torch.inf], [0, 0]),
        (torch.softmax, [1000.0, 1000], [0.5, 0.5]),
        (torch.std, [3.0, 3], [0]),
    ],
)
def test_extremes_have_finite_gradients(build, function, values, expected):
    values = torch.tensor(values, requires_grad=True)
    out = function(build(values), -1).to_dense().flatten()
    close(out, expected)
    assert torch.autograd.grad(out, values, torch.ones_like(out))[0].isfinite().all()


@pytest.mark.parametrize("kind", ["sparse", "masked"])
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax, torch.logsumexp, torch.var, torch.std])
def test_statistics_take_each_rows_entries(kind, function):
    x = sample((4, 6), (2,), ties=False, grad=True)
    x.present[:, :2], x.present[2] = True, False
    keeps = function in (torch.softmax, torch.log_softmax)
    expected = torch.zeros(x.values.shape if keeps else (4, 2), dtype=torch.float64)
    for row in (0, 1, 3):
        expected[(row, x.present[row]) if keeps else row] = function(x.values[row, x.present[row]], 0)
    check(function(x.build(kind), 1), Dense(expected, x.present if keeps else x.present.any(1)), [x.values])


@pytest.mark.parametrize("fill", [None, 0.5])
@pytest.mark.parametrize(
    "function", [torch.softmax, torch.logsumexp, torch.std, torch.amax, lambda t, dim: normalised(t)]
)
def test_second_derivatives(function, fill):
    pattern = SparseTensor([[0, 0, 0, 1, 1], [0, 1, 2, 0, 2]], fill_value=fill)
    values = torch.randn(5, dtype=torch.float64, requires_grad=True)

    def call(values):
        return function(pattern.with_values(values), 1).to_dense()

    assert torch.autograd.gradcheck(call, values, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, values)
    close(torch.func.jacrev(call)(values), torch.autograd.functional.jacobian(call, values))


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_extrema_return_torchs_types_and_the_first_position(kind):
    x = Dense(torch.tensor([[9.0, -1, -1], [9, 9, 9]], requires_grad=True), torch.tensor([[0, 1, 1], [0, 0, 0]]).bool())
    result = torch.max(x.build(kind), 1)
    assert type(result) is torch.return_types.max
    assert result.indices.to_dense().tolist() == [1, -1 if kind == "sparse" else 0]
    close(result.values.to_dense(), [-1, 0])
    close(torch.autograd.grad(result.values.to_dense().sum(), x.values)[0], [[0, 1, 0], [0, 0, 0]])
    assert torch.argmin(x.build(kind)).item() == 1


def test_padding_and_unused_fill_values_reach_no_gradient():
    weight = torch.tensor(2.0, requires_grad=True)
    (MaskedTensor([1.0, torch.nan], [True, False]) * weight).log().sum().backward()
    (SparseTensor.from_dense(torch.tensor([[4.0, 4.0]])) - weight).sqrt().sum().backward()
    close(weight.grad, 0.5 - 2**-0.5)
    assert (MaskedTensor([6, 1], [True, False]) // MaskedTensor([3, 0], [True, False])).data.tolist() == [2, 0]


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_dense_shapes_broadcast_against_each_other_only(kind):
    a, b = sample((3, 3), grad=True), sample((3, 3), (3,), grad=True)
    expected = Dense(a.values[..., None] * b.values, a.present & b.present)
    check(a.build(kind) * b.build(kind), expected, [a.values, b.values])


@pytest.mark.parametrize("kinds", [("sparse", "sparse"), ("sparse", "masked"), ("masked", "masked")])
def test_the_product_channel_by_channel_is_contract(kinds):
    a, b = sample((2, 3, 4), (5,), grad=True), sample((2, 4, 3), (5,), grad=True)
    x, y = a.build(kinds[0]), b.build(kinds[1])
    with pytest.raises(InputError, match=r"contract\(\"...ik,...kj->...ij\""):
        x @ y
    check(contract("...ik,...kj->...ij", x, y), oracle.contract("bik,bkj->bij", a, b), [a.values, b.values])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (3, 2)),
        ((4, 3), (3,)),
        ((4, 3), (2, 3, 5)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((2, 4, 3), (1, 3, 1)),
    ],
)
def test_matmul_follows_torch(left, right):
    x, y = (torch.randint(-1, 2, shape).double() for shape in (left, right))
    for a in (x, *(SparseTensor.from_dense(x, count) for count in range(1, x.ndim + 1))):
        for b in (y, *(SparseTensor.from_dense(y, count) for count in range(1, y.ndim + 1))):
            close((a @ b).to_dense(), x @ y)
    close((MaskedTensor(x) @ y).to_dense(), x @ y)
    close((x @ MaskedTensor(y)).to_dense(), x @ y)


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_modules_act_on_dense_dims(kind):
    x, nn = sample((3, 4), (5,), ties=False, grad=True), torch.nn
    model = nn.Sequential(nn.Linear(5, 2), nn.ReLU(True), nn.Linear(2, 3), nn.LayerNorm(3), nn.GELU(), nn.Softmax(-1))
    model.double()
    check(model(x.build(kind)), x._replace(values=model(x.values)), [x.values, *model.parameters()])


def test_linear_on_a_sparse_dim_and_with_a_fill_value():
    x, weight, bias = torch.eye(3), torch.randn(2, 3), torch.randn(2)
    x[1] = 0
    for count in (1, 2):
        close(F.linear(SparseTensor.from_dense(x, count), weight, bias).to_dense(), F.linear(x, weight, bias))
    close(SparseTensor.from_dense(x, 1).tuplewiseapply(torch.exp).to_dense(), x.exp())


def test_operands_of_every_sort():
    x = torch.tensor([0.0, 2, -1])
    t = SparseTensor.from_dense(x)
    for other in (3, np.float64(3), torch.tensor(3.0), torch.full((3,), 3.0), np.full(3, 3.0)):
        for function in (operator.sub, operator.mul, operator.truediv, operator.pow, operator.lt, operator.mod):
            close(function(other, t).to_dense().float(), function(3, x))
    close(torch.clamp(t, min=x.flip(0)).to_dense(), x.clamp(min=x.flip(0)))
    close(t[t > 0].to_dense(), [2])
    assert t != "text"
    assert t in {t}


def test_a_huge_tensor_stays_sparse():
    size = 100_000
    t = SparseTensor([[1, 5], [2, 5], [3, 5], [4, 5]], [1.0, 2.0], (size,) * 4)
    assert t.permute(3, 2, 1, 0)[4, :, ::2].indices.tolist() == [[3], [1], [1]]
    assert torch.stack([t, t], 1).flatten(0, 1)[[10, 2]].values.tolist() == [2, 1]
    assert (t.with_fill(0) * 2 + 1).amax().item() == 5
    close(t.log_softmax(-1).values, [0, 0])
    assert (t.with_fill(0) * torch.ones(size, 1) * torch.ones(size) + 1)[1, 2, 3, 4].sum().item() == 2
    rows = SparseTensor([[0, 1], [0, 0]], [1.0, 2.0], (size, size), fill_value=torch.ones(size, 1))
    close(rows.sum(0)[:2], [size + 1, size])
    with pytest.raises(InputError, match=r"call .to_dense\(\) first"):
        rows * torch.ones(size)
    with pytest.raises(InputError, match=r"call .to_dense\(\) first"):
        rows.flatten()


def test_compile():
    def step(t):
        return torch.softmax(2 * t.transpose(0, 1) + 1, 1).mean(0)

    for kind in ("sparse", "masked"):
        t = sample((3, 4), (2,), ties=False).build(kind)
        torch.compiler.reset()
        close(torch.compile(step, fullgraph=True, backend="aot_eager")(t).to_dense(), step(t).to_dense())
        close(
            torch.compile(lambda t: normalised(t[1:, [0, 2]]), backend="aot_eager")(t).to_dense(),
            normalised(t[1:, [0, 2]]).to_dense(),
        )


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_compiled_operators_keep_the_order_of_their_operands(kind):
    def operators(a, b):
        return [a - b, a / b, a**b, a % b, a // b, a < b, a == b, torch.stack([t, t]).var(0), torch.matmul(a, b)]

    def updated(a, b):
        a -= b
        a /= b
        return [a @ b, b @ a]

    t, x = sample((3, 3), ties=False).build(kind).abs(), torch.rand(3, 3, dtype=torch.float64)
    bare, t = t, t.with_fill(0) if kind == "sparse" else t
    for function, operands in ((operators, (t, x)), (operators, (x, t)), (updated, (bare, x[0]))):
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=function is operators, backend="aot_eager")
        for actual, expected in zip(compiled(*operands), function(*operands), strict=True):
            close(actual.to_dense(), expected.to_dense())


def test_a_product_follows_the_derivative_of_a_zero_fill():
    x, weights = torch.tensor([[0.0, 2], [3, 0]]), torch.zeros(2, 1, requires_grad=True)
    t = SparseTensor.from_dense(x)
    close(torch.autograd.grad(((t * weights) @ x).sum(), weights)[0], [[6], [6]])
    close(torch.func.vmap(lambda scale: (t * scale) @ x)(x), (x * x[:, None]) @ x)
    close(torch.autograd.grad(((t + weights) @ x).sum(), weights)[0], [[5], [5]])


def test_transforms_take_and_return_tensors():
    class Slotted(SparseTensor):
        __slots__ = ("unit",)

    t, x = Slotted([[0, 1], [1, 0]], [1.0, 2.0]), torch.randn(3, 2)
    t.unit = "m"
    close(torch.func.vmap(lambda A, v: A @ v, in_dims=(None, 0))(t, x), x @ t.to_dense().T)
    gradient = torch.func.grad(lambda A: A.square().sum())(t)
    assert (gradient.values.tolist(), gradient.unit, t.T.unit, torch.stack([t, t])[0].unit) == ([2, 4], "m", "m", "m")


def test_a_plain_tensor_is_never_replaced_in_place():
    for update in (
        operator.iadd,
        operator.isub,
        operator.imul,
        operator.itruediv,
        operator.ipow,
        operator.imod,
        operator.ifloordiv,
    ):
        with pytest.raises(InputError, match="to_dense"):
            update(torch.ones(2), SparseTensor([[1]]))


T = SparseTensor([[0, 1], [1, 0]], [1.0, 2.0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: torch.cummax(T, 0), TypeError, r"cummax is not supported.*count as zeros.*to_dense"),
        (lambda: np.asarray(T), TypeError, "to_dense"),
        (lambda: torch.exp(T, out=torch.ones(2)), InputError, "never change"),
        (lambda: T * T.to_masked(), InputError, "to_masked"),
        (lambda: T * torch.ones(3), InputError, "do not broadcast"),
        (lambda: T @ torch.ones(3, 2), InputError, "spmm"),
        (lambda: spmm(T.with_fill(1), 1, torch.ones(2), "max"), InputError, "only a sum of products"),
        (lambda: F.dropout(T.with_fill(1)), InputError, "fill value of 0 or None"),
        (lambda: T.with_fill(torch.ones(3)), InputError, "must broadcast"),
        (lambda: T.long().with_fill(0.5), InputError, "cannot hold"),
        (lambda: T.to(torch.int8).with_fill(300), InputError, "cannot hold"),
        (lambda: bool(T), InputError, "not one number"),
        (lambda: T[2], IndexError, "out of range for dim 0"),
        (lambda: T[:, torch.tensor([-3])], IndexError, "out of range for dim 1"),
        (lambda: T[0, 0, 0], IndexError, "names 3 dims"),
        (lambda: T[::0], IndexError, "cannot index"),
        (lambda: T[[0, 1], [0, 1, 1]], IndexError, "do not broadcast"),
        (lambda: T[torch.ones(3, dtype=torch.bool)], IndexError, "does not fit"),
        (lambda: T[0.5], InputError, "pass integers"),
        (lambda: T.reshape(3, -1), InputError, "does not fit"),
        (lambda: T.permute(0), InputError, "each of the 2 dims"),
        (lambda: torch.stack([T, T[:1]]), InputError, "must be equal"),
        (lambda: torch.cat([T, torch.ones(2, 2)]), InputError, "from_dense"),
        (lambda: torch.cat([T, T.with_fill(0)]), InputError, "with_fill"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
