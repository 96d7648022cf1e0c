"""Reduces a user's functions over a plan's terms: in one kernel if they can be fused, and otherwise on listed terms."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, reduce_message
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._engine.messages import Message, promoted
from pyhybrid._engine.recording import Argument, Recording, Value
from pyhybrid._engine.stand_ins import Lazy, Observer, Restart, Watching
from pyhybrid._kernels.task import OUT, Shape
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Full, Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import tracing, untraced
from pyhybrid.checks import InputError

#: The product and perhaps a score, by the names that the user knows them by.
Functions = dict[str, Callable[..., Tensor]]


class Fusion(NamedTuple):
    """What became of one call's own functions."""

    #: Whether they ran inside the kernel. If not, they got a row for every term.
    fused: bool
    #: What stopped that, or None.
    reason: str | None


_REPORT: ContextVar[list[Fusion] | None] = ContextVar("pyhybrid_fusions", default=None)


@contextlib.contextmanager
def fusion_report() -> Iterator[list[Fusion]]:
    """Collect `(fused, reason)` for each call in a block that gets a function of yours as its message.

    Calls inside `torch.compile` are not listed. They are fused where the same eager call is.

    >>> A = SparseTensor([[0, 0], [0, 1]], [1.0, 2.0])
    >>> with fusion_report() as report:
    ...     _ = contract("ij,j->i", A, torch.ones(2), product=lambda a, x: torch.relu(a - x))
    ...     _ = contract("ij,j->i", A, torch.ones(2), product=lambda a, x: torch.cumsum(a, 0))
    >>> report
    [Fusion(fused=True, reason=None), Fusion(fused=False, reason='cumsum is not an operation that can be fused')]
    """
    report: list[Fusion] = []
    token = _REPORT.set(report)
    try:
        yield report
    finally:
        _REPORT.reset(token)


def reduce_functions(
    plan: AnyPlan, functions: Functions, arguments: Sequence[Argument], reduction: str, obstacle: str | None = None
) -> Tensor:
    """Reduce the functions of `arguments`. An `obstacle` is a known reason why they cannot be fused."""
    if any(argument.values is not None and argument.values.is_complex() for argument in arguments):
        obstacle = "complex values are fused only in the default product"
    # Missing values are ones that change no dtype.
    dtype = promoted(
        [values.dtype for _, values, *_ in arguments if values is not None and values.dtype is not torch.bool]
    )
    arguments = [Argument(role, values, is_number, dtype) for role, values, is_number, _ in arguments]
    terms = _Terms(plan)
    if torch.compiler.is_dynamo_compiling():
        outcome = _watched(Observer(plan.shapes, plan.device, terms.rows_of), functions, arguments, obstacle)
    else:
        outcome = _lazily(terms, functions, arguments, obstacle)
    report = None if tracing() else _REPORT.get()
    if report is not None:
        report.append(Fusion(outcome.reason is None, outcome.reason))
    if outcome.message is not None:
        return reduce_message(plan, outcome.message, outcome.operands, reduction, outcome.is_boolean)
    return terms.reduced(dict(zip(functions, outcome.operands, strict=True)), reduction)


def recorded(
    plan: AnyPlan, function: Callable[..., Tensor], arguments: Sequence[Argument]
) -> tuple[Message, Sequence[Tensor | float]]:
    """Return the message and operands of a function that is known to be fused."""
    message, operands, reason, _ = _lazily(_Terms(plan), {"function": function}, arguments, None)
    assert message is not None, reason
    return message, operands


class _Outcome(NamedTuple):
    """A message and its operands, or else the functions' results for every term and the reason."""

    message: Message | None
    operands: Sequence[Tensor | float]
    reason: str | None
    #: Whether a fused product is boolean, so that its sum counts.
    is_boolean: bool = False


def _watched(
    recording: Lazy | Observer, functions: Functions, arguments: Sequence[Argument], obstacle: str | None
) -> _Outcome:
    leaves = [recording.leaf(argument) for argument in arguments]
    # Each function gets rows of its own, since it may write to them.
    rows = [[recording.stand_in(*pair) for pair in zip(arguments, leaves, strict=True)] for _ in functions]
    if obstacle is not None:
        recording.stop(obstacle)
    with Watching(recording):
        results = [function(*own) for function, own in zip(functions.values(), rows, strict=True)]
    values = _values_of(recording, results)
    if recording.reason is not None:
        return _Outcome(None, recording.listed(results), recording.reason)
    _check_score([value.shape for value in values])
    return _Outcome(recording.message(values), recording.operands, None, values[0].dtype is torch.bool)


