import pytest
import torch

from pyhybrid._runtime import precision
from tests.devices import counts, standin_memory


def pytest_configure(config):
    config.addinivalue_line("markers", "standin_only: needs what only the stand-in can count or refuse")
    config.addinivalue_line("markers", "cuda_only: needs a real GPU")


def pytest_collection_modifyitems(config, items):
    unwanted = "standin_only" if config.getoption("device") == "cuda" else "cuda_only"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(unwanted)])
    items[:] = [item for item in items if not item.get_closest_marker(unwanted)]


@pytest.fixture(scope="session", autouse=True)
def device(pytestconfig):
    """The device to move inputs to. It is never the default, so a `device=` that the library forgets shows."""
    if pytestconfig.getoption("device") == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    from tests.devices import standin  # It rests on private parts of the pinned torch.

    return standin.install()


@pytest.fixture
def counted(device):
    """`with counted() as counts:` lists the block's `counts.waits` and, on the stand-in, its `counts.launches`."""
    return counts.on_cuda if device.type == "cuda" else counts.on_standin


@pytest.fixture
def without_float64(device, monkeypatch):
    """Make the stand-in lack float64, as MPS does."""
    monkeypatch.setattr(precision, "WITHOUT_FLOAT64", {*precision.WITHOUT_FLOAT64, device.type})
    with standin_memory.without_float64():
        yield
