"""Each route to a kernel is taken where it should be, and all of them agree."""

import pytest
import torch

from pyhybrid import (
    InputError,
    MaskedTensor,
    SparseTensor,
    clear_caches,
    contract,
    spmm,
    spspmm,
    torch_scatter_reduce,
    use_kernels,
)
from pyhybrid._kernels import gemm
from pyhybrid._kernels import numba as cpu
from pyhybrid._kernels.stream import Paths
from pyhybrid._planning import planner
from tests import listed, oracle


@pytest.fixture(autouse=True)
def _on_numba():
    with use_kernels("numba"):
        yield


@pytest.fixture
def routes(monkeypatch):
    """The names of the routes that were taken."""
    taken = set()

    def note(module, name, route):
        real = getattr(module, name)

        def noting(*arguments):
            result = real(*arguments)
            taken.add(route(arguments[0], result))
            taken.discard(None)
            return result

        monkeypatch.setattr(module, name, noting)

    note(cpu, "reduce_rows", lambda walk, _: "rows" if walk.grid is None else "grid")
    note(cpu, "reduce_stream", lambda stream, _: "paths" if isinstance(stream.source, Paths) else "stream")
    note(cpu, "list_paths", lambda _, terms: None if terms is None else "list")
    note(cpu, "group", lambda *_: "sort")
    note(gemm, "reduce_rows", lambda *_: "matrix product")
    return taken


def graph(nodes, entries, dense=(), skew=1):
    indices = (torch.rand(2, entries) ** skew * nodes).long()
    A = SparseTensor(indices, None, (nodes, nodes))
    return A.with_values(torch.randn(A.nnz, *dense, requires_grad=True))


MESSAGES = {
    "sum": {},
    "min-plus": {"aggr": "min", "product": torch.add},
    "mean of a function": {"aggr": "mean", "product": lambda a, b: torch.tanh(a - b)},
    "variance": {"aggr": "var"},
    "attention": {"score": torch.mul, "product": torch.add},
}


@pytest.mark.parametrize("options", MESSAGES.values(), ids=MESSAGES)
@pytest.mark.parametrize("restricted", [False, True])
def test_a_narrow_product_lists_no_terms(routes, options, restricted):
    A = graph(300, 60_000)
    routes.clear()
    contract("ik,kj->ij", A, A, onto=A if restricted else None, **options).values.sum().backward()
    assert routes - {"rows"} == {"paths"}


def test_a_wide_product_lists_its_terms(routes):
    A = graph(300, 10_000, (8,))
    routes.clear()
    contract("ik,kj->ij", A, A)
    assert routes == {"list", "sort", "rows"}


def test_the_few_paths_that_end_in_a_target_are_followed_once(routes):
    A = graph(20_000, 200_000)
    contract("ik,kj->ij", A, A, onto=A)
    assert "list" in routes
    routes.clear()
    contract("ik,kj->ij", A, A, onto=A)
    assert routes == {"rows"}


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "mul", "logsumexp"])
def test_a_narrow_scatter_does_not_sort(routes, aggr):
    values = torch.randn(100_000, 2, requires_grad=True)
    torch_scatter_reduce(0, values, torch.randint(5000, (100_000,)), 5000, aggr).sum().backward()
    assert "stream" in routes
    assert "sort" not in routes


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "any", "var"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_narrow_scatter_copies_its_index_only_for_a_gradient(monkeypatch, aggr, dtype):
    copies = []
    monkeypatch.setattr(cpu, "narrowed", lambda index: copies.append(1) or index.int().clone())
    values, index = torch.randn(70_000, 2), torch.randint(1000, (70_000,), dtype=dtype)
    plain = torch_scatter_reduce(0, values, index, None, aggr)
    assert not copies
    leaves = [values.clone().requires_grad_() for _ in range(2)]
    recorded, untouched = (
        torch_scatter_reduce(0, x, i, None, aggr) for x, i in zip(leaves, (index, index.clone()), strict=True)
    )
    assert copies
    assert torch.equal(plain, recorded)
    index[-1] = 1000
    assert torch.equal(*torch.autograd.grad(recorded.square().sum() + untouched.square().sum(), leaves))
    with pytest.raises(InputError, match="holds 1000"):
        torch_scatter_reduce(0, values, index, 1000, aggr)


