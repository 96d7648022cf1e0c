"""Draws the README's chart from the benchmark's output: `python -m benchmarks.chart results.json docs/speed.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ROWS = (
    "relu(x + a) in X·A, with backward",
    "GATv2 attention, with backward",
    "triangular attention, molecules, with backward",
    "X·A onto X, with backward",
    "X·X onto X, with backward",
    "spmamm, molecules, with backward",
    "mamamm, 32 molecules, forward",
    "spmm, scalar weights, uniform, forward",
    "spmm, scalar weights, uniform, with backward",
    "sparse mean over dim 1, forward",
    "coalesce, 2 million entries",
    "min-max normalisation, 1% full",
    "Clebsch-Gordan convolution, with backward",
    "training step, NGNNConv, ReLU at depth 1",
    "training step, PPGNConv, ReLU at depth 1",
)


def main(results: str, picture: str) -> None:
    """Draw each chosen row's ratio to its fastest peer, and the ratio that its floor would give."""
    records = {record["name"]: record for record in json.loads(Path(results).read_text(encoding="utf-8"))}
    chosen = [records[name] for name in ROWS if name in records]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(figsize=(9, 5.2), layout="constrained")
    bars = axes.barh([record["name"] for record in chosen], [record["ratio"] for record in chosen], color="#3b78b5")
    axes.bar_label(bars, [f"{record['ratio']:.1f}× {record['peer']}" for record in chosen], padding=4)
    axes.axvline(1, color="black", linewidth=0.7)
    axes.set(xlabel="Times as fast as the fastest peer", xlim=(0, 1.4 * max(record["ratio"] for record in chosen)))
    # Marks that lie beyond the axis are left out: those rows are not bound by memory.
    floors = [record["seconds"][record["peer"]] / record["floor"] for record in chosen]
    marks = [place + 0.36 for place in range(len(chosen))]
    axes.scatter(
        floors, marks, marker="^", s=14, color="#b5533b", label="Just reading the inputs and writing the outputs"
    )
    figure.legend(loc="outside lower right", frameon=False)
    axes.invert_yaxis()
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
