import copy
import pickle

import pytest
import torch

from pyhybrid import InputError, fusion_report
from pyhybrid.nn import EdgeTransformerConv
from tests.oracle import check, close, sample

layouts = pytest.mark.parametrize("layout", ["sparse", "masked"])


def formula(layer, x, tuples):
    """Write the layer out for `[batch, n, n, channels]` values, on axes (batch, i, k, j, head, channel)."""
    q, k, u, v = (linear(x).unflatten(-1, (layer.heads, -1)) for linear in (layer.q, layer.k, layer.u, layer.v))
    present = (tuples[..., None] & tuples[:, None])[..., None, None]
    scores = (q[:, :, :, None] * k[:, None]).sum(-1, keepdim=True) / q.shape[-1] ** 0.5
    weights = scores.where(present, -1e30).softmax(2) * present
    u, v = u[:, :, :, None], v[:, None]
    rows = (weights * ((u + v).relu() if layer.message == "gine" else u * v)).sum(2).flatten(-2)[tuples]
    for steps in zip(layer.f.linears, layer.f.norms, layer.f.activations, strict=True):
        rows = torch.nn.Sequential(*steps)(rows)
    return rows.new_zeros(*tuples.shape, rows.shape[1]).index_put((tuples,), rows)


@layouts
@pytest.mark.parametrize("options", [{}, {"heads": 2, "message": "gine", "norm": "layer", "depth": 2}])
def test_it_is_fused_and_equals_its_formula(layout, options):
    layer = pickle.loads(pickle.dumps(EdgeTransformerConv(3, 6, activation=torch.nn.Tanh, **options).double()))
    x = sample((2, 5, 5), (3,), density=0.4, ties=False, grad=True)
    X = x.build(layout)
    with fusion_report() as report:
        out = layer(None, X)
    assert report == [(True, None)]
    assert type(out) is type(X)
    check(out, x._replace(values=formula(layer, *x)), [x.values, *layer.parameters()])


@layouts
def test_compile(layout):
    layer = EdgeTransformerConv(3, 4, heads=2).double()
    twin = copy.deepcopy(layer)
    X = sample((4, 4), (3,), ties=False).build(layout)
    torch.compiler.reset()
    results = [
        module(None, X).to_dense() for module in (torch.compile(twin, fullgraph=True, backend="aot_eager"), layer)
    ]
    close(*results)
    sum(result.square().sum() for result in results).backward()
    close(twin.q.weight.grad, layer.q.weight.grad)


def test_bad_options():
    for heads in (0, 4):
        with pytest.raises(InputError, match=f"heads is {heads}; it must divide out_channels"):
            EdgeTransformerConv(3, 6, heads=heads)
    layer = EdgeTransformerConv(3, 6, heads=2, message=lambda x, e: (x * e).sum(-1, keepdim=True)).double()
    with pytest.raises(InputError, match=r"must keep x's shape \[2, 3\]"):
        layer(None, sample((4, 4), (3,)).build("sparse"))
