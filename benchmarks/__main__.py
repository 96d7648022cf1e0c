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
    limits,
    masked_products,
    operations,
    reductions,
    sparse_products,
    sweep,
    training,
    vector_products,
)
from benchmarks.harness import measure
from benchmarks.inputs import Source

SUITES = (sparse_products, masked_products, reductions, operations, vector_products, training)


def main() -> None:
    """Run the rows that the command line chooses."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the rows whose names hold one of these")
    parser.add_argument("--sweep", action="store_true", help="time every kind of call on untuned inputs instead")
    parser.add_argument("--molecules", type=Path, metavar="CSV", help="SMILES to use in place of RDKit's NCI set")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="time spent on each row")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="leave out peers, such as torch.compile")
    parser.add_argument("--all-peers", action="store_true", help="add every peer's time")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    if options.device.type != "cpu":
        torch.set_default_device(options.device)
    source, records = Source(options.molecules), []

    def chosen(name: str) -> bool:
        return not options.only or any(text.lower() in name.lower() for text in options.only)

    print(f"torch {torch.__version__}, {pyhybrid.active_kernels(options.device)} kernels on {options.device}, ", end="")
    print(f"{options.threads} threads, molecules from {source.name}\n")
    print("| Workload | ms | MB | Fastest peer | Its ms | Its MB | Ratio | Target |\n|---|--:|--:|---|--:|--:|--:|--:|")
    for row in (
        row for suite in ([sweep] if options.sweep else SUITES) for row in suite.rows(source) if chosen(row.name)
    ):
        found = measure(row, options.device, options.seconds, options.skip)
        target = row.target if options.device.type == "cpu" else row.gpu_target
        verdict = "" if target is None else f"{target}×" + (" missed" if found.ratio < target else "")
        others = "".join(f" {name} {1e3 * time:.3g}" for name, time in found.seconds.items()) * options.all_peers
        print(
            f"| {row.name} | {1e3 * found.seconds['pyhybrid']:.3g} | {found.peak / 1e6:.1f} | {found.peer} "
            f"| {1e3 * found.seconds[found.peer]:.3g} | {found.peer_peak / 1e6:.1f} | {found.ratio:.1f}× | {verdict} |"
            + others,
            flush=True,
        )
        records.append({"name": row.name, "ratio": found.ratio, "target": target, **found._asdict()})
    steps = [record["ratio"] for record in records if record["name"].startswith("training step")]
    if len(steps) == len(training.LAYERS):
        mean = statistics.geometric_mean(steps)
        print(f"| training step, geometric mean | | | | | | {mean:.1f}× | 2.5×{' missed' * (mean < 2.5)} |")
    if chosen("limits") and not options.sweep and options.device.type == "cpu":
        print("\n| Limit | Measured | At most |\n|---|--:|--:|")
        for name, value, limit in (*limits.start_up(), *limits.growth(options.device), *training.sampling(source)):
            print(f"| {name} | {value:.2f} | {limit}{' missed' if value > limit else ''} |")
    if options.json:
        options.json.write_text(json.dumps(records, indent=1))


main()
