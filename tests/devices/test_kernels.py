"""The row kernel on a device against the CPU's. Each new kernel takes a second to compile, so cases are combined."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from pyhybrid import Bilinear, MaskedTensor, SparseTensor, contract, use_kernels
from pyhybrid._kernels.torch import rows as fallback
from tests.devices.comparison import agree
from tests.oracle import sample

REDUCTIONS = ["sum", "mean", "max", "min", "mul", "any", "logsumexp", "var", "std"]
matvec, matmul = partial(contract, "ij,j->i"), partial(contract, "ik,kj->ij")


@pytest.fixture(params=["triton", "torch"])
def kernels(request, monkeypatch):
    """Run a test on each of a GPU's back ends. Triton must do all of the work itself."""
    term_blocks = fallback.term_blocks

    def only_on_the_cpu(walk, block):
        assert walk.device.type == "cpu", "the call left the fused kernel"
        return term_blocks(walk, block)

    if request.param == "triton":
        monkeypatch.setattr(fallback, "term_blocks", only_on_the_cpu)
    with use_kernels(request.param):
        yield request.param


def drawn(kind, shape=(6, 6), dense=(8,), dtype=torch.float32, ties=False):
    """Return an operand whose second row is empty, unless it is plain."""
    operand = sample(shape, dense, kind, dtype, ties=ties or not (dtype.is_floating_point or dtype.is_complex))
    operand.present[1] = False
    return operand.build(kind)


def graph_and_features(width=8, **options):
    return drawn("sparse", dense=(width,), **options), drawn("plain", (6,), (width,), **options)


@pytest.mark.parametrize(
    "kinds",
    [("sparse", "sparse"), ("sparse", "masked"), ("masked", "masked"), ("masked", "plain"), ("plain", "sparse")],
    ids="-".join,
)
def test_kinds_of_operand(device, kernels, kinds):
    agree(matmul, device, *map(drawn, kinds))


@pytest.mark.parametrize("aggr", REDUCTIONS)
def test_reductions(device, kernels, aggr):
    agree(partial(matvec, aggr=aggr), device, *graph_and_features(ties=aggr in ("max", "min", "mul")))


@pytest.mark.parametrize("aggr", ["mean", "min", "mul", "any", "logsumexp", "std"])
def test_masked_reductions(device, kernels, aggr):
    agree(partial(contract, "ij->i", aggr=aggr), device, drawn("masked"), order=int(aggr == "min"))


@pytest.mark.parametrize("name", ["var", "std", "logsumexp", "softmax"])
def test_statistics_as_methods(device, kernels, name):
    agree(lambda X: getattr(X, name)(1), device, drawn("sparse"), order=0)


