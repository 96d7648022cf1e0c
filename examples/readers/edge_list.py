"""Read an undirected graph from a list of edges: one on each line, as the whole numbers of its two nodes."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .files import FileError, reading
from .tables import Row, chosen_column, find_delimiter, folded, listed, split_rows

#: A spreadsheet's #N/A or #REF! is a broken cell, and no comment.
_COMMENT = re.compile(r'^ *"?(#(?!N/A|[A-Z/0]+[!?])|%|//).*', re.MULTILINE)
#: NumPy and spreadsheets may save 12 as 1.2e+01 or 12.0.
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][+-]?\d{1,2})?")
_USUAL_NAMES = (("source", "target"), ("src", "dst"), ("from", "to"), ("u", "v"), ("node1", "node2"))


class EdgeList(NamedTuple):
    """`edges` is `[2, lines]`, with the nodes numbered from 0 in the order of `names`, their numbers in the file."""

    edges: Tensor
    names: list[int]


def read_edges(path: str | Path, columns: Sequence[str] | None = None) -> EdgeList:
    """Read cells that are separated by spaces, tabs, commas, semicolons or bars.

    Empty rows, comments (`#`, `%` or `//`), and titles and a header above the first edge are passed over.

    Args:
        path: The file.
        columns: Those of the two nodes, by name or by number from 1. Not needed if there are only two, or if they have
            usual names, such as source and target.

    Raises:
        FileError: If the file is unreadable or ambiguous, or if a line below the first edge is not an edge.
    """
    with reading(path) as text:
        names, rows = _table(text)
        ends = _end_columns(names) if columns is None else [chosen_column(names, one, "--columns") for one in columns]
        if ends[0] == ends[1]:
            raise FileError("--columns names one column twice")
        nodes = [_node(row, column) for row in rows for column in ends]
        if nodes[1] == len(rows) - 1 and nodes[0] == len(set(nodes[2:])) and not set(nodes[:2]) <= set(nodes[2:]):
            raise FileError(f"line {rows[0].line} seems to count the nodes and edges; put a # before it")
    numbers = {name: number for number, name in enumerate(sorted(set(nodes)))}
    return EdgeList(torch.tensor([numbers[name] for name in nodes]).view(-1, 2).T, list(numbers))


def _is_edge(row: Row) -> bool:
    return sum(_NUMBER.fullmatch(cell) is not None for cell in row.cells) >= 2


def _table(text: str) -> tuple[list[str], list[Row]]:
    """Return a name for each column (empty if it has none), and the rows from the first edge on."""
    text = _COMMENT.sub("", text)
    delimiter = find_delimiter(text, ",;|\t ", _is_edge) or " "
    rows = split_rows(text, delimiter)
    # Typed files mix tabs and spaces. Saved ones may have spaces within a cell, so tabs alone are tried first.
    is_mixed = delimiter == "\t" and any(len(row.cells) == 1 and row.text[0].isdecimal() for row in rows)
    if is_mixed or (delimiter == " " and "\t" in text):
        rows = split_rows(text.replace("\t", " "), " ")
    widths = Counter(len(row.cells) for row in rows if _is_edge(row))
    if not widths:
        raise FileError("found no edge; each line must have two nodes as whole numbers, such as '0 12' or '0,12'")
    width = widths.most_common(1)[0][0]
    above, body = _split_titles(rows, width)
    for row in body:
        if len(row.cells) > width:
            raise FileError(f"line {row.line} has {len(row.cells)} cells, but most have {width}: {row.text[:60]!r}")
    headers = [row.cells for row in reversed(above) if len(row.cells) == width] or [[""] * width]
    return next(filter(_usual_columns, headers), headers[0]), body


def _split_titles(rows: list[Row], width: int) -> tuple[list[Row], list[Row]]:
    """Return the rows above the first edge, and the rest."""
    # A title, such as "Friends in 2023 and 2024", may hold numbers too, but does not start with one.
    edges = (n for n, row in enumerate(rows) if _is_edge(row))
    first = next(n for n in edges if len(rows[n].cells) == width or rows[n].cells[0].isdecimal())
    last = rows[first - 1]
    is_adjacent = last.line == rows[first].line - 1
    if is_adjacent and len(last.cells) <= width and any(map(str.isdecimal, last.cells)):
        raise FileError(f"line {last.line}, {last.text[:60]!r}, may be a broken edge; mend it, or put a # before it")
    return rows[:first], rows[first:]


def _usual_columns(names: list[str]) -> list[int] | None:
    known = [re.sub("[ _]", "", folded(name)) for name in names]
    for pair in _USUAL_NAMES:
        if all(known.count(name) == 1 for name in pair):
            return [known.index(name) for name in pair]
    return None


def _end_columns(names: list[str]) -> list[int]:
    usual = _usual_columns(names)
    # The others may be weights, or a row's number may come first.
    if usual is None and len(names) > 2:
        raise FileError(f"the columns are {listed(names)}; say which two hold the nodes, as in --columns 1 2")
    return usual or [0, 1]


def _node(row: Row, column: int) -> int:
    cell = row.cell(column)
    if cell.isdecimal():
        return int(cell)
    if not _NUMBER.fullmatch(cell) or Decimal(cell) != int(Decimal(cell)):
        raise FileError(f"line {row.line}: a node must be a whole number without separators, got {cell[:60]!r}")
    # R writes 100000 as 1e+05, but a spreadsheet rounds from twelve digits on.
    if Decimal(cell).as_tuple().exponent > 0 and Decimal(cell) >= 10**11:
        raise FileError(f"line {row.line}: {cell} has lost its last digits; save the nodes' numbers in full")
    return int(Decimal(cell))
