"""Checks that contenders agree, then measures their time and peak memory, and the floor that the hardware sets."""

import ctypes
import itertools
import os
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pyhybrid

Contender = Callable[[], Any]
OURS = "pyhybrid"
#: A row that takes at most this many times its floor has met its target, whatever its peers take.
NEAR_THE_FLOOR = 1.25
_FLOOR = "the floor"
_RESET_PEAK = Path("/proc/self/clear_refs")


class Workload(NamedTuple):
    """The calls of one row, on inputs that exist."""

    #: Calls that must give the same result, pyhybrid's under the name `OURS`.
    contenders: dict[str, Contender]
    #: The bytes of input that any implementation must read.
    read: int
    #: The bytes that it must write. By default, those of the values in pyhybrid's result.
    written: int | None = None
    #: Calls that count as peers but compute something else, such as our own `*` beside another message.
    yardsticks: Mapping[str, Contender] = {}


class Row(NamedTuple):
    """One line of the table. `build` makes its inputs."""

    name: str
    build: Callable[[], Workload]
    #: The ratio aimed at on the CPU and on a GPU, where there is one.
    target: float | None = None
    gpu_target: float | None = None
    #: Brings a contender's result into a form that can be compared, outside the timing.
    canonical: Callable[[Any], Any] = lambda result: result
    #: How far results may differ. Peers add bfloat16 in bfloat16.
    tolerance: float = 2e-3
    #: A time in seconds that meets the target by itself.
    fast_enough: float = 0.0


class Measurement(NamedTuple):
    """Median seconds, and peak bytes for pyhybrid and the fastest peer."""

    seconds: dict[str, float]
    peer: str
    #: pyhybrid's time with no cached plan, once its kernels are compiled.
    first_call: float
    #: The time to read each input and write each output once.
    floor: float
    peak: int
    peer_peak: int

    @property
    def ratio(self) -> float:
        """How many times as fast as the fastest peer pyhybrid is."""
        return self.seconds[self.peer] / self.seconds[OURS]

    def verdict(self, target: float | None, fast_enough: float = 0.0) -> str:
        """Return the target, and unless the ratio reaches it, how the row stands."""
        if target is None:
            return ""
        if self.ratio >= target or self.seconds[OURS] <= fast_enough:
            return f"{target}×"
        if self.seconds[OURS] <= NEAR_THE_FLOOR * self.floor:
            return f"{target}×, at the floor"
        return f"{target}× missed"


def nbytes(*things: Any) -> int:
    """Return the size of the values in some tensors. Padding and broadcasting don't count, nor do sparse indices."""
    total = 0
    for thing in things:
        if isinstance(thing, list | tuple):
            total += nbytes(*thing)
        elif isinstance(thing, pyhybrid.MaskedTensor):
            total += int(thing.fullmask.expand(thing.shape).sum()) * thing.dtype.itemsize
        elif isinstance(thing, pyhybrid.SparseTensor):
            total += nbytes(thing.values)
        else:
            total += min(thing.nbytes, thing.untyped_storage().nbytes())
    return total


