import itertools

import pytest
import torch

import pyhybrid
from pyhybrid import Bilinear, InputError, MaskedTensor, SparseTensor, contract, spmm
from tests import oracle
from tests.conftest import require
from tests.oracle import Dense, check, close, sample


def expected(equation, a, b, coefficients, aggr="sum", weights=None, onto=None):
    """Reduce the einsum of every pair of entries with the dense oracle. The operands have equally many dense dims."""
    (left, right), out = equation.split("->")[0].split(","), equation.split("->")[1]
    labels = "".join(dict.fromkeys(left + right))
    if weights is None:
        messages = torch.einsum(f"{left}...p,{right}...q,pqr->{labels}...r", a.wide, b.wide, coefficients.to(a.wide))
    else:
        operands = a.wide, b.wide, weights.double(), coefficients
        messages = torch.einsum(f"{left}...p,{right}...q,{left}s...,spqr->{labels}...r", *operands)
    both = torch.einsum(f"{left},{right}->{labels}", a.present.float(), b.present.float()) > 0
    return oracle.contract(f"{labels}->{out}", Dense(messages, both), aggr=aggr, onto=onto)


def sparse_coefficients(*shape):
    return torch.randn(shape, dtype=torch.float64) * (torch.rand(shape) < 0.6)


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("kinds", [("sparse", "sparse"), ("sparse", "masked"), ("masked", "masked")])
def test_products_equal_einsum(kernels, kinds, aggr):
    coefficients = sparse_coefficients(2, 3, 2)
    a, b = sample((3, 4), (2, 2), ties=False, grad=True), sample((4, 2), (2, 3), ties=False, grad=True)
    out = contract("ik,kj->ij", a.build(kinds[0]), b.build(kinds[1]), aggr=aggr, product=Bilinear(coefficients))
    check(out, expected("ik,kj->ij", a, b, coefficients, aggr), [a.values, b.values])


@pytest.mark.parametrize(
    ("left", "right", "weights", "sizes"),
    [
        ((1,), (1,), (1,), (3, 3, 3)),
        ((1,), (19,), (19,), (3, 2, 5)),
        ((11,), (1,), (1,), (1, 9, 2)),
        ((2, 1), (1, 3), (2, 3), (2, 2, 2)),
    ],
)
@pytest.mark.parametrize("aggr", ["sum", "min"])
def test_channels_broadcast_and_weights_get_gradients(kernels, left, right, weights, sizes, aggr):
    coefficients = sparse_coefficients(2, *sizes)
    a = sample((3, 3), (*left, sizes[0]), ties=False, grad=True)
    b = sample((3,), (*right, sizes[1]), "plain", ties=False, grad=True)
    w = torch.randn(3, 3, 2, *weights, dtype=torch.float64, requires_grad=True)
    A = a.build("sparse")
    out = spmm(A, 1, b.values, aggr, product=Bilinear(coefficients).weighted(A.with_values(w[a.present])))
    check(out, expected("ij,j->i", a, b, coefficients, aggr, w), [a.values, b.values, w])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.complex64])
def test_dtypes(kernels, dtype):
    a, b = sample((3, 4), (17, 3), dtype=dtype), sample((4,), (17, 3), "plain", dtype=dtype)
    out = spmm(a.build("sparse"), 1, b.values, product=Bilinear.cross())
    assert out.dtype == dtype
    check(out, expected("ij,j->i", a, b, Bilinear.cross().coefficients))


def test_a_hub_is_cut_into_pieces(kernels):
    a, b = sample((1, 700), (2, 3), density=2, grad=True), sample((700,), (2, 3), "plain")
    out = spmm(a.build("sparse"), 1, b.values, product=Bilinear.cross())
    close(out[0], torch.linalg.cross(a.values[0], b.values).sum(0))


