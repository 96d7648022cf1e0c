"""How often the host waits for the device, and how many kernels it launches."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

from benchmarks import plain_layers
from pyhybrid import MaskedTensor, SparseTensor, contract, nn
from pyhybrid.data import Collate, EdgeRooted, KHop
from tests.devices.models import CHANNELS, Model, UsersLayer, graphs

LAYERS = [nn.NGNNConv, nn.SSWLConv, nn.DSSGNNConv, nn.GNNAKConv, nn.SUNConv, nn.PPGNConv, nn.EdgeTransformerConv]


def with_features(tensor, device):
    return tensor.with_values(torch.randn(tensor.nnz, CHANNELS).to(device).requires_grad_())


def trained_twice(model, collate, device):
    for seed in range(2):
        model.step(collate(graphs(3, seed)).to(device))


def test_a_fresh_product_waits_three_times_and_a_warm_one_never(device, counted):
    batch = Collate(KHop(3))(graphs(4)).to(device)
    X, A = with_features(batch.X, device), with_features(batch.A, device)
    for most in (3, 0):
        with counted() as counts:
            contract("ik,kj->ij", X, A, onto=X).values.sum().backward()
        assert len(counts.waits) <= most, counts.waits
        assert bool(counts.waits) == bool(most)


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_hubs_are_cut_without_a_wait(device, counted, aggr):
    A = SparseTensor(torch.stack([(torch.rand(3000) ** 8 * 50).long(), torch.arange(3000)]), torch.randn(3000, 2))
    expected, moved = A.reduce(aggr, 1), A.to(device)
    with counted() as counts:
        out = moved.reduce(aggr, 1)
    assert not counts.waits
    torch.testing.assert_close(out.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_products_of_new_masks_never_wait(device, counted):
    data, mask = torch.randn(2, 9, 9, CHANNELS).to(device).requires_grad_(), (torch.rand(2, 9, 9) < 0.7).to(device)
    with counted() as counts:
        X = MaskedTensor(data, mask)
        contract("bik,bkj->bij", X, X, onto=X).mean(2).data.sum().backward()
    assert not counts.waits


@pytest.mark.parametrize("layout", ["sparse", "masked"])
@pytest.mark.parametrize("kind", [*LAYERS, nn.I2Conv, UsersLayer])
def test_from_the_third_batch_on_a_step_never_waits(device, counted, kind, layout):
    collate, on_host = Collate(EdgeRooted(2) if kind.order == 3 else KHop(3), layout), Model(kind, 2)
    model = copy.deepcopy(on_host).to(device)
    trained_twice(model, collate, device)
    batch = collate(graphs(4, seed=2))
    moved = batch.to(device)
    with counted() as counts:
        found = model.step(moved)
    assert not counts.waits
    torch.testing.assert_close([part.cpu() for part in found], on_host.step(batch), rtol=2e-3, atol=2e-3)


@pytest.mark.standin_only
@pytest.mark.parametrize("kind", [nn.NGNNConv, nn.SSWLConv])
def test_a_step_launches_fewer_kernels_than_plain_torch(device, counted, kind):
    collate, model = Collate(KHop(3)), Model(kind, 6).to(device)
    trained_twice(model, collate, device)
    batch = collate(graphs(4, seed=2))
    moved = batch.to(device)
    at = plain_layers.precomputed(batch.num_nodes, batch.A.indices, batch.X.indices)
    at = tree_map_only(torch.Tensor, lambda indices: indices.to(device), at)
    with counted() as ours:
        model.step(moved)
    model.zero_grad()
    with counted() as plain:
        a, x = model.bond(moved.A.values), model.distance(moved.X.values)
        for layer in model.layers:
            x = x + plain_layers.forward(layer, at, a, x)
        pooled = x.new_zeros(len(batch), CHANNELS).index_add_(0, moved.batch, plain_layers.pooled(at, x, 0))
        model.readout(pooled).square().mean().backward()
    assert len(ours.launches) < 0.8 * len(plain.launches)


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.SiLU, torch.nn.PReLU])
def test_the_fused_norm_is_right_and_never_waits(device, counted, monkeypatch, activation):
    monkeypatch.setitem(nn.batch_norm.FUSED_FROM, "triton", 1)
    on_host, rows = nn.MLP(CHANNELS, CHANNELS, activation=activation), torch.randn(5000, CHANNELS) + 3
    model, moved = copy.deepcopy(on_host).to(device), rows.to(device)
    fused, calls = nn.batch_norm._fused, []
    monkeypatch.setattr(nn.batch_norm, "_fused", lambda *given: calls.append(given[2].device) or fused(*given))
    on_host(rows).square().mean().backward()
    with counted() as counts:
        model(moved).square().mean().backward()
    assert (calls, counts.waits) == ([moved.device], [])
    for ours, expected in zip(model.parameters(), on_host.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), expected.grad, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(model.cpu().state_dict(), on_host.state_dict())
