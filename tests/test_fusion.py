"""What happens around a user's message: captured values, what cannot be fused, tracers and transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pyhybrid import Bilinear, InputError, SparseTensor, contract, fusion_report, spmm, spspmpnn
from pyhybrid._kernels import kernels_for
from pyhybrid._planning.plan import ListedPlan
from tests import listed
from tests.oracle import close, sample


@pytest.fixture
def operands():
    return [sample(shape, (4,), ties=False, density=0.8, grad=True) for shape in [(3, 4), (4, 3)]]


def product(operands, function, kind="sparse", **options):
    a, b = (operand.build(kind) for operand in operands)
    return contract("ik,kj->ij", a, b, product=function, **options).to_dense()


@pytest.fixture
def no_listing(monkeypatch):
    monkeypatch.setattr(ListedPlan, "listed", lambda plan: pytest.fail("the terms were listed"))


def test_captured_values_may_change_without_a_new_kernel(operands, no_listing, monkeypatch):
    state = {"scale": 2.0, "shift": torch.ones(4, dtype=torch.float64)}

    def function(x, y):
        return torch.relu(x * state["scale"] + state["shift"]) * y

    tasks, module = set(), kernels_for(operands[0].values.device).rows
    real = module.reduce_rows
    monkeypatch.setattr(module, "reduce_rows", lambda walk, task, rows: tasks.add(task) or real(walk, task, rows))
    for scale in (2.0, -0.5, 7.25):
        state.update(scale=scale, shift=torch.randn(4, dtype=torch.float64))
        close(product(operands, function), listed.contract("ik,kj->ij", *operands, product=function))
    assert len(tasks) == 1


def test_a_buffer_that_the_function_goes_on_to_change(operands):
    buffer = torch.ones(4, dtype=torch.float64)

    def function(x, y):
        out = x * y * buffer
        buffer.mul_(2)
        return out

    close(product(operands, function), listed.contract("ik,kj->ij", *operands))


def test_no_grad_inside_the_function(operands):
    def function(x, y):
        with torch.no_grad():
            gate = (x * y).sigmoid()
        return gate * x + y

    leaves = [operand.values for operand in operands]
    listed.check(product(operands, function), listed.contract("ik,kj->ij", *operands, product=function), leaves)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, upstream: -upstream)


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.floor())
    backward = staticmethod(lambda ctx, upstream: upstream)


def in_place_through_a_view(x, y):
    total = x + y
    total.unsqueeze(1).mul_(3)
    return total


def clamped_without_gradients(x, y):
    total = x * y
    with torch.no_grad():
        total.clamp_(-0.5, 0.5)
    return total


def changed_before_listing(x, y):
    total = x + y
    doubled = total * 2
    total += 1
    return torch.cat([total, doubled], -1)


@pytest.mark.parametrize("kind", ["sparse", "masked"])
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, y: torch.cat([x.relu(), y], -1), "cat is not an operation"),
        (lambda x, y: x - (x * y).mean(0), "mean is fused only over the last axis"),
        (lambda x, y: x / x.max(), "max is not fused with these arguments"),
        (lambda x, y: x.max(-1, True)[0] * y, "max is not fused with these arguments"),
        (lambda x, y: (x * y)[:, :2], "only on the function's own arguments"),
        (lambda x, y: (x[:, None] * y[..., None]).sum(-1).sum(-1), "an earlier sum has kept"),
        (lambda x, y: (3 * x).long() * y, "rounds to integers"),
        (lambda x, y: x * torch.ones(x.shape), "the axis of terms"),
        (lambda x, y: Reversed.apply(x) * y, "autograd function"),
        (lambda x, y: Rounded.apply(x * 3) * y, "autograd function"),
        (lambda x, y: Reversed.apply(x) * y.cumsum(1), "autograd function"),
        (lambda x, y: y.cumsum(1) * Rounded.apply(x), "cumsum"),
        (lambda x, y: checkpoint(lambda z: z.cumsum(1).sin(), x * y, use_reentrant=False), "checkpoint"),
        (lambda x, y: Bilinear.quaternion()(x, y), "not an operation"),
        (in_place_through_a_view, "mul_ writes to a tensor"),
        (changed_before_listing, "cat"),
        (clamped_without_gradients, "clamp_ writes to a tensor"),
        (lambda x, y: x.bfloat16().double().detach() * y, "undoes a cast"),
    ],
)
def test_what_cannot_be_fused_still_works(operands, kind, function, reason):
    with fusion_report() as report:
        out = product(operands, function, kind)
    assert [(fused, reason in found) for fused, found in report] == [(False, True)]
    leaves = [operand.values for operand in operands]
    listed.check(out, listed.contract("ik,kj->ij", *operands, product=function), leaves, order=1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("module", [nn.Linear(4, 2).double(), nn.SiLU(), nn.Softplus()])
def test_a_scripted_module(operands, module, mode):
    module = torch.jit.script(module)

    def function(x, y):
        return module(x + y)

    with mode():
        close(product(operands, function), listed.contract("ik,kj->ij", *operands, product=function))


@pytest.mark.parametrize("channels", [3, 4])
def test_rows_broadcast_alike_when_they_are_not_fused(channels):
    A, x = SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0]), torch.ones(2, channels)
    for function in (lambda a, x: a * x.flip(-1), lambda a, x: x.flip(-1) * a.abs(), lambda a, x: Rounded.apply(x) * a):
        close(spmm(A, 1, x, product=function), [[3.0] * channels] * 2)


@pytest.mark.parametrize("last", [lambda x: x, lambda x: x.flip(0).flip(0)])
def test_a_product_that_writes_to_its_rows_leaves_the_score_alone(last):
    A, x = SparseTensor([[0, 0], [0, 1]], [1.0, 5.0]), torch.tensor([1.0, 2.0])
    out = contract("ij,j->i", A, x, score=lambda a, x: x, product=lambda a, x: last(x.add_(a)))
    close(out, [x.softmax(0) @ (x + A.values)])


@pytest.mark.parametrize(
    ("values", "function", "expected"),
    [
        (torch.tensor([1.0, 2.0]), lambda _, x: x > 0, torch.tensor([2])),
        (torch.tensor([2**24, 1]), torch.mul, torch.tensor([2**24 + 1])),
        (torch.tensor([1, 2]).half(), torch.mul, torch.tensor([3]).half()),
        (torch.tensor([0.1, 0.2]).bfloat16(), lambda _, x: x == 0.1, torch.tensor([1])),
        (torch.tensor([1, 2], dtype=torch.uint8), lambda one, x: (one - x) > 0, torch.tensor([1])),
    ],
)
def test_dtypes_are_torchs(values, function, expected):
    torch.testing.assert_close(spmm(SparseTensor([[0, 0], [0, 1]]), 1, values, product=function), expected)


def test_a_function_with_modules_runs_once(operands):
    module, calls = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)).double(), []

    def function(x, y):
        calls.append(isinstance(x, torch.Tensor))
        return module(torch.relu(x + y)) * x.sum(-1, keepdim=True)

    with fusion_report() as report:
        out = product(operands, function)
    assert (calls, int(module[1].num_batches_tracked)) == ([True], 1)
    assert report == [(False, "linear is not an operation that can be fused")]
    leaves = [operands[0].values, module[0].weight]
    listed.check(out, listed.contract("ik,kj->ij", *operands, product=function), leaves)


def test_a_function_may_keep_what_it_computes(operands):
    kept = []

    def function(x, y):
        kept.append((x * y).sigmoid())
        return kept[-1] * y

    leaves = [operand.values for operand in operands]
    listed.check(product(operands, function), listed.contract("ik,kj->ij", *operands, product=function), leaves)
    close(kept[0].sum(0), kept[1].sum(0))


def test_a_mistake_is_reported_with_the_real_shapes():
    A = SparseTensor([[0, 0, 1], [0, 1, 1]], torch.ones(3, 2))
    with pytest.raises(RuntimeError, match=r"shape '\[3, 5\]' is invalid for input of size 6"):
        spmm(A, 1, torch.ones(2, 2), product=lambda a, x: a.view(len(a), 5))
    with pytest.raises(InputError, match="product returned shape"):
        spmm(A, 1, torch.ones(2, 2), product=lambda a, x: torch.ones(7))


def test_spspmpnn_is_fused(kernels, no_listing):
    values = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    A = SparseTensor([[0, 0, 1], [0, 1, 1]], values)
    out = spspmpnn(A, 1, A, 0, A, None, lambda a, b, c, target: a * b - c + 10 * target).values
    x, y, z = values
    listed.check(out, torch.stack([x * x - x, x * y + y * z - 2 * y + 20, z * z - z + 20]), [values])


class Message(nn.Module):
    def __init__(self, operands, kind, aggr="sum", hidden=None):
        super().__init__()
        self.a, self.b = (operand.build(kind).detach() for operand in operands)
        self.weight = nn.Parameter(torch.randn(4, dtype=torch.float64))
        self.aggr = aggr
        self.hidden = hidden or nn.SiLU()

    def message(self, x, y):
        gate = torch.sigmoid((x * self.weight).sum(-1, keepdim=True) / x.size(-1) ** 0.5)
        return gate * self.hidden(1 - F.leaky_relu(x + y, 0.2)) + torch.where(y > 0, y**2, self.weight - x)

    def forward(self, scale):
        a = self.a * scale
        if self.aggr == "score":
            options = {"score": lambda x, y: (x * y).sum(-1)[:, None]}
        else:
            options = {"aggr": self.aggr}
        return contract("ik,kj->ij", a, self.b, product=self.message, **options).to_dense()


@pytest.mark.parametrize(
    ("kind", "aggr", "backend"),
    [("sparse", "sum", "inductor"), ("sparse", "score", "inductor")]
    + [("masked", aggr, "aot_eager") for aggr in ("max", "mul", "any", "std", "logsumexp", "score")],
)
@pytest.mark.large
def test_compiled(operands, no_listing, kind, aggr, backend):
    torch.compiler.reset()
    module, scale = Message(operands, kind, aggr), torch.randn(4, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    listed.check(compiled(scale), module(scale), [scale, module.weight], order=1, retain=False)


def test_compiled_with_a_part_that_is_not_fused(operands):
    torch.compiler.reset()
    module = Message(operands, "sparse", hidden=nn.Linear(4, 4).double())
    scale = torch.randn(4, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    listed.check(compiled(scale), module(scale), [scale, module.hidden.weight], order=1, retain=False)


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_compiled_into_one_graph_without_fullgraph(operands, no_listing, kind):
    torch.compiler.reset()
    (a, b), graphs = (operand.build(kind) for operand in operands), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def step(a, b):
        return contract("ik,kj->ij", a, b, onto=target, product=lambda x, y: torch.relu(x + y)).to_dense()

    target = b[:3]
    close(torch.compile(step, backend=backend)(a, b), step(a, b))
    assert len(graphs) == 1


def test_a_graph_break_inside_the_function(operands):
    torch.compiler.reset()

    def function(x, y):
        total = x + y
        torch._dynamo.graph_break()
        return total.relu() * Rounded.apply(y)

    out = torch.compile(lambda: product(operands, function), backend="aot_eager")()
    leaves = [operand.values for operand in operands]
    listed.check(out, listed.contract("ik,kj->ij", *operands, product=function), leaves, order=1, retain=False)


@pytest.mark.parametrize("function", [Reversed.apply, Rounded.apply])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_with_an_autograd_function(operands, function, fullgraph):
    torch.compiler.reset()

    def message(x, y):
        return function(x) * y

    a, b = (operand.build("masked") for operand in operands)
    options = {"backend": "aot_eager", "fullgraph": fullgraph}
    out = torch.compile(lambda: contract("ik,kj->ij", a, b, product=message).to_dense(), **options)()
    leaves = [operand.values for operand in operands]
    listed.check(out, listed.contract("ik,kj->ij", *operands, product=message), leaves, order=1, retain=False)


def test_compiled_for_changing_sizes_and_numbers(no_listing):
    torch.compiler.reset()

    def step(A, x, scale):
        return spmm(A, 1, x, product=lambda a, x: torch.relu(x * scale + a) ** (scale * 2))

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for size in range(5, 17):
        A, x = sample((size, size), (3,)).build("sparse"), torch.randn(size, 3, dtype=torch.float64)
        close(compiled(A, x, size / 10), step(A, x, size / 10))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("aggr", ["max", "score"])
def test_exported(operands, no_listing, tmp_path, strict, aggr):
    module, scale = Message(operands, "sparse", aggr), torch.randn(4, dtype=torch.float64)
    program = torch.export.export(module, (scale,), strict=strict)
    torch.export.save(program.run_decompositions() if strict else program, tmp_path / "message.pt2")
    close(torch.export.load(tmp_path / "message.pt2").module()(scale + 1), module(scale + 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: torch.relu(a + x),
        lambda a, x: a[:, None] * x[..., :2],
        lambda a, x: a.view(-1, 1) * x / x.shape[-1],
        lambda a, x: a.unsqueeze(-1) * x.chunk(2, -1)[1],
    ],
)
def test_exported_with_rearranged_rows(no_listing, function):
    class Layer(nn.Module):
        def forward(self, x):
            return spmm(A, 1, x, product=function)

    A, x = SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0]), torch.randn(2, 4)
    close(torch.export.export(Layer(), (x,)).module()(x + 1), Layer()(x + 1))


def test_exported_with_a_part_that_is_not_fused(operands):
    module = Message(operands, "masked", hidden=nn.Linear(4, 4).double())
    scale = torch.randn(4, dtype=torch.float64)
    close(torch.export.export(module, (scale,)).module()(scale + 1), module(scale + 1))


@pytest.fixture
def only_fused(monkeypatch):
    monkeypatch.setattr("pyhybrid._kernels.torch.rows.term_blocks", lambda *_: pytest.fail("torch's operations ran"))


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(lambda x: f(x).square().sum()),
    "vjp": lambda f: lambda x: torch.func.vjp(f, x)[1](f(x))[0],
    "vmap": lambda f: lambda x: torch.func.vmap(f, in_dims=1)(torch.stack([x, -x, 2 * x], 1)),
    "vmap of grad": lambda f: lambda x: torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(torch.stack([x, -x])),
    "jacrev": torch.func.jacrev,
    "jacfwd": torch.func.jacfwd,
    "hessian": torch.func.hessian,
    "jacfwd twice": lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("aggr", ["sum", "max", "mul", "score"])
def test_transforms_stay_on_the_fused_kernels(only_fused, transform, aggr):
    rows, columns = torch.tensor([[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]])
    A = SparseTensor(torch.stack([rows, columns]), torch.randn(6, 2, 1, dtype=torch.float64))

    def fused(x):
        options = {"score": lambda a, y: (a * y).sum(-1, keepdim=True)} if aggr == "score" else {"aggr": aggr}
        return contract("ij,j->i", A, x, product=lambda a, y: (a * y + x[0, 0]).sin(), **options)

    def plain(x):
        terms = (A.values * x[columns]).view(2, 3, 2, 3).transpose(0, 1)
        messages = (terms + x[0, 0]).sin()
        if aggr == "score":
            return (terms.sum(-1, keepdim=True).softmax(0) * messages).sum(0)
        return messages[0] * messages[1] * messages[2] if aggr == "mul" else listed.REDUCE[aggr](messages)

    x = torch.randn(3, 2, 3, dtype=torch.float64)
    close(TRANSFORMS[transform](fused)(x), TRANSFORMS[transform](plain)(x))