def test_every_named_product_takes_one_and_keeps_the_order():
    f, table = Bilinear.quaternion(), Bilinear.quaternion().coefficients
    a, b = sample((2, 3, 3), (4,)), sample((2, 3, 3), (4,))
    A, B, M, N = a.build("sparse"), b.build("sparse"), a.build("masked"), b.build("masked")
    check(pyhybrid.mamamm(M, 2, N, 1, product=f), expected("bik,bkj->bij", a, b, table))
    onto_b = expected("bik,bkj->bij", a, b, table, onto=b.present)
    check(pyhybrid.spmamm(A, 2, N, 1, product=f), onto_b)
    check(pyhybrid.spsphadamard(A, B, product=f), expected("bij,bij->bij", a, b, table))
    whole = expected(
        "bik,kcj->bicj", a, b._replace(values=b.values.transpose(0, 1), present=b.present.transpose(0, 1)), table
    )
    check(pyhybrid.spspmm(A, 2, B, 1, product=f), whole)
    indices, bcd = pyhybrid.spspmm_ind(A.indices, 2, B.indices, 1)
    check(pyhybrid.spspmm(A, 2, B, 1, tar_ind=indices, acd=bcd, product=f), whole)
    x = sample((3,), (4,), "plain")
    check(spmm(A, 1, x.values, product=f), expected("bij,i->bj", a, x, table))


def test_presets_on_plain_tensors():
    x, y = torch.randn(2, 5, 6, 4, dtype=torch.float64)
    close(Bilinear.dot(4)(x, y[0]), (x * y[0]).sum(-1))
    close(Bilinear.cross()(x[..., 1:], y[..., 1:]), torch.linalg.cross(x[..., 1:], y[..., 1:]))
    z, w = (torch.view_as_complex(part[..., :2].contiguous()) for part in (x, y))
    close(Bilinear.complex()(x[..., :2], y[..., :2]), torch.view_as_real(z * w))
    real = x[..., :1] * y[..., :1] - (x[..., 1:] * y[..., 1:]).sum(-1, keepdim=True)
    vector = x[..., :1] * y[..., 1:] + y[..., :1] * x[..., 1:] + torch.linalg.cross(x[..., 1:], y[..., 1:])
    close(Bilinear.quaternion()(x, y), torch.cat([real, vector], -1))


def test_coefficients_equal_e3nn():
    o3 = require("e3nn.o3")
    for degrees in itertools.product(range(7), repeat=3):
        if abs(degrees[0] - degrees[1]) <= degrees[2] <= degrees[0] + degrees[1]:
            close(Bilinear.clebsch_gordan(*degrees).coefficients, o3.wigner_3j(*degrees, dtype=torch.float64))


def test_rotating_the_operands_rotates_the_result():
    o3 = require("e3nn.o3")
    angles = torch.rand(3, dtype=torch.float64, device="cpu")
    with torch.device("cpu"):
        turns = [o3.wigner_D(degree, *angles).T for degree in (1, 2, 3)]
    A, x = sample((4, 4), (3,), ties=False).build("sparse"), torch.randn(4, 8, 5, dtype=torch.float64)
    f, turns = Bilinear.clebsch_gordan(1, 2, 3), [turn.to(x.device) for turn in turns]
    turned = spmm(A.with_values(A.values @ turns[0]), 1, x @ turns[1], product=f)
    torch.testing.assert_close(turned, spmm(A, 1, x, product=f) @ turns[2], atol=1e-5, rtol=0)


def test_the_convolution_equals_e3nn_and_a_scatter():
    o3, channels, degrees = require("e3nn.o3"), 4, [0, 1, 2]
    paths = [p for p in itertools.product(degrees, repeat=3) if abs(p[0] - p[1]) <= p[2] <= p[0] + p[1]]
    node, edge = (o3.Irreps([(count, (degree, 1)) for degree in degrees]) for count in (channels, 1))
    options = {"shared_weights": False, "internal_weights": False}
    theirs = o3.TensorProduct(node, edge, node, [(*path, "uvu", True) for path in paths], **options)
    A = sample((5, 5), (9,), dtype=torch.float32, ties=False).build("sparse")
    x, w = torch.randn(5, channels, 9), torch.randn(A.nnz, len(paths), channels)

    def flat(values):
        return torch.cat([part.flatten(1) for part in values.split([1, 3, 5], -1)], 1)

    messages = theirs(flat(x)[A.indices[1]], A.values, w.flatten(1))
    out = spmm(A, 1, x, product=Bilinear.convolution(degrees, degrees, degrees).weighted(A.with_values(w)))
    close(flat(out), torch.zeros(5, 9 * channels).index_add_(0, A.indices[0], messages))


