"""Draws the README's chart from the benchmark's output: `python -m benchmarks.chart results.json docs/speed.svg`."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib import ticker
from matplotlib.axes import Axes

WARM_ROWS = (
    "relu(x + a) in X·A, with backward",
    "GATv2 attention, with backward",
    "triangular attention, molecules, with backward",
    "X·A onto X, with backward",
    "X·X onto X, with backward",
    "spmamm, molecules, with backward",
    "mamamm, 32 molecules, forward",
    "sparse times a vector, uniform",
    "spmm, scalar weights, uniform, forward",
    "spmm, scalar weights, uniform, with backward",
    "sparse mean over dim 1, forward",
    "coalesce, 2 million entries",
    "min-max normalisation, 1% full",
    "Clebsch-Gordan convolution, with backward",
    "training step, NGNNConv, ReLU at depth 1",
    "training step, PPGNConv, ReLU at depth 1",
)
#: Patterns, since the rows of graphs are named after their files.
FIRST_ROWS = (
    r"first call, A·A, (?!min-plus).*",
    r"first call, A·A, min-plus, .*",
    r"first call, A·A onto A, .*",
    r"first call, padded .*",
    r"first call, scatter .*",
    r"first call, spspmm with \w+, 1 channel, random",
    r"first call, .*, 2 million entries",
    r"X·. onto X, fresh plan, with backward",
)
Record = dict[str, Any]


def _label(name: str) -> str:
    return re.sub(r"^first call, |, fresh plan|, 2 million entries|, random$", "", name)


def _panel(axes: Axes, title: str, records: list[Record]) -> None:
    """Draw bars from 1× to each row's ratio, so that a loss points left, and mark the ratio that its floor gives."""
    ratios = [record["ratio"] for record in records]
    places = range(len(records))
    colours = ["#3b78b5" if ratio >= 1 else "#8c8c8c" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, height=0.65, color=colours)
    for place, ratio, record in zip(places, ratios, records, strict=True):
        text = f"{ratio:.{1 if ratio >= 1 else 2}f}× {record['peer'].partition(',')[0]}"
        axes.annotate(text, (max(ratio, 1), place), (4, 0), textcoords="offset points", va="center", fontsize="small")
    # Marks that lie beyond the axis are left out: those rows are not bound by memory.
    floors = [record["seconds"][record["peer"]] / record["floor"] for record in records]
    axes.scatter(floors, [place + 0.42 for place in places], marker="^", s=12, color="#b5533b")
    axes.axvline(1, color="black", linewidth=0.7)
    axes.set_yticks(places, [_label(record["name"]) for record in records])
    axes.set(title=title, xscale="log", xlabel="Times as fast as the fastest peer", ylim=(len(records) - 0.3, -0.7))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def main(results: str, picture: str) -> None:
    """Draw the chosen first calls beside the chosen warm ones, on one scale."""
    records = json.loads(Path(results).read_text(encoding="utf-8"))
    first = [record for pattern in FIRST_ROWS for record in records if re.fullmatch(pattern, record["name"])]
    warm = [record for name in WARM_ROWS for record in records if record["name"] == name]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    figure, (left, right) = plt.subplots(1, 2, figsize=(13, 5.4), sharex=True, layout="constrained")
    _panel(left, "First calls: a new pattern each time", first)
    _panel(right, "Warm calls", warm)
    ratios = [record["ratio"] for record in first + warm]
    # The room on the right is for the longest bar's label.
    left.set_xlim(0.8 * min(*ratios, 1), 12 * max(ratios))
    figure.legend(
        left.collections, ["Just reading the inputs and writing the outputs"], loc="outside lower right", frameon=False
    )
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
