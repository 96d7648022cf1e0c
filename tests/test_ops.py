"""Derivatives."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from pyhybrid import MaskedTensor, SparseTensor, contract, spmm, torch_scatter_reduce
from tests.oracle import REDUCTIONS, close, sample


def group_of(values, aggr):
    return torch_scatter_reduce(0, values, torch.zeros(len(values), dtype=torch.long), 1, aggr)[0]


def product_of(kinds, dense, aggr, dtype=torch.float64):
    a, b = (sample((3, 3), shape, kind, dtype, ties=False, grad=True) for kind, shape in zip(kinds, dense, strict=True))

    def function(x, y):
        left, right = a._replace(values=x).build(kinds[0]), b._replace(values=y).build(kinds[1])
        return contract("ik,kj->ij", left, right, onto=right, aggr=aggr).to_dense()

    return function, (a.values, b.values)


@pytest.mark.parametrize("aggr", REDUCTIONS)
@pytest.mark.parametrize(
    ("kinds", "dense"),
    [(("sparse", "sparse"), ((), (3,))), (("sparse", "masked"), ((3,), (3,))), (("masked", "masked"), ((3,), (3,)))],
    ids=["sparse", "mixed", "masked"],
)
def test_first_and_second_derivatives(kernels, kinds, dense, aggr):
    function, inputs = product_of(kinds, dense, aggr)
    assert gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("aggr", ["sum", "mean", "mul"])
def test_complex_derivatives(kernels, aggr):
    function, inputs = product_of(("sparse", "sparse"), ((), (3,)), aggr, torch.complex128)
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("aggr", "values", "upstream", "expected"),
    [
        ("max", [0, -1], 1, [1, 0]),
        ("min", [0, 1], 1, [1, 0]),
        ("max", [2, 2, 1], -1, [-0.5, -0.5, 0]),
        ("max", [-torch.inf, -torch.inf], 1, [0.5, 0.5]),
        ("max", [1, torch.nan], 1, [0, 1]),
        ("mul", [0, 3, 4], 1, [12, 0, 0]),
        ("mul", [0, 0, 4], 1, [0, 0, 0]),
        ("any", [5, 6], 2, [2, 0]),
    ],
)
def test_gradients_at_ties_and_zeros(kernels, aggr, values, upstream, expected):
    x = torch.tensor(values, dtype=torch.float32, requires_grad=True)
    (group_of(x, aggr) * upstream).backward()
    close(x.grad, expected)


@pytest.mark.parametrize("values", [[2, 3, 4], [0, 3, 4], [0, 0, 4], [0, 0, 0]])
def test_hessian_of_a_product_with_zeros(kernels, values):
    x = torch.tensor(values, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian
    close(hessian(lambda x: group_of(x, "mul"), x), hessian(lambda x: x[0] * x[1] * x[2], x))


def test_hessian_of_a_squared_sum(kernels):
    close(torch.autograd.functional.hessian(lambda x: group_of(x, "sum") ** 2, torch.randn(2)), [[2, 2], [2, 2]])


@pytest.mark.parametrize("aggr", REDUCTIONS)
def test_empty_groups_and_padding_leave_gradients_finite(kernels, aggr):
    x = torch.tensor([[torch.inf, torch.nan], [2.0, torch.nan]], requires_grad=True)
    w = torch.tensor([3.0, torch.inf], requires_grad=True)
    out = contract("ij,j->i", MaskedTensor(x, [[False, False], [True, False]]), w, aggr=aggr)
    out.data.sum().backward()
    close(out.data, [0, 6])
    close(x.grad, [[0, 0], [3, 0]])
    close(w.grad, [2, 0])


def test_a_loser_that_is_infinite_gets_no_gradient(kernels):
    w, x = torch.ones(2, requires_grad=True), torch.tensor([-torch.inf, 2.0], requires_grad=True)
    spmm(SparseTensor([[0, 0], [0, 1]], w), 1, x, "max").sum().backward()
    close(w.grad, [0, 2])
    close(x.grad, [0, 1])


def test_strides_and_lazy_flags_never_matter(kernels):
    A = sample((4, 4), dtype=torch.complex128).build("sparse")
    x = torch.randn(3, 8, dtype=torch.complex128).T[::2].conj().requires_grad_()
    out = spmm(A, 1, x)
    close(out, A.to_dense() @ x)
    upstream = torch.randn(3, 1, dtype=torch.complex128).expand(3, 4).T
    close(torch.autograd.grad(out, x, upstream)[0], A.to_dense().conj().T @ upstream)
    negated = torch.tensor([1 + 2j]).conj().imag
    close(group_of(negated, "sum"), -2)


def test_gradients_without_memory_or_in_a_sparse_layout(kernels):
    A, x = sample((4, 4)).build("sparse"), torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    close(torch.autograd.grad(spmm(A, 1, x).sgn().sum(), x)[0], torch.zeros(4, 3))
    looked_up = torch.nn.functional.embedding(torch.tensor([1]), spmm(A, 1, x), sparse=True)
    close(torch.autograd.grad(looked_up.sum(), x)[0], A.to_dense()[1, :, None].expand(4, 3))


def test_results_may_be_written_in_place(kernels):
    A, x = sample((4, 4)).build("sparse"), torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    close(*(torch.autograd.grad(out.relu_().sum(), x)[0] for out in (spmm(A, 1, x), A.to_dense() @ x)))


def test_an_operand_changed_before_backward_is_noticed(kernels):
    w, x = torch.ones(1, requires_grad=True), torch.ones(1)
    out = spmm(SparseTensor([[0], [0]], w), 1, x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.large
def test_backward_of_a_huge_matrix_needs_only_its_entries(kernels):
    size = 100_000
    rows = torch.arange(size)
    w, x = torch.ones(size, requires_grad=True), torch.randn(size, 3, requires_grad=True)
    spmm(SparseTensor(torch.stack([rows, rows.flip(0)]), w), 1, x).sum().backward()
    close(w.grad, x.flip(0).sum(1))
    close(x.grad, torch.ones(size, 3))
