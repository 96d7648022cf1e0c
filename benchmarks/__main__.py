"""Prints a Markdown table of pyhybrid beside the fastest peer on each workload."""

import argparse
import json
import os
import statistics
import sys
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would log each start and stop

import torch

import pyhybrid
from benchmarks import (
    attention,
    first_calls,
    limits,
    masked_products,
    messages,
    operations,
    reductions,
    sparse_products,
    sweep,
    training,
    vector_products,
)
from benchmarks.harness import OURS, Measurement, Row, counts_all_memory, making_inputs_on, measure
from benchmarks.inputs import Source

SUITES = (
    first_calls,
    messages,
    attention,
    sparse_products,
    masked_products,
    reductions,
    operations,
    vector_products,
    training,
)
HEADER = """\
| Workload | ms | First call | Floor | MB | Fastest peer | Its ms | Its MB | Ratio | Target |
|---|--:|--:|--:|--:|---|--:|--:|--:|--:|"""


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the rows whose names hold one of these")
    parser.add_argument("--sweep", action="store_true", help="time every kind of call on untuned inputs instead")
    parser.add_argument("--molecules", type=Path, metavar="CSV", help="SMILES to use in place of RDKit's NCI set")
    files = {"type": Path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    parser.add_argument("--graph", **files, help="edge lists, two numbers a line; attention uses the last")
    parser.add_argument("--matrix", **files, help="Matrix Market files, for the sweep")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, help="time spent on each row (default: 2, or 1 on a GPU)")
    parser.add_argument("--all-rows", action="store_true", help="on a GPU, also run the rows made for the CPU")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="leave out peers, such as torch.compile")
    parser.add_argument("--alone", action="store_true", help="time pyhybrid alone, without checking its results")
    parser.add_argument("--all-peers", action="store_true", help="add every peer's time")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    if options.seconds is None:
        options.seconds = 2 if options.device.type == "cpu" else 1
    return options


def _is_chosen(name: str, options: argparse.Namespace) -> bool:
    return not options.only or any(text.lower() in name.lower() for text in options.only)


def _rows(source: Source, options: argparse.Namespace) -> Iterable[Row]:
    if options.sweep:
        if options.device.type != "cpu":
            torch.set_default_device(options.device)  # The sweep's peers make tensors while they run.
        return (row for row in sweep.rows(source) if _is_chosen(row.name, options))
    with making_inputs_on(options.device):
        rows = [row for suite in SUITES for row in suite.rows(source) if _is_chosen(row.name, options)]
    if options.device.type == "cpu" or options.all_rows or options.only:
        return rows
    return [row for row in rows if row.gpu_target or row.shown_on_gpu]


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3g}" if seconds < 0.1 else f"{1e3 * seconds:.0f}"


def _peer_cells(found: Measurement) -> list[str]:
    if found.peer is None:
        return [""] * 4
    ratio = f"{found.ratio:.2f}×" if found.ratio < 1 else f"{found.ratio:.1f}×"
    return [found.peer, _milliseconds(found.seconds[found.peer]), f"{found.peer_peak / 1e6:.1f}", ratio]


def _line(name: str, found: Measurement, verdict: str) -> str:
    cells = [
        name,
        *map(_milliseconds, (found.seconds[OURS], found.first_call, found.floor)),
        f"{found.peak / 1e6:.1f}",
        *_peer_cells(found),
        verdict,
    ]
    return f"| {' | '.join(cells)} |"


def _print_training_means(ratios: dict[str, float], target: float) -> None:
    for variant in training.VARIANTS:
        names = [training.step_name(kind, variant) for kind in training.LAYERS]
        if all(name in ratios for name in names):
            mean = statistics.geometric_mean(ratios[name] for name in names)
            verdict = f"{target}×{' missed' if mean < target else ''}"
            print(f"| training step, geometric mean, {variant} | | | | | | | | {mean:.1f}× | {verdict} |")


def main() -> None:
    """Run the rows that the command line chooses."""
    options = _options()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    on_cpu = options.device.type == "cpu"
    source = Source(options.molecules, options.graph, options.matrix)

    print(f"torch {torch.__version__}, {pyhybrid.active_kernels(options.device)} kernels on {options.device}, ", end="")
    print(f"{options.threads} threads, molecules from {source.name}, graphs: {', '.join(source.networks)}")
    if on_cpu and not counts_all_memory():
        print("On this system, MB counts only torch's allocator.")
    print(f"\n{HEADER}")
    records = []
    failed = []
    for row in _rows(source, options):
        try:
            found = measure(row, options.device, options.seconds, options.skip, options.alone)
        except Exception:  # Time on a GPU is scarce, so the other rows still run.
            if on_cpu:
                raise
            failed.append(row.name)
            print(f"{row.name} failed:\n{traceback.format_exc()}", file=sys.stderr)
            continue
        for name, reason in found.left_out.items():
            print(f"{row.name}: left out {name}: {reason}", file=sys.stderr)
        target = row.target if on_cpu else row.gpu_target
        verdict = found.verdict(target, row.fast_enough)
        line = _line(row.name, found, verdict)
        if options.all_peers:
            line += "".join(f" {name} {_milliseconds(seconds)}" for name, seconds in found.seconds.items())
        print(line, flush=True)
        records.append(
            {"name": row.name, "ratio": found.ratio, "target": target, "verdict": verdict, **found._asdict()}
        )
        # After each row, so that a long run that is cut short keeps its results.
        if options.json:
            options.json.write_text(json.dumps(records, indent=1))
    ratios = {record["name"]: record["ratio"] for record in records if record["ratio"] is not None}
    _print_training_means(ratios, training.MEAN_TARGET if on_cpu else training.GPU_TARGET)
    if options.sweep:
        print("", *sweep.summary(ratios, source), sep="\n")
    if _is_chosen("limits", options) and not options.sweep and on_cpu:
        print("\n| Limit | Measured | At most |\n|---|--:|--:|")
        for name, value, limit in (*limits.start_up(), *limits.growth(options.device), *training.sampling(source)):
            print(f"| {name} | {value:.2f} | {limit}{' missed' if value > limit else ''} |")
    if failed:
        sys.exit(f"These rows failed: {'; '.join(failed)}")


main()