def weighted_call():
    A = SparseTensor([[0, 0, 1], [0, 1, 1]])
    f = Bilinear.convolution([1], [0, 1], [1])
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (2, 2, 3), (3, 2, 2))]
    return (lambda a, x, w: spmm(A.with_values(a), 1, x, "mean", product=f.weighted(A.with_values(w)))), inputs


def test_second_derivatives(kernels):
    call, inputs = weighted_call()
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_compile_and_autocast():
    call, inputs = weighted_call()
    torch.compiler.reset()
    outputs = call(*inputs), torch.compile(call, fullgraph=True)(*inputs)
    close(*outputs)
    for pair in zip(*(torch.autograd.grad(out.sin().sum(), inputs) for out in outputs), strict=True):
        close(*pair)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = call(inputs[0].float(), inputs[1].float(), inputs[2].bfloat16())
    assert mixed.dtype == torch.float32
    close(mixed, call(inputs[0], inputs[1], inputs[2].bfloat16().double()))


def test_presets_can_be_made_in_a_compiled_function():
    x, y = torch.randn(2, 4, 3)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, y: Bilinear.clebsch_gordan(1, 1, 2)(x, y), fullgraph=True, backend="aot_eager")
    close(compiled(x, y), Bilinear.clebsch_gordan(1, 1, 2)(x, y))


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_learned_coefficients_get_gradients_and_stay_live(kernels, aggr):
    coefficients = torch.nn.Parameter(sparse_coefficients(2, 3, 2) + 0.1)
    a, b, f = sample((3, 4), (2,), ties=False), sample((4,), (3,), "plain", ties=False), Bilinear(coefficients)
    with torch.no_grad():
        coefficients.mul_(2)
    out = spmm(a.build("sparse"), 1, b.values, aggr, product=f)
    check(out, expected("ij,j->i", a, b, coefficients, aggr), [coefficients])


def test_padding_takes_no_part():
    A = MaskedTensor([[[1.0, 2.0], [torch.nan, 0.0]]], [[True, False]])
    weights = A.with_values(torch.tensor([[[2.0], [torch.nan]]]))
    close(contract("ij,j->i", A, torch.ones(2, 2), product=Bilinear.dot(2).weighted(weights)).data, [6])


A = SparseTensor([[0], [1]], [[1.0, 2.0, 3.0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spmm(A, 1, torch.ones(2, 4), product=Bilinear.cross()), r"second operand: the dense shape is \[4\]"),
        (lambda: Bilinear.clebsch_gordan(1, 1, 3), "triangle rule"),
        (lambda: Bilinear.clebsch_gordan(1, -1, 1), "l2 is -1"),
        (lambda: Bilinear.convolution([0], [0], [1]), "no path"),
        (lambda: Bilinear.convolution([0], [0], [0], [(0, 0, 1)]), "three positions"),
        (lambda: Bilinear.convolution("0e+1o", [0], [0]), "must list degrees"),
        (lambda: Bilinear([[torch.nan]]), "finite"),
        (lambda: Bilinear.cross().weighted(A).weighted(A), "weights already"),
        (lambda: spmm(A, 1, torch.ones(2, 3), product=Bilinear.cross), "call it"),
        (lambda: Bilinear([1.0]), r"must be \[k1, k2, k3\]"),
        (lambda: Bilinear.dot(1)(torch.tensor(1.0), torch.ones(1)), "needs a last axis"),
        (lambda: spmm(A, 1, torch.ones(2, 3), product=Bilinear.cross().weighted(torch.ones(1, 1))), "with_values"),
        (lambda: spmm(A, 1, torch.ones(2, 3), product=Bilinear.cross().weighted(A)), "1 paths"),
        (lambda: spmm(A, 1, torch.ones(2, 3), product="cross"), "product must be"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
