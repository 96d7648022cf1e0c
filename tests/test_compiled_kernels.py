"""What Triton's compiler makes of the kernels, for GPUs that need not be present."""

import functools
import json

import pytest

from tests.conftest import require
from tests.processes import run

require("triton")

from tests.binaries import Binary  # noqa: E402
from tests.compiled_kernels import CONVOLUTION, PRODUCTS  # noqa: E402

pytestmark = pytest.mark.large

NAMES = {90: list(PRODUCTS), 80: ["X·A, 100", "A·x, bfloat16", "hubs", "largest distance, 12", "masked min"]}
CASES = [(capability, name) for capability, names in NAMES.items() for name in names]
#: The products that training spends its time in.
TUNED = [name for name in PRODUCTS if name.startswith(("X·A", "A·x", "attention", "convolution"))]


@functools.cache
def outcomes(capability):
    script = f"from tests import compiled_kernels; compiled_kernels.main({capability}, {NAMES[capability]})"
    return json.loads(run(script, TRITON_INTERPRET="0"))


def compiled(name, capability=90):
    """Return a product's kernels, in the order of their launches."""
    binaries = [Binary(*fields) for fields in outcomes(capability)[name][0]["binaries"]]
    assert binaries
    return binaries


@pytest.mark.parametrize(("capability", "name"), CASES)
def test_compiled_kernels_agree_with_torch(capability, name):
    assert [outcome["mismatch"] for outcome in outcomes(capability)[name]] == [None, None]


@pytest.mark.parametrize(("capability", "name"), CASES)
def test_kernels_compile_for_the_target_without_atomics(capability, name):
    assert {(binary.target, binary.atomics) for binary in compiled(name, capability)} == {(f"sm_{capability}", 0)}


@pytest.mark.parametrize(("capability", "name"), CASES)
def test_another_size_compiles_nothing(capability, name):
    assert outcomes(capability)[name][1]["binaries"] == []


@pytest.mark.parametrize(
    ("name", "vectors"),
    [
        ("X·A, 8", 4),
        ("X·A, 100", 8),
        ("X·A, 128", 8),
        ("X·A, 256", 8),
        ("A·x, 8", 4),
        ("A·x, 8 heads of 16", 4),
        ("A·x, float16", 4),
        ("A·x, bfloat16", 4),
    ],
)
def test_several_vectors_of_16_bytes_are_in_flight(name, vectors):
    (binary,) = compiled(name)
    assert binary.loads.count(16) == vectors
    assert binary.in_flight >= 64


@pytest.mark.parametrize(("name", "values"), [("X·A, 1", 4), ("A·x, 1", 8)])
def test_several_single_values_are_in_flight(name, values):
    (binary,) = compiled(name)
    assert binary.in_flight >= 4 * values


def test_attention_loads_several_vectors_in_a_step():
    """These are the maximum, the weighted sum, and the gradients by the queries and by the keys and values."""
    with_loops = [binary for binary in compiled("attention") if binary.loads]
    assert [binary.loads.count(16) for binary in with_loops] == [4] * 4
    assert min(binary.in_flight for binary in with_loops[:2]) >= 64
    # In the gradients, ptxas moves half of the loads down past the shuffles.
    assert min(binary.in_flight for binary in with_loops[2:]) >= 32


@pytest.mark.parametrize("name", TUNED)
def test_a_loop_over_terms_needs_no_barrier_and_no_shared_memory(name):
    with_loops = [binary for binary in compiled(name) if binary.loads]
    assert {(binary.warps, binary.barriers) for binary in with_loops} == {(1, 0)}
    assert not [opcode for binary in with_loops for opcode in binary.loop if opcode.startswith(("LDS", "STS"))]


def test_the_warps_of_a_long_row_meet_only_outside_the_loop():
    shared = [binary for binary in compiled("hubs") if binary.warps > 1]
    assert {binary.barriers > 0 for binary in shared} == {True}
    assert not [opcode for binary in shared for opcode in binary.loop if opcode.startswith("BAR")]


@pytest.mark.parametrize("name", TUNED)
def test_nothing_spills(name):
    """With 64 registers, a multiprocessor holds as many programs as it can. With 96 it holds two thirds of that."""
    most = 72 if name.startswith(("X·A", "attention")) else 96
    for binary in compiled(name):
        assert binary.stack == 0
        assert binary.registers <= most


def test_a_convolution_loads_each_component_once_for_a_term():
    components, most_indices = 9 + 9 + CONVOLUTION.paths, 2
    forward = compiled("convolution")[0]
    assert components < len(forward.loads) <= components + most_indices
    assert forward.in_flight >= 4 * components * 3 // 4
