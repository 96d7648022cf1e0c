"""Every public call gives the CPU's results on a device."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch

import pyhybrid
from pyhybrid import MaskedTensor, SparseTensor
from pyhybrid._functions.dispatch import OPERATIONS
from tests.conftest import require
from tests.devices.calls import CALLS, KINDS, NAMES, inputs
from tests.devices.comparison import agree
from tests.test_references import ELEMENTWISE, dtype_for, invoke, spellings

MORE_UNARY = "arccos arccosh arcsin arcsinh arctan arctanh conj_physical fix i0"
MORE_BINARY = "arctan2 bitwise_left_shift bitwise_right_shift logaddexp2 nextafter"
MORE_ELEMENTWISE = dict.fromkeys(MORE_UNARY.split(), (1, ())) | dict.fromkeys(MORE_BINARY.split(), (2, ()))
#: These touch no tensor, are tested under another name, or need a build of torch_sparse for the device.
EXEMPT = """
    InputError fusion_report is_coalesced
    Subgraphs log_sigmoid multi_head_attention_forward
    from_torch_sparse to_torch_sparse
    """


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


def test_scipy_gets_a_copy_on_the_host(device):
    require("scipy")
    A = inputs("sparse")["a"]
    assert torch.equal(SparseTensor.from_scipy(A.to(device).to_scipy()), A)


def test_no_public_name_is_left_out():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    covered = {*re.findall(r"\w+", tests), *ELEMENTWISE, *EXEMPT.split()}
    functions = {re.sub("^(special|linalg)_", "", function.__name__) for function in OPERATIONS}
    methods = {
        name for kind in (SparseTensor, MaskedTensor) for name in dir(kind) if callable(getattr(kind, name, None))
    }
    names = {*pyhybrid.__all__, *pyhybrid.data.__all__, *functions, *methods}
    assert {name for name in names if not name.startswith("_")} - covered == set()
