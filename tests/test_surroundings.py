"""The kernels in unusual processes, and on tensors whose memory is not what it seems."""

import os
import threading
import zipfile
from unittest import mock

import pytest
import torch

import pyhybrid
from pyhybrid._kernels import threads
from pyhybrid._kernels.numba import picking, sorting, survey
from tests.conftest import require
from tests.processes import ROOT, run

#: Compiles one small kernel.
SURVEY = """
import pyhybrid
with pyhybrid.use_kernels("numba"):
    print(pyhybrid.SparseTensor([[0, 1], [4, 2]]).shape[1])
"""


def test_a_damaged_compile_cache_is_rebuilt(tmp_path):
    script = """
    import os, pathlib, torch
    from pyhybrid._kernels.numba.compiler import compile_loop
    from pyhybrid._kernels.numba.picking import _take

    def hits():
        return compile_loop(_take.loop, (torch.int64,) * 3).cache_hits

    assert (hits(), hits()) == (0, 1)
    for pattern, damage in [
        ("*.nb?", lambda data: b""),
        ("*.nbi", lambda data: data[: len(data) // 2]),
        ("*.nbc", lambda data: data[:500] + bytes(200) + data[700:]),
        ("*.*", lambda data: b"garbage"),
    ]:
        for path in pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).glob("*/" + pattern):
            path.write_bytes(damage(path.read_bytes()))
        assert (hits(), hits()) == (0, 1), pattern
    """
    assert run(script, SURVEY, NUMBA_CACHE_DIR=str(tmp_path)) == "5"


def test_a_disabled_jit_stays_disabled_for_the_users_code(tmp_path):
    script = """
    import numba
    assert pyhybrid.SparseTensor([[1, 0], [0, 1]], [1.0, 2.0]).sum(1).tolist() == [2, 1]
    assert numba.config.DISABLE_JIT
    """
    assert run(SURVEY, script, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DISABLE_JIT="1") == "5"


@pytest.mark.parametrize("name", ["library.zip", "library.whl"])
@pytest.mark.large
def test_a_zipped_install(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        for path in (ROOT / "pyhybrid").rglob("*.py"):
            archive.write(path, path.relative_to(ROOT))
    before = f"import sys; sys.path.insert(0, {str(tmp_path / name)!r})"
    after = f"assert {name!r} in pyhybrid.__file__"
    assert run(before, SURVEY, after, XDG_CACHE_HOME=str(tmp_path)) == "5"


def test_an_environment_that_is_mocked_at_import():
    script = """
    import os, torch
    from unittest import mock
    with mock.patch("os.environ", {"PYHYBRID_KERNELS": "torch"}):
        import pyhybrid
        print(pyhybrid.active_kernels())
    os.environ["PYHYBRID_KERNELS"] = "numba"
    print(pyhybrid.active_kernels())
    """
    assert run(script).split() == ["torch", "numba"]


@pytest.mark.parametrize(
    ("environment", "name"), [({"PYHYBRID_KERNELS": "torch"}, "torch"), ({}, "numba"), (mock.MagicMock(), "numba")]
)
def test_an_environment_that_is_mocked_later(environment, name):
    with mock.patch("os.environ", environment):
        assert pyhybrid.active_kernels() == name


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_a_compile():
    script = """
    import os, signal, threading, pyhybrid
    from numba.core import event

    compiling, forking = threading.Event(), threading.Event()

    class Pause(event.Listener):
        def on_start(self, _):
            compiling.set()
            forking.wait()

        def on_end(self, _):
            pass

    event.register("numba:compiler_lock", Pause())
    os.register_at_fork(before=forking.set)
    threading.Thread(target=lambda: pyhybrid.SparseTensor([[0, 1], [4, 2]])).start()
    compiling.wait()
    if not os.fork():
        signal.alarm(600)
        os._exit(pyhybrid.SparseTensor([[1, 0], [4, 2]]).nnz)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(script, PYHYBRID_KERNELS="numba") == "2"


def test_the_compile_lock_is_reentrant_and_exclusive():
    taken = []
    with threads.COMPILING, threads.COMPILING:
        other = threading.Thread(target=lambda: taken.append(threads.COMPILING.acquire(blocking=False)))
        other.start()
        other.join()
    assert taken == [False]


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def with_storage_of(nbytes):
    tensor = torch.arange(6)[2:]
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.mark.parametrize(
    ("make", "flaw"),
    [
        (lambda: torch.arange(8)[::2], "strided"),
        (lambda: torch.arange(1).expand(4), "strided"),
        (lambda: torch.arange(4, device="meta"), "on meta"),
        (lambda: torch.arange(4).to_sparse(), "no plain memory"),
        (lambda: torch.ones(4, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,), dtype=torch.int64), "Wrapper"),
        (lambda: with_storage_of(0), "resized or freed"),
        (lambda: with_storage_of(40), "resized or freed"),
    ],
)
def test_a_launch_refuses_what_it_cannot_read(make, flaw):
    with pytest.raises(RuntimeError, match=flaw):
        picking._take(1, make(), torch.arange(4), torch.empty(4, dtype=torch.int64))


def test_the_index_kernels_take_strided_tensors():
    def strided(*numbers):
        tensor = torch.tensor(numbers)
        return torch.stack([tensor, tensor + 100], -1)[..., 0]

    coordinates, keys, out = strided([0, 1, 1], [2, 0, 3]), strided(2, 0, 2), torch.empty(2, dtype=torch.int64)
    assert survey(coordinates) == ([0, 0], [1, 3], True, True)
    assert sorting.group(keys, 3, strided(5, 6, 7), keys).first.tolist() == [6, 5, 7]
    assert sorting.sort_runs(keys, 3).distinct.tolist() == [0, 2]
    assert sorting.lookup(strided(1, 2), keys).tolist() == [1, -1, 1]
    assert picking.within(coordinates, 0, 3, [(0, 2, 1, True), (2, 4, 1, True)])[0].tolist() == [[0, 1], [0, 1]]
    assert picking.ranges(strided(1, 0), torch.tensor([0, 2, 3]), 3, 3).tolist() == [1, 2, 0]
    assert [x.tolist() for x in picking.spans(coordinates, None, strided([1, 0], [3, 1]))] == [[2, 0], [1, 0]]
    picking.take(strided(5, 6, 7), strided(2, 0), out)
    assert out.tolist() == [7, 5]


def test_the_torch_scatter_kernels_do_without_a_torch_sparse_that_cannot_be_imported():
    require("torch_scatter")
    script = """
        import torch, pyhybrid
        with pyhybrid.use_kernels("torch_scatter"):
            print(pyhybrid.spmm(pyhybrid.SparseTensor([[0, 0], [0, 1]], [1.0, 2.0]), 1, torch.ones(2, 2)).tolist())
        """
    assert run(script) == "[[3.0, 3.0]]"
