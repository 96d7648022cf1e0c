"""Ordinary code gets the answer that its writer expects, or an error whose advice gives it."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pyhybrid import InputError, MaskedTensor, SparseTensor, contract, spmm
from tests.conftest import require
from tests.oracle import close

NAN, INF = torch.nan, torch.inf


def same(result, expected):
    close(result.to_dense(), expected)


def directed():
    return SparseTensor.from_edge_index([[0, 1, 1], [1, 0, 2]], tensor([1.0, 2.0, 3.0]))


def table():
    data = tensor([[1.0, NAN, 3.0], [2.0, 20.0, 4.0]])
    return MaskedTensor(data, ~data.isnan())


both_kinds = pytest.mark.parametrize("make", [directed, table])


# Masked tensors


def test_one_sample_stays_masked_as_in_its_batch():
    T = table()
    assert (T[:1] - T.mean(0)).mask.tolist() == (T - T.mean(0))[:1].mask.tolist() == [[True, False, True]]


def test_pairwise_differences_skip_the_padding():
    S = MaskedTensor.from_lengths(tensor([[1.0, 2, 0], [5, 0, 0]]), [2, 1])
    same((S[:, :, None] - S[:, None, :]).abs().sum((1, 2)), [2.0, 0])


def test_where_imputes_and_passes_no_gradient_to_the_padding():
    data = tensor([[1.0, NAN, 3.0], [2.0, 20.0, 4.0]], requires_grad=True)
    T = MaskedTensor(data, ~data.isnan())
    imputed = torch.where(T.mask, T, T.mean(0))
    same(imputed, [[1.0, 20, 3], [2, 20, 4]])
    close(torch.autograd.grad(imputed.sum(), data)[0], [[1, 0, 1], [1, 2, 1]])
    assert T.masked_fill(~T.mask, 7).mask.all()
    with pytest.raises(InputError, match="use a batch dim"):
        torch.func.vmap(lambda x: T[0].masked_fill(x > 2, 0).to_dense())(data)


def test_pyghos_add_and_catvalue_keep_the_union():
    a, b = MaskedTensor([[1.0], [NAN]], [True, False]), MaskedTensor([[2.0], [3.0]], [True, True])
    assert (a + b).mask.tolist() == [True, False]
    same(a.add(b), [[3], [3]])
    assert a.catvalue(b).mask.tolist() == [True, True]
    assert torch.cat([a, b], 1).mask.tolist() == [[True, True], [False, True]]


def test_a_sparse_tensor_adds_to_a_masked_one_on_its_mask():
    X = MaskedTensor(torch.ones(3, 3, 3), torch.ones(3, 3).triu().bool())
    result = X - directed()
    assert torch.equal(result.mask, X.mask)
    same(result, (1 - directed().to_dense()).triu()[..., None].expand(3, 3, 3))


def test_the_loss_of_a_batch_without_labels_is_plain():
    w = torch.ones(3, requires_grad=True)
    close(torch.autograd.grad(w.sum() + MaskedTensor(w, [False] * 3).mean(), w)[0], [1, 1, 1])
    assert MaskedTensor(w, [False] * 3).prod() == 1


def test_a_masked_element_is_no_number():
    for convert in (float, int, MaskedTensor.item):
        with pytest.raises(InputError, match="masked out"):
            convert(table()[0, 1])
    assert (f"{table()[0, 1]:.1f}", f"{table()[1, 1]:.1f}") == ("--", "20.0")


def numpy_masked():
    return np.ma.masked_equal(np.array([1, -999, 3], np.float32), -999)


def torch_masked():
    return torch.masked.masked_tensor(tensor([1.0, -999, 3]), tensor([True, False, True]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize("make", [numpy_masked, torch_masked])
def test_another_librarys_mask_is_kept_or_refused(make):
    assert MaskedTensor(make()).mean() == 2
    assert MaskedTensor(make(), [True, True, False]).mean() == 1
    t = MaskedTensor(torch.ones(3))
    for call in [
        lambda x: MaskedTensor([x, x]),
        lambda x: MaskedTensor.from_list([x]),
        lambda x: MaskedTensor.from_lengths(x[None], [3]),
        lambda x: MaskedTensor(torch.ones(3), x > 0),
        lambda x: SparseTensor([[0, 1, 2]], x),
        lambda x: SparseTensor.from_dense(x),
        lambda x: t.with_values(x),
        lambda x: t.to_sparse().with_fill(x),
        lambda x: t * x,
        lambda x: x * t,
        lambda x: t @ x,
        lambda x: t[x > 0],
        lambda x: contract("i,i->", t, x),
        lambda x: spmm(directed(), 1, x),
    ]:
        with pytest.raises(InputError, match=r"mask would be lost|got a MaskedArray"):
            call(make())


@pytest.mark.parametrize("read", [MaskedTensor.to_dense, MaskedTensor.fill_masked, lambda t: t.data])
def test_plain_results_share_no_memory(read):
    pooled = table().sum(1)
    read(pooled).add_(100)
    same(pooled, [4, 26])


# Sparse tensors


@pytest.mark.parametrize("function", [torch.add, torch.maximum, torch.eq, lambda a, b: b - a])
def test_a_plain_matrix_is_refused_with_both_readings(function):
    A, eye = directed(), torch.eye(3)
    with pytest.raises(InputError, match=r"with_fill\(0\).*add\(plain\).*ones_like"):
        function(A, eye)
    same(function(A.with_fill(0), eye), function(A.to_dense(), eye))
    on_entries = function(A, torch.ones_like(A, dtype=eye.dtype) * eye)
    close(on_entries.values, function(A.to_dense(), eye)[tuple(A.indices)])


def test_a_bias_a_scale_and_a_zeroing_mask_keep_the_entries():
    A, plain = directed(), torch.arange(1.0, 10).view(3, 3)
    close(A.add(plain).values, [3, 6, 9])
    close((A + plain[0]).values, [3, 3, 6])
    close((A - plain[:, :1]).values, [0, -2, -1])
    close((A * plain).values, [2, 8, 18])
    same(A.masked_fill(plain > 3, 0), A.to_dense().masked_fill(plain > 3, 0))


def test_symmetrising_keeps_every_edge():
    A = directed()
    same(torch.maximum(A, A.T), [[0, 2, 0], [2, 0, 3], [0, 3, 0]])
    B = A.with_values(torch.ones(3))
    assert not (B == B.T).all()
    assert (A * A.T).nnz == 2


def test_a_broadcast_sum_takes_the_union():
    same(SparseTensor([[0, 1], [0, 1]], [1.0, 2.0]) + SparseTensor([[0], [1]], [10.0], (1, 2)), [[1, 10], [0, 12]])


def test_a_scipy_matrix_gives_scipys_answers():
    matrix = require("scipy.sparse").csr_array([[0.0, -6.0], [2.0, 4.0]])
    A = SparseTensor.from_scipy(matrix)
    close(A.mean(1), matrix.mean(1))
    close(A.max(1), matrix.max(1).toarray())
    same(torch.eye(2) - A, np.eye(2) - matrix)


def test_a_strided_index():
    A = SparseTensor([[0, 1], [4, 8]], [1.0, 2.0], (2, 20000))
    same(A[:, torch.arange(4, 10)[::2]], [[1, 0, 0], [0, 0, 2]])


def test_sparseshape_is_a_list_of_sizes_to_torch():
    assert torch.LongTensor(directed().sparseshape).tolist() == [3, 3]


def test_the_value_of_an_empty_group():
    A = directed()
    close(A.reduce("min", 1, empty=INF), [1, 2, INF])
    same(A.reduce("min", 1, empty=INF, return_sparse=True), [1, 2, INF])
    same(A.to_masked().reduce("max", 1, keepdim=True, empty=-INF), [[1], [3], [-INF]])
    close(A.with_fill(0).reduce("min", 1, empty=INF), [0, 0, 0])
    close(A.with_fill(0)[:, :0].reduce("min", 1, empty=INF), [INF] * 3)
    with pytest.raises(InputError, match="empty is inf"):
        A.long().reduce("min", 1, empty=INF)


# torch's spelling


def test_bmm_keeps_the_batch_dim():
    rows = MaskedTensor.from_list([tensor([[1.0, 2], [3, 4]]), tensor([[5.0, 6]])])
    same(torch.bmm(rows, MaskedTensor.from_list([torch.eye(2)] * 2)), rows.to_dense())
    with pytest.raises(InputError, match="mm takes tensors of 2 and 2 dims"):
        torch.mm(rows, torch.eye(2))


def test_max_by_keyword_is_torchs_pair():
    x = tensor([[0.0, 1, 3], [2, 0, 0], [1, 1, 6]])
    t = SparseTensor.from_dense(x)
    same(t - t.max(dim=1, keepdim=True)[0], x - x.amax(1, True))
    close(t.min(axis=1).indices, x.min(1).indices)
    close(t.max(1), t.max(dims=1))
    same(t.max(x.T), x.max(x.T))
    with pytest.raises(InputError, match="use amax"):
        t.max(dim=[0, 1])


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_a_positional_true_is_refused_if_sparse(name):
    with pytest.raises(InputError, match="keepdim=True or return_sparse=True"):
        getattr(directed(), name)(1, True)
    assert getattr(table(), name)(1, True).shape == (2, 1)


def test_a_reduction_without_arguments_takes_all_dims():
    X = MaskedTensor.from_lengths(tensor([[[1.0, 4], [9, 9]]]), [1])
    same(X / X.max(), [[[0.25, 1], [0, 0]]])
    same(X.max(None), [1, 4])
    close(X.to_sparse().sum(), 5)
    close(X.to_sparse().sum(None), [1, 4])


@both_kinds
def test_dtype_sets_what_a_reduction_computes_in(make):
    t = (make() * 1e4).clamp(max=3e4).half()
    close(t.sum(dtype=torch.float64), t.to_dense().double().sum())
    assert t.mean(axis=1, keepdims=True, dtype=torch.float64).dtype is torch.float64
    with pytest.raises(TypeError, match="keep_dim"):
        t.sum(1, keep_dim=True)


@both_kinds
@pytest.mark.parametrize("layer", [nn.ReLU, nn.SiLU, nn.LeakyReLU, nn.Hardtanh, functools.partial(nn.Dropout, 1)])
def test_inplace_takes_effect_on_the_tensor(make, layer):
    t = make() - 2
    expected = layer()(t).to_dense()
    assert layer(inplace=True)(t) is t
    same(t, expected)


def test_inplace_changes_the_fill_value_too():
    t = directed().with_fill(-1)
    F.relu(t, True)
    same(t, directed().to_dense())


def test_dispatch_goes_by_the_function_and_lets_other_types_have_their_turn():
    def mean(x):
        return torch.overrides.handle_torch_function(mean, (x,), x)

    class Other:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func.__name__

    with pytest.raises(TypeError, match="mean is not supported"):
        mean(directed())
    assert torch.add(directed(), Other()) == "add"
    assert torch.kron(directed(), Other()) == "kron"


@pytest.mark.parametrize(
    ("call", "absent"),
    [(lambda t: torch.cummax(t, 0), "tuplewiseapply"), (lambda t: F.kl_div(t, torch.ones(2, 3)), "to_dense")],
)
def test_errors_advise_no_step_that_gives_a_wrong_number(call, absent):
    with pytest.raises(TypeError, match="not supported") as error:
        call(table())
    assert absent not in str(error.value)


def test_memory_errors_name_a_remedy_that_the_call_has():
    huge = SparseTensor([[0], [0], [0]], [1.0], (10**7,) * 3)
    with pytest.raises(MemoryError, match="index a part"):
        huge.to_dense()
    with pytest.raises(MemoryError, match=r"reduce\(aggr, dims, return_sparse=True\)"):
        torch.sum(huge, 0)


# What may be passed in


class Marked(torch.Tensor):
    pass


def wrapped(x):
    return require("torch.testing._internal.two_tensor").TwoTensor(x, x.clone())


@pytest.mark.parametrize("subclass", [lambda x: x.as_subclass(Marked), lambda x: nn.Parameter(x, False)])
def test_subclasses_as_indices_mask_and_values(subclass):
    A = SparseTensor(subclass(tensor([[1, 0], [0, 1]])), subclass(tensor([2.0, 3.0])))
    close(A @ subclass(tensor([1.0, 10.0])), [30, 2])
    same(A[:, subclass(tensor([1]))], [[3], [0]])
    assert MaskedTensor(subclass(tensor([2.0, 3.0])), subclass(tensor([True, False]))).sum() == 2


def test_pygs_subclasses_have_no_memory_of_their_own():
    pyg = require("torch_geometric")
    edges = pyg.EdgeIndex([[1, 0], [0, 1]])
    for A in (SparseTensor.from_edge_index(edges, [2, 3]), SparseTensor(edges, pyg.Index([2, 3]))):
        close(A.sum(1), [3, 2])
        same(A[:, pyg.Index([1])], [[3], [0]])
        close(A @ pyg.Index([1, 10]), [30, 2])
        same(A * pyg.Index([1, 10]), [[0, 30], [2, 0]])
        close(A.with_values(pyg.Index([5, 6])).sum(1), [5, 6])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_indices(dtype):
    A = SparseTensor.from_edge_index(tensor([[1, 0], [0, 1]], dtype=dtype), [2.0, 3.0])
    same(A, [[0, 3], [2, 0]])
    same(A.index_select(1, tensor([1], dtype=dtype)), [[3], [0]])
    assert MaskedTensor.from_lengths(torch.ones(2, 3), tensor([1, 2], dtype=dtype)).sum() == 3


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32])
def test_unsigned_values(dtype):
    top = torch.iinfo(dtype).max
    A = SparseTensor([[1, 0], [0, 1]], tensor([top, 2], dtype=dtype))
    assert torch.stack([A, A], 1)[[1, 0], 0].to_dense().tolist() == [[top, 0], [0, 2]]
    assert A.sum() == top + 2
    with pytest.raises(InputError, match=r"convert with .long\(\)"):
        A + A


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("function", [torch.add, torch.mul, torch.matmul, F.linear, lambda a, b: b * a])
def test_torchs_sparse_operands_are_refused_with_a_conversion(function, layout):
    other = torch.eye(3).to_sparse(layout=layout)
    with pytest.raises(InputError, match=r"from_torch_sparse_coo\(x.to_sparse_coo\(\)\)"):
        function(directed(), other)
    same(SparseTensor.from_torch_sparse_coo(other.to_sparse_coo()), torch.eye(3))


class Weighted(nn.Module):
    def __init__(self, indices):
        super().__init__()
        self.w = nn.Parameter(torch.ones(len(indices[0])))
        self.A = SparseTensor(indices, self.w, (2, 2)).with_fill(0).to(self.w.device)

    def forward(self, x):
        return torch.matmul(self.A, x)


@pytest.mark.parametrize("indices", [[[0, 1, 1], [1, 0, 1]], [[1, 0, 1], [0, 1, 1]], [[1, 0, 1], [0, 1, 0]]])
@pytest.mark.parametrize("copied", [lambda module: module, copy.deepcopy])
def test_a_parameter_is_followed_in_any_order(indices, copied):
    module, x = copied(Weighted(indices)), tensor([1.0, 10.0])
    module.load_state_dict({"w": tensor([5.0, 7.0, 9.0])})
    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        dense = torch.zeros(2, 2).index_put(tuple(tensor(indices)), module.w, accumulate=True)
        close(module(x), dense @ x)
        optimiser.zero_grad()
        module(x).sum().backward()
        close(module.w.grad, x[indices[1]])
        optimiser.step()
    same(pickle.loads(pickle.dumps(module.A)), module.A.to_dense())
    close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


def test_a_cached_property_does_not_pass_to_results():
    class Summed(SparseTensor):
        @functools.cached_property
        def total(self):
            return self.sum().item()

    t = Summed([[0, 1]], [1.0, 2.0])
    assert (t.total, (2 * t).total, torch.stack([t, 2 * t])[1].total, F.dropout(t, 1, True, True).total) == (3, 6, 6, 0)


# Growth


class CountingElements(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@pytest.mark.parametrize("kind", ["sparse", "filled", "masked"])
def test_backward_through_iteration_is_linear(kind):
    def work(count):
        x = torch.ones(count, 4, requires_grad=True)
        t = MaskedTensor(x) if kind == "masked" else MaskedTensor(x).to_sparse()
        if kind == "filled":
            t = t.with_fill(x[:, :1])
        loss = torch.stack([part.to_dense().sum() for part in t]).sum()
        with CountingElements() as counter:
            loss.backward()
        close(x.grad, torch.ones(count, 4))
        return counter.elements

    assert work(100) < 12 * work(10)
