import copy
import itertools

import pytest
import torch

from pyhybrid import InputError, MaskedTensor, SparseTensor, nn
from pyhybrid.data import Collate, EdgeRooted, KHop
from pyhybrid.nn import batch_norm
from tests.oracle import Dense, check, close, sample

LAYERS = [nn.NGNNConv, nn.SSWLConv, nn.DSSGNNConv, nn.GNNAKConv, nn.SUNConv, nn.PPGNConv, nn.I2Conv]


@pytest.fixture(params=LAYERS, ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


def reduced(terms, present, dim, aggr):
    present = present[..., None]
    if aggr == "max":
        return terms.where(present, -torch.inf).amax(dim).where(present.any(dim), 0)
    total = terms.where(present, 0).sum(dim)
    return total if aggr == "sum" else total / present.sum(dim).clamp_min(1)


def formula(layer, A, X):
    """Write the layer out for `[batch, n, n, channels]` values, with torch's own modules."""
    (a, edges), (x, tuples), n = A, X, X.present.shape[-1]
    a = a if a.ndim == 4 else a[..., None]
    a = a if layer.edge is None else layer.edge(a)

    def mlp(module, values):
        rows = values[tuples]
        for steps in zip(module.linears, module.norms, module.activations, strict=True):
            rows = torch.nn.Sequential(*steps)(rows)
        return rows.new_zeros(*tuples.shape, rows.shape[1]).index_put((tuples,), rows)

    def message(x, e):
        if isinstance(layer.message, str):
            return {"product": x * e, "gine": (x + e).clamp_min(0)}[layer.message]
        return layer.message(x, e)

    def product(left, has_left, right, has_right, edges_left=False):
        operands = left[:, :, :, None], right[:, None]
        terms = message(*operands[::-1]) if edges_left else message(*operands)
        return reduced(terms, has_left[..., None] & has_right[:, None], 2, layer.aggr)

    def mp(values):
        return product(values.flatten(1, -3), tuples.flatten(1, -2), a, edges).view(*tuples.shape, -1)

    def rows(values):
        return reduced(values, tuples, 2, layer.pool)[:, :, None]

    def columns(values):
        return reduced(values, tuples, 1, layer.pool)[:, None]

    def diagonal(values):
        return values.where(tuples[..., None], 0)[:, range(n), range(n), None]

    def cat(*parts):
        return torch.cat([part.expand(*tuples.shape, -1) for part in parts], -1)

    if isinstance(layer, nn.NGNNConv):
        return mp(mlp(layer.f, x))
    if isinstance(layer, nn.SSWLConv):
        return mlp(layer.f, cat(x, mp(x), product(a, edges, x, tuples, edges_left=True)))
    if isinstance(layer, nn.DSSGNNConv):
        return mlp(layer.f, cat(mp(x), reduced(message(columns(x), a), edges, 2, layer.aggr)[:, None]))
    if isinstance(layer, nn.PPGNConv):
        return product(mlp(layer.f, x), tuples, mlp(layer.g, x), tuples)
    h = mp(mlp(layer.g, x))
    if isinstance(layer, nn.GNNAKConv):
        return mlp(layer.f, cat(rows(h), diagonal(h), columns(h)))
    joined = cat(x, diagonal(x), diagonal(x).transpose(1, 2), h, columns(x), rows(x), columns(h))
    return mlp(layer.f, layer.on_diagonal(joined).where(torch.eye(n).bool()[..., None], layer.off_diagonal(joined)))


@pytest.mark.parametrize("kinds", list(itertools.product(["sparse", "masked"], repeat=2)))
@pytest.mark.parametrize(
    ("edge", "options"),
    [
        ((), {}),
        ((3,), {"aggr": "mean", "pool": "sum", "norm": "layer", "depth": 2}),
        ((2,), {"aggr": "max", "pool": "max", "norm": None, "edge_channels": 2, "activation": torch.nn.Tanh}),
    ],
)
def test_each_layer_equals_its_formula(kind, kinds, edge, options):
    layer = kind(3, 3 if edge == (3,) else 5, **options).double()
    a, x = sample((2, 4, 4), edge, ties=False, grad=True), sample((2,) + (4,) * kind.order, (3,), ties=False, grad=True)
    out = layer(a.build(kinds[0]), x.build(kinds[1]))
    assert type(out) is type(x.build(kinds[1]))
    check(out, x._replace(values=formula(layer, a, x)), [a.values, x.values, *layer.parameters()])


def test_one_graph_without_values_serves_a_batch(kind):
    layer, a, x = kind(3, 2).double(), sample((4, 4)), sample((2,) + (4,) * kind.order, (3,), ties=False)
    ones = Dense(torch.ones(2, 4, 4, dtype=torch.float64), a.present.expand(2, 4, 4))
    check(
        layer(SparseTensor(a.present.nonzero().T, None, (4, 4)), x.build("masked")),
        x._replace(values=formula(layer, ones, x)),
    )


class Model(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.node, self.distance = nn.MLP(2, 4), torch.nn.Embedding(4, 4)
        self.layers = torch.nn.ModuleList(kind(4, 4) for _ in range(2))

    def forward(self, batch, sampled_triples):
        X = self.distance(batch.X[..., 0] if sampled_triples else batch.X)
        X = (
            X * self.node(batch.x).unsqueeze(-2).unsqueeze(-2)
            if sampled_triples
            else X * self.node(batch.x).unsqueeze(-2)
        )
        for layer in self.layers:
            X = X + layer(batch.A, X)
        return nn.pool_nodes(nn.pool_tuples(X, batch.nodes) + 1, batch.nodes, "mean")


def random_graph(nodes):
    edges = (torch.rand(nodes, nodes) < 0.3).nonzero().T
    return {"edge_index": edges, "edge_attr": torch.randn(edges.shape[1]), "x": torch.randn(nodes, 2).double()}


def test_outputs_depend_on_neither_layout_nor_batch_nor_numbering(kind):
    model, graphs = Model(kind).double(), [random_graph(nodes) for nodes in (5, 0, 1, 7)]

    def run(graphs, layout):
        return model(Collate(EdgeRooted(2) if kind.order == 3 else KHop(2), layout)(graphs), kind.order == 3)

    close(run(graphs, "masked"), run(graphs, "sparse"))
    model.eval()
    order = torch.randperm(5)
    renumbered = graphs[0] | {"edge_index": order.argsort()[graphs[0]["edge_index"]], "x": graphs[0]["x"][order]}
    for layout in ("sparse", "masked"):
        close(torch.cat([run([graph], layout) for graph in graphs]), run(graphs, "sparse"))
        close(run([renumbered], layout), run(graphs[:1], "sparse"))


def test_permuting_nodes_permutes_outputs(kind):
    layer, order = kind(3, 2).double(), torch.randperm(5)
    A, X = sample((5, 5)).build("sparse"), sample((5,) * kind.order, (3,), ties=False).build("sparse")

    def permuted(tensor):
        for dim in range(tensor.sparse_dim):
            tensor = tensor.index_select(dim, order)
        return tensor

    close(layer(permuted(A), permuted(X)).values, permuted(layer(A, X)).values)


@pytest.mark.parametrize("entries", [0, 1])
def test_training_on_too_few_tuples_for_statistics(kind, entries):
    X = SparseTensor(torch.zeros(kind.order, entries).long(), torch.ones(entries, 3), (1,) * kind.order)
    layer = kind(3, 2)
    assert layer(SparseTensor([[0], [0]]), X).values.isfinite().all()
    assert all(buffer.isfinite().all() for buffer in layer.buffers())


@pytest.mark.parametrize(
    ("dtype", "activation"),
    [(torch.float32, torch.nn.ReLU), (torch.float32, torch.nn.SiLU), (torch.float64, lambda: torch.nn.PReLU(33))]
    + [(torch.float64, lambda: torch.nn.LeakyReLU(0.3, inplace=True))]
    # torch gives Hardsigmoid no second derivative.
    + [
        (torch.float64, kind)
        for kind in sorted(batch_norm._ACTIVATIONS - {torch.nn.Threshold, torch.nn.Hardsigmoid}, key=str)
    ],
)
def test_fused_normalisation_equals_torchs(dtype, activation):
    ours = nn.MLP(5, 33, activation=activation).to(dtype)
    torch.nn.init.normal_(ours.norms[0].weight), torch.nn.init.normal_(ours.norms[0].bias)
    theirs = torch.nn.Sequential(*copy.deepcopy([ours.linears[0], ours.norms[0], ours.activations[0]]))
    theirs.double()  # On one thread, torch's float32 is ten times further from the truth than ours.
    x, results = (torch.randn(2001, 5, dtype=dtype) + 3).requires_grad_(), []
    assert batch_norm.fuses(ours.norms[0], ours.activations[0], ours.linears[0](x))
    for module, given in ((ours, x), (theirs, x.double())):
        out, leaves = module(given), [x, *module.parameters()]
        first = torch.autograd.grad(out.square().mean(), leaves, retain_graph=True)
        (again,) = torch.autograd.grad(out.square().mean(), x, create_graph=True)
        results.append([out, *first, *torch.autograd.grad(again.square().sum() * 1000, leaves), *module.buffers()])
    for pair in zip(*results, strict=True):
        close(*pair)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1000), (torch.bfloat16, 3)])
