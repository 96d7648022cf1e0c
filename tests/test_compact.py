"""Large patterns are kept as int32 with a compressed first dim, and behave as small ones do."""

import copy
import pickle

import pytest
import torch

from pyhybrid import SparseTensor, contract, torch_scatter_reduce, use_kernels
from pyhybrid.checks import InputError
from tests import oracle

pytestmark = pytest.mark.usefixtures("as_if_large")


@pytest.fixture(autouse=True)
def _on_numba():
    with use_kernels("numba"):
        yield


def is_expanded(tensor):
    return "tensor" in vars(tensor._structure)


def sample(*shape):
    dense = oracle.sample(shape, ties=False)
    return dense.build("sparse"), dense.values * dense.present


ROWS, COLUMNS = torch.tensor([4, 0, 4, 2]), torch.tensor([1, 3, 1, 0])
CALLS = {
    "a slice": lambda x: x[1:4],
    "an empty slice": lambda x: x[4:2],
    "a slice of a slice": lambda x: x[1:][1:3],
    "a step": lambda x: x[1::2],
    "a row": lambda x: x[3],
    "two positions": lambda x: x[3, -1],
    "a row and a slice": lambda x: x[2, 1:3],
    "a slice of one row and a position": lambda x: x[2:3, 1],
    "columns": lambda x: x[:, 1:3],
    "listed rows": lambda x: x[ROWS],
    "a matrix of rows": lambda x: x[ROWS.view(2, 2)],
    "no rows": lambda x: x[ROWS[:0]],
    "pairs": lambda x: x[ROWS, COLUMNS],
    "a grid of pairs": lambda x: x[ROWS[:, None], COLUMNS],
    "listed columns": lambda x: x[:, COLUMNS],
    "a transpose": lambda x: x.transpose(0, 1),
    "a rotation": lambda x: x.movedim(-1, 0),
    "a stack": lambda x: torch.stack([x, x[ROWS[[0, 1, 2, 3, 1]]], x]),
    "a concatenation": lambda x: torch.cat([x, x[1:3], x]),
    "one side by side": lambda x: torch.cat([x, x[:, :2]], 1),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 3)], ids=str)
@pytest.mark.parametrize("later", ["numba", "torch"])
def test_structural_calls(call, shape, later):
    A, dense = sample(*shape)
    assert A._structure.has_pointers
    with use_kernels(later):
        result = call(A)
        oracle.present(result)
        oracle.close(result.to_dense(), call(dense))
        oracle.close(result.sum(), call(dense).sum())


def test_the_common_calls_never_make_int64_coordinates():
    A, _ = sample(9, 9)
    results = [
        A[1:8],
        A[ROWS],
        A.T,
        torch.stack([A, A.T]),
        torch.cat([A, A]),
        A @ A,
        contract("ik,kj->ij", A, A, onto=A),
    ]
    for result in results:
        result.sum(0)
    assert [is_expanded(tensor) for tensor in (A, *results)] == [False] * 8


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8])
@pytest.mark.parametrize("write", ["in place", "data", "numpy"])
def test_a_write_to_indices_is_noticed(dtype, write):
    index, values = torch.tensor([2, 0, 2, 1], dtype=dtype), torch.tensor([1.0, 2, 4, 8])
    alias = {"in place": index, "data": index.data, "numpy": index.numpy()}[write]
    assert torch_scatter_reduce(0, values, index, 3).tolist() == [2, 8, 5]
    alias[3] = 0
    assert torch_scatter_reduce(0, values, index, 3).tolist() == [10, 0, 5]
    alias[3] = 3
    with pytest.raises(InputError, match="holds 3, out of range"):
        torch_scatter_reduce(0, values, index, 3)


def test_a_write_to_the_high_bits_is_noticed():
    index = torch.tensor([1, 0])
    torch_scatter_reduce(0, torch.ones(2), index, 2)
    index.numpy()[0] += 2**32
    with pytest.raises(InputError, match="holds 4294967297"):
        torch_scatter_reduce(0, torch.ones(2), index, 2)


def test_indices_that_come_again_are_recognised():
    indices = torch.tensor([[0, 1, 1], [2, 0, 1]])
    A = SparseTensor(indices, None, (2, 3))
    assert SparseTensor(indices, None, (2, 3))._structure is A._structure
    assert SparseTensor(A.indices, None, (2, 3))._structure is A._structure
    indices.zero_()
    assert A.indices.tolist() == [[0, 1, 1], [2, 0, 1]]


@pytest.mark.parametrize("largest", [2**31 - 2, 2**31 - 1, 2**31, 2**40])
def test_coordinates_at_the_edge_of_int32(largest):
    A = SparseTensor([[0, 1, largest], [largest, 0, 1]], [1.0, 2.0, 3.0])
    assert A.T.indices.tolist() == [[0, 1, largest], [1, largest, 0]]
    assert torch.cat([A, A]).indices[0].tolist() == [0, 1, largest, largest + 1, largest + 2, 2 * largest + 1]
    assert A[largest:].values.tolist() == [3]
    assert A[torch.tensor([largest, 0]), torch.tensor([1, largest])].values.tolist() == [3, 1]
    assert (A @ A).values.tolist() == [3, 2, 6]
    assert contract("ik,kj->ij", A, A, onto=A.T).values.tolist() == [3, 2, 6]


def test_offsets_past_int32():
    A = SparseTensor([[0, 70_000], [1, 69_999]], [1.0, 2.0])
    assert A.flatten().indices.tolist() == [[1, 70_000 * 70_000 + 69_999]]
    assert (A + A.with_values(A.values)[:, :]).values.tolist() == [2, 4]


def test_copies():
    A, dense = sample(6, 6)
    for made in (pickle.loads(pickle.dumps(A @ A)), copy.deepcopy(A @ A)):
        oracle.close(made.to_dense(), dense @ dense)


def test_a_compiled_graph_takes_a_compact_pattern():
    torch.compiler.reset()
    compiled = torch.compile(lambda A, x: torch.matmul(A, x) + A.to_dense().sum(1), fullgraph=True, backend="aot_eager")
    for _ in range(3):
        (A, dense), x = sample(6, 6), torch.randn(6, dtype=torch.float64)
        for _ in range(2):
            oracle.close(compiled(A, x), dense @ x + dense.sum(1))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_a_compact_pattern(strict, tmp_path):
    A, dense = sample(6, 6)

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.matmul(A, x)

    x = torch.randn(6, dtype=torch.float64)
    torch.export.save(torch.export.export(Model(), (x,), strict=strict).run_decompositions(), tmp_path / "model.pt2")
    oracle.close(torch.export.load(tmp_path / "model.pt2").module()(2 * x), 2 * dense @ x)


@pytest.mark.parametrize("key", [slice(3, 5), 3])
def test_a_small_slice_does_not_keep_its_parent(key):
    part = sample(100, 100)[0][key]._structure
    assert part.compact.stored.untyped_storage().nbytes() <= 8 * part.rows[0]


@pytest.mark.parametrize("shape", [(9, 7), (6, 4, 5)])
@pytest.mark.parametrize("grad", [False, True])
def test_flips_subsets_and_joins(as_if_large, shape, grad):
    dense = (torch.randn(shape) * (torch.rand(shape) < 0.4)).requires_grad_(grad)
    for call in (lambda t: t.flip(0), torch.triu, lambda t: torch.cat([t, t.flip(0)])):
        found, expected = call(SparseTensor.from_dense(dense)).to_dense(), call(dense)
        assert torch.equal(found, expected)
        if grad:
            assert torch.equal(*[torch.autograd.grad(out.square().sum(), dense)[0] for out in (found, expected)])