@pytest.mark.parametrize("aggr", ["sum", "max", "min", "mul", "logsumexp"])
def test_long_rows_of_single_values(aggr):
    lengths = torch.tensor([0, 1, 3, 4, 5, 18, 511, 2047, 2048, 2049, 4099])
    rows = torch.repeat_interleave(lengths)
    values = 1 + 0.01 * torch.randn(len(rows), dtype=torch.float64)
    values[9] = torch.nan
    reduce = {"max": torch.amax, "min": torch.amin, "mul": torch.prod}.get(aggr) or getattr(torch, aggr)
    expected = torch.stack([reduce(part, 0) for part in values.split(lengths.tolist())[1:]])
    found = torch_scatter_reduce(0, values, rows, len(lengths), aggr)
    oracle.close(found[1:], expected)
    assert found[0] == (aggr == "mul")


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.uint32, torch.float64, torch.complex128])
@pytest.mark.parametrize("dense", [(), (3,), (0,)])
def test_indexed_rows_are_copied_in_runs(monkeypatch, dtype, dense):
    monkeypatch.delattr(cpu, "ranges")
    pattern, rows = graph(50, 300), torch.randint(50, (40,))
    A = pattern.with_values(torch.randint(9, (pattern.nnz, *dense)).to(dtype))
    assert A[rows].to_dense().tolist() == [A.to_dense()[row].tolist() for row in rows.tolist()]


@pytest.mark.parametrize("equation", ["ik,kj->ij", "bik,bkj->jbi", "kib,jkb->bij", "ikl,lkj->ji", "ikb,kj->ij"])
def test_terms_are_counted_on_bits(monkeypatch, equation):
    monkeypatch.setattr(gemm, "suits", lambda walk, task, _: task is gemm._PRODUCT_OF_MASKS)
    sizes = {"b": 3, "i": 7, "j": 5, "k": 70, "l": 2}
    masks = [torch.rand([sizes[label] for label in own]) < 0.1 for own in equation.split("->")[0].split(",")]
    operands = [MaskedTensor(torch.randn(mask.shape), mask) for mask in masks]
    counts = torch.einsum(equation, *[mask.float() for mask in masks])
    mean = contract(equation, *operands, aggr="mean")
    assert torch.equal(mean.mask, counts > 0)
    oracle.close(mean.data * counts, torch.einsum(equation, *[operand.data for operand in operands]))


def test_a_run_of_one_strided_value():
    A = SparseTensor([[1], [1]], torch.full((1, 3), 2j, dtype=torch.complex128)[:, 0], (3, 3))
    assert A[torch.tensor([1])].values.tolist() == [2j]


def test_a_scatter_by_an_expanded_index_adds_whole_rows(routes):
    src = torch.randn(20_000, 16)
    torch_scatter_reduce(0, src, torch.randint(100, (20_000, 1)).expand_as(src), 100)
    assert routes == {"sort", "rows"}
    routes.clear()
    torch_scatter_reduce(0, src, torch.randint(100, src.shape), 100)
    assert routes == {"stream"}


def test_a_sorted_scatter_and_a_wide_one_go_by_rows(routes):
    index = torch.randint(5000, (100_000,))
    torch_scatter_reduce(0, torch.randn(100_000), index.sort().values, 5000)
    assert routes == {"rows"}
    torch_scatter_reduce(0, torch.randn(100_000, 16), index, 5000)
    assert routes == {"rows", "sort"}


def test_a_matrix_and_its_transpose_multiply_a_vector_without_a_sort(routes):
    A, x = graph(5000, 100_000), torch.randn(5000, requires_grad=True)
    routes.clear()
    (A @ x).sum().backward()
    assert routes == {"rows", "stream"}


def test_a_padded_product_and_its_mask_are_matrix_products(routes):
    left, right = (MaskedTensor(torch.randn(200, 200), torch.rand(200, 200) < 0.9) for _ in range(2))
    left @ right
    assert "matrix product" in routes
    assert "grid" not in routes


