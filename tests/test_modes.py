"""torch.func, forward-mode AD, autocast, checkpointing and deterministic mode."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from pyhybrid import InputError, MaskedTensor, SparseTensor, contract
from tests import oracle
from tests.oracle import REDUCTIONS, close, sample


@pytest.fixture(params=["sparse", "masked"])
def kind(request):
    return request.param


def problem(kind, aggr, ties=False):
    """Return a function of dense values through the library, the same through the oracle, and an argument."""
    x = sample((3, 3), (2,), ties=ties, density=0.7)
    indices = x.present.nonzero().T

    def ours(values):
        # Built inside the transform, from tensors that it has wrapped.
        if kind == "sparse":
            X = SparseTensor(indices.flip(1), values[tuple(indices.flip(1))], values.shape)
        else:
            X = MaskedTensor(values, x.present.clone())
        return contract("ik,kj->ij", X, X, onto=X, aggr=aggr).to_dense()

    def reference(values):
        operand = x._replace(values=values)
        return oracle.contract("ik,kj->ij", operand, operand, aggr=aggr, onto=x.present).values * x.fullmask

    return ours, reference, x.values


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("aggr", REDUCTIONS)
def test_transforms(kind, aggr, ties):
    ours, reference, x = problem(kind, aggr, ties)
    tangent, batch = torch.randn_like(x), torch.randn(4, *x.shape, dtype=x.dtype)
    jacobian = torch.autograd.functional.jacobian(reference, x)
    directional = torch.tensordot(jacobian, tangent, 3)
    assert directional.any()
    close(func.grad(lambda x: ours(x).sum())(x), jacobian.sum((0, 1, 2)))
    close(func.jvp(ours, (x,), (tangent,))[1], directional)
    close(func.jacrev(ours)(x), jacobian)
    close(func.vmap(ours)(batch), torch.stack([reference(one) for one in batch]))
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(ours(forward_ad.make_dual(x, tangent))).tangent, directional)
    hessian = torch.autograd.functional.hessian(lambda x: reference(x).square().sum(), x)
    close(func.hessian(lambda x: ours(x).square().sum())(x), hessian)
    close(func.jacfwd(func.jacfwd(lambda x: ours(x).square().sum()))(x), hessian)
    close(ours(x), reference(x))


def test_a_transform_under_compile_is_right(kind):
    x = sample((3, 3), (2,), ties=False)
    X = x.build(kind)

    def derivative(values):
        return func.jvp(lambda v: contract("ik,kj->ij", X.with_values(v), X).to_dense(), (values,), (values,))[1]

    close(torch.compile(derivative, backend="aot_eager")(X._values), contract("ik,kj->ij", X, X).to_dense())


def test_tensors_are_arguments_of_transforms(kind):
    x = sample((3, 3), (2,))
    gradient = func.grad(lambda X: X.tuplewiseapply(torch.square).to_dense().sum())(x.build(kind))
    oracle.check(gradient, x._replace(values=2 * x.values))


def test_vmap_over_a_mask_is_refused():
    with pytest.raises(InputError, match="not over indices or masks"):
        func.vmap(lambda mask: MaskedTensor(torch.ones(2), mask).sum().data)(torch.eye(2, dtype=torch.bool))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_autocast(kernels, kind, dtype, aggr):
    x, a = sample((4, 4), (3,), dtype=torch.float32, grad=True), sample((4, 4), dtype=torch.float32, grad=True)
    with torch.autocast("cpu", dtype):
        X = x.build(kind).tuplewiseapply(lambda values: values @ torch.eye(3))
        mixed, low = (contract("ik,kj->ij", X, other, aggr=aggr) for other in (a.build(kind), X))
    assert (X.dtype, mixed.dtype, low.dtype) == (dtype, torch.float32, dtype)
    for result, other in ((mixed, a), (low, x)):
        expected = oracle.contract("ik,kj->ij", x, other, aggr=aggr).values
        close(result.to_dense(), expected)
        actual, wanted = (
            torch.autograd.grad(out.sum(), x.values, retain_graph=True)[0] for out in (result.to_dense(), expected)
        )
        assert actual.dtype == torch.float32
        close(actual.to(dtype), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_checkpointing(kind, reentrant, aggr):
    ours, reference, x = problem(kind, aggr)
    checkpoint(ours, x.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    close(x.grad, torch.autograd.grad(reference(x).square().sum(), x)[0])


@pytest.mark.parametrize("aggr", REDUCTIONS)
def test_deterministic_mode(kernels, kind, aggr):
    ours, reference, x = problem(kind, aggr)
    expected = torch.autograd.grad(reference(x.requires_grad_()).square().sum(), x)[0]
    torch.use_deterministic_algorithms(True)
    try:
        close(torch.autograd.grad(ours(x).square().sum(), x)[0], expected)
    finally:
        torch.use_deterministic_algorithms(False)
