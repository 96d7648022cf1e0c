"""Users' own messages, fused: each against the same function applied to listed terms in float64 torch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from pyhybrid import MaskedTensor, SparseTensor, contract, fusion_report
from tests import listed
from tests.oracle import close, sample

UNARY = [
    torch.abs, torch.neg, torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.erf, torch.square, torch.relu,
    F.silu, F.gelu, F.elu, F.selu, F.celu, F.mish, F.softplus, F.softsign, F.logsigmoid, F.leaky_relu, F.relu6,
    F.hardtanh, F.hardswish, F.tanhshrink, F.softshrink, F.hardshrink, torch.nn.PReLU(dtype=torch.float64),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.softplus(x, 2.0, 1.5),
    lambda x: F.leaky_relu(x, negative_slope=0.3),
    lambda x: F.threshold(x, 0.25, -1.0),
    lambda x: x.tanh().exp(),
    lambda x: torch.expm1(x.sin()),
    lambda x: (x * x + 0.5).log(),
    lambda x: (x.abs() + 0.5).sqrt(),
    lambda x: (x**2 + 1).rsqrt(),
    lambda x: torch.log1p(x.abs()),
    lambda x: (x.abs() + 0.5) ** 1.7,
    lambda x: 2 ** x.cos(),
    lambda x: x.sin() ** 3,
    lambda x: 1 / (2 + x.sin()),
    lambda x: 0.5 - x,
    lambda x: x.clamp(-0.7, 0.4),
    lambda x: x.clamp(min=0.1),
    lambda x: x * (x > 0.2),
    lambda x: x * x.sign().detach() + (3 * x).floor(),
    lambda x: x.masked_fill((x < -1.1) | ~(x <= 0.9), 2),
]  # fmt: skip
BINARY = [
    torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.logaddexp,
    lambda x, y: x / (y * y + 1),
    lambda x, y: torch.where(x > y, x * 2, y.sin()),
    lambda x, y: x.where((y >= 0.05) & (x != 0.3), y),
    lambda x, y: torch.add(x, y, alpha=-0.5),
    lambda x, y: torch.lerp(x, y, 0.3),
    lambda x, y: (x.abs() + 0.5) ** y.tanh(),
]  # fmt: skip
OVER_CHANNELS = [
    lambda x: x.sum(-1, keepdim=True),
    lambda x: torch.mean(x, dim=-1, keepdim=True),
    lambda x: x.sum(-1)[..., None],
    lambda x: (x + 3).norm(dim=-1).unsqueeze(-1),
]
ROW_SHAPES = [[(5,), (5,)], [(1,), (19,)], [(2, 1), (2, 9)], [(3, 4), (1, 4)], [(2, 3, 2), (2, 1, 2)], [(70,), (70,)]]
AGGRS = ["sum", "mean", "max", "min", "mul", "any", "logsumexp", "var", "std"]


def random_function(generator, captured, depth=3):
    """Return a function of two rows, in which both take part."""

    def tree(depth):
        choice = generator.random()
        if not depth:
            return generator.choice([lambda x, y: x, lambda x, y: y, lambda x, y: captured * y])
        if choice < 0.45:
            outer, first, second = generator.choice(BINARY), tree(depth - 1), tree(depth - 1)
            return lambda x, y: outer(first(x, y), second(x, y))
        outer, inner = generator.choice(UNARY if choice < 0.85 else OVER_CHANNELS), tree(depth - 1)
        return lambda x, y: outer(inner(x, y))

    inner = tree(depth)
    return lambda x, y: inner(x, y) + 0.1 * x * y


@pytest.mark.parametrize("seed", [*range(12), *[pytest.param(seed, marks=pytest.mark.large) for seed in range(12, 36)]])
def test_random_expressions(kernels, seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    shapes = generator.choice(ROW_SHAPES)
    kinds = [generator.choice(["sparse", "masked"]), generator.choice(["sparse", "masked", "plain"])]
    a, b = (
        sample(shape, row, kind, ties=False, grad=True)
        for shape, row, kind in zip([(3, 4), (4, 2)], shapes, kinds, strict=True)
    )
    captured = torch.randn(shapes[1][-1], dtype=torch.float64, requires_grad=True)
    function, aggr = random_function(generator, captured), AGGRS[seed % len(AGGRS)]
    with fusion_report() as report:
        result = contract("ik,kj->ij", a.build(kinds[0]), b.build(kinds[1]), product=function, aggr=aggr)
    assert report == [(True, None)]
    expected = listed.contract("ik,kj->ij", a, b, product=function, aggr=aggr)
    listed.check(result.to_dense(), expected, [a.values, b.values, captured])


def of_each(function, x):
    """Apply a function inside the kernel, to values and to channels."""
    entries = SparseTensor(torch.arange(len(x))[None], x)
    with fusion_report() as report:
        out = contract("i->i", entries, product=function).values
    assert report == [(True, None)]
    return out


@pytest.mark.parametrize("number", range(len(UNARY)))
def test_every_function_of_one_row(kernels, number):
    x = (3 * torch.randn(7, 11, dtype=torch.float64)).requires_grad_()
    listed.check(of_each(UNARY[number], x), UNARY[number](x), [x])


@pytest.mark.parametrize("number", range(len(BINARY)))
def test_every_function_of_two_rows(kernels, number):
    x = torch.randn(7, 6, dtype=torch.float64, requires_grad=True)

    def function(row):
        return BINARY[number](*row.chunk(2, -1))

    listed.check(of_each(function, x), function(x), [x])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "sqrt"])
def test_polynomials_are_within_a_few_ulp(name, dtype):
    info, function = torch.finfo(dtype), getattr(torch, name)
    wide = torch.logspace(math.log10(info.tiny) - 4, math.log10(info.max) - 0.01, 4000, dtype=torch.float64)
    edges = [0, 1, math.inf, math.nan, math.log(info.max) - 0.01, math.log(info.max) + 0.01, -math.log(info.tiny) + 8]
    dense = [torch.linspace(0, limit, 6000, dtype=torch.float64) for limit in (2, 30, 750)]
    x = torch.cat([wide, *dense, torch.arange(1, 994) * (math.pi / 2), torch.tensor(edges, dtype=torch.float64)])
    x = torch.cat([x, -x]).to(dtype).view(-1, 20)
    expected, found = function(x.double()), of_each(function, x)
    # A sigmoid that is subnormal becomes 0, as torch's own does.
    floor = info.tiny * (1 if name == "sigmoid" else info.eps)
    ulps = 16 if name == "erf" else 4
    torch.testing.assert_close(found, expected.to(dtype), rtol=ulps * info.eps, atol=floor, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_powers_at_their_edges(kernels):
    edges = torch.tensor([-math.inf, -2, -1, -0.5, 0, 0.5, 1, 2, 3, math.inf, math.nan], dtype=torch.float64)
    pairs = torch.cartesian_prod(edges, edges)
    close(of_each(lambda row: row[:, 0] ** row[:, 1], pairs), pairs[:, 0] ** pairs[:, 1])


@pytest.mark.parametrize("aggr", AGGRS)
def test_padding_reaches_no_value_and_no_gradient(kernels, aggr):
    data = torch.tensor([[1.0, torch.nan, 2.0], [torch.inf, torch.nan, -torch.inf]], requires_grad=True)
    scale = torch.tensor(2.0, requires_grad=True)
    T = MaskedTensor(data, [[True, False, True], [False] * 3])
    out = contract("ij->i", T, product=lambda x: (x * scale).log(), aggr=aggr).to_dense()
    expected = listed.REDUCE[aggr]((data[0, ::2] * scale).log())
    listed.check(out, torch.stack([expected, expected * 0]), [data, scale])


def test_a_term_that_lost_leaves_no_nan_in_a_gradient(kernels):
    A = SparseTensor([[0, 0], [0, 1]], torch.tensor([1.0, 1.0], requires_grad=True))
    x = torch.tensor([-torch.inf, 3.0], requires_grad=True)
    contract("ij,j->i", A, x, product=lambda a, x: a * x + 1, aggr="max").backward()
    assert (A.values.grad.tolist(), x.grad.tolist()) == ([0, 3], [0, 1])


@pytest.mark.large
@pytest.mark.parametrize("aggr", ["sum", "max", "logsumexp", "var"])
@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_hubs(kernels, aggr, kind):
    a = sample((2, 1100), (2, 1), ties=False, density=0.9, grad=True)
    x = sample((1100,), (2, 3), "plain", ties=False, grad=True)
    weight = torch.randn(3, dtype=torch.float64, requires_grad=True)

    def function(a, x):
        return torch.sigmoid((x * weight).sum(-1, keepdim=True) + a) * x

    out = contract("ij,j->i", a.build(kind), x.values, product=function, aggr=aggr).to_dense()
    expected = listed.contract("ij,j->i", a, x, product=function, aggr=aggr)
    listed.check(out, expected, [a.values, x.values, weight], order=1)


@pytest.mark.parametrize("row", [(37, 5), (3, 300), (1, 1100), (9, 1)])
@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_many_heads_and_channels_in_float32(kernels, row, aggr):
    a, b = (sample(shape, row, dtype=torch.float32, ties=False, grad=True) for shape in [(2, 3), (3, 2)])

    def function(x, y):
        return (x - y).square().mean(-1, keepdim=True).neg().exp() * y

    out = contract("ik,kj->ij", a.build("sparse"), b.build("sparse"), product=function, aggr=aggr).to_dense()
    expected = listed.contract("ik,kj->ij", a, b, product=function, aggr=aggr)
    listed.check(out, expected, [a.values, b.values], order=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_half_precision(kernels, dtype, aggr):
    a, b = (sample(shape, (10,), dtype=dtype, grad=True) for shape in [(3, 4), (4, 2)])

    def function(x, y):
        return torch.relu(x + y) * 0.5

    out = contract("ik,kj->ij", a.build("sparse"), b.build("masked"), product=function, aggr=aggr).to_dense()
    assert out.dtype is dtype
    listed.check(out, listed.contract("ik,kj->ij", a, b, product=function, aggr=aggr), [a.values, b.values], order=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: a + x,
        lambda a, x: (a == 2**40 + 1) * 0.5 + x,
        lambda a, x: a / 4 + (x > 1).float(),
        lambda a, x: torch.maximum(a, x).clamp(max=5) ** 2,
        lambda a, x: (a > 3) ^ (x > 1),
    ],
)
def test_integers_stay_exact(kernels, function):
    a, x = torch.tensor([2**40, 2**40 + 1, 3]), torch.tensor([1, 2, 3], dtype=torch.int32)
    with fusion_report() as report:
        out = contract("i,i->i", SparseTensor([[0, 1, 2]], a), x, product=function, aggr="max")
    assert report == [(True, None)]
    torch.testing.assert_close(out, function(a, x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x[:, :, None] * y[:, None],
        lambda x, y: (x.sum(-1)[:, None].expand_as(y) * y).relu_() + torch.ones(6).to(x),
        lambda x, y: x.unsqueeze(-1) * x.unsqueeze(1) + y.sum(1)[:, None, None],
        lambda x, y: (x[:, :, None] * y[:, None]).sum(-1) * x,
        lambda x, y: (x.view(-1, 2, 3) * y.unflatten(1, (2, 3))).sum(-1) / math.sqrt(x.size(-1)),
        lambda x, y: y * (x[:, :3] - y[..., 3:]).norm(dim=-1, keepdim=True),
        lambda x, y: torch.where(x > 0, y, torch.zeros_like(y)) + x.new_ones(6) / x.shape[0],
        lambda x, y: torch.nn.ReLU(inplace=True)(x.neg().add_(y)) * F.dropout(x, 0.5, False).contiguous().double(),
    ],
)
def test_rows_may_be_rearranged(kernels, function):
    a, b = (sample(shape, (6,), ties=False, grad=True) for shape in [(3, 4), (4, 2)])
    with fusion_report() as report:
        out = contract("ik,kj->ij", a.build("sparse"), b.build("masked"), product=function).to_dense()
    assert report == [(True, None)]
    listed.check(out, listed.contract("ik,kj->ij", a, b, product=function), [a.values, b.values])


@pytest.mark.parametrize("channels", [3, 4])
def test_rows_broadcast_with_each_other_whatever_the_number_of_terms(channels):
    A = SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0])
    out = contract("ij,j->i", A, torch.zeros(2, channels), product=torch.add)
    close(out, [[3.0] * channels] * 2)


def test_results_repeat_bit_for_bit_whatever_the_thread_count():
    indices = (torch.rand(2, 40_000) ** 4 * 1500).long()
    A = SparseTensor(indices, torch.randn(40_000, 4, 1), (1500, 1500))
    x, weight = torch.randn(1500, 4, 8, requires_grad=True), torch.randn(4, 8, requires_grad=True)
    runs, before = [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            out = contract("ij,j->i", A, x, product=lambda a, x: (x * weight + a).tanh().sum(-1, keepdim=True) * x)
            runs.append([out, *torch.autograd.grad(out, (x, weight), out)])
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(first, other) for first, *others in zip(*runs, strict=True) for other in others)