def test_fused_normalisation_keeps_its_digits(dtype, offset):
    norm, activation = torch.nn.BatchNorm1d(16), torch.nn.SiLU()
    x = (torch.randn(5000, 16) + offset).to(dtype).requires_grad_()
    assert batch_norm.fuses(norm, activation, x)
    results = []
    for out in (batch_norm.activated(norm, activation, x), activation(copy.deepcopy(norm).double()(x.double()))):
        results.append([out.to(dtype), *torch.autograd.grad(out.square().sum(), x)])
    torch.testing.assert_close(*results, rtol=0.02, atol=0.03 if dtype is torch.bfloat16 else 5e-4)


@pytest.mark.parametrize("layout", ["sparse", "masked"])
@pytest.mark.large
def test_compile(kind, layout):
    layer, A = kind(3, 2).double(), sample((4, 4)).build(layout)
    X, twin = sample((4,) * kind.order, (3,), ties=False).build(layout), copy.deepcopy(layer)
    torch.compiler.reset()
    close(torch.compile(twin, fullgraph=True, backend="aot_eager")(A, X).to_dense(), layer(A, X).to_dense())
    torch.testing.assert_close(twin.state_dict(), layer.state_dict())


def test_autocast(kind):
    layer, A = kind(3, 2), sample((4, 4), dtype=torch.float32).build("sparse")
    X = sample((4,) * kind.order, (3,), dtype=torch.float32, ties=False).build("sparse")
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(A, X).values
    mixed.sum().backward()
    torch.testing.assert_close(mixed.float(), layer(A, X).values, atol=0.2, rtol=0.1)


