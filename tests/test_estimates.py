"""What planning says that it needs, before it refuses or goes on, is near what it then takes."""

import json
import os

import pytest

from tests.processes import run

MEASURE = """
import json, pathlib, re, torch
from pyhybrid import SparseTensor, clear_caches, contract
from pyhybrid._runtime import memory

estimates = []
memory.require = lambda nbytes, *_: estimates.append(nbytes)

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

def calls(count, side):
    steps, zeros = torch.arange(count), torch.zeros(count, dtype=torch.long)
    line, row = SparseTensor(steps[None]), SparseTensor(torch.stack([zeros, steps]))
    plane, one = SparseTensor(torch.stack([zeros, steps, steps])), SparseTensor([[0]])
    # Narrower rows would list no terms.
    full, column = SparseTensor(torch.ones(side, side).nonzero().T, torch.ones(side * side, 5)), row.T
    return {
        "outer product": lambda: contract("i,j->ij", line, line, aggr="max"),
        "four dims": lambda: contract("kij,klm->ijlm", plane, plane, aggr="max"),
        "square": lambda: contract("ik,kj->ij", full, full, aggr="max"),
        "onto": lambda: contract("ik,kj->ij", full, full, onto=full, aggr="max"),
        "labels of one operand": lambda: contract("ka,kb->k", row, row, onto=one, aggr="max"),
        "rows": lambda: plane[zeros],
        "columns": lambda: column[:, zeros],
    }

for call in calls(100, 20).values():
    call()
ratios = {}
for name, call in calls(1200, 162).items():
    clear_caches()
    estimates.clear()
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    call()
    ratios[name] = (resident("VmHWM") - before) / max(estimates)
print(json.dumps(ratios))
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's peak of resident memory")
@pytest.mark.parametrize("kernels_name", ["numba", "torch"])
@pytest.mark.large
def test_estimates_are_near_the_peak(kernels_name):
    # With a fixed threshold, freed tensors leave the resident set at once.
    ratios = json.loads(run(MEASURE, PYHYBRID_KERNELS=kernels_name, MALLOC_MMAP_THRESHOLD_="100000"))
    assert {name: ratio for name, ratio in ratios.items() if not 0.5 < ratio < 1.5} == {}
