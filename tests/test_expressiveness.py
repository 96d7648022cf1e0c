import re
from pathlib import Path

import pytest
import torch

from tests.conftest import require

# A hexagon and two triangles, then a path of three nodes numbered in two ways.
CLEAN = "EhEG\nEwCW\nBg\nBo\n"


@pytest.fixture
def example(monkeypatch):
    require("networkx")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return require("expressiveness")


def marks(capsys):
    return dict(re.findall(r"^(\w[\w ]*?) +\d+ of +\d+  ([x.]+)$", capsys.readouterr().out, re.MULTILINE))


def test_generated_pairs(example, capsys):
    example.main([])
    found = marks(capsys)
    assert len(found) == 9
    assert found["message passing"] == "......"
    # The last pair is strongly regular, which is beyond 2-FWL.
    assert found["PPGNConv"] == found["EdgeTransformerConv"] == found["NGNNConv"] == "xxxxx."
    assert found["I2Conv"] == "xxxxxx"
    assert not any(example.nx.is_isomorphic(*pair) for pair in example.generated_pairs().values())


def test_a_file_on_subgraphs(example, write, capsys):
    example.main([write(CLEAN), "--hops", "2"])
    assert marks(capsys) == {"message passing": ".."} | {kind.__name__: "x." for kind in example.LAYERS}


def test_graphs_without_nodes_or_edges(example, write, capsys):
    example.main([write("?\n?\n?\n@\nA?\nA_\n")])
    assert set(marks(capsys).values()) == {".xx"}


def test_message_passing_separates_what_it_should(example):
    pair = example.nx.path_graph(4), example.nx.star_graph(3)
    between, within = example.compare(example.MessagePassing(2).double(), pair)
    assert within < example.THRESHOLD < between


def test_a_network_that_reads_the_numbering_is_caught(example, monkeypatch):
    def numbered(self, batch):
        return torch.stack([graph["edge_index"].prod(0).double().sqrt().sum() for graph in batch.unbatch()])

    monkeypatch.setattr(example.MessagePassing, "forward", numbered)
    with pytest.raises(SystemExit, match="message passing separates a graph from its relabelling"):
        example.main([])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.rstrip(),
        "\n" + CLEAN.replace("\n", " \n\n"),
        ">>graph6<<" + CLEAN,
        "\ufeff>>graph6<<\r\n" + CLEAN,
        "".join(f">>graph6<<{line}\n" for line in CLEAN.split()),
    ],
)
def test_ways_to_save_one_file(example, write, text):
    def edges(content):
        return [[list(graph.edges) for graph in pair] for pair in example.read_pairs(write(content)).values()]

    assert edges(text) == edges(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "there are no graphs"),
        (CLEAN + "\nBg\n", "line 6: this graph has no partner"),
        ("Bg\r\n\r\nEhE\r\n", "line 3: its length"),
        ("Bg\n~\n", "line 2: its length"),
        ("Bg\nB1\n", "line 2: '1' is not a graph6 character"),
        ("Bg\n:Fa@x^\n", "line 2: ':' is not"),
        (b"Bg\nB\xe9\n", "line 2: "),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_messages(example, write, content, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as caught:
        example.main([write(content)])
    assert "\n" not in caught.value.code


def test_a_missing_file(example, tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*absent\.g6"):
        example.main([str(tmp_path / "absent.g6")])
