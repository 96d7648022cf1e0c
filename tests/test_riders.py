"""The gradient of a tensor that a score captures is computed in the pass of another operand."""

import pytest
import torch
import torch.nn.functional as F

from pyhybrid import SparseTensor, contract
from pyhybrid._engine import derivatives
from pyhybrid._kernels import riders
from pyhybrid._kernels.task import SHARED
from tests import listed, oracle
from tests.oracle import close

NODES = 5


@pytest.fixture
def rides(monkeypatch):
    """The tasks that ran with riders."""
    tasks, real = [], riders.reduce_rows
    monkeypatch.setattr(riders, "reduce_rows", lambda *arguments: tasks.append(arguments[2]) or real(*arguments))
    return tasks


def edges():
    """A graph whose first node has no neighbours."""
    present = torch.rand(NODES, NODES) < 0.6
    present[0] = False
    return present


def leaves(row=(2, 3), captured=None):
    shapes = (NODES, *row), (NODES, *row), captured or row
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def attend(A, left, right, weight):
    """GATv2."""

    def score(_, left, right):
        return (torch.tanh(left + right) * weight).sum(-1, keepdim=True)

    return contract("ij,i,j->i", A, left, right, score=score, product=lambda _, left, right: right)


def attend_densely(present, left, right, weight):
    scores = (torch.tanh(left[:, None] + right) * weight).sum(-1, keepdim=True)
    weights = scores.exp() * present.view(NODES, NODES, *[1] * (scores.ndim - 2))
    totals = weights.sum(1)
    return (weights * right).sum(1) / totals.where(totals != 0, 1)


def both():
    """Return the attention over one graph, and its reference."""
    present = edges()
    A = SparseTensor(present.nonzero().T, None, present.shape)
    return (lambda *given: attend(A, *given)), (lambda *given: attend_densely(present, *given))


@pytest.fixture
def passes(monkeypatch):
    """The passes of the last gradient."""
    found, real = [], derivatives.passes

    def noting(*arguments):
        found[:] = real(*arguments)
        return list(found)

    monkeypatch.setattr(derivatives, "passes", noting)
    return found


def test_a_captured_tensor_takes_no_pass_of_its_own(passes, rides):
    given = leaves()
    both()[0](*given).sum().backward()
    assert sum(len(one.targets) for one in passes) == 3
    assert len(passes) == 2
    assert len(rides) == 1


def test_it_takes_one_where_nothing_else_needs_a_gradient(passes, rides):
    (found, expected), (left, right, weight) = both(), leaves()
    given = left.detach(), right.detach(), weight
    listed.check(found(*given), expected(*given), [weight], order=1)
    assert [one.task.role for one in passes] == [SHARED]
    assert not rides


def test_gradients_to_second_order(kernels, rides):
    (found, expected), given = both(), leaves()
    listed.check(found(*given), expected(*given), given)
    assert rides


@pytest.mark.parametrize(("row", "captured"), [((3,), (3,)), ((2, 3), (3,)), ((2, 3), (2, 1))], ids=str)
def test_shapes_of_the_captured_tensor(row, captured):
    (found, expected), given = both(), leaves(row, captured)
    listed.check(found(*given), expected(*given), given, order=1)


@pytest.mark.usefixtures("as_if_large")
def test_riding_on_a_stream(rides):
    (found, expected), (left, *given) = both(), leaves((3,))
    listed.check(found(left.detach(), *given), expected(left.detach(), *given), given)
    assert rides


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_riding_on_a_product_of_matrices(rides, kind):
    a, b = (oracle.sample((4, 4), (3,), grad=True, ties=False) for _ in range(2))
    weight = torch.randn(3, dtype=torch.float64, requires_grad=True)
    options = {"score": lambda x, y: (x * y * weight).sum(-1, keepdim=True), "product": torch.add}
    found = contract("ik,kj->ij", a.build(kind), b.build(kind), **options).to_dense()
    listed.check(found, listed.contract("ik,kj->ij", a, b, **options), [a.values, b.values, weight], order=1)
    assert rides


def test_a_graph_without_edges():
    given = leaves()
    A = SparseTensor(torch.zeros(2, 0, dtype=torch.int64), None, (NODES, NODES))
    for gradient, leaf in zip(torch.autograd.grad(attend(A, *given).sum(), given), given, strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


def gradient_of(function):
    return torch.func.grad(lambda *given: function(*given).sin().sum(), (0, 1, 2))


def batched(dims):
    def use(function, given):
        stacked = [x if dim is None else torch.stack([x, 2 * x, -x]) for x, dim in zip(given, dims, strict=True)]
        return torch.vmap(gradient_of(function), dims)(*stacked)

    return use


def compiled(function, given):
    torch.compiler.reset()
    return torch.autograd.grad(torch.compile(function, backend="aot_eager", fullgraph=True)(*given).sin().sum(), given)


USES = {
    "vmap over an operand": batched((0, None, None)),
    "vmap over the captured tensor": batched((None, None, 0)),
    "jvp": lambda function, given: torch.func.jvp(function, tuple(given), tuple(x.cos() for x in given)),
    "jvp of grad": lambda function, given: torch.func.jvp(gradient_of(function), tuple(given), tuple(given))[1],
    "compile": compiled,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_transforms(use):
    given = leaves()
    for found, expected in zip(*[use(function, given) for function in both()], strict=True):
        close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gradient_summed_over_exactly_two_heads(dtype):
    """LLVM aborts the process on one way to write the sum of two lanes."""
    query, key, value = (torch.randn(4, 2, 4, dtype=dtype, requires_grad=True) for _ in range(3))
    bias = torch.randn(3, 1, 1, dtype=dtype, requires_grad=True)
    rows, columns = torch.tensor([[0, 0, 1], [0, 1, 2]])
    found = contract(
        "i,j,j,ij->i",
        query,
        key,
        value,
        SparseTensor(torch.stack([rows, columns]), bias, (4, 4)),
        score=lambda q, k, v, b: (q * k).sum(-1, keepdim=True) * 0.5 + b,
        product=lambda q, k, v, b: v,
    )
    scores = (query[rows] * key[columns]).sum(-1, keepdim=True) * 0.5 + bias
    weights = F.pad(scores[:2].softmax(0), (0, 0, 0, 0, 0, 1), value=1)
    expected = torch.zeros_like(value).index_add(0, rows, weights * value[columns])
    listed.check(found, expected, [query, key, value, bias], order=1)


def test_a_wide_parameter_does_not_ride_on_a_narrow_operand(rides):
    present, (left, right, weight) = edges(), leaves((2, 8))
    bias = torch.randn(int(present.sum()), 2, 1, dtype=torch.float64, requires_grad=True)

    def score(bias, left, right):
        return (torch.tanh(left + right) * weight).sum(-1, keepdim=True) + bias

    A = SparseTensor(present.nonzero().T, bias, present.shape)
    contract("ij,i,j->i", A, left, right, score=score, product=lambda _, left, right: right).sum().backward()
    assert [task.results[0].shape for task in rides] == [(2, 8)]


def test_attentions_backward_pass_inside_a_compiled_function():
    (ours, reference), given = both(), leaves()
    torch.compiler.reset()
    torch.compile(lambda loss: loss.backward(), backend="eager")(ours(*given).sum())
    for leaf, expected in zip(given, torch.autograd.grad(reference(*given).sum(), given), strict=True):
        close(leaf.grad, expected)
