import pytest
import torch

from pyhybrid import use_kernels
from pyhybrid._runtime import precision
from tests.devices import counts, standin_memory

# It rests on private parts of the pinned torch and Triton, which a machine with a GPU need not have.
collect_ignore = ["standin.py"]


def pytest_collection_modifyitems(config, items):
    unwanted = "standin_only" if config.getoption("device") == "cuda" else "cuda_only"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(unwanted)])
    items[:] = [item for item in items if not item.get_closest_marker(unwanted)]


@pytest.fixture(scope="session", autouse=True)
def device(pytestconfig):
    """The device to move inputs to. It is never the default, so a `device=` that the library forgets shows."""
    if pytestconfig.getoption("device") == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    from tests.devices import standin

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


@pytest.fixture(params=["as CUDA", pytest.param("as MPS", marks=pytest.mark.standin_only)])
def like_cuda_or_mps(request):
    """Run a test as it is, and again as on Apple's GPUs: with torch's operators for kernels, and without float64."""
    if request.param == "as MPS":
        request.getfixturevalue("without_float64")
    with use_kernels("torch" if request.param == "as MPS" else "auto"):
        yield request.param
