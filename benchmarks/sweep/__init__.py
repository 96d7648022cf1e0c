"""Every kind of public call, on every case and in every mode, beside the best way to do it with other libraries."""

import functools
import statistics
from collections.abc import Iterator, Mapping

import torch

from benchmarks.harness import Row
from benchmarks.inputs import Source
from benchmarks.peers import comparable

# Importing a group enters its calls in the table.
from benchmarks.sweep import (  # noqa: F401
    conversions,
    elementwise,
    everyday,
    indexing,
    masked,
    plain_products,
    reductions,
    sparse_products,
)
from benchmarks.sweep.calls import CALLS
from benchmarks.sweep.cases import Case, Inputs, Mode, cases

_TARGET = 0.9


def rows_of(case: Case) -> Iterator[Row]:
    """Yield each call that applies to a case, in its modes. A tiny call may take twice its peer's time, or 15 µs."""
    for mode in case.modes:
        inputs = functools.cache(functools.partial(Inputs, case, mode))
        for name, call in CALLS.items():
            if call.has(mode) and call.applies(case):
                yield Row(
                    f"{name}, {mode}; {case.name}",
                    lambda call=call, inputs=inputs: call.workload(inputs()),
                    0.5 if case.tiny else _TARGET,
                    canonical=comparable,
                    tolerance=0.3 if case.dtype is torch.bfloat16 else 2e-3,
                    fast_enough=15e-6 if case.tiny else 0.0,
                    rounds=3,
                )


def rows(source: Source) -> Iterator[Row]:
    """Yield the rows of all cases. While a case's rows are taken, torch has that case's number of threads."""
    threads = torch.get_num_threads()
    for case in cases(source):
        torch.set_num_threads(case.threads or threads)
        yield from rows_of(case)
    torch.set_num_threads(threads)


def summary(ratios: Mapping[str, float], source: Source) -> Iterator[str]:
    """Yield the lines of a Markdown table that sums up the large rows, given their ratios by name."""
    large = [case.name for case in cases(source) if not case.tiny]
    lines, counted = [], []
    for name in CALLS:
        for mode in Mode:
            found = {case: ratios[row] for case in large if (row := f"{name}, {mode}; {case}") in ratios}
            if found:
                worst = min(found, key=found.__getitem__)
                median = statistics.median(found.values())
                lines.append(f"| {name} | {mode} | {median:.1f}× | {found[worst]:.2f}× | {worst} |")
                counted.extend(found.values())
    if counted:
        yield "| Call | Mode | Median, large | Worst | Its input |\n|---|---|--:|--:|---|"
        yield from lines
        level, mean = sum(ratio >= _TARGET for ratio in counted), statistics.geometric_mean(counted)
        yield f"\nOf {len(counted)} large rows, {level} are at {_TARGET}× or better. The geometric mean is {mean:.1f}×."
