"""Prints a Markdown table of pyhybrid beside the fastest peer on each workload."""

import argparse
import json
import os
import statistics
import warnings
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
from benchmarks.harness import OURS, Measurement, counts_all_memory, measure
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
    parser.add_argument("--seconds", type=float, default=2, help="time spent on each row")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="leave out peers, such as torch.compile")
    parser.add_argument("--alone", action="store_true", help="time pyhybrid alone, without checking its results")
    parser.add_argument("--all-peers", action="store_true", help="add every peer's time")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser.parse_args()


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


def _print_training_means(ratios: dict[str, float]) -> None:
    for variant in training.VARIANTS:
        names = [training.step_name(kind, variant) for kind in training.LAYERS]
        if all(name in ratios for name in names):
            mean = statistics.geometric_mean(ratios[name] for name in names)
            verdict = f"{training.MEAN_TARGET}×{' missed' if mean < training.MEAN_TARGET else ''}"
            print(f"| training step, geometric mean, {variant} | | | | | | | | {mean:.1f}× | {verdict} |")


def main() -> None:
    """Run the rows that the command line chooses."""
    options = _options()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    if options.device.type != "cpu":
        torch.set_default_device(options.device)
    source = Source(options.molecules, options.graph, options.matrix)

    def chosen(name: str) -> bool:
        return not options.only or any(text.lower() in name.lower() for text in options.only)

    print(f"torch {torch.__version__}, {pyhybrid.active_kernels(options.device)} kernels on {options.device}, ", end="")
    print(f"{options.threads} threads, molecules from {source.name}, graphs: {', '.join(source.networks)}")
    if options.device.type == "cpu" and not counts_all_memory():
        print("On this system, MB counts only torch's allocator.")
    print(f"\n{HEADER}")
    records = []
    suites = [sweep] if options.sweep else SUITES
    for row in (row for suite in suites for row in suite.rows(source) if chosen(row.name)):
        found = measure(row, options.device, options.seconds, options.skip, options.alone)
        target = row.target if options.device.type == "cpu" else row.gpu_target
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
    _print_training_means(ratios)
    if options.sweep:
        print("", *sweep.summary(ratios, source), sep="\n")
    if chosen("limits") and not options.sweep and options.device.type == "cpu":
        print("\n| Limit | Measured | At most |\n|---|--:|--:|")
        for name, value, limit in (*limits.start_up(), *limits.growth(options.device), *training.sampling(source)):
            print(f"| {name} | {value:.2f} | {limit}{' missed' if value > limit else ''} |")


main()
