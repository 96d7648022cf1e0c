"""The benchmarks' method, and their peers against each other. Nothing here asserts a time."""

import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import (
    attention,
    first_calls,
    graphblas,
    harness,
    inputs,
    matrix_products,
    operations,
    peers,
    sparse_products,
    sweep,
)
from benchmarks.harness import OURS, Measurement, Row, Workload
from benchmarks.sweep.cases import Case, Mode, cases
from pyhybrid import MaskedTensor, SparseTensor

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|invariant)")
CPU = torch.device("cpu")


@pytest.fixture
def source(tmp_path):
    edge_list = tmp_path / "edges.txt"
    edge_list.write_text("# a comment\n10 20\n20 30\n30 10\n30 45\n20 10\n")
    small = inputs.Source(None, [edge_list])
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


def assert_agreement(row):
    workload = row.build()
    if workload.prepare:
        workload.prepare()
    assert len(workload.contenders) > 1
    assert harness.nbytes(harness.check_agreement(row, workload.contenders)) > 0


def test_the_peers_of_products_on_a_graph_agree(source):
    rows = [row for row in first_calls.rows(source) if row.name.endswith((", edges", "molecules"))]
    rows += [row for row in sparse_products.rows(source) if row.name == "sparse times a vector, edges"]
    for row in rows:
        assert_agreement(row)
    assert len(rows) >= 8


@pytest.mark.parametrize(
    "build",
    [
        partial(first_calls.padded_product, 16, scattered=False),
        partial(first_calls.padded_product, 16, scattered=True),
        partial(first_calls.scatter, 100, 9),
        *[partial(operations.structural, name, True, 1000) for name in ("permute", "stack 16", "index 20,000 rows")],
    ],
)
def test_the_peers_of_other_first_calls_agree(build):
    assert_agreement(Row("", build, canonical=peers.comparable))


def test_looked_up_pairs_agree_with_scipy():
    pytest.importorskip("scipy")
    assert_agreement(Row("", partial(first_calls.look_up, 20, 50, 10), canonical=first_calls._as_plain))


@pytest.mark.parametrize(("dense", "mode"), [((), Mode.FIRST), ((3,), Mode.WARM), ((3,), Mode.BACKWARD)])
def test_the_peers_of_the_sweep_agree(dense, mode):
    rows = list(sweep.rows_of(Case("small", 60, (12, 12), dense, modes=(mode,))))
    for row in rows:
        assert row.name.endswith(f", {mode}; small")
        assert_agreement(row)
    assert len(rows) > 25


@pytest.mark.parametrize(("name", "dense"), [("1 channel", (1,)), ("17 channels", (17,))])
def test_the_peers_of_the_everyday_calls_agree(monkeypatch, name, dense):
    everyday = {key: call for key, call in sweep.CALLS.items() if call.forms.__module__ == sweep.everyday.__name__}
    monkeypatch.setattr(sweep, "CALLS", everyday)
    rows = list(sweep.rows_of(Case(name, 60, (12, 12), dense, modes=tuple(Mode))))
    for row in rows:
        assert_agreement(row)
    assert len(rows) >= 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "dense",
    [[[0, 2, 0], [3, 0, 4]], [[5, 0], [0, 5]], [[1, 2], [3, 4]], [[0, 0]], [[1], [0], [2]], np.pad([[1, 2]], 99)],
    ids=["wide", "equal values", "full", "empty", "one column", "mostly empty rows"],
)
def test_graphblas_converts_matrices_whichever_way_it_stores_them(dense, dtype):
    pytest.importorskip(graphblas.PACKAGE)
    dense = np.array(dense, dtype)
    source, csr = dense.copy(), pytest.importorskip("scipy.sparse").csr_array(dense)
    matrices = [
        graphblas.Matrix.from_coo(*dense.nonzero(), dense[dense != 0], dense.shape),
        graphblas.Matrix.from_scipy(csr),
        graphblas.Matrix.from_dense(source),
    ]
    # Each must have made a copy.
    source[:], csr.data[:] = 9, 9
    for matrix in matrices:
        np.testing.assert_array_equal(matrix.to_scipy().toarray(), dense, strict=True)
        np.testing.assert_array_equal(matrix.to_dense(0), dense, strict=True)


def test_a_mask_of_graphblas_keeps_stored_zeros_and_a_bad_status_raises():
    package = pytest.importorskip(graphblas.PACKAGE)
    A = graphblas.Matrix.from_dense(np.array([[1.0, 2.0], [3.0, 4.0]]))
    mask = graphblas.Matrix.from_coo(np.array([0]), np.array([1]), np.zeros(1), (2, 2))
    assert A.mxm(A, mask=mask).to_dense(0).tolist() == [[0, 10], [0, 0]]
    with pytest.raises(package.exceptions.DimensionMismatch):
        A.mxv(graphblas.Vector.from_dense(np.ones(3)))


