"""Checks that contenders agree, then measures their time and peak memory."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Contender = Callable[[], Any]


class Row(NamedTuple):
    """One workload. `build` makes its inputs and returns the contenders, pyhybrid's first."""

    name: str
    build: Callable[[], dict[str, Contender]]
    #: The ratio aimed at on the CPU and on a GPU, where there is one.
    target: float | None = None
    gpu_target: float | None = None
    #: Brings a contender's result into a form that can be compared, outside the timing.
    canonical: Callable[[Any], Any] = lambda result: result
    #: How far results may differ. Peers add bfloat16 in bfloat16.
    tolerance: float = 2e-3


class Measurement(NamedTuple):
    """Median seconds for each contender, and peak bytes for pyhybrid and the fastest peer."""

    seconds: dict[str, float]
    peer: str
    peak: int
    peer_peak: int

    @property
    def ratio(self) -> float:
        """How many times as fast as the fastest peer pyhybrid is."""
        return self.seconds[self.peer] / self.seconds["pyhybrid"]


def with_backward(forwards: dict[str, Callable[..., Tensor]], *inputs: Tensor) -> dict[str, Contender]:
    """Return contenders that also take the gradients of `inputs`, for one random upstream gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    upstream = torch.randn_like(forwards["pyhybrid"](*inputs))

    def step(forward: Callable[..., Tensor]) -> list[Tensor]:
        out = forward(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

    return {name: lambda forward=forward: step(forward) for name, forward in forwards.items()}


def forward_only(forwards: dict[str, Callable[..., Any]], *inputs: Any) -> dict[str, Contender]:
    """Return contenders that call each function on `inputs`."""
    return {name: lambda forward=forward: forward(*inputs) for name, forward in forwards.items()}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` under `torch.compile`, specialised for its shapes."""
    return torch.compile(function, dynamic=False)


def measure(row: Row, device: torch.device, seconds: float, skip: Sequence[str] = ()) -> Measurement:
    """Run a row for about `seconds`, its contenders in turn. Peers whose names hold one of `skip` are left out."""
    torch.manual_seed(0)
    torch.compiler.reset()
    contenders = {name: call for name, call in row.build().items() if not any(word in name for word in skip)}
    expected = row.canonical(contenders["pyhybrid"]())
    for name, call in list(contenders.items())[1:]:
        torch.testing.assert_close(
            row.canonical(call()),
            expected,
            rtol=row.tolerance,
            atol=row.tolerance,
            check_dtype=False,
            msg=f"{name}: {{}}".format,
        )
    del expected

    def clock(call: Contender, repeats: int) -> float:
        _synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        _synchronize(device)
        return (time.perf_counter() - start) / repeats

    # Calls of a few microseconds are timed in batches.
    repeats = max(1, int(3e-4 / min(clock(call, 1) for call in list(contenders.values()) * 2)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, names = time.perf_counter() + seconds, list(contenders)
    shuffler = random.Random(0)
    while len(samples["pyhybrid"]) < 7 or time.perf_counter() < deadline:
        # What ran just before decides what is in the caches and on the heap, so the order varies.
        for name in shuffler.sample(names, len(names)):
            samples[name].append(clock(contenders[name], repeats))
    medians = {name: statistics.median(times) for name, times in samples.items()}
    peer = min((name for name in medians if name != "pyhybrid"), key=medians.__getitem__)
    return Measurement(medians, peer, peak_bytes(contenders["pyhybrid"], device), peak_bytes(contenders[peer], device))


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_bytes(call: Contender, device: torch.device) -> int:
    """Return the most memory that torch's allocator held during a call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in events), default=0)
