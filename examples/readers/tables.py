"""The rows and columns of a delimited file. Python's `csv` splits them, and each reader says which rows are data."""

import csv
import io
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .files import FileError

#: How many rows are enough to tell what a file or a column holds.
SAMPLE_ROWS = 200


class Row(NamedTuple):
    """A row's first line, counted from 1, its text, and its trimmed cells without the empty ones at the end."""

    line: int
    text: str
    cells: list[str]

    def cell(self, column: int) -> str:
        """Return a cell, which is empty if the row ends before it."""
        return self.cells[column] if column < len(self.cells) else ""


def split_rows(text: str, delimiter: str) -> list[Row]:
    """Return the rows that are not empty."""
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 0
    try:
        for record in reader:
            source = "".join(lines[start : reader.line_num]).strip()
            if "\n" in source and source.count('"') % 2:
                raise FileError(f"line {start + 1} opens a quote that is never closed")
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(start + 1, source, cells))
            start = reader.line_num
    except csv.Error as error:
        raise FileError(f"line {start + 1} is not valid CSV ({error}); look for an unclosed quote") from None
    return rows


def find_delimiter(text: str, candidates: str, is_data: Callable[[Row], bool]) -> str | None:
    """Return the first delimiter under which the most lines are data, or None if no line is.

    Sniffers look at the punctuation alone, which in `CCO;1,5` fits a comma as well as a semicolon.
    """
    lines = [line for line in text.split("\n") if line.strip()][:SAMPLE_ROWS]
    scores = {mark: sum(is_data(row) for line in lines for row in split_rows(line, mark)) for mark in candidates}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else None


def folded(name: str) -> str:
    """Return a column's name without letter case and extra spaces."""
    return " ".join(name.casefold().split())


def listed(names: list[str], columns: Iterable[int] | None = None) -> str:
    """Describe some columns, or all, for a message."""
    chosen = range(len(names)) if columns is None else columns
    return ", ".join(f"{column + 1} ({names[column]!r})" if names[column] else str(column + 1) for column in chosen)


def chosen_column(names: list[str], choice: str | int, option: str) -> int:
    """Find the column that an option gives by name, or else by number from 1."""
    wanted = folded(str(choice))
    matches = [column for column, name in enumerate(names) if isinstance(choice, str) and folded(name) == wanted]
    if len(matches) > 1:
        raise FileError(f"{option} {choice!r} fits columns {listed(names, matches)}; give the number of one")
    if matches:
        return matches[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    raise FileError(f"{option} {choice!r} is not a column; the columns are {listed(names)}")
