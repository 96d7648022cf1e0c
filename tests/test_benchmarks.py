"""The benchmarks' method, and their peers against each other. Nothing here asserts a time."""

import random

import numpy as np
import pytest
import torch

from benchmarks import attention, harness, inputs, matrix_products
from benchmarks.harness import OURS, Measurement, Row, Workload
from pyhybrid import MaskedTensor, SparseTensor

pytestmark = pytest.mark.cpu_only
CPU = torch.device("cpu")


@pytest.fixture
def source(tmp_path):
    edge_list = tmp_path / "edges.txt"
    edge_list.write_text("# a comment\n10 20\n20 30\n30 10\n30 45\n20 10\n")
    small = inputs.Source(None, edge_list)
    small.graphs = [inputs._molecule_like(random.Random(seed)) for seed in range(2)]
    return small


def test_an_edge_list_is_renumbered_and_made_symmetric(source):
    edges, nodes = source.network
    assert (edges.tolist(), nodes) == ([[0, 0, 1, 1, 2, 2, 2, 3], [1, 2, 0, 2, 0, 1, 3, 2]], 4)


def test_the_peers_of_attention_agree(source):
    rows = [row for row in attention.rows(source) if "MTTKRP" not in row.name]
    for row in rows:
        peers = {name: call for name, call in row.build().contenders.items() if name != OURS and "compile" not in name}
        harness.check_agreement(row, peers)
    assert len(rows) == 5


@pytest.mark.parametrize("shape", [(5, 6, 7), (5, 6, 7, 3)])
def test_the_peer_of_mttkrp_agrees_with_einsum(monkeypatch, shape):
    def einsum(equation, T, *factors):
        labels, rest = equation.split(",", 1)
        return torch.einsum(f"{labels},{rest.replace(',', 'r,').replace('->', 'r->')}r", T.to_dense(), *factors)

    monkeypatch.setattr(attention, "contract", einsum)
    contenders = attention.mttkrp(shape, 50).contenders
    torch.testing.assert_close(contenders["index_add_"](), contenders[OURS](), atol=1e-3, rtol=1e-3)


def test_a_peer_that_disagrees_is_refused():
    row = Row("", lambda: Workload({OURS: lambda: torch.ones(2), "wrong": lambda: torch.zeros(2)}, 8))
    with pytest.raises(AssertionError, match="wrong"):
        harness.measure(row, CPU, 0)


def test_each_timed_call_follows_an_untimed_one(monkeypatch):
    log = []
    monkeypatch.setattr(harness, "_seconds", lambda call, *_: call(timed=True) or 1.0)
    calls = {name: lambda timed=False, name=name: log.append((name, timed)) for name in (OURS, "peer")}
    harness._medians(calls, CPU, 0)
    assert log[1::2] == [(name, True) for name, timed in log[::2] if not timed]


def test_the_floor_counts_only_values_that_must_be_moved():
    masked, sparse = MaskedTensor(torch.ones(4, 2), [True, False, True, False]), SparseTensor([[5]], torch.ones(1, 3))
    assert harness.nbytes([masked, (sparse,)], torch.ones(1).expand(100)) == 4 * (4 + 3 + 1)


@pytest.mark.parametrize(
    ("peer", "floor", "verdict"), [(2.0, 0.1, "2×"), (1.0, 0.8, "2×, at the floor"), (1.0, 0.7, "2× missed")]
)
def test_verdicts(peer, floor, verdict):
    assert Measurement({OURS: 1.0, "peer": peer}, "peer", 1.0, floor, 0, 0).verdict(2) == verdict


@pytest.mark.skipif(not harness.counts_all_memory(), reason="needs Linux and glibc")
def test_memory_outside_torch_is_counted():
    assert 35e6 < harness.peak_bytes(lambda: np.ones(5_000_000), CPU) < 50e6


def test_the_matrix_products_of_a_call_are_found():
    linear, x = torch.nn.Linear(3, 5), torch.ones(7, 3, requires_grad=True)
    products = matrix_products.recorded(lambda: linear(x).sum().backward())
    assert sorted(products) == [(5, 7, 3), (7, 3, 5), (7, 5, 3)]
