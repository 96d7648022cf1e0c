"""Read pairs of graphs from a graph6 file."""

import re
from pathlib import Path

import networkx as nx

from .files import FileError, reading

Pair = tuple[nx.Graph, nx.Graph]


def read_pairs(path: str | Path) -> dict[str, Pair]:
    """Return the pairs on consecutive lines of a graph6 file, named by those lines. Blank lines do not count."""
    graphs = []
    with reading(path) as text:
        for number, line in enumerate(text.split("\n"), 1):
            if code := line.strip().removeprefix(">>graph6<<").lstrip():
                graphs.append((number, _graph(code, f"line {number}")))
        if not graphs:
            raise FileError("there are no graphs")
        if len(graphs) % 2:
            raise FileError(f"line {graphs[-1][0]}: this graph has no partner; the file holds {len(graphs)}")
    return {f"lines {a} and {b}": (g, h) for (a, g), (b, h) in zip(graphs[::2], graphs[1::2], strict=True)}


def _graph(code: str, place: str) -> nx.Graph:
    # networkx would read the characters below "?" as edges.
    if stray := re.search(r"[^?-~]", code):
        raise FileError(f"{place}: {stray[0]!a} is not a graph6 character; save one graph a line, as plain text")
    try:
        return nx.from_graph6_bytes(code.encode())
    except nx.NetworkXError, IndexError:
        raise FileError(f"{place}: its length does not fit the number of nodes that it starts with") from None
