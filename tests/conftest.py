import importlib.util
import os
import typing

import pytest

import pyhybrid
from examples import torchscript
from pyhybrid._kernels.choice import BACKENDS

torchscript.restore()
# PyG's layers, which serve as references, leave out an argument that Python 3.15 requires.
typing._eval_type.__defaults__ = ((),)


def require(package):
    """Skip without an optional package, unless PYHYBRID_TEST_ALL says that nothing may be skipped."""
    if importlib.util.find_spec(package.split(".")[0]) is None:
        (pytest.fail if os.environ.get("PYHYBRID_TEST_ALL") else pytest.skip)(f"{package} is not installed")
    return importlib.import_module(package)


@pytest.fixture(params=list(BACKENDS))
def kernels(request):
    """Run a test on each back end."""
    require(BACKENDS[request.param].package)
    with pyhybrid.use_kernels(request.param):
        assert pyhybrid.active_kernels() == request.param
        yield request.param


@pytest.fixture
def write(tmp_path):
    """Save text or bytes as a user's file, and return its path."""

    def write(content):
        path = tmp_path / "input.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def as_if_large(monkeypatch):
    """Let small inputs take the routes of large ones: compact patterns, streams, and several parts."""
    monkeypatch.setattr("pyhybrid._planning.compact.FEWEST_ENTRIES", 1)
    monkeypatch.setattr("pyhybrid._planning.plan.FEWEST_TO_STREAM", 1)
    monkeypatch.setattr("pyhybrid._planning.paths._listing_budget", lambda *_: 0)
    monkeypatch.setattr("pyhybrid._kernels.numba.streams._TERMS_FOR_A_PART", 4)