def test_the_benchmarks_import_without_graphblas():
    code = f"import sys; sys.modules[{graphblas.PACKAGE!r}] = None; import benchmarks.first_calls, benchmarks.sweep"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


def test_files_become_cases_of_the_sweep(source, tmp_path):
    pytest.importorskip("scipy")
    source.matrices = [tmp_path / "wide.mtx"]
    source.matrices[0].write_text("%%MatrixMarket matrix coordinate real general\n2 3 2\n2 1 5.0\n1 3 7.0\n")
    *_, graph, matrix = cases(source)
    assert (graph.name, graph.shape, graph.terms) == ("edges", (4, 4), 18)
    assert (matrix.name, matrix.shape, matrix.indices.tolist()) == ("wide", (2, 3), [[0, 1], [2, 0]])


def test_the_summary_of_the_sweep_leaves_out_tiny_cases(source):
    ratios = {"cat, warm; hubs": 0.5, "cat, warm; float64": 4.0, "cat, first call; hubs": 4.0}
    _, *lines, total = sweep.summary(ratios | {"cat, warm; ten entries": 0.1}, source)
    assert lines == ["| cat | warm | 2.2× | 0.50× | hubs |", "| cat | first call | 4.0× | 4.00× | hubs |"]
    assert total.strip() == "Of 3 large rows, 2 are at 0.9× or better. The geometric mean is 2.0×."


def test_sparse_results_differ_by_position_but_not_by_order_or_stored_zeros():
    def entries(columns, values):
        return peers.comparable(torch.sparse_coo_tensor([[0] * len(columns), columns], values, (1, 4)))

    ours = peers.comparable(SparseTensor([[0, 0], [1, 2]], [5.0, 7.0], (1, 4)))
    torch.testing.assert_close(entries([2, 3, 1], [7.0, 0.0, 5.0]), ours)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(entries([1, 3], [5.0, 7.0]), ours)


def test_each_timed_first_call_gets_operands_that_were_made_off_the_clock(monkeypatch):
    log = []

    def seconds(call, *_):
        log.append("start")
        call()
        log.append("stop")
        return 1.0

    monkeypatch.setattr(harness, "_seconds", seconds)
    workload = harness.first_call(log.append, lambda: log.append("prepare") or [object()], {}, 8)
    log.clear()
    harness._medians(workload.contenders, CPU, 0, 3, workload.prepare)
    assert (set(log[0::4]), set(log[1::4]), set(log[3::4])) == ({"prepare"}, {"start"}, {"stop"})
    assert len(set(log[2::4])) == len(log[2::4]) > 3


def test_a_renewed_tensor_shares_no_structure():
    for tensor in (SparseTensor([[1, 3]], [2.0, 4.0], fill_value=0), MaskedTensor([1.0, 2.0], [True, False])):
        other = harness.renewed(tensor)
        assert other._structure is not tensor._structure
        torch.testing.assert_close(peers.comparable(other), peers.comparable(tensor))


def test_alone_no_peer_is_called():
    row = Row("", lambda: Workload({OURS: lambda: torch.ones(2), "peer": pytest.fail}, 8))
    found = harness.measure(row, CPU, 0, alone=True)
    assert (list(found.seconds), found.ratio, found.verdict(2)) == ([OURS], None, "")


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


def test_a_memory_limit_is_judged_beside_the_speed():
    assert Measurement({OURS: 1.0, "peer": 3.0}, "peer", 1.0, 0.1, 9e6, 0, 8e6).verdict(2) == "2×; 8 MB missed"


@pytest.mark.skipif(not harness.counts_all_memory(), reason="needs Linux and glibc")
def test_memory_outside_torch_is_counted():
    assert 35e6 < harness.peak_bytes(lambda: np.ones(5_000_000), CPU) < 50e6


def test_the_matrix_products_of_a_call_are_found():
    linear, x = torch.nn.Linear(3, 5), torch.ones(7, 3, requires_grad=True)
    products = matrix_products.recorded(lambda: linear(x).sum().backward())
    assert sorted(products) == [(5, 7, 3), (7, 3, 5), (7, 5, 3)]


def test_off_the_cpu_a_peer_that_raises_is_left_out_and_nothing_is_timed_under_a_default_device(monkeypatch):
    def lacking():
        raise RuntimeError("Not compiled with CUDA support")

    def build():
        x = torch.ones(2)
        return Workload(
            {OURS: lambda: defaults.append(torch.get_default_device()) or x, "peer": x.clone, "old": lacking}, 8
        )

    defaults = []
    monkeypatch.setattr(harness, "peak_bytes", lambda *_: 0)
    found = harness.measure(Row("", build, canonical=lambda x: int(x.is_meta)), torch.device("meta"), 0)
    assert (found.peer, found.left_out, set(defaults)) == ("peer", {"old": "Not compiled with CUDA support"}, {CPU})
