"""Numbers as spreadsheets write them, with either decimal mark."""

import re

from .files import FileError
from .tables import Row

# Thousands must be grouped in threes. pandas' `thousands=","` does not check that, and reads 1,5 as 15.
_NUMBER = re.compile(r"[+-]?((\d+|[1-9]\d{0,2}(?P<gap>[, '’])\d{3}((?P=gap)\d{3})*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_PLAIN_SIGNS = str.maketrans("\N{MINUS SIGN}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}", "-  ")
#: Accounting formats write -1.5 as (1.5) or 1.5-.
_LEDGER_NEGATIVE = re.compile(r"^\((.+)\)$|^(.+)-$")
_SWAP_MARKS = str.maketrans(",.", ".,")


def _number(cell: str, decimal: str) -> float | None:
    """Read a number with this decimal mark. The other mark, a space or an apostrophe may group thousands."""
    cell = _LEDGER_NEGATIVE.sub(r"-\1\2", cell.translate(_PLAIN_SIGNS))
    if decimal == ",":
        cell = cell.translate(_SWAP_MARKS)
    return float(re.sub("[, '’]", "", cell)) if _NUMBER.fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number under either decimal mark."""
    return any(_number(cell, decimal) is not None for decimal in ".,")


def read_numbers(rows: list[Row], column: int, decimal: str | None, delimiter: str) -> list[float | None]:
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
            raise FileError(f"line {row.line}: {cell!r} may be {point:g} or {comma:g}; pass --decimal . or --decimal ,")
    return values
