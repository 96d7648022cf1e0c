import numpy as np
import pytest
import torch

from pyhybrid import InputError, SparseTensor, contract, spmm, spsphadamard, spspmm
from tests.oracle import close, sample


@pytest.mark.parametrize(
    ("reduce", "merged"), [("sum", 8), ("mean", 4), ("max", 5), ("min", 3), ("mul", 15), ("any", 5)]
)
def test_duplicates_are_merged(kernels, reduce, merged):
    x = SparseTensor([[1, 0, 1], [0, 2, 0]], [5.0, 0.0, 3.0], reduce=reduce)
    assert x.indices.tolist() == [[0, 1], [2, 0]]
    assert x.values.tolist() == [0, merged]
    assert (x.shape, x.nnz, x.is_coalesced()) == ((2, 3), 2, True)


def test_properties():
    x = SparseTensor(np.array([[0], [1]]), np.ones((1, 5, 6)), (3, 4, 5, 6))
    assert (x.sparseshape, x.denseshape, x.sparse_dim, x.dense_dim, x.ndim) == ((3, 4), (5, 6), 2, 2, 4)
    assert x.dtype == torch.float64
    assert SparseTensor(x.indices, x.values, (3, 4)).shape == x.shape


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_indices_of_any_integer_dtype(kernels, dtype):
    x = SparseTensor(torch.tensor([[127, 127], [127, 3]], dtype=dtype).T.contiguous().T, [1.0, 2.0])
    assert x.indices.dtype == torch.int64
    assert x.indices.tolist() == [[127, 127], [3, 127]]
    assert x.shape == (128, 128)


def test_missing_values_count_as_ones(kernels):
    x = SparseTensor([[0, 0, 1, 0], [0, 1, 1, 0]])
    assert x.values is None
    close(x.to_dense(), [[1, 1], [0, 1]])
    close(x.sum(1), [2, 1])
    close(x.mean(0), [1, 1])
    close(x.diag(), [1, 1])
    close(x.add(x).values, [2, 2, 2])
    close(spspmm(x, 1, x, 0).to_dense(), [[1, 2], [0, 1]])
    assert x.to(x.device).values is None
    assert x.to(torch.float64).sum(0).dtype == torch.float64


def test_a_mean_counts_only_stored_entries(kernels):
    close(SparseTensor(torch.arange(4).expand(2, 4), torch.ones(4)).mean(1), torch.ones(4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[5]], [1.0], (5,)), "indices holds 5, out of range .* of size 5"),
        (([[-1]], [1.0], (5,)), "indices holds -1"),
        (([[-1]],), "indices holds -1"),
        (([[0.5]],), "pass integers"),
        (([0, 1],), r"must be \[sparse_dim, nnz\]"),
        (([[0, 1], [1]],), "nested lists of numbers"),
        (([[0, 1, 2]], [1.0, 2.0]), "one row of values an entry"),
        (([[0, 1], [2, 0], [1, 1]], [3.0, 4.0, 5.0]), r"indices\.T"),
        (([[1], [0]], [1.0], (2,)), "give 2 sizes"),
        (([[0]], [[1.0, 2.0]], (2, 3)), r"dense shape of the values is \[2\]"),
        (([[0]], [1.0], (-2,)), "a size must lie between"),
        (([[1, 0]], [1.0, 2.0], None, True), "is_coalesced is True"),
        (([[0, 0]], [1.0, 2.0], None, True), "is_coalesced is True"),
        (([[0]], [1.0], None, False, "median"), "reduce is 'median'"),
    ],
)
def test_bad_construction(kernels, arguments, message):
    with pytest.raises(InputError, match=message) as caught:
        SparseTensor(*arguments)
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, AssertionError)


def test_no_entries(kernels):
    x = SparseTensor(torch.zeros(2, 0, dtype=torch.long), torch.zeros(0, 4, requires_grad=True), (2, 3))
    close(x.max(1), torch.zeros(2, 4))
    close(spmm(x, 0, torch.ones(2, 4)), torch.zeros(3, 4))
    assert spspmm(x, 1, x, 1).shape == (2, 2, 4)
    assert x.add(x).nnz == x.sum(0, return_sparse=True).nnz == x.diag(None, True).nnz == 0
    assert x.mean(1).requires_grad
    assert SparseTensor([[], []]).shape == (0, 0)


@pytest.mark.parametrize("size", [100_000, 2**62])
def test_a_shape_past_int64(kernels, size):
    last = size - 1
    x = SparseTensor([[last, 7], [last, 7], [3, last], [last, 7]], [2.0, 3.0], (size,) * 4)
    assert x.indices.T.tolist() == [[7, 7, last, 7], [last, last, 3, last]]
    assert x.sum(2, return_sparse=True).indices.T.tolist() == [[7, 7, 7], [last, last, last]]
    assert x.diag([0, 1, 3], return_sparse=True).values.tolist() == [3, 2]
    assert x.max(0, return_sparse=True).unpooling(0, x).values.tolist() == [3, 2]
    assert spspmm(x, 3, x, 0).values.tolist() == [9, 4]
    assert contract("abcd,abed->abce", x, x, onto=contract("abcd,abcd->abcd", x, x)).values.tolist() == [0, 0]
    other = SparseTensor([[last, 0], [last, 0], [3, 0], [last, 0]], [5.0, 1.0], x.shape)
    assert spsphadamard(x, other).values.tolist() == [10]
    assert x.add(other).values.tolist() == [1, 3, 7]
    for densify, remedy in ((x.to_dense, "index a part"), (lambda: x.sum(0), "return_sparse=True")):
        with pytest.raises(MemoryError, match=f"GB.*{remedy}"):
            densify()


def test_gradients_flow_to_and_from_torch_sparse():
    x = sample((3, 4), (2,), grad=True)
    back = SparseTensor.from_torch_sparse_coo(x.build("sparse").to_torch_sparse_coo())
    close(back.to_dense(), x.values.where(x.fullmask, 0))
    close(torch.autograd.grad(back.values.square().sum(), x.values)[0], 2 * x.values.where(x.fullmask, 0))
    values = torch.tensor([1.0, 2.0], requires_grad=True)
    repeated = torch.sparse_coo_tensor(torch.tensor([[1, 1]]), values, (2,), check_invariants=True)
    SparseTensor.from_torch_sparse_coo(repeated).values.square().sum().backward()
    close(values.grad, [6, 6])
    with pytest.raises(InputError, match="to_sparse_coo"):
        SparseTensor.from_torch_sparse_coo(torch.ones(2))
