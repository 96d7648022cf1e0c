"""Read a CSV file of SMILES and a numeric target into molecule graphs."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from rdkit import RDConfig, rdBase

from .files import FileError, reading
from .molecule_graphs import Molecule, parse, to_graph
from .numerals import is_number, read_numbers
from .tables import SAMPLE_ROWS, Row, chosen_column, find_delimiter, folded, listed, split_rows

#: About 5,000 molecules with their topological polar surface area, shipped with RDKit.
DEFAULT_CSV = Path(RDConfig.RDDataDir) / "NCI" / "first_5k.tpsa.csv"

#: The words, in a column's name, that mark identifiers. pandas calls a saved index "Unnamed: 0".
_ID_WORD = re.compile(r"(c|s|mol|cpd|compound)?ids?|idx|index|identifier|key|row|serial|entry|unnamed|nsc|cas|molregno")
#: These do so only as the whole name or its end, unlike in "number of rings".
_ID_ENDING = re.compile(r"(^|(compound|molecule|mol|sample|record|catalog|catalogue|reg) )(#|no|nr|num|number)$")
#: From this many rows on, whole numbers that hardly repeat are no coincidence.
_ROWS_TO_KNOW_IDS = 10


class Skipped(NamedTuple):
    """A row that gave no molecule. Lines count from 1."""

    line: int
    text: str
    reason: str

    def __str__(self) -> str:
        return f"line {self.line} ({self.reason}): {self.text!r}"


class Dataset(NamedTuple):
    """The molecules in file order, the rows that gave none, and the name of the target column."""

    molecules: list[Molecule]
    skipped: list[Skipped]
    target: str


def read_molecules(
    path: str | Path = DEFAULT_CSV,
    target: str | int | None = None,
    smiles: str | int | None = None,
    decimal: str | None = None,
) -> Dataset:
    """Read a UTF-8 table, with or without a header, whose cells are separated by commas, semicolons, tabs or bars.

    Empty rows, comments (`# ...`) and titles above the header are passed over. Every other row ends
    up in `molecules` or in `skipped`.

    Args:
        path: The file.
        target: The column to predict, by name in any letter case or by number from 1. Not needed if
            only one column is numeric, and that one does not look like identifiers.
        smiles: The SMILES column, likewise. By default it is found by its name, or else by its content.
        decimal: The decimal mark, `"."` or `","`. Needed only if the values leave it open, as 1,234 does.

    Raises:
        FileError: If the file is unreadable or ambiguous, or has no usable row.
    """
    # RDKit would log every cell that turns out not to be a SMILES.
    with reading(path) as text, rdBase.BlockLogs():
        return _dataset(text, target, smiles, decimal)


def _dataset(text: str, target: str | int | None, smiles: str | int | None, decimal: str | None) -> Dataset:
    delimiter = find_delimiter(text, ",;\t|", _is_data)
    if delimiter is None:
        raise FileError("found no row with a SMILES and a number, separated by a comma, semicolon, tab or bar")
    rows = [row for row in split_rows(text, delimiter) if not row.cells[0].startswith("# ") or _is_data(row)]
    names, rows = _split_header(rows, smiles)
    structures = _smiles_column(names, rows) if smiles is None else chosen_column(names, smiles, "--smiles")
    targets = _target_column(names, rows) if target is None else chosen_column(names, target, "--target")
    values = read_numbers(rows, targets, decimal, delimiter)
    if target is None and _are_ids(names[targets], [value for value in values if value is not None]):
        raise FileError(
            f"the only numeric column, {listed(names, [targets])}, looks like identifiers; "
            f"add a column to predict, or if this is one, pass --target {targets + 1}"
        )

    molecules, skipped = [], []
    for row, value in zip(rows, values, strict=True):
        if len(row.cells) > len(names):
            skipped.append(Skipped(row.line, row.text, f"{len(row.cells)} cells for {len(names)} columns"))
        elif (mol := parse(row.cell(structures))) is None:
            skipped.append(Skipped(row.line, row.text, "bad SMILES"))
        elif value is None or abs(value) > torch.finfo(torch.float32).max:
            reason = "target is not a finite number" if row.cell(targets) else "missing target"
            skipped.append(Skipped(row.line, row.text, reason))
        else:
            molecules.append(to_graph(mol, value))
    if not molecules:
        raise FileError(f"no row is usable ({len(skipped)} skipped); the first is {skipped[0]}")
    return Dataset(molecules, skipped, names[targets] or f"column {targets + 1}")


def _is_data(row: Row) -> bool:
    return any(map(is_number, row.cells)) and any(map(parse, row.cells))


def _split_header(rows: list[Row], smiles: str | int | None) -> tuple[list[str], list[Row]]:
    """Return a name for each column (empty if it has none) and the rows below the header."""
    first = next((n for n, row in enumerate(rows) if _is_data(row)), 0)
    width = Counter(len(row.cells) for row in rows[first:]).most_common(1)[0][0]
    wanted = folded(smiles) if isinstance(smiles, str) and not smiles.isdecimal() else "smiles"

    def rank(n: int) -> tuple[bool, int]:
        cells = rows[n].cells
        return wanted in map(folded, cells), min(width, sum(bool(cell) and not is_number(cell) for cell in cells))

    # Among equals the topmost wins, so a broken first row is reported and not taken for the header.
    candidates = [
        n
        for n, row in enumerate(rows[:first])
        if len(row.cells) > 1 and (rank(n)[0] or (rank(n)[1] > 1 and not parse(row.cells[0])))
    ]
    if not candidates:
        return [""] * max(width, len(rows[first].cells)), rows
    header = max(candidates, key=rank)
    names, body = rows[header].cells, rows[header + 1 :]
    if width > len(names):
        raise FileError(
            f"the header on line {rows[header].line} has {len(names)} cells but most rows have {width}; "
            "name every column, and quote values that contain the delimiter, such as decimal commas"
        )
    return names, body


def _only(names: list[str], columns: list[int], content: str, option: str) -> int:
    if len(columns) == 1:
        return columns[0]
    if columns:
        raise FileError(f"several columns hold {content}; choose with {option}: {listed(names, columns)}")
    raise FileError(f"no column holds mostly {content}; choose with {option}: {listed(names)}")


def _mostly(flags: list[bool]) -> bool:
    return 0 < len(flags) <= 2 * sum(flags)


def _smiles_column(names: list[str], rows: list[Row]) -> int:
    columns = range(len(names))
    found = [column for column in columns if folded(names[column]) == "smiles"] or [
        column for column in columns if "smiles" in folded(names[column])
    ]
    if not found:
        sample = rows[:SAMPLE_ROWS]
        found = [n for n in columns if _mostly([parse(row.cell(n)) is not None for row in sample if row.cell(n)])]
    return _only(names, found, "SMILES", "--smiles")


def _target_column(names: list[str], rows: list[Row]) -> int:
    # One number is enough: if a target with many gaps did not count, an ID column would be chosen in its place.
    data = [row for row in rows[:SAMPLE_ROWS] if _is_data(row)] + rows[SAMPLE_ROWS:]
    found = [n for n in range(len(names)) if any(is_number(row.cell(n)) for row in data)]
    return _only(names, found, "numbers", "--target")


def _are_ids(name: str, numbers: list[float]) -> bool:
    """Tell by its name, or by whole numbers that hardly repeat, whether a column may only label the rows."""
    # Fractions are measurements, even under a name such as "refractive index".
    if not all(number.is_integer() for number in numbers):
        return False
    words = re.findall(r"[a-z]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if any(map(_ID_WORD.fullmatch, words)) or _ID_ENDING.search(" ".join(words)):
        return True
    return len(numbers) >= _ROWS_TO_KNOW_IDS and len(set(numbers)) >= 0.8 * len(numbers)
