import re
from pathlib import Path

import pytest
import torch

from tests.conftest import require

CLEAN = "10 30\n30 7\n7 10\n100000 7\n"


@pytest.fixture
def example(monkeypatch):
    require("networkx")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return require("triangles")


def test_the_targets_equal_networkxs(example):
    nx = require("networkx")
    edges = torch.randint(40, (2, 300))
    graph = nx.Graph(edges.T.tolist())
    counts = example.count_triangles(example.simple_graph(edges, 40))
    assert dict(enumerate(counts.tolist())) == nx.triangles(graph)


def test_training_beats_the_degrees(example, write, capsys):
    edges = example.generated_edges(1000, 1).T.tolist()
    example.main([write("".join(f"{3 * u},{3 * v}\n" for u, v in edges)), "--batch-size", "32"])
    printed = capsys.readouterr().out
    assert f"1,000 nodes, {len(edges):,} edges" in printed
    error, baseline = map(float, re.search(r"error: (\S+) triangles .*: (\S+)\)", printed).groups())
    assert error < baseline / 3


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *[CLEAN.replace(" ", mark) for mark in (",", ";", "\t", "|", ", ", "   ")],
        "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
        "10\t30\n30 7\n7\t10\n 100000\t 7 \n",
        '# Nodes: 4 Edges: 4\n% a "graph\n' + CLEAN.replace("\n", "\n\n") + "# the end",
        "Friends in 2023 and 2024\n" + CLEAN,
        "Friends 2024\n\n" + CLEAN,
        "Amitiés;\nExported;2024\n;\nVon;Nach\n10;30\n;\n30;7\n7;10\n100000;7\n".encode("cp1252"),
        '"TARGET","SOURCE"\n"30","10"\n"7","30"\n"10","7"\n"7","100000"\n',
        ",source,target\n0,10,30\n1,30,7\n2,7,10\n3,100000,7\n",
        "Node 1\tNode 2\tweight\n-\t-\tkg\n10\t30\t0,5\n30\t7\t1,5\n7\t10\t\n100000\t7\t2\n",
        "1.000e+01 30.0\n30 7\n7 10\n1e+05 7\n",
    ],
)
def test_ways_to_save_one_list(example, write, text):
    edges, names = example.read_edges(write(text))
    assert (edges.tolist(), names) == ([[1, 2, 0, 3], [2, 0, 1, 0]], [7, 10, 30, 100000])


@pytest.mark.parametrize("columns", [["2", "3"], ["WHO", "whom"]])
def test_choosing_columns_and_long_numbers(example, write, columns):
    edges, names = example.read_edges(write(f"time who whom\n5 {10**21 + 1} {10**21}\n"), columns)
    assert (edges.tolist(), names) == ([[1], [0]], [10**21, 10**21 + 1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "found no edge"),
        ("ann bob\nbob cy\n", "two nodes as whole numbers"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("1 2 5\n2 3 5\n", "as in --columns 1 2"),
        ("a,b\nn/a,3\n1,2\n", "line 2, 'n/a,3', may be a broken edge"),
        (CLEAN + "8\n", "line 5: a node must be a whole number without separators, got ''"),
        (CLEAN + "8 9 10\n", "line 5 has 3 cells, but most have 2"),
        ("1,2\n#REF!,3\n", "got '#REF!'"),
        ("1;2\n3;1.234\n", "got '1.234'"),
        ("1,2\n3,1.23457E+11\n", "has lost its last digits"),
        ("4 4\n" + CLEAN, "line 1 seems to count the nodes and edges"),
        (CLEAN, "too few nodes"),
        ("".join(f"{node} {node + 1}\n" for node in range(30)), "no triangles"),
    ],
)
def test_a_bad_file_gets_one_line(example, write, content, message):
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(message)}") as caught:
        example.main([write(content)])
    assert "\n" not in caught.value.code
