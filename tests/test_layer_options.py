"""The layers' messages, dropout, norms and resetting, and what users do to their submodules."""

import copy
import functools
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations, prune

from pyhybrid import InputError, SparseTensor, fusion_report, nn
from tests.oracle import Dense, check, close, sample
from tests.test_nn import LAYERS, formula

pytestmark = pytest.mark.parametrize("kind", LAYERS, ids=lambda kind: kind.__name__)


def lopsided(x, e):
    return x.sin() * e - e.square()


class Gated(torch.nn.Module):
    def __init__(self, edge_channels):
        super().__init__()
        self.gate = torch.nn.Sequential(torch.nn.Linear(edge_channels, 3), torch.nn.Sigmoid())

    def forward(self, x, e):
        return x * self.gate(e)


def operands(kind, edge=()):
    a = sample((2, 4, 4), edge, ties=False, grad=True)
    return a, sample((2,) + (4,) * kind.order, (3,), ties=False, grad=True)


def check_formula(layer, a, x, layouts=("sparse", "sparse")):
    out = layer(a.build(layouts[0]), x.build(layouts[1]))
    check(out, x._replace(values=formula(layer, a, x)), [a.values, x.values, *layer.parameters()])


@pytest.mark.parametrize("layouts", [("sparse", "sparse"), ("sparse", "masked"), ("masked", "masked")], ids="-".join)
@pytest.mark.parametrize("case", ["gine", "gine of weights", "function", "module"])
def test_each_message_equals_its_formula(kind, layouts, case):
    width = 3 if kind is nn.PPGNConv else 5
    edge, options = {
        "gine": ((2,), {"message": "gine", "edge_channels": 2}),
        "gine of weights": ((), {"message": "gine", "aggr": "mean"}),
        "function": ((3,), {"message": lopsided, "aggr": "max"}),
        "module": ((width,), {"message": Gated(width)}),
    }[case]
    layer = pickle.loads(pickle.dumps(kind(3, 3, norm="layer", activation=torch.nn.Tanh, **options).double()))
    assert case != "module" or "message.gate.0.weight" in layer.state_dict()
    check_formula(layer, *operands(kind, edge), layouts)


@pytest.mark.parametrize("layout", ["sparse", "masked"])
@pytest.mark.parametrize("edge", [(), (3,)])
def test_gine_is_fused(kind, layout, edge):
    a, x = operands(kind, edge)
    with fusion_report() as report:
        kind(3, 3, message="gine").double()(a.build(layout), x.build(layout))
    assert set(report) == {(True, None)}


def test_a_message_gets_ones_from_one_graph_without_values(kind):
    layer, a, x = kind(3, 3, message=lopsided).double(), sample((4, 4)), operands(kind)[1]
    ones = Dense(torch.ones(2, 4, 4, dtype=torch.float64), a.present.expand(2, 4, 4))
    out = layer(SparseTensor(a.present.nonzero().T, None, (4, 4)), x.build("masked"))
    check(out, x._replace(values=formula(layer, ones, x)))


def test_bad_options(kind):
    a, x = operands(kind)
    with pytest.raises(InputError, match="must keep x's 3 channels"):
        kind(3, 3, message=lambda x, e: x[..., :2]).double()(a.build("sparse"), x.build("sparse"))
    for options, message in [
        ({"message": "gin"}, "message is 'gin'"),
        ({"message": Gated}, "message is"),
        ({"dropout": 2}, "dropout is 2"),
        ({"norm": torch.nn.LayerNorm(3)}, "norm is LayerNorm"),
        ({"norm": lambda width: None}, "what norm makes"),
    ]:
        with pytest.raises(InputError, match=message):
            kind(3, 3, **options)


@pytest.mark.parametrize("norm", [torch.nn.RMSNorm, functools.partial(torch.nn.BatchNorm1d, momentum=None)])
def test_a_factory_makes_each_norm(kind, norm):
    layer = kind(3, 2, norm=norm, depth=2, activation=torch.nn.Tanh).double()
    assert [type(made) for made in layer.f.norms] == [type(norm(2))] * 2
    check_formula(layer, *operands(kind))


def test_dropout_acts_after_each_activation_while_training(kind):
    layer = kind(3, 40, depth=2, dropout=0.25, activation=torch.nn.Sigmoid).double()
    a, x = operands(kind)
    check_formula(layer.eval(), a, x)
    seen = []
    layer.f.dropout.register_forward_hook(lambda _, given, out: seen.append(out / given[0]))
    layer.train()(a.build("sparse"), x.build("masked"))
    assert len(seen) == 2
    for ratios in seen:
        assert (ratios == 0).double().mean().item() == pytest.approx(0.25, abs=0.07)
        close(ratios[ratios != 0], torch.full_like(ratios[ratios != 0], 4 / 3))


def test_resetting_gives_a_new_layers_state(kind):
    layer = kind(3, 3, depth=2, edge_channels=2, message=Gated(3), activation=torch.nn.PReLU)
    states = []
    for shift in (1, 2):
        for tensor in layer.state_dict().values():
            tensor.add_(shift)
        torch.manual_seed(1)
        layer.reset_parameters()
        states.append(copy.deepcopy(layer.state_dict()))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert layer.f.norms[1].running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize("layout", ["sparse", "masked"])
def test_every_hooked_submodule_is_called(kind, layout):
    layer = kind(3, 2, depth=2, edge_channels=2).double()
    a, x = operands(kind, (2,))
    A, X = a.build(layout), x.build(layout)
    expected = layer(A, X).to_dense()
    for name, module in layer.named_modules():
        if not isinstance(module, torch.nn.ModuleList):
            calls = []
            with module.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
                close(layer(A, X).to_dense(), expected)
            assert calls, name


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.update = base, torch.nn.Linear(base.in_features, base.out_features).double()

    def forward(self, x):
        return self.base(x) + self.update(x)


def replace_forward(linear):
    linear.forward = lambda x: torch.nn.Linear.forward(linear, x).tanh()
    return linear


CHANGES = {
    "pruning": lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
    "spectral_norm": torch.nn.utils.spectral_norm,
    "parametrization": parametrizations.weight_norm,
    "adapter": Adapter,
    "forward": replace_forward,
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_linear_maps_take_effect(kind, change):
    layer = kind(3, 2, edge_channels=2, activation=torch.nn.Tanh).double()
    for name, module in list(layer.named_modules()):
        if type(module) is torch.nn.Linear:
            layer.set_submodule(name, CHANGES[change](module))
    # A training step leaves a weight that a hook computed out of date.
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(torch.randn_like(parameter))
    check_formula(layer.eval(), *operands(kind, (2,)))


def test_a_hooked_norm_is_called_on_a_single_tuple(kind):
    X = SparseTensor(torch.zeros(kind.order, 1).long(), torch.ones(1, 3), (1,) * kind.order)
    layer, calls = kind(3, 2), []
    expected = layer(SparseTensor([[0], [0]]), X).values
    layer.f.norms[0].register_forward_pre_hook(lambda *_: calls.append(1))
    close(layer(SparseTensor([[0], [0]]), X).values, expected)
    assert (len(calls), layer.f.norms[0].training) == (1, True)