@pytest.mark.parametrize("plain", [None, 0, 1])
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_a_mask_from_a_matrix_product(plain, aggr):
    masks = torch.rand(2, 3, 90, 90) < 0.9
    masks[0, :, 5] = masks[1, 1, :, 7] = masks[0, 2, 8, :45] = masks[1, 2, 45:, 9] = False
    values = torch.randn(2, 3, 90, 90, dtype=torch.float64)
    operands = [x if side == plain else MaskedTensor(x, masks[side]) for side, x in enumerate(values)]
    if plain is not None:
        masks[plain] = True
    result, counts = contract("bik,bkj->bij", *operands, aggr=aggr), masks[0].double() @ masks[1].double()
    assert torch.equal(result.mask, counts > 0)
    sums = (values[0] * masks[0]) @ (values[1] * masks[1])
    oracle.close(result.to_dense(), sums / counts.clamp_min(1) if aggr == "mean" else sums)


EQUATIONS = [
    "ik,kj->ij",
    "kj,ik->ij",
    "ki,jk->ij",
    "ik,kj->ji",
    "bik,bkj->bij",
    "aik,kj->aij",
    "ikl,lkj->ij",
    "ik,kjm->ijm",
]


def operands(equation, dense=(), **options):
    sizes = {"a": 2, "b": 3, "i": 5, "j": 70, "k": 4, "l": 2, "m": 3}
    roles = equation.replace("->", ",").split(",")
    *found, target = [oracle.sample([sizes[x] for x in own], dense, grad=True, **options) for own in roles]
    # Some rows of the target are so short that the second operand's are searched.
    return found, target.present & (
        torch.rand(target.present.shape[:-1])[..., None] ** 3 > torch.rand(target.present.shape)
    )


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("equation", EQUATIONS)
@pytest.mark.parametrize("restricted", [False, True])
@pytest.mark.parametrize("dense", [(), (3,), (6,)], ids=str)
def test_paths_in_any_equation(routes, equation, restricted, dense):
    (a, b), wanted = operands(equation, dense)
    onto = SparseTensor(wanted.nonzero().T, None, wanted.shape) if restricted else None
    result = contract(equation, a.build("sparse"), b.build("sparse"), onto=onto)
    oracle.check(result, oracle.contract(equation, a, b, onto=wanted if restricted else None), [a.values, b.values])
    assert ("list" if dense == (6,) else "paths") in routes


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("aggr", listed.REDUCE)
@pytest.mark.parametrize("equation", ["ik,kj->ij", "ik,kj->ij onto", "kj,ik->ij onto", "jk->k", "jk,j->k"])
def test_streams_of_any_reduction(routes, equation, aggr):
    equation, _, restricted = equation.partition(" ")
    given, wanted = operands(equation, (2,), ties=aggr != "std")
    built = [x.build("sparse") for x in given]
    onto = SparseTensor(wanted.nonzero().T, None, wanted.shape) if restricted else None
    if len(equation) < 9:
        onto = torch.empty(4)
    expected = listed.contract(equation, *given, aggr=aggr, onto=wanted if restricted else None)
    found = contract(equation, *built, aggr=aggr, onto=onto).to_dense()
    if aggr == "mul":
        reached = oracle.contract(equation, *given, onto=wanted if restricted else None, aggr="mul")
        expected = reached.values.where(reached.fullmask | (len(equation) < 9), 0)
    listed.check(found, expected, [x.values for x in given], order=1 if aggr == "std" else 2)
    assert routes & {"paths", "stream"}


