"""Checks that contenders agree, then measures their time and peak memory, and the floor that the hardware sets."""

import contextlib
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
#: The start of the names of the peers that run on GraphBLAS's own pool of threads.
GRAPHBLAS = "GraphBLAS"
#: A row that takes at most this many times its floor has met its target, whatever its peers take.
NEAR_THE_FLOOR = 1.25
_FLOOR = "the floor"
#: How long idle OpenMP threads may spin before they sleep, in seconds.
_SPINNING = 0.02
#: A peer that takes over `_SLOW` seconds, and this many times as long as another, is timed only once.
_HOPELESS = 4
_SLOW = 0.02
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
    #: Makes this a first call. It runs untimed before each of pyhybrid's calls, and gives it new operands.
    prepare: Callable[[], None] | None = None
    #: The most bytes that pyhybrid's call should use.
    memory_limit: int | None = None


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
    #: The fewest times that each contender is timed.
    rounds: int = 7
    #: Whether a run on a GPU takes this row although it has no target there.
    shown_on_gpu: bool = False


class Measurement(NamedTuple):
    """Median seconds, and peak bytes for pyhybrid and the fastest peer."""

    seconds: dict[str, float]
    #: None if pyhybrid was timed alone.
    peer: str | None
    #: pyhybrid's time with no cached plan, once its kernels are compiled.
    first_call: float
    #: The time to read each input and write each output once.
    floor: float
    peak: int
    peer_peak: int
    memory_limit: int | None = None
    #: The peers that cannot run on this GPU, and why.
    left_out: Mapping[str, str] = {}

    @property
    def ratio(self) -> float | None:
        """How many times as fast as the fastest peer pyhybrid is."""
        return None if self.peer is None else self.seconds[self.peer] / self.seconds[OURS]

    def verdict(self, target: float | None, fast_enough: float = 0.0) -> str:
        """Return the targets, and unless they are reached, how the row stands."""
        verdicts = [] if target is None or self.peer is None else [self._speed_verdict(target, fast_enough)]
        if self.memory_limit is not None:
            verdicts.append(f"{self.memory_limit / 1e6:.0f} MB{' missed' if self.peak > self.memory_limit else ''}")
        return "; ".join(verdicts)

    def _speed_verdict(self, target: float, fast_enough: float) -> str:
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
        elif not isinstance(thing, Tensor):
            total += thing.data.nbytes  # SciPy's
        elif thing.layout is not torch.strided:
            total += nbytes(thing.values())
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


def first_call(
    ours: Callable[..., Any],
    operands: Callable[[], Sequence[Any]],
    peers: Mapping[str, Contender],
    read: int,
    written: int | None = None,
) -> Workload:
    """Return a workload in which `ours` gets new `operands()` for each call. They are made outside the timing."""
    current = list(operands())

    def prepare() -> None:
        current[:] = operands()

    return Workload({OURS: lambda: ours(*current), **peers}, read, written, prepare=prepare)


def renewed(tensor: Any) -> Any:
    """Return a sparse or masked tensor with the same values, on a pattern or mask that no call has met."""
    if isinstance(tensor, pyhybrid.MaskedTensor):
        return pyhybrid.MaskedTensor(tensor.data, tensor.mask.clone())
    return pyhybrid.SparseTensor(tensor.indices.clone(), tensor.values, tensor.shape, fill_value=tensor.fill_value)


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


def making_inputs_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the default. That slows every call of torch's, so nothing is timed under it."""
    return contextlib.nullcontext() if device.type == "cpu" else device


def _failures(contenders: Mapping[str, Contender]) -> dict[str, str]:
    """Return the errors of the contenders that raise, as when they were built without CUDA."""
    errors = {}
    for name, call in contenders.items():
        try:
            call()
        except RuntimeError as error:
            errors[name] = str(error).partition("\n")[0]
    return errors


