import os
from pathlib import Path

import pytest
import torch

import pyhybrid

# These import optional packages, and have no examples to run.
collect_ignore = ["pyhybrid/_kernels/torch/scatter.py", "pyhybrid/_kernels/triton"]
collect_ignore += ["tests/emulator", "tests/binaries.py", "tests/compiled_kernels.py"]

_DEVICE_TESTS = Path(__file__).resolve().parent / "tests" / "devices"


def pytest_addoption(parser):
    parser.addoption("--device", choices=["standin", "cuda"], help="run tests/devices, and only that, on this device")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: runs only with PYHYBRID_TEST_ALL, and never in Triton's interpreter")
    config.addinivalue_line("markers", "standin_only: needs what only the stand-in can count or refuse")
    config.addinivalue_line("markers", "cuda_only: needs a real GPU")
    on_device = config.getoption("device") is not None
    if on_device and config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = [str(_DEVICE_TESTS)]
    paths = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    if any(path.is_relative_to(_DEVICE_TESTS) != on_device for path in paths):
        raise pytest.UsageError("tests/devices needs --device standin or --device cuda, and no other test takes that")
    if not on_device:
        collect_ignore.append(str(_DEVICE_TESTS))
        # Triton reads this when it is imported. Its interpreter runs the GPU kernels on CPU tensors.
        os.environ["TRITON_INTERPRET"] = "1"
        _seed_hypothesis()


def _seed_hypothesis():
    from hypothesis import HealthCheck, settings  # The device tests run without it.

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=60,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Unless all tests are asked for, leave out the large ones, and give Triton's interpreter one case of each."""
    kept, left_out, sampled = [], [], set()
    for item in items:
        is_interpreted = config.getoption("device") is None and _back_end(item) == "triton"
        is_large = item.get_closest_marker("large") is not None
        if os.environ.get("PYHYBRID_TEST_ALL"):
            is_left_out = is_large and is_interpreted
        else:
            is_left_out = is_large or (is_interpreted and item.function in sampled)
        (left_out if is_left_out else kept).append(item)
        if is_interpreted and not is_left_out:
            sampled.add(item.function)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def _back_end(item):
    return item.callspec.params.get("kernels") if hasattr(item, "callspec") else None


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update({name: getattr(pyhybrid, name) for name in pyhybrid.__all__}, torch=torch)