@pytest.mark.usefixtures("as_if_large")
def test_a_stream_of_a_function_with_a_parameter_and_a_sum():
    (a, b), wanted = operands("ik,kj->ij", (3,), ties=False)
    weight = torch.randn(3, dtype=torch.float64, requires_grad=True)
    options = {"score": lambda x, y: (x * y * weight).sum(-1, keepdim=True), "product": lambda x, y: torch.relu(x + y)}
    onto = SparseTensor(wanted.nonzero().T, None, wanted.shape)
    found = contract("ik,kj->ij", a.build("sparse"), b.build("sparse"), onto=onto, **options).to_dense()
    listed.check(found, listed.contract("ik,kj->ij", a, b, onto=wanted, **options), [a.values, b.values, weight])


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_streams_of_any_dtype(dtype, aggr):
    a, b = (oracle.sample((6, 6), dtype=dtype) for _ in range(2))
    aggr = "sum" if dtype.is_complex else aggr
    A, B = a.build("sparse"), b.build("sparse")
    oracle.check(contract("ik,kj->ij", A, B, aggr=aggr), oracle.contract("ik,kj->ij", a, b, aggr=aggr))
    oracle.close(A.reduce(aggr, 0), oracle.contract("ij->j", a, aggr=aggr).values)


@pytest.mark.usefixtures("as_if_large")
def test_a_candidate_that_is_no_term_reaches_nothing():
    a, b = torch.tensor([2.0], requires_grad=True), torch.tensor([3.0, torch.nan, torch.inf], requires_grad=True)
    A, B = SparseTensor([[0], [0]], a), SparseTensor([[0, 0, 0], [0, 1, 2]], b)
    out = contract("ik,kj->ij", A, B, onto=SparseTensor([[0], [0]], None, (1, 3))).values
    assert [x.tolist() for x in (out, *torch.autograd.grad(out, (a, b), torch.ones(1)))] == [[6], [3], [2, 0, 0]]


@pytest.mark.usefixtures("as_if_large")
def test_a_stream_tells_an_empty_row_from_an_infinite_one():
    values = torch.tensor([-torch.inf, 1, torch.nan, 2, -torch.inf])
    found = torch_scatter_reduce(0, values, torch.tensor([3, 0, 1, 1, 3]), 4, "max")
    oracle.close(found, [1, torch.nan, 0, -torch.inf])


def test_a_long_stream_does_not_drift():
    found = torch_scatter_reduce(0, torch.full((4_000_000,), 0.1), torch.arange(4_000_000) % 2, 2)
    oracle.close(found, [200_000.0] * 2)


def test_a_product_across_many_columns():
    scipy = pytest.importorskip("scipy.sparse")
    A, B = graph(1000, 5000), graph(600_000, 400_000)[:1000]
    B = torch.cat([B, graph(1000, 200_000, skew=3)], 1)
    found, expected = (A @ B).to_scipy(), A.to_scipy() @ B.to_scipy()
    assert found.nnz == expected.nnz
    assert scipy.linalg.norm(found - expected) < 1e-3


def test_the_bits_depend_on_neither_earlier_calls_nor_threads():
    A, index, values = graph(400, 80_000, skew=2), torch.randint(3000, (300_000,)), torch.randn(300_000)

    def results():
        square, onto = (A @ A).values, contract("ik,kj->ij", A, A, onto=A).values
        gradients = torch.autograd.grad(square.square().sum() + onto.square().sum(), A.values)
        return [square, onto, *gradients, torch_scatter_reduce(0, values, index, 3000), A.sum(0)]

    first, threads = results(), torch.get_num_threads()
    # A wide call builds the lists and sorts that the narrow ones did without.
    wide = A.with_values(torch.randn(A.nnz, 5))
    contract("ik,kj->ij", wide, wide, onto=wide).sum(0)
    try:
        for count in (threads, 1, 3):
            torch.set_num_threads(count)
            assert all(map(torch.equal, first, results(), strict=True))
            clear_caches()
    finally:
        torch.set_num_threads(threads)


@pytest.fixture
def plans(monkeypatch):
    """The equations that were planned."""
    built, real = [], planner.build
    monkeypatch.setattr(planner, "build", lambda *arguments: built.append(arguments[0]) or real(*arguments))
    return built


def test_a_product_is_planned_once_however_it_is_spelled(plans):
    A, B = graph(30, 200), graph(30, 200)
    plans.clear()
    results = [
        A @ B,
        spspmm(A, 1, B, 0),
        contract("ik,kj->ij", A, B),
        contract("ba,cb->ca", B, A),
        contract("...ik,...kj->...ij", A, B),
        torch.einsum("ab,bc", A, B),
    ]
    assert len(plans) == 1
    for result in results:
        assert result._structure is results[0]._structure
        assert torch.equal(result.values, results[0].values)


