"""Start-up time, and how time and memory grow with the input."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch

from benchmarks.harness import peak_bytes
from pyhybrid import SparseTensor, contract

_FIRST_CALL = """
import time, torch
start = time.perf_counter()
import pyhybrid
imported = time.perf_counter()
values = torch.ones(2, 128, requires_grad=True)
X = pyhybrid.SparseTensor(torch.tensor([[1, 0], [1, 1]]), values)
pyhybrid.contract("ik,kj->ij", X, X, onto=X).values.sum().backward()
print(imported - start, time.perf_counter() - imported)
"""


def start_up() -> Iterator[tuple[str, float, float]]:
    """Yield seconds and their limits, for new processes that build a tensor and run a product and its backward."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder}
        outputs = [subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment) for _ in range(4)]
    imports, calls = zip(*(map(float, output.split()) for output in outputs), strict=True)
    yield "import pyhybrid after torch, s", statistics.median(imports), 0.2
    yield "first call with an empty compile cache, s", calls[0], 10
    yield "first call in a later process, s", statistics.median(calls[1:]), 1


def growth(device: torch.device) -> Iterator[tuple[str, float, float]]:
    """Yield the factors by which a fresh product and its backward grow when the input grows tenfold."""
    costs = []
    for nodes in (60_000, 600_000):
        rows = torch.arange(nodes).repeat_interleave(5)
        indices = torch.stack([rows, (rows + torch.arange(5).repeat(nodes) - 2) % nodes])
        values = torch.randn(len(rows), 32, requires_grad=True)

        def step(indices: torch.Tensor = indices, values: torch.Tensor = values) -> float:
            start = time.perf_counter()
            X = SparseTensor(indices.clone(), values)
            torch.autograd.grad(contract("ik,kj->ij", X, X, onto=X).values, values, values)[0][0, 0].item()
            return time.perf_counter() - start

        costs.append((statistics.median(step() for _ in range(7)), peak_bytes(step, device)))
    yield "time for ten times the entries, ×", costs[1][0] / costs[0][0], 12
    yield "memory for ten times the entries, ×", costs[1][1] / costs[0][1], 12
