"""Prints the time that a warm call spends on the host before it launches a GPU kernel. It needs Triton and no GPU.

The Triton back end gets CPU tensors, and each launch only notes the time. So torch allocates the result on the CPU.
"""

import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch

from pyhybrid import SparseTensor, contract, spmm, use_kernels
from pyhybrid._kernels import choice
from pyhybrid._kernels.triton import launch

_NODES, _CHANNELS = 3000, 8
_launches: list[float] = []


def _microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(5000):
        _launches.clear()
        start = time.perf_counter()
        call()
        times.append(_launches[0] - start)
    return 1e6 * statistics.median(times)


def _times(requires_grad: bool) -> dict[str, float]:
    def random(entries: int) -> SparseTensor:
        pattern = SparseTensor(torch.randint(_NODES, (2, entries)), None, (_NODES, _NODES))
        return pattern.with_values(torch.randn(pattern.nnz, _CHANNELS, requires_grad=requires_grad))

    A, X, x = random(2 * _NODES), random(10 * _NODES), torch.randn(_NODES, _CHANNELS)
    calls = {
        "X·A": lambda: contract("ik,kj->ij", X, A, onto=X),
        "spmm": lambda: spmm(A, 1, x),
        "sum": lambda: X.sum(1),
    }
    return {name: _microseconds(call) for name, call in calls.items()}


def main() -> None:
    """Print a Markdown table."""
    on_the_cpu = {"triton": choice.BACKENDS["triton"]._replace(devices=("cpu",))}
    noting = mock.patch.object(
        launch._Kernel, "launcher", return_value=lambda *_: _launches.append(time.perf_counter())
    )
    with mock.patch.dict(choice.BACKENDS, on_the_cpu), noting, use_kernels("triton"):
        plain, recorded = _times(False), _times(True)
    print("| Call | µs | With autograd |\n|---|--:|--:|")
    for name in plain:
        print(f"| {name} | {plain[name]:.0f} | {recorded[name]:.0f} |")


if __name__ == "__main__":
    main()