def test_a_product_onto_a_target_is_planned_once(plans):
    A, B = graph(30, 200), graph(30, 200)
    plans.clear()
    first = contract("ik,kj->ij", A, B, onto=A)
    assert torch.equal(first.values, spspmm(A, 1, B, 0, tar_ind=A.indices).values)
    assert torch.equal(first.values, contract("zy,xz->xy", B, A, onto=A).values)
    assert len(plans) == 1


def test_a_copy_of_an_operands_indices_is_that_operand(plans):
    A = SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0])
    target = torch.tensor(A.indices.tolist())
    assert spspmm(A, 1, A, 0, tar_ind=target).values.tolist() == [1, 8, 9]
    contract("ik,kj->ij", A, A, onto=A)
    assert len(plans) == 1
    target[:, 1] = torch.tensor([1, 0])
    assert spspmm(A, 1, A, 0, tar_ind=target).values.tolist() == [1, 0, 9]


def test_transposes_share_a_plan(plans):
    A, x = graph(30, 200), torch.randn(30)
    dense = A.to_dense()
    plans.clear()
    oracle.close(A.sum(0), dense.sum(0))
    oracle.close(contract("j->ij", x, onto=A).to_dense(), (dense != 0) * x)
    assert len(plans) == 1
    oracle.close(A @ x, dense @ x)
    oracle.close(spmm(A, 0, x), x @ dense)
    oracle.close(contract("i,j->ij", x, 2 * x, onto=A).to_dense(), (dense != 0) * x.outer(2 * x))
    assert len(plans) == 2


def test_attentions_backward_pass_keeps_the_back_end(routes):
    A = graph(30, 200)
    with use_kernels("torch"):
        out = contract("ij->i", A, score=torch.sin)
    routes.clear()
    out.values.sum().backward()
    assert "rows" not in routes


@pytest.mark.parametrize("aggr", ["max", "min"])
def test_a_batch_of_gradients_finds_the_extremum_again(aggr):
    A, x = graph(300, 3000, (4,)), torch.randn(300, 4)
    out = contract("ij,j->i", A, x, aggr=aggr, product=lambda a, x: torch.tanh(a * x / 4))
    upstreams = torch.ones(2, *out.shape)
    (expected,) = torch.autograd.grad(out, A.values, upstreams[0], retain_graph=True)
    oracle.close(torch.autograd.grad(out, A.values, upstreams, is_grads_batched=True)[0][1], expected)


@pytest.mark.parametrize("aggr", listed.REDUCE)
@pytest.mark.parametrize("equation", ["ij->i", "ij->j", "bij->i", "ik,kj->ij", "ij,j->i", "ij,i->j"])
@pytest.mark.parametrize("first", ["masked", "sparse"])
def test_single_values_in_the_lanes(equation, aggr, first):
    sizes, (*inputs, _) = {"b": 2, "i": 19, "j": 21, "k": 4}, equation.replace("->", ",").split(",")
    given = [oracle.sample([sizes[x] for x in own], density=0.3, ties=False, grad=True) for own in inputs]
    found = contract(equation, given[0].build(first), *[x.build("masked") for x in given[1:]], aggr=aggr).to_dense()
    listed.check(found, listed.contract(equation, *given, aggr=aggr), [x.values for x in given], order=1)


@pytest.mark.parametrize("shape", [(3, 10_000), (10_000, 5)], ids=str)
def test_single_values_in_long_masked_rows(shape):
    values, mask = -torch.rand(shape), torch.rand(shape) < 0.5
    dim = shape.index(10_000)
    mask.select(1 - dim, 1).zero_()
    M = MaskedTensor(values.where(mask, torch.nan), mask)
    oracle.close(M.sum(dim).to_dense(), (values.double() * mask).sum(dim))
    oracle.close(M.amax(dim).to_dense(), values.where(mask, -torch.inf).amax(dim).nan_to_num(neginf=0))
