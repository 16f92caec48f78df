"""Reading a spreadsheet's numbers, whichever marks it uses for decimals and thousands.

Most numbers can be read in one way only. One such as 1,234 follows the other numbers of its column, or else those
of the file, or else is refused.
"""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opweave.core.errors import OpweaveError
from opweave.formats.spreadsheet import Header, SheetRow, quoted

_QUANTITY = re.compile(r"'?([+-]?)([.,]?[0-9](?:[0-9.,' _]*[0-9])?[.,]?)(e[+-]?[0-9]+)? ?([a-z]*)")
_MAX_CELL_LENGTH = 100
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2019": "'", "\N{GREEK SMALL LETTER MU}": "u"})
_GROUPED = r"[1-9][0-9]{0,2}(?P<mark>[%s' _])(?:[0-9]{2,3}(?P=mark))*[0-9]{3}"  # Pairs, as in India's 12,34,567.
_DIGITS_BY_DECIMAL_MARK = {
    mark: re.compile(rf"(?:[0-9]*|{_GROUPED % other})(?:[{mark}][0-9]*)?") for mark, other in (".,", ",.")
}


@dataclass(frozen=True, slots=True)
class Measure:
    """What a column holds."""

    scales: Mapping[str, float]  # By the lower-case unit that a heading or a cell names.
    example_unit: str
    is_whole: bool = False  # True if a value in a unit of scale 1 has no fraction.


@dataclass(frozen=True, slots=True)
class NumberColumn:
    index: int
    measure: Measure
    unit: str  # The heading's, or empty.


@dataclass(frozen=True, slots=True)
class _Quantity:
    by_decimal_mark: dict[str, float]  # Under each mark that makes it a number.
    scale: float


def read_numbers(header: Header, rows: Sequence[SheetRow], columns: Sequence[NumberColumn]) -> list[list[float | None]]:
    """For each row, its finite, non-negative values in those columns, scaled; None for an empty cell."""
    quantities = [[_parse(header, row, column) for column in columns] for row in rows]
    column_marks = [_proven_marks([cells[at] for cells in quantities]) for at in range(len(columns))]
    file_marks = set[str]().union(*column_marks)
    return [
        [
            _settle(cell, marks or file_marks, header, row, column) if cell else None
            for cell, marks, column in zip(cells, column_marks, columns, strict=True)
        ]
        for row, cells in zip(rows, quantities, strict=True)
    ]


def _parse(header: Header, row: SheetRow, column: NumberColumn) -> _Quantity | None:
    cell = row.cells[column.index]
    if cell in ("", "-", "\N{EN DASH}", "\N{EM DASH}"):
        return None
    match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES).lower()[:_MAX_CELL_LENGTH])
    readings = {}
    if match and len(cell) < _MAX_CELL_LENGTH:
        sign, digits, exponent, unit = match.groups("")
        for mark, pattern in _DIGITS_BY_DECIMAL_MARK.items():
            parts = pattern.fullmatch(digits)
            if parts and not (exponent and parts["mark"]):
                readings[mark] = float(sign + re.sub(f"[^0-9{mark}]", "", digits).replace(",", ".") + exponent)
    if not readings:
        raise _refusal(header, row, column, "is not a number: write one such as 1.5")
    if min(readings.values()) < 0:
        raise _refusal(header, row, column, "is negative: write zero or more")
    scale = column.measure.scales.get(unit or column.unit)
    if scale is None:
        cause = "has an unknown unit" if unit else "has no unit"
        remedy = f"name one such as {column.measure.example_unit} in the {'cell' if unit else 'heading'}"
        raise _refusal(header, row, column, f"{cause}: {remedy}")
    if not math.isfinite(max(readings.values()) * scale):
        raise _refusal(header, row, column, "is too large: write a finite number")
    return _Quantity(readings, scale)


def _proven_marks(cells: Sequence[_Quantity | None]) -> set[str]:
    return {mark for cell in cells if cell and len(cell.by_decimal_mark) == 1 for mark in cell.by_decimal_mark}


def _settle(cell: _Quantity, marks: set[str], header: Header, row: SheetRow, column: NumberColumn) -> float:
    readings = cell.by_decimal_mark
    fraction, thousands = min(readings.values()), max(readings.values())
    if fraction == thousands:
        return abs(fraction) * cell.scale
    if not marks and header.delimiter == "," and readings["."] == fraction:
        marks = {"."}
    value = readings[next(iter(marks))] if len(marks) == 1 else None
    if column.measure.is_whole and cell.scale == 1 and not fraction.is_integer():
        value = None if value == fraction else thousands  # The file's marks and the column's meaning must agree.
    if value is None:
        raise _refusal(
            header,
            row,
            column,
            f"is ambiguous, as its mark may separate decimals or thousands: write {thousands:.0f} or {fraction:.4f}",
        )
    return value * cell.scale


def _refusal(header: Header, row: SheetRow, column: NumberColumn, complaint: str) -> OpweaveError:
    heading, cell = header.headings[column.index], row.cells[column.index]
    return OpweaveError(f"line {row.line}, column {quoted(heading)}: {quoted(cell)} {complaint}.")
