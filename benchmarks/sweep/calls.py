"""The table of calls, and how a call becomes a workload in each mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import OURS, Contender, Workload, nbytes
from benchmarks.peers import OnEntries
from benchmarks.sweep.cases import Case, Inputs, Mode
from pyhybrid import SparseTensor

Forms = dict[str, Contender]


class Call(NamedTuple):
    """One kind of call."""

    forms: Callable[[Inputs], Forms]
    applies: Callable[[Case], bool]
    #: The attributes of `Inputs` that it must read in full. One that names none reads as much as it writes.
    reads: tuple[str, ...]
    #: The attributes that get gradients. A call that names none is not timed with backward.
    gradients: tuple[str, ...]
    #: False where a first call is no different from a later one.
    caches: bool

    def has(self, mode: Mode) -> bool:
        """Tell whether the call is timed in a mode."""
        return {Mode.WARM: True, Mode.FIRST: self.caches, Mode.BACKWARD: bool(self.gradients)}[mode]

    def workload(self, inputs: Inputs) -> Workload:
        """Return the contenders on a case's inputs."""
        inputs.renewals.clear()
        contenders = self.forms(inputs)
        read = nbytes([getattr(inputs, name) for name in self.reads] or contenders[OURS]())
        if inputs.mode is not Mode.BACKWARD:
            return Workload(contenders, read, prepare=inputs.renew if inputs.mode is Mode.FIRST else None)
        leaves = [getattr(inputs, name) for name in self.gradients]
        upstream = torch.randn_like(_values(contenders[OURS]()))
        steps = {name: functools.partial(_step, forward, leaves, upstream) for name, forward in contenders.items()}
        return Workload(steps, read + nbytes(upstream))


def _values(result: Any) -> Tensor:
    return result.values if isinstance(result, SparseTensor | OnEntries) else result


def _step(forward: Contender, leaves: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    out = _values(forward())
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.view(out.shape))]


CALLS: dict[str, Call] = {}


def call(
    name: str,
    applies: Callable[[Case], bool] = lambda case: True,
    reads: tuple[str, ...] = ("values",),
    gradients: tuple[str, ...] = (),
    caches: bool = True,
) -> Callable[[Callable[[Inputs], Forms]], Call]:
    """Return a decorator that enters a function from inputs to contenders in the table."""
    return lambda forms: CALLS.setdefault(name, Call(forms, applies, reads, gradients, caches))


def matrix(case: Case) -> bool:
    """Tell whether a case has two sparse dims."""
    return len(case.shape) == 2


def precise_matrix(case: Case) -> bool:
    """Tell whether a case is a matrix on which peers' exponentials and long sums can be trusted."""
    return matrix(case) and case.dtype is not torch.bfloat16


def moderate_matrix(case: Case) -> bool:
    """Tell whether it is also small enough for peers that make many passes."""
    return precise_matrix(case) and case.entries < 1e6


def new_pattern(case: Case) -> bool:
    """Tell whether a case differs from the others in more than its values, which some calls never read."""
    return case.dtype is torch.float32 and not case.strided


def scalar_matrix(case: Case) -> bool:
    """Tell whether a case is a matrix with one value an entry."""
    return matrix(case) and case.width == 1
