"""Read a CSV file of SMILES and a numeric target into molecule graphs."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from rdkit import Chem, RDConfig, rdBase
from torch import Tensor

#: About 5,000 molecules with their topological polar surface area, shipped with RDKit.
DEFAULT_CSV = Path(RDConfig.RDDataDir) / "NCI" / "first_5k.tpsa.csv"

#: The number of categories in each column of `x`: element, hydrogens, charge + 3, aromatic, degree, in a ring.
ATOM_CATEGORIES = (119, 5, 7, 2, 7, 2)

_BONDS = {Chem.BondType.SINGLE: 0, Chem.BondType.DOUBLE: 1, Chem.BondType.TRIPLE: 2, Chem.BondType.AROMATIC: 3}

#: The number of categories in `edge_attr`: single, double, triple, aromatic, any other.
BOND_CATEGORIES = len(_BONDS) + 1

_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[+-]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
#: The words, in a column's name, that mark identifiers. pandas calls a saved index "Unnamed: 0".
_ID_WORD = re.compile(r"(c|s|mol|cpd|compound)?ids?|idx|index|identifier|key|row|serial|entry|unnamed|nsc|cas|molregno")
#: These do so only as the whole name or its end, unlike in "number of rings".
_ID_ENDING = re.compile(r"(^|(compound|molecule|mol|sample|record|catalog|catalogue|reg) )(#|no|nr|num|number)$")
#: From this many rows on, whole numbers that hardly repeat are no coincidence.
_ROWS_TO_KNOW_IDS = 10
_SWAP_MARKS = str.maketrans(",.", ".,")


class CsvError(ValueError):
    """The file cannot be read without guessing. The message is one line, meant for the user."""


class Molecule(NamedTuple):
    """A graph: `x` is `[atoms, 6]`, `edge_index` `[2, edges]` with both directions, `edge_attr` `[edges]`, `y` `[]`."""

    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor
    y: Tensor
    num_nodes: int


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


class _Row(NamedTuple):
    line: int
    text: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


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
        CsvError: If the file is unreadable or ambiguous, or has no usable row.
    """
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        # RDKit would log every cell that turns out not to be a SMILES.
        with rdBase.BlockLogs():
            return _dataset(text, target, smiles, decimal)
    except OSError as error:
        raise CsvError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CsvError(f"{path}: this is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except CsvError as error:
        raise CsvError(f"{path}: {error}") from None


def _dataset(text: str, target: str | int | None, smiles: str | int | None, decimal: str | None) -> Dataset:
    delimiter = _delimiter(text)
    names, rows = _split_header(_rows(text, delimiter), smiles)
    structures = _smiles_column(names, rows) if smiles is None else _column(names, smiles, "--smiles")
    targets = _target_column(names, rows) if target is None else _column(names, target, "--target")
    values = _values(rows, targets, decimal, delimiter)
    if target is None and _are_ids(names[targets], [value for value in values if value is not None]):
        raise CsvError(
            f"the only numeric column, {_listed(names, [targets])}, looks like identifiers; "
            f"add a column to predict, or if this is one, pass --target {targets + 1}"
        )

    molecules, skipped = [], []
    for row, value in zip(rows, values, strict=True):
        if len(row.cells) > len(names):
            skipped.append(Skipped(row.line, row.text, f"{len(row.cells)} cells for {len(names)} columns"))
        elif (mol := _parse(row.cell(structures))) is None:
            skipped.append(Skipped(row.line, row.text, "bad SMILES"))
        elif value is None or abs(value) > torch.finfo(torch.float32).max:
            reason = "target is not a finite number" if row.cell(targets) else "missing target"
            skipped.append(Skipped(row.line, row.text, reason))
        else:
            molecules.append(_graph(mol, value))
    if not molecules:
        raise CsvError(f"no row is usable ({len(skipped)} skipped); the first is {skipped[0]}")
    return Dataset(molecules, skipped, names[targets] or f"column {targets + 1}")


def _rows(text: str, delimiter: str) -> list[_Row]:
    """Split the text into trimmed cells, without empty rows, comments and empty cells at the end of a row."""
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 0
    try:
        for record in reader:
            source = "".join(lines[start : reader.line_num]).strip()
            if "\n" in source and source.count('"') % 2:
                raise CsvError(f"line {start + 1} opens a quote that is never closed")
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            row = _Row(start + 1, source, cells)
            if cells and not (cells[0].startswith("# ") and not _is_data(row)):
                rows.append(row)
            start = reader.line_num
    except csv.Error as error:
        raise CsvError(f"line {start + 1} is not valid CSV ({error}); look for an unclosed quote") from None
    return rows


def _delimiter(text: str) -> str:
    """Return the delimiter under which most lines hold a molecule and a number; `csv.Sniffer` trips over SMILES."""
    lines = [line for line in text.splitlines() if line.strip()][:_SAMPLE_ROWS]
    scores = {mark: sum(_is_data(row) for line in lines for row in _rows(line, mark)) for mark in ",;\t|"}
    if not any(scores.values()):
        raise CsvError("found no row with a SMILES and a number, separated by a comma, semicolon, tab or bar")
    return max(scores, key=scores.__getitem__)


def _is_data(row: _Row) -> bool:
    return any(map(_is_number, row.cells)) and any(map(_parse, row.cells))


def _split_header(rows: list[_Row], smiles: str | int | None) -> tuple[list[str], list[_Row]]:
    """Return a name for each column (empty if it has none) and the rows below the header."""
    first = next((n for n, row in enumerate(rows) if _is_data(row)), 0)
    width = Counter(len(row.cells) for row in rows[first:]).most_common(1)[0][0]
    wanted = _folded(smiles) if isinstance(smiles, str) and not smiles.isdecimal() else "smiles"

    def rank(n: int) -> tuple[bool, int]:
        cells = rows[n].cells
        return wanted in map(_folded, cells), min(width, sum(bool(cell) and not _is_number(cell) for cell in cells))

    # Among equals the topmost wins, so a broken first row is reported and not taken for the header.
    candidates = [
        n
        for n, row in enumerate(rows[:first])
        if len(row.cells) > 1 and (rank(n)[0] or (rank(n)[1] > 1 and not _parse(row.cells[0])))
    ]
    if not candidates:
        return [""] * max(width, len(rows[first].cells)), rows
    header = max(candidates, key=rank)
    names, body = rows[header].cells, rows[header + 1 :]
    if width > len(names):
        raise CsvError(
            f"the header on line {rows[header].line} has {len(names)} cells but most rows have {width}; "
            "name every column, and quote values that contain the delimiter, such as decimal commas"
        )
    return names, body


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _listed(names: list[str], columns: list[int] | range) -> str:
    return ", ".join(f"{column + 1} ({names[column]!r})" if names[column] else str(column + 1) for column in columns)


def _column(names: list[str], choice: str | int, option: str) -> int:
    """Find a column by name, or else by number."""
    wanted = _folded(str(choice))
    matches = [column for column, name in enumerate(names) if isinstance(choice, str) and _folded(name) == wanted]
    if len(matches) > 1:
        raise CsvError(f"{option} {choice!r} fits columns {_listed(names, matches)}; give the number of one")
    if matches:
        return matches[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    raise CsvError(f"{option} {choice!r} is not a column; the columns are {_listed(names, range(len(names)))}")


def _only(names: list[str], columns: list[int], content: str, option: str) -> int:
    if len(columns) == 1:
        return columns[0]
    if columns:
        raise CsvError(f"several columns hold {content}; choose with {option}: {_listed(names, columns)}")
    raise CsvError(f"no column holds mostly {content}; choose with {option}: {_listed(names, range(len(names)))}")


def _mostly(flags: list[bool]) -> bool:
    return 0 < len(flags) <= 2 * sum(flags)


def _smiles_column(names: list[str], rows: list[_Row]) -> int:
    columns = range(len(names))
    found = [column for column in columns if _folded(names[column]) == "smiles"] or [
        column for column in columns if "smiles" in _folded(names[column])
    ]
    if not found:
        sample = rows[:_SAMPLE_ROWS]
        found = [n for n in columns if _mostly([_parse(row.cell(n)) is not None for row in sample if row.cell(n)])]
    return _only(names, found, "SMILES", "--smiles")


def _target_column(names: list[str], rows: list[_Row]) -> int:
    # One number is enough: if a target with many gaps did not count, an ID column would be chosen in its place.
    data = [row for row in rows[:_SAMPLE_ROWS] if _is_data(row)] + rows[_SAMPLE_ROWS:]
    found = [n for n in range(len(names)) if any(_is_number(row.cell(n)) for row in data)]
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


def _number(cell: str, decimal: str) -> float | None:
    """Read a number with this decimal mark; the other mark may group thousands."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if decimal == ",":
        cell = cell.translate(_SWAP_MARKS)
    return float(cell.replace(",", "")) if _NUMBER.fullmatch(cell) else None


def _is_number(cell: str) -> bool:
    return _number(cell, ".") is not None or _number(cell, ",") is not None


def _values(rows: list[_Row], column: int, decimal: str | None, delimiter: str) -> list[float | None]:
    """Read a column. Values such as 1,234 take their decimal mark from those that can be read only one way."""
    if decimal is not None:
        return [_number(row.cell(column), decimal) for row in rows]
    readings = [(_number(row.cell(column), "."), _number(row.cell(column), ",")) for row in rows]
    marks = {"," if point is None else "." for point, comma in readings if (point is None) != (comma is None)}
    values = []
    for row, (point, comma) in zip(rows, readings, strict=True):
        cell = row.cell(column)
        if point is None or comma is None or point == comma:
            values.append(comma if point is None else point)
        elif marks == {","}:
            values.append(comma)
        # Semicolons come from the locales in which 1.234 is over a thousand.
        elif marks == {"."} or (not marks and "." in cell and delimiter != ";"):
            values.append(point)
        else:
            raise CsvError(f"line {row.line}: {cell!r} may be {point:g} or {comma:g}; pass --decimal . or --decimal ,")
    return values


def _parse(smiles: str) -> Chem.Mol | None:
    # By default RDKit reads "CC O" as ethane with the name "O", and it drops non-ASCII characters at the ends.
    options = Chem.SmilesParserParams()
    options.parseName = False
    mol = Chem.MolFromSmiles(smiles, options) if smiles.isascii() else None
    return mol if mol is not None and mol.GetNumAtoms() else None


def _graph(mol: Chem.Mol, y: float) -> Molecule:
    atoms = [
        (
            atom.GetAtomicNum(),
            atom.GetTotalNumHs(includeNeighbors=True),
            atom.GetFormalCharge() + 3,
            atom.GetIsAromatic(),
            atom.GetDegree(),
            atom.IsInRing(),
        )
        for atom in mol.GetAtoms()
    ]
    edges = []
    for bond in mol.GetBonds():
        i, j, kind = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), _BONDS.get(bond.GetBondType(), len(_BONDS))
        edges += [(i, j, kind), (j, i, kind)]
    table = torch.tensor(edges, dtype=torch.int64).reshape(-1, 3).T.contiguous()
    # Rare extremes share the nearest category.
    x = torch.tensor(atoms).clamp(min=0).minimum(torch.tensor(ATOM_CATEGORIES) - 1)
    return Molecule(x, table[:2], table[2], torch.tensor(y), len(atoms))