def with_backward(
    forwards: Mapping[str, Callable[..., Tensor]], *inputs: Tensor, upstream: Tensor | None = None
) -> Workload:
    """Return contenders that also take the gradients of `inputs`, by default for one random upstream gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    if upstream is None:
        upstream = torch.randn_like(forwards[OURS](*inputs))

    def step(forward: Callable[..., Tensor]) -> list[Tensor]:
        out = forward(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

    contenders = {name: lambda forward=forward: step(forward) for name, forward in forwards.items()}
    return Workload(contenders, nbytes(inputs, upstream))


def forward_only(forwards: Mapping[str, Callable[..., Any]], *inputs: Tensor) -> Workload:
    """Return contenders that call each function on `inputs`."""
    contenders = {name: lambda forward=forward: forward(*inputs) for name, forward in forwards.items()}
    return Workload(contenders, nbytes(inputs))


def without_padding(workload: Workload, padded: Sequence[Tensor], mask: Tensor) -> Workload:
    """Take the padding of some inputs, which need not be read, out of a workload's floor."""
    return workload._replace(read=workload.read - nbytes([tensor[~mask] for tensor in padded]))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` under `torch.compile`, specialised for its shapes."""
    return torch.compile(function, dynamic=False)


def check_agreement(row: Row, contenders: Mapping[str, Contender]) -> Any:
    """Raise unless all contenders give the result of the first, and return that result."""
    first, *others = contenders
    result = contenders[first]()
    expected = row.canonical(result)
    for name in others:
        torch.testing.assert_close(
            row.canonical(contenders[name]()),
            expected,
            rtol=row.tolerance,
            atol=row.tolerance,
            check_dtype=False,
            msg=f"{name} against {first}: {{}}".format,
        )
    return result


def measure(row: Row, device: torch.device, seconds: float, skip: Sequence[str] = ()) -> Measurement:
    """Run a row for about `seconds`, its contenders in turn. Peers whose names hold one of `skip` are left out."""
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = row.build()
    ours = workload.contenders[OURS]
    peers = {
        name: call
        for name, call in workload.contenders.items()
        if name != OURS and not any(word in name for word in skip)
    }
    result = check_agreement(row, {OURS: ours, **peers})
    written = nbytes(result) if workload.written is None else workload.written
    del result
    peers.update(workload.yardsticks)
    if not peers:
        raise ValueError(f"every peer of the row {row.name!r} is skipped")

    medians = _medians({OURS: ours, **peers, _FLOOR: _copy_of(workload.read + written, device)}, device, seconds)
    floor = medians.pop(_FLOOR)
    peer = min(peers, key=medians.__getitem__)
    peak = peak_bytes(ours, device)
    peer_peak = peak_bytes(peers[peer], device)
    return Measurement(medians, peer, _first_call(ours, device), floor, peak, peer_peak)


def _copy_of(traffic: int, device: torch.device) -> Contender:
    """Return a copy between existing tensors whose reads and writes add up to `traffic` bytes."""
    source = torch.ones(traffic // 8, dtype=torch.float32, device=device)
    target = torch.zeros_like(source)
    return lambda: target.copy_(source)


def _medians(calls: Mapping[str, Contender], device: torch.device, seconds: float) -> dict[str, float]:
    # Calls of a few microseconds are timed in batches.
    repeats = {name: max(1, int(3e-4 / warm_seconds(call, device))) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    shuffler = random.Random(0)
    while len(samples[OURS]) < 7 or time.perf_counter() < deadline:
        for name in shuffler.sample(list(calls), len(calls)):
            samples[name].append(warm_seconds(calls[name], device, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def warm_seconds(call: Contender, device: torch.device, repeats: int = 1) -> float:
    """Time a call just after an untimed one, so that it doesn't pay for the pages that another contender freed."""
    call()
    return _seconds(call, device, repeats)


def _first_call(call: Contender, device: torch.device) -> float:
    times = []
    for _ in range(3):
        pyhybrid.clear_caches()
        times.append(_seconds(call, device, 1))
    return statistics.median(times)


def _seconds(call: Contender, device: torch.device, repeats: int) -> float:
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _synchronize(device)
    return (time.perf_counter() - start) / repeats


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def counts_all_memory() -> bool:
    """Tell whether peaks on the CPU are the process's, which takes Linux and glibc, or only those of torch."""
    return os.access(_RESET_PEAK, os.W_OK) and hasattr(ctypes.CDLL(None), "malloc_trim")


def peak_bytes(call: Contender, device: torch.device) -> int:
    """Return the most memory in use during a call, beyond what was in use before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if counts_all_memory():
        # Free pages go back to the system first, or the call could use them unseen.
        ctypes.CDLL(None).malloc_trim(0)
        _RESET_PEAK.write_text("5")
        before = _resident("VmRSS")
        call()
        return max(_resident("VmHWM") - before, 0)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in events), default=0)


def _resident(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
