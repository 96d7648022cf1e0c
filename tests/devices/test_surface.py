"""Every public call gives the CPU's results on a device."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch

import pyhybrid
from pyhybrid import MaskedTensor, SparseTensor
from pyhybrid._functions.dispatch import OPERATIONS
from tests.devices.calls import CALLS, KINDS, NAMES, inputs
from tests.devices.comparison import agree
from tests.test_references import ELEMENTWISE, dtype_for, invoke, spellings

MORE_ELEMENTWISE = dict.fromkeys(
    ["arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "conj_physical", "fix", "i0"], (1, ())
) | dict.fromkeys(["arctan2", "bitwise_left_shift", "bitwise_right_shift", "logaddexp2", "nextafter"], (2, ()))
#: These need what only a real device has, or a package that is not required. `test_cuda.py` has some of them.
ELSEWHERE = {"cuda", "pin_memory"}


@pytest.mark.parametrize(("kind", "source"), [(kind, source) for kind in KINDS for source in CALLS[kind]])
def test_call(device, like_cuda_or_mps, kind, source):
    used = {name: value for name, value in inputs(kind).items() if re.search(rf"\b{name}\b", source)}
    agree(eval(f"lambda {', '.join(used)}: ({source})", dict(NAMES)), device, *used.values())


@pytest.mark.parametrize("kind", KINDS)
def test_elementwise_functions(device, like_cuda_or_mps, kind):
    given = inputs(kind)
    for name, (count, extra) in (ELEMENTWISE | MORE_ELEMENTWISE).items():
        if name == "float_power" and like_cuda_or_mps == "as MPS":
            continue  # Its result is float64.
        operands = [given["a"].abs(), given["b"].abs(), given["a"].abs() + 1][:count]
        if "shift" in name or dtype_for(name) is torch.int64:
            operands = [(3 * operand).long() for operand in operands]
        elif name == "imag":
            operands = [operands[0] * 1j]
        for function in spellings(name):
            agree(partial(_invoked, function, extra), device, *operands, order=0)


def _invoked(function, extra, *operands):
    return invoke(function, operands, extra)


def test_no_public_name_is_left_out():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    covered = {*re.findall(r"\w+", tests), *ELEMENTWISE}
    functions = {re.sub("^(special|linalg)_", "", function.__name__) for function in OPERATIONS}
    methods = {
        name for kind in (SparseTensor, MaskedTensor) for name in dir(kind) if callable(getattr(kind, name, None))
    }
    names = {*pyhybrid.__all__, *pyhybrid.data.__all__, *functions, *methods}
    assert {name for name in names if not name.startswith("_")} - covered == set()
