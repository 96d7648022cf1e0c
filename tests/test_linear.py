"""The matrix kernel behind the layers' linear maps, against torch's own in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pyhybrid import MaskedTensor, SparseTensor, use_kernels
from pyhybrid._engine.linear import add_linear, linear
from pyhybrid._kernels import dense
from pyhybrid._kernels.numba import matrices
from pyhybrid.nn import MLP, SUNConv
from tests import listed
from tests.oracle import close


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The kernels that ran. They do so on any processor, and for little work."""
    names = []

    def note(name):
        real = getattr(matrices, name)
        monkeypatch.setattr(matrices, name, lambda *arguments: names.append(name) or real(*arguments))

    note("linear")
    note("transposed_product")
    monkeypatch.setattr(matrices, "is_faster_than_torch", lambda: True)
    monkeypatch.setattr(dense, "LEAST_WORK", 1)
    with use_kernels("numba"):
        yield names


def leaves(count=50, inputs=33, outputs=40):
    """Rows, a weight and a bias, whose results are near 1 in size."""
    tensors = torch.randn(count, inputs), torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
    return [tensor.requires_grad_() for tensor in tensors]


def reference(*tensors):
    return F.linear(*[tensor.double() for tensor in tensors])


# Sizes on and off the edges of a tile, a panel and a chunk. The last weight is large enough for blocks of rows.
@pytest.mark.parametrize("sizes", [(16, 32, 32), (48, 64, 64), (131, 33, 97), (1031, 97, 33), (163, 289, 256)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_values_and_gradients(calls, sizes, has_bias):
    given = leaves(*sizes)[: 2 + has_bias]
    listed.check(linear(*given), reference(*given), given, order=1)
    assert calls == ["linear", "linear", "transposed_product"]


def test_second_derivatives(calls):
    given = leaves()
    listed.check(linear(*given).sin(), reference(*given).sin(), given)
    assert "transposed_product" in calls


@pytest.mark.parametrize(("trained", "backward"), [(0, ["linear"]), (1, ["transposed_product"]), (2, [])])
def test_only_wanted_gradients_are_computed(calls, trained, backward):
    given = [tensor.requires_grad_(number == trained) for number, tensor in enumerate(leaves())]
    listed.check(linear(*given), reference(*given), [given[trained]], order=1)
    assert calls == ["linear", *backward]


VIEWS = {
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "every other": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "offset": lambda tensor: torch.cat([tensor[:1], tensor])[1:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(calls, view):
    given = leaves()
    views = [view(tensor) for tensor in given]
    listed.check(linear(*views), reference(*views), given, order=1)
    assert calls == ["linear", "linear", "transposed_product"]


def test_an_infinity_stays_in_its_row_and_column(calls):
    rows, weight, bias = (tensor.detach() for tensor in leaves())
    rows[-1, -1] = torch.inf
    weight[-1, 0] = torch.nan
    close(linear(rows, weight, bias), reference(rows, weight, bias))
    assert calls == ["linear"]


def test_a_result_may_be_written_to():
    given = leaves()
    listed.check(linear(*given).mul_(2).tanh_(), (2 * reference(*given)).tanh(), given)


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_an_operand_before_the_backward_pass_is_noticed(written):
    given = leaves()
    out = linear(*given)
    given[written].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("is_contiguous", [True, False])
def test_adding_to_a_total(calls, is_contiguous):
    rows, weight, _ = leaves()
    start = torch.randn(50, 40, requires_grad=True)
    total = start.clone() if is_contiguous else VIEWS["transposed"](start)
    assert add_linear(total, rows, weight) is total
    assert calls == ["linear"] * is_contiguous
    listed.check(total.sin(), (start + reference(rows, weight)).sin(), [start, rows, weight])


def test_the_bits_do_not_depend_on_the_threads(calls):
    given, threads, results = leaves(4001, 64, 97), torch.get_num_threads(), []
    upstream = torch.randn(4001, 97)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            out = linear(*given)
            results.append([out, *torch.autograd.grad(out, given[:2], upstream)])
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results, strict=True))
    assert len(calls) == 6


LEFT_TO_TORCH = {
    "float64": lambda *given: [tensor.double() for tensor in given],
    "a batch": lambda rows, *rest: [rows.view(2, 25, -1), *rest],
    "no rows": lambda rows, *rest: [rows[:0], *rest],
    "few rows": lambda rows, *rest: [rows[:5], *rest],
    "few outputs": lambda rows, weight, bias: [rows, weight[:8], bias[:8]],
    "a vector as weight": lambda rows, weight, _: [rows, weight[0]],
    "a bias that broadcasts": lambda rows, weight, bias: [rows, weight, bias[:1]],
    "a sparse weight": lambda rows, weight, _: [rows, weight.to_sparse()],
}


@pytest.mark.parametrize("change", LEFT_TO_TORCH.values(), ids=LEFT_TO_TORCH)
def test_other_operands_are_left_to_torch(calls, change):
    given = change(*leaves())
    assert torch.equal(linear(*given), F.linear(*given))
    assert not calls


@pytest.mark.parametrize("setting", [lambda: torch.autocast("cpu"), lambda: use_kernels("torch")])
def test_autocast_and_other_back_ends_are_left_to_torch(calls, setting):
    given = leaves()
    with setting():
        torch.testing.assert_close(linear(*given), F.linear(*given), rtol=0, atol=0)
    assert not calls


def test_little_work_is_left_to_torch(calls, monkeypatch):
    monkeypatch.setattr(dense, "LEAST_WORK", 50 * 33 * 40)
    linear(*leaves(49))
    assert not calls
    linear(*leaves(50))
    assert calls == ["linear"]


def test_a_backward_pass_under_autocast_stays_in_float32():
    given = leaves()
    found, expected = linear(*given), reference(*given)
    with torch.autocast("cpu"):
        listed.check(found, expected, given, order=1)


def in_inference_mode(function, given):
    with torch.inference_mode():
        return [function(*given)]


def batched_gradients(function, given):
    return torch.autograd.grad(
        function(*given), given, torch.eye(50)[:2, :, None].expand(2, 50, 40), is_grads_batched=True
    )


USES = {
    "inference_mode": in_inference_mode,
    "batched gradients": batched_gradients,
    "grad": lambda function, given: torch.func.grad(lambda *x: function(*x).sin().mean(), (0, 1, 2))(*given),
    "jvp": lambda function, given: torch.func.jvp(function, tuple(given), tuple(given)),
    "vmap": lambda function, given: torch.vmap(lambda rows: function(rows, *given[1:]))(given[0].expand(2, -1, -1)),
    "compile": lambda function, given: [
        torch.compile(lambda *x: function(*x), backend="eager", fullgraph=True)(*given)
    ],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_modes_and_transforms(use):
    given = leaves()
    for found, expected in zip(use(linear, given), use(F.linear, given), strict=True):
        close(found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(calls, reentrant):
    given = leaves()
    checkpoint(lambda *x: linear(*x).sin(), *given, use_reentrant=reentrant).mean().backward()
    for leaf, expected in zip(given, torch.autograd.grad(reference(*given).sin().mean(), given), strict=True):
        close(leaf.grad, expected)
    assert calls == ["linear"] * 3 + ["transposed_product"]


def test_a_hooked_module_is_called(calls):
    mlp, rows = MLP(33, 40), leaves()[0]
    expected, seen = mlp(rows), []
    maps = len(calls)
    mlp.linears[0].register_forward_hook(lambda module, *_: seen.append(module))
    close(mlp(rows), expected)
    assert seen == [mlp.linears[0]]
    assert len(calls) == 2 * maps - 1


def test_a_linear_module_on_a_sparse_tensor(calls):
    module, rows = nn.Linear(33, 40), leaves()[0]
    found = module(SparseTensor(torch.arange(50).expand(2, 50), rows)).values
    listed.check(found, reference(rows, module.weight, module.bias), [rows, *module.parameters()], order=1)
    assert calls == ["linear", "linear", "transposed_product"]


def test_a_layer_agrees_with_itself_in_float64(calls):
    edges, tuples = (torch.rand(2, 20, 20) < 0.4).unbind()
    A = SparseTensor(edges.nonzero().T, None, (20, 20))
    values = torch.randn(int(tuples.sum()), 32, requires_grad=True)
    X, layer = SparseTensor(tuples.nonzero().T, values, (20, 20)), SUNConv(32, 40)
    expected = copy.deepcopy(layer).double()(A, X.double()).values
    assert not calls
    listed.check(layer(A, X).values, expected, [values], order=1)
    assert "linear" in calls


def test_a_padded_matrix_product(calls):
    values, masks = torch.randn(2, 200, 200) / 8, torch.rand(2, 200, 200) < 0.9
    left, right = map(MaskedTensor, values.where(masks, torch.nan), masks, strict=True)
    close((left @ right).to_dense(), torch.mm(*(values * masks).double()))
    assert "linear" in calls


def test_a_tracer_gets_torchs_product():
    x, change, weight = torch.randn(3, 300, 300)
    padded = MaskedTensor(x, torch.ones(300, 300, dtype=torch.bool))
    _, linearised = torch.func.linearize(lambda x: (padded.with_values(x) @ weight).to_dense(), x)
    close(linearised(change) / 100, change @ weight / 100)


def test_a_weight_that_backward_does_not_read_may_change(calls):
    rows, weight, _ = leaves()
    out = linear(rows.detach(), weight)
    with torch.no_grad():
        weight.mul_(2)
    out.sum().backward()
    close(weight.grad, rows.sum(0).expand_as(weight))
    assert calls == ["linear", "transposed_product"]