def _check_score(shapes: Sequence[Shape]) -> None:
    """Refuse a score for each head that would be aligned with the product's channels."""
    if 0 < len(shapes[-1]) < len(shapes[0]):
        raise InputError(
            f"the score has rows of shape {list(shapes[-1])} and the product {list(shapes[0])}; give it as many dims, "
            "for one score a head with .sum(-1, keepdim=True)"
        )


def _values_of(recording: Recording, results: Sequence[object]) -> list[Value]:
    if recording.reason is not None:
        return []
    values = [value for value in map(recording.value_of, results) if value is not None]
    if len(values) < len(results):
        recording.stop("the result is not computed from the function's arguments")
    return values


def _lazily(terms: _Terms, functions: Functions, arguments: Sequence[Argument], obstacle: str | None) -> _Outcome:
    if torch.compiler.is_dynamo_compiling():  # after a graph break in the function
        return untraced(_lazily, terms, functions, arguments, obstacle)
    plan = terms.plan
    recording = Lazy(plan.shapes, plan.device, terms.rows_of, functools.partial(lookup.count_terms, plan))
    try:
        outcome = _watched(recording, functions, arguments, obstacle)
        if outcome.message is not None and recording.is_held():
            recording.stop("the function keeps a tensor that has a row for each term")
        return outcome._replace(reason=recording.reason)
    except Restart:
        obstacle = "the function hands its rows to an autograd function or a checkpoint"
    except Exception as error:
        if recording.reason is not None or isinstance(error, InputError):
            raise
        # If the function is at fault, it fails again, with the real shapes in its message.
        obstacle = f"the function failed on stand-ins ({type(error).__name__}: {error})"
    return _lazily(terms, functions, arguments, obstacle)


class _Terms:
    """A plan's terms as a list, which is made on first need."""

    def __init__(self, plan: AnyPlan) -> None:
        self.plan = plan
        self.labels = letters(len(plan.shapes))
        self._pattern: Pattern | None = None

    @property
    def pattern(self) -> Pattern:
        if self._pattern is None:
            self._pattern = lookup.terms_of(self.plan)
        return self._pattern

    def rows_of(self, argument: Argument, reason: str) -> Tensor:
        """Return an argument's row for each term."""
        terms, (role, values, is_row_number, dtype) = self.pattern, argument
        if is_row_number:
            return terms.tensor[role].clone()
        if values is None:
            return torch.ones(terms.rows, dtype=dtype, device=terms.device)
        rows = Full((terms.shape[role],), terms.device)
        values = values.reshape(rows.shape + values.shape[len(self.plan.shapes[role]) :])
        # Both operands, the result and a few steps between are alive at once.
        size = 4 * terms.rows[0] * math.prod(values.shape[1:]) * values.dtype.itemsize
        memory.require(size, terms.device, "the rows of all terms", f"the function is not fused, since {reason}")
        return aggregate(lookup.plan_onto(f"{self.labels[role]}->{self.labels}", terms, rows), values)

    def reduced(self, results: dict[str, Tensor | float], reduction: str) -> Tensor:
        """Reduce a product for each term, and perhaps a score, into the output's rows."""
        terms = self.pattern
        for name, result in results.items():
            shape = checks.instance(result, Tensor, f"the result of {name}").shape
            if shape[:1] != terms.rows:
                raise InputError(
                    f"{name} returned shape {list(shape)} for {terms.rows[0]} terms; it must keep one row a term"
                )
        rows = [result for result in results.values() if isinstance(result, Tensor)]
        _check_score([tuple(result.shape[1:]) for result in rows])
        plan = lookup.plan_onto(f"{self.labels}->{self.labels[OUT]}", Full(terms.shape[:1], terms.device), terms)
        message = Message("result a0" if len(results) == 1 else "result a0 a1", (1,) * len(results))
        out = reduce_message(plan, message, rows, reduction, rows[0].dtype is torch.bool)
        return out.view(self.plan.shapes[OUT] + out.shape[1:])
