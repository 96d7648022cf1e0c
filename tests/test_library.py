"""torch.compile, torch.export and other tracers."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import pyhybrid
from pyhybrid import InputError, MaskedTensor, SparseTensor, contract
from pyhybrid._engine.graphs import Recipe
from pyhybrid._planning import planner
from tests.oracle import REDUCTIONS, close, present, sample


@pytest.fixture(params=["sparse", "masked"])
def kind(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def operands(kind, size=5, dtype=torch.float64):
    x, a = (sample((size, size), (4,), dtype=dtype, ties=False, grad=True) for _ in range(2))
    return x.build(kind), a.build("sparse"), [x.values, a.values]


def dense(result):
    return result if isinstance(result, torch.Tensor) else result.to_dense()


def agree(function, traced, X, A, leaves):
    actual, expected = traced(X, A), function(X, A)
    assert type(actual) is type(expected)
    if not isinstance(actual, torch.Tensor):
        assert torch.equal(present(actual), present(expected))
    close(dense(actual), dense(expected))
    wanted = torch.autograd.grad(dense(expected).sin().sum(), leaves, retain_graph=True, materialize_grads=True)
    found = torch.autograd.grad(dense(actual).sin().sum(), leaves, materialize_grads=True)
    for gradients in zip(found, wanted, strict=True):
        close(*gradients)


def layer(X, A):
    H = contract("ik,kj->ij", X.tuplewiseapply(torch.tanh), A, onto=X)
    H = H.add(contract("ik,kj->ij", X, H, onto=X, aggr="max"))
    return H.add(H.unpooling_fromdense1dim(0, dense(H.mean(1))))


def test_twenty_batches_compile_at_most_three_times(kind):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for size in range(6, 26):
        X, A, _ = operands(kind, size)
        X, A = (tensor.with_values(tensor._values.detach().requires_grad_()) for tensor in (X, A))
        agree(layer, compiled, X, A, [X._values, A._values])
    assert 1 <= counter.frame_count <= 3


def test_a_compiled_function_reuses_cached_plans_on_the_fused_kernels(kind, monkeypatch):
    X, A, _ = operands(kind)
    compiled = torch.compile(layer, fullgraph=True)
    expected, _ = layer(X, A), compiled(X, A)
    monkeypatch.setattr(planner, "build", None)
    module, calls = pyhybrid._kernels.kernels_for(X.device), []
    assert module.fused
    real = module.rows.reduce_rows
    monkeypatch.setattr(module.rows, "reduce_rows", lambda *arguments: calls.append(1) or real(*arguments))
    close(dense(compiled(X, A)), dense(expected))
    assert len(calls) >= 4


def sparse_of(X):
    return {"return_sparse": True} if isinstance(X, SparseTensor) else {}


FUNCTIONS = {
    **{aggr: lambda X, A, aggr=aggr: contract("ik,kj->ij", X, A, onto=X, aggr=aggr) for aggr in REDUCTIONS},
    "no target": lambda X, A: contract("ik,kj->ij", X, A),
    "function": lambda X, A: contract("ik,kj->ij", X, A, onto=X, product=torch.hypot),
    "pool and unpool": lambda X, A: X.max(1, **sparse_of(X)).unpooling(1, A),
    "dense dims": lambda X, A: X.max([0, 2]),
    "diag": lambda X, A: X.diag([0, 1], **sparse_of(X)),
    "union": lambda X, A: X.catvalue([contract("ik,kj->ij", X, X)]),
    "diagonalapply": lambda X, A: X.diagonalapply(lambda values, flag: values * flag[..., None]),
    "to": lambda X, A: X.to(torch.float64).to_dense().float(),
    "spmm": lambda X, A: pyhybrid.spmm(A, 0, dense(X.sum(1)), "mean"),
    "sampled": lambda X, A: contract("ic,jc->ij", dense(X.sum(1)), dense(X.sum(0)), onto=A),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.large
def test_operations_trace_whole(kind, name):
    compiled = torch.compile(FUNCTIONS[name], backend="aot_eager", fullgraph=True)
    for size in (5, 7):
        agree(FUNCTIONS[name], compiled, *operands(kind, size))


def pygho_style(X, A):
    H = pyhybrid.spspmm(X, 1, A, 0, tar_ind=X.indices).add(X, True)
    H = pyhybrid.spspmpnn(H, 1, A, 0, H, None, lambda a, b, c, target: a * b + c)
    H = pyhybrid.spsphadamard(H, SparseTensor(A.indices.flip(0), A.values, A.shape))
    indices, values = pyhybrid.coalesce(H.indices // 2, H.values)
    return pyhybrid.torch_scatter_reduce(0, values, indices[0], X.shape[0], "max")


def masked_style(X, A):
    M = MaskedTensor(X.data[None], X.mask[None] | X.mask.T)
    return pyhybrid.spmamm(A, 0, pyhybrid.mamamm(M, 2, M, 1, M.mask), 2).sum(1).data


def test_constructors_and_raw_indices_under_inductor(kind):
    function = pygho_style if kind == "sparse" else masked_style
    compiled = torch.compile(function, fullgraph=True)
    for size in (5, 7, 8):
        agree(function, compiled, *operands(kind, size))


def test_graph_breaks_are_harmless(kind):
    def function(X, A):
        B = SparseTensor(A.indices, A.values)
        return layer(X, A).add(contract("ik,kj->ij", X, X), False).to_dense() + B.sum()

    agree(function, torch.compile(function, backend="aot_eager"), *operands(kind))


def test_bad_input_is_still_refused_when_compiled():
    scatter = torch.compile(lambda x, index: pyhybrid.torch_scatter_reduce(0, x, index, 2, "sum"), fullgraph=True)
    close(scatter(torch.ones(2), torch.tensor([1, 1])), [0, 2])
    with pytest.raises(InputError, match="holds 7, out of range"):
        scatter(torch.ones(2), torch.tensor([1, 7]))


def test_a_false_samesparse_is_refused_when_compiled():
    add = torch.compile(lambda x, y: x.add(y, True).values, fullgraph=True)
    with pytest.raises(RuntimeError, match="samesparse is True"):
        add(SparseTensor([[0, 1]], [1.0, 2.0], (3,)), SparseTensor([[0, 2]], [1.0, 2.0]))


@pytest.mark.parametrize("reduction", ["sum", "max", "mul"])
def test_opcheck(kind, reduction):
    X, A, _ = operands(kind)
    recipe = Recipe.of("ik,kj->ij", [X._structure, X._structure, A._structure], X.device)
    x, a = (tensor._values.detach().nan_to_num(1).requires_grad_() for tensor in (X, A))
    arguments = (x, a, *[None] * 4, *recipe, list(x.shape), [1, 4] * 3, 0, reduction, x.dtype, "")
    assert set(torch.library.opcheck(torch.ops.pyhybrid.reduce, arguments).values()) == {"SUCCESS"}
    recipe = Recipe.of("ij->j", [None, A._structure], X.device)
    assert set(torch.library.opcheck(torch.ops.pyhybrid.entries, (*recipe, 1, None)).values()) == {"SUCCESS"}


class Model(torch.nn.Module):
    def __init__(self, X, A):
        super().__init__()
        self.X, self.A, self.linear = X, A.with_values(A.values.detach()), torch.nn.Linear(4, 4).double()

    def forward(self, values):
        return dense(layer(self.X.with_values(values).tuplewiseapply(self.linear), self.A).sum(0))


@pytest.mark.parametrize("strict", [False, True])
def test_export_for_a_fixed_pattern(kind, strict):
    X, A, _ = operands(kind)
    model, values = Model(X, A), torch.randn_like(X._values)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (torch.randn_like(values),), strict=strict), file)
    file.seek(0)
    close(torch.export.load(file).module()(values), model(values))


@pytest.mark.filterwarnings("ignore")
def test_other_tracers_record_the_kernels_or_refuse(kind):
    X, A, _ = operands(kind)
    model, values = Model(X, A), torch.randn_like(X._values)
    close(make_fx(model)(torch.randn_like(values))(values), model(values))
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit._trace.trace(model, values)


def test_an_operator_refuses_tensors_that_do_not_fit():
    recipe = Recipe.of("i->i", [SparseTensor([[0, 1]])._structure] * 2, torch.ones(1).device)
    with pytest.raises(InputError, match="not fit"):
        torch.ops.pyhybrid.reduce(torch.ones(1), *[None] * 5, *recipe, [2], [1] * 6, 0, "sum", torch.float32, "")
