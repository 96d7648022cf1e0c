import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import pyhybrid

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# These import optional packages, and have no examples to run.
collect_ignore = ["pyhybrid/_kernels/torch/scatter.py", "pyhybrid/_kernels/triton"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device that the tests make their tensors on")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: needs no other device, so --device cuda leaves it out")
    config.addinivalue_line("markers", "cuda_only: runs only with --device cuda")
    config.addinivalue_line("markers", "large: too much work for Triton's interpreter")
    if config.getoption("device") == "cpu":
        # Triton reads this when it is imported. Its interpreter runs the GPU kernels on CPU tensors.
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        on_cpu = config.getoption("device") == "cpu"
        if item.get_closest_marker("cuda_only" if on_cpu else "cpu_only"):
            return False
        back_end = getattr(item, "callspec", None) and item.callspec.params.get("kernels")
        if on_cpu and back_end == "triton" and item.get_closest_marker("large"):
            return False
        return on_cpu or not (isinstance(item, pytest.DoctestItem) or back_end == "numba")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def device(request):
    torch.manual_seed(0)
    chosen = torch.device(request.config.getoption("device"))
    with contextlib.nullcontext() if chosen.type == "cpu" else chosen:
        yield chosen


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update({name: getattr(pyhybrid, name) for name in pyhybrid.__all__}, torch=torch)