A, X = SparseTensor([[0, 1], [1, 0]]), SparseTensor([[0, 1], [0, 1]], torch.ones(2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.NGNNConv(4, 4)(A, X), r"dense shape \[3\]"),
        (lambda: nn.NGNNConv(3, 4)(X, X), "edge_channels="),
        (lambda: nn.NGNNConv(3, 4)(A.indices, X), "A must be a"),
        (lambda: nn.NGNNConv(3, 4)(A[None], X), r"takes \[\*batch, n, n\]"),
        (lambda: nn.I2Conv(3, 4)(A, X), "3 equal sizes"),
        (lambda: nn.SUNConv(3, 4, pool="median"), "pool is 'median'"),
        (lambda: nn.MLP(3, 4, norm="group"), "norm is"),
        (lambda: nn.MLP(2, 4)(MaskedTensor(torch.ones(2, 2))), "dense dim of 2"),
        (lambda: nn.MLP(2, 4, activation=torch.relu), "pass a class"),
        (lambda: nn.NGNNConv(3, 4)(A.long(), X), "embed categories"),
        (lambda: nn.NGNNConv(3, 4)(A, X.with_fill(1)), "to_masked"),
        (lambda: nn.pool_tuples(X[0], A), "not tuples"),
        (lambda: nn.pool_nodes(X, A), "pool_tuples first"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