def measure(
    row: Row, device: torch.device, seconds: float, skip: Sequence[str] = (), alone: bool = False
) -> Measurement:
    """Run a row for about `seconds`, its contenders in turn.

    Peers whose names hold one of `skip` are left out. With `alone`, all are, and so the result is not checked.
    """
    torch.manual_seed(0)
    torch.compiler.reset()
    with making_inputs_on(device):
        workload = row.build()
    ours = workload.contenders[OURS]
    peers = {
        name: call
        for name, call in workload.contenders.items()
        if name != OURS and not alone and not any(word in name for word in skip)
    }
    # A contender may keep state, as a model does its place in the data, so all are called equally often.
    left_out = {} if device.type == "cpu" else _failures({OURS: ours, **peers})
    peers = {name: call for name, call in peers.items() if name not in left_out}
    result = check_agreement(row, {OURS: ours, **peers}) if peers else ours()
    written = nbytes(result) if workload.written is None else workload.written
    del result
    if not alone:
        peers.update(workload.yardsticks)
        if not peers:
            raise ValueError(f"every peer of the row {row.name!r} is skipped, or among the failures {left_out}")

    calls = {OURS: ours, **peers, _FLOOR: copy_of(workload.read + written, device)}
    medians = _medians(calls, device, seconds, row.rounds, workload.prepare)
    floor = medians.pop(_FLOOR)
    peer = min(peers, key=medians.__getitem__, default=None)
    if workload.prepare:
        _start_afresh(workload.prepare)
    peak = peak_bytes(ours, device)
    peer_peak = 0 if peer is None else peak_bytes(peers[peer], device)
    first = medians[OURS] if workload.prepare else _uncached_seconds(ours, device)
    return Measurement(medians, peer, first, floor, peak, peer_peak, workload.memory_limit, left_out)


def copy_of(traffic: int, device: torch.device) -> Contender:
    """Return a copy between existing tensors whose reads and writes add up to `traffic` bytes."""
    source = torch.ones(traffic // 8, dtype=torch.float32, device=device)
    target = torch.zeros_like(source)
    return lambda: target.copy_(source)


def _medians(
    calls: Mapping[str, Contender],
    device: torch.device,
    seconds: float,
    rounds: int = 7,
    prepare: Callable[[], None] | None = None,
) -> dict[str, float]:
    previous = OURS

    def sample(name: str, repeats: int = 1) -> float:
        nonlocal previous
        if name.startswith(GRAPHBLAS) != previous.startswith(GRAPHBLAS):
            # GraphBLAS brings its own OpenMP. The idle threads of one pool would take the cores from the other.
            time.sleep(_SPINNING)
        previous = name
        if prepare is None or name == _FLOOR:
            return warm_seconds(calls[name], device, repeats)
        return _first_seconds(calls[name], device, prepare if name == OURS else None)

    trials = {name: sample(name) for name in calls}
    fastest_peer = min((trials[name] for name in calls if name not in (OURS, _FLOOR)), default=0.0)
    too_slow = max(_HOPELESS * fastest_peer, _SLOW)
    samples: dict[str, list[float]] = {name: [] for name in calls if name in (OURS, _FLOOR) or trials[name] < too_slow}
    deadline = time.perf_counter() + seconds
    shuffler = random.Random(0)
    while len(samples[OURS]) < rounds or time.perf_counter() < deadline:
        for name in shuffler.sample(list(samples), len(samples)):
            # Calls of a few microseconds are timed in batches.
            samples[name].append(sample(name, max(1, int(3e-4 / trials[name]))))
    return trials | {name: statistics.median(times) for name, times in samples.items()}


def _start_afresh(prepare: Callable[[], None]) -> None:
    pyhybrid.clear_caches()
    prepare()


def _first_seconds(call: Contender, device: torch.device, prepare: Callable[[], None] | None) -> float:
    """Time the second of two calls, each on new operands if it has a way to `prepare` them."""
    # Part of pyhybrid's result is freed only with its operands, so no contender's is freed on the clock.
    results: list[Any] = []
    for _ in range(2):
        results.clear()
        if prepare:
            _start_afresh(prepare)
        elapsed = _seconds(lambda: results.append(call()), device, 1)
    return elapsed


def warm_seconds(call: Contender, device: torch.device, repeats: int = 1) -> float:
    """Time a call just after an untimed one, so that it doesn't pay for the pages that another contender freed."""
    call()
    return _seconds(call, device, repeats)


def _uncached_seconds(call: Contender, device: torch.device) -> float:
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
