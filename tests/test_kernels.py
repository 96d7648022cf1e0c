"""Choosing a back end, long rows, threads and processes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pyhybrid import InputError, MaskedTensor, SparseTensor, active_kernels, contract, mamamm, spmm, use_kernels
from pyhybrid import torch_scatter_reduce as scatter
from pyhybrid._kernels import threads
from tests.conftest import require
from tests.oracle import close
from tests.processes import run

PRODUCT = """
import torch, pyhybrid
A = pyhybrid.SparseTensor(torch.arange(30_000).expand(2, -1))
assert pyhybrid.spmm(A, 1, torch.ones(30_000, 64)).sum() == 30_000 * 64
"""


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_choosing_kernels(monkeypatch):
    monkeypatch.setenv("PYHYBRID_KERNELS", " Torch")
    assert active_kernels() == "torch"
    with use_kernels("numba"):
        assert (active_kernels("cpu"), active_kernels("meta")) == ("numba", "torch")
    assert active_kernels() == "torch"
    monkeypatch.setenv("PYHYBRID_KERNELS", "fast")
    with pytest.raises(InputError, match="PYHYBRID_KERNELS is 'fast'; use one of auto, triton, numba"):
        active_kernels()
    with pytest.raises(InputError, match="use_kernels is 'fast'"), use_kernels("fast"):
        pass


def test_a_missing_back_end_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_scatter", None)
    with pytest.raises(ImportError, match="pip install --no-build-isolation"), use_kernels("torch_scatter"):
        pass


def test_the_torch_scatter_back_end_calls_both_packages_also_in_backward(monkeypatch):
    calls = []
    for package, name in ((require("torch_sparse"), "matmul"), (require("torch_scatter"), "segment_coo")):
        real = getattr(package, name)
        monkeypatch.setattr(package, name, lambda *a, real=real, name=name, **k: calls.append(name) or real(*a, **k))
    w, x = torch.tensor([2.0], requires_grad=True), torch.ones(1, 3, requires_grad=True)
    with use_kernels("torch_scatter"):
        out = spmm(SparseTensor([[0], [0]], w), 1, x)
    out.sum().backward()
    assert calls == ["matmul", "segment_coo", "matmul"]
    assert (w.grad.tolist(), x.grad.tolist()) == ([3], [[2, 2, 2]])


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("dense", [(), (3,)])
def test_long_rows(kernels, aggr, dense):
    mask = torch.rand(4, 3000) < torch.tensor([0, 0.001, 0.5, 1])[:, None]
    mask[1, 2000] = True
    data = torch.randint(-9, 0, (4, 3000, *dense)).double().requires_grad_()
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[aggr]
    expected = torch.stack([data[0, 0] * 0, *(reduce(data[row][mask[row]], 0) for row in (1, 2, 3))])
    sparse = SparseTensor(mask.nonzero().T, data[mask], mask.shape)
    for result in (sparse.reduce(aggr, 1), MaskedTensor(data, mask).reduce(aggr, 1).data):
        close(result, expected)
        close(*(torch.autograd.grad(out.square().sum(), data, retain_graph=True)[0] for out in (result, expected)))


def test_float32_sums_do_not_drift(kernels):
    count = 1_000_000
    close(scatter(0, torch.full((count,), 0.1), torch.zeros(count, dtype=torch.long), 1, "mean"), [0.1])


def workload():
    generator = torch.Generator().manual_seed(0)
    indices = (torch.rand(2, 30_000, generator=generator) ** 4 * 2000).long()
    values = torch.randn(30_000, 64, generator=generator, requires_grad=True)
    return SparseTensor(indices, values, (2000, 2000)), values


def results(A, values):
    outs = [contract("ik,kj->ij", A, A, onto=A).values, A.sum(), A.max(0)]
    return [*outs, *torch.autograd.grad(sum(out.square().sum() for out in outs), values, retain_graph=True)]


def test_results_repeat_bit_for_bit_whatever_the_thread_count(thread_count):
    padded = [MaskedTensor(torch.randn(2, n, n, c), torch.rand(2, n, n) < 0.9) for n, c in ((30, 64), (300, 1))]
    runs = []
    for count in (1, 2, 5):
        thread_count(count)
        runs.append(results(*workload()) + [mamamm(M, 2, M, 1).data for M in padded])
    assert all(torch.equal(first, other) for first, *others in zip(*runs, strict=True) for other in others)


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_may_share_a_tensor(monkeypatch, openmp):
    expected, shared = results(*workload()), workload()
    if not openmp:
        monkeypatch.setattr(threads, "_fork_team", None)
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(lambda _: results(*shared), range(8)):
            assert all(map(torch.equal, found, expected, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_a_threaded_call():
    expected = results(*workload())[0]

    def collate(_):
        A = workload()[0]
        return contract("ik,kj->ij", A, A, onto=A).values.detach()

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    batches = list(torch.utils.data.DataLoader(range(2), collate_fn=collate, **options))
    assert [torch.equal(batch, expected) for batch in batches] == [True, True]


def test_the_process_is_left_as_it_was_and_checks_survive_optimisation():
    before = (
        "import multiprocessing, sys, torch; torch.set_num_threads(3); import pyhybrid; print('numba' in sys.modules)"
    )
    after = """
    pyhybrid.spmm(A, 1, torch.ones(30_000, 64))
    print(torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True))
    try:
        pyhybrid.SparseTensor([[5]], None, (5,))
    except pyhybrid.InputError:
        print("refused")
    """
    assert run(before, PRODUCT, after, flags=["-O"]).split() == ["False", "3", "None", "refused"]


def test_without_a_writable_cache_folder():
    # Numba tests a folder by making a temporary file in it. File modes would not stop root.
    deny = """
    import numba.core.caching, tempfile, torch
    def denied(*args, **kwargs):
        print("denied")
        raise PermissionError
    tempfile.TemporaryFile = denied
    """
    assert "denied" in run(deny, PRODUCT)


@pytest.mark.large
def test_processes_may_fill_an_empty_cache_at_once(tmp_path):
    script = """
    import torch, pyhybrid
    A = pyhybrid.SparseTensor([[0, 0], [0, 1]], torch.tensor([2, 3], dtype=torch.{}))
    print(int(A.sum(1)), int(A.max(1)))
    """
    scripts = [script.format(dtype) for dtype in ("float32", "float64", "int64")]
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda code: run(code, NUMBA_CACHE_DIR=str(tmp_path)), scripts)) == ["5 3"] * 3
    assert list(tmp_path.rglob("*.nbc"))


@pytest.mark.large
def test_a_few_terms_among_many_rows(kernels):
    rows, columns = torch.tensor([[0, 0, 2999], [5, 1700, 5]])
    x = torch.randn(3, 2000).T.requires_grad_()
    A = SparseTensor(torch.stack([rows, columns]), None, (3000, 2000))
    for _ in range(2):
        out = spmm(A, 1, x)
        close(out, torch.zeros(3000, 3).index_add(0, rows, x[columns]))
        close(torch.autograd.grad(out, x, torch.ones(3, 3000).T)[0], A.sum(0)[:, None].expand(-1, 3))


def test_a_build_of_torch_scatter_for_the_cpu_is_passed_over_on_a_gpu():
    require("torch_scatter")
    script = """
import sys, warnings, torch, pyhybrid
sys.modules["triton"] = None
import torch_scatter
torch.ops.torch_scatter.cuda_version = lambda: {}
with warnings.catch_warnings(record=True) as caught:
    print(pyhybrid.active_kernels("cuda"), pyhybrid.active_kernels("cuda:1"), len(caught))
"""
    assert run(script.format(-1)) == "torch torch 1"
    assert run(script.format(12080)) == "torch_scatter torch_scatter 0"