MESSAGES = {
    "relu": lambda a, x: torch.relu(x + a),
    "where": lambda a, x: torch.where(a > 0, x * a, 0.5 * x) / (1 + a * a),
    "transcendental": lambda a, x: torch.tanh(x) * F.silu(a) + F.gelu(a) * x.sin() + F.softplus(x).log(),
    "sum of channels": lambda a, x: x * (a * x).sum(-1, keepdim=True),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_messages(device, kernels, name):
    agree(partial(matvec, product=MESSAGES[name]), device, *graph_and_features())


@pytest.mark.parametrize(("heads", "width"), [(4, 8), (3, 5)])
def test_attention_with_a_captured_tensor(device, kernels, heads, width):
    def attention(A, left, right, weights):
        def score(_, left, right):
            return (F.leaky_relu(left + right, 0.2) * weights).sum(-1, keepdim=True)

        return contract("ij,i,j->i", A, left, right, score=score, product=lambda _, left, right: right)

    A = SparseTensor(drawn("sparse").indices, None, (6, 6))
    agree(attention, device, A, *torch.randn(2, 6, heads, width), torch.randn(heads, width))


def test_huge_scores_do_not_overflow(device, kernels):
    A, (query, key) = SparseTensor(drawn("sparse").indices, None, (6, 6)), 1e6 * torch.randn(2, 6, 2, 48)
    options = {
        "score": lambda _, query, key: (query * key).sum(-1, keepdim=True),
        "product": lambda *rows: rows[2] / 1e6,
    }
    agree(partial(contract, "ij,i,j->i", **options), device, A, query, key, order=0)


def test_masked_attention(device, kernels):
    def attention(X, Y):
        return matmul(X, Y, onto=X, score=lambda x, y: (x * y).sum(-1, keepdim=True), product=lambda x, y: y)

    agree(attention, device, drawn("masked", dense=(2, 4)), drawn("masked", dense=(2, 4)))


def test_cross_products_of_channels(device, kernels):
    A, x = drawn("sparse", dense=(1, 3)), torch.randn(6, 5, 3)
    agree(partial(matvec, product=Bilinear.cross()), device, A, x)


def test_a_weighted_convolution(device, kernels):
    product = Bilinear.convolution([0, 1], [0, 1], [0, 1])

    def convolution(A, x, weights):
        return matvec(A, x, product=product.weighted(A.with_values(weights)))

    A = drawn("sparse", dense=(4,))
    agree(convolution, device, A, torch.randn(6, 8, 4), torch.randn(A.nnz, product.paths, 8))


def test_three_factors(device, kernels):
    agree(partial(contract, "ijk,j,k->i"), device, drawn("sparse", (6, 6, 6), ()), *torch.randn(2, 6, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_floats(device, kernels, dtype, aggr):
    agree(partial(matvec, aggr=aggr), device, *graph_and_features(dtype=dtype), order=int(aggr == "mean"))


@pytest.mark.parametrize(
    ("dtype", "aggr"),
    [
        (torch.int64, "sum"),
        (torch.int64, "mul"),
        (torch.int32, "mean"),
        (torch.int16, "max"),
        (torch.int8, "min"),
        (torch.uint8, "sum"),
        (torch.bool, "sum"),
        (torch.bool, "max"),
    ],
    ids=str,
)
def test_integers(device, kernels, dtype, aggr):
    agree(partial(matvec, aggr=aggr), device, *graph_and_features(dtype=dtype))


def test_integers_keep_all_their_bits(device, kernels):
    A, x = graph_and_features(dtype=torch.int64)
    agree(matvec, device, A, x + 2**55)


@pytest.mark.parametrize("kind", ["sparse", "masked"])
@pytest.mark.parametrize("aggr", ["sum", "mul"])
def test_complex_numbers(device, kind, aggr):
    agree(partial(matmul, aggr=aggr), device, *[drawn(kind, dtype=torch.complex64) for _ in range(2)])


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_products_in_deterministic_mode(device, kind):
    torch.use_deterministic_algorithms(True)
    try:
        with use_kernels("torch"):
            agree(partial(contract, "ij->j", aggr="mul"), device, drawn(kind))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("width", [1, 3, 100, 130, 1500])
def test_widths(device, kernels, width):
    # The gradient of scalar weights is a sum over the channels.
    agree(matvec, device, drawn("sparse", dense=()), torch.randn(6, width))


@pytest.mark.parametrize(("width", "aggr"), [(1, "sum"), (1, "max"), (8, "mean"), (8, "logsumexp"), (130, "min")])
@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_hubs_beside_short_and_empty_rows(device, kernels, kind, width, aggr):
    length = 9000 if width < 100 else 700
    operand = sample((5, length), (width,), dtype=torch.float32, ties=False, density=0.9)
    operand.present[1] = False
    operand.present[2, : length - 3] = False
    operand.present[3, length // 2] = True
    operand.values[3, length // 2, 0] = torch.nan
    out = agree(partial(contract, "ij->i", aggr=aggr), device, operand.build(kind), order=int(aggr == "mean"))
    assert out.to_dense()[:, 0].isnan().tolist() == [False, False, False, True, False]


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x.flatten()[1:49].view(6, 8), id="misaligned"),
        pytest.param(lambda x: x[:6, ::2], id="strided"),
        pytest.param(lambda x: x[:8, :6].T, id="transposed"),
        pytest.param(lambda x: x[:1, :8].expand(6, 8), id="expanded"),
    ],
)
def test_views(device, kernels, view):
    agree(lambda A, x: matvec(A, view(x)), device, graph_and_features()[0], torch.randn(8, 16))


def test_misaligned_indices_and_masks(device, kernels):
    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)

    def products(A, X):
        A, X = SparseTensor(shifted(A.indices), A.values, A.shape), MaskedTensor(X.data, shifted(X.mask))
        return matmul(A, X)

    agree(products, device, drawn("sparse"), drawn("masked"))


@pytest.mark.parametrize("options", [{}, {"aggr": "max"}, {"product": lambda a, x: (a * x).tanh()}])
def test_second_derivatives(device, kernels, options):
    agree(lambda A, x: matvec(A, x, **options).square(), device, *graph_and_features(), order=2)


def test_transforms(device, kernels):
    def transformed(A, x):
        product = partial(matvec, A)
        return torch.func.jvp(product, (x,), (x,)), torch.func.vmap(product)(torch.stack([x, -x]))

    agree(transformed, device, *graph_and_features(), order=0)


def test_no_entries_and_no_channels(device, kernels):
    A, x = graph_and_features()
    agree(matvec, device, A.filter(torch.zeros(6, 6, dtype=torch.bool)), x)
    agree(matvec, device, *graph_and_features(width=0))
