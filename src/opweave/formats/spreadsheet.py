"""Finding the header and the rows of a CSV file as people save it.

The header is the row, under any delimiter, that the caller recognises best; what stands above it is a title.
`spreadsheet_numbers` reads the cells.
"""

import csv
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opweave.core.errors import OpweaveError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES, _HEADER_WITHIN_CHARACTERS = 200, 2**16
_MAX_HEADER_LINES = 20  # A quoted heading may be wrapped.
_MAX_COLUMNS = 16384  # A spreadsheet's own limit.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_DECLARED_DELIMITER = re.compile(r'\s*"?sep=(.)', re.IGNORECASE)
_COMMENT = re.compile(r"#(?!\d|N/A|[A-Z/0]+[!?])|//")  # "#1" is a name, and "#DIV/0!" a failed formula.
_RULE = re.compile(r"[:+]?[-=_]{2,}[-=_:+]*|```\w*")  # As in Markdown.
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))


@dataclass(frozen=True, slots=True)
class Header:
    line: int
    delimiter: str
    headings: tuple[str, ...]
    score: float


@dataclass(frozen=True, slots=True)
class SheetRow:
    line: int
    cells: tuple[str, ...]  # One per heading.


def heading_words(heading: str) -> list[str]:
    """The lower-case words of "Forward (ms)", "forward-ms" or "forwardMs"."""
    plain = unicodedata.normalize("NFKC", heading).replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", plain).lower())


def quoted(cell: str) -> str:
    """A cell as a message shows it: short, and on one line."""
    return repr(cell if len(cell) <= 60 else cell[:57] + "...")


def find_header(text: str, score: Callable[[Sequence[str]], float]) -> Header | None:
    """The first of the rows with the best score, if that is above zero."""
    lines = _split_lines(text[:_HEADER_WITHIN_CHARACTERS])[:_HEADER_WITHIN_LINES]
    declared = _DECLARED_DELIMITER.match(text[:100])
    delimiters = _DELIMITERS
    if declared and declared[1] not in '"\r\n':
        delimiters = declared[1] + delimiters
    best = None
    for start, delimiter in itertools.product(range(len(lines)), delimiters):
        if delimiter not in "".join(lines[start : start + 2]):
            continue
        try:  # Each line starts afresh, so that a stray quote in a title cannot swallow the header.
            cells = next(
                csv.reader(lines[start : start + _MAX_HEADER_LINES], delimiter=delimiter, skipinitialspace=True)
            )
        except csv.Error:
            continue
        headings = tuple(map(_clean, cells[:_MAX_COLUMNS]))
        points = score(headings)
        # A comment that lists the columns gives way to the real header.
        if best is None or points > best.score or (points == best.score and _COMMENT.match(lines[best.line - 1])):
            best = Header(start + 1, delimiter, headings, points)
    return best if best and best.score > 0 else None


def read_rows(text: str, header: Header, notes: list[str]) -> list[SheetRow]:
    """The rows of data under the header. What is left out or filled in is added to `notes`."""
    width = len(header.headings)
    named_width = max(index for index, heading in enumerate(header.headings, 1) if heading)
    records = list(itertools.islice(_records(text, header), 1, None))
    last_data_line = max((line for line, cells in records if sum(map(bool, cells)) > 1), default=0)
    rows: list[SheetRow] = []
    skipped: list[int] = []
    short: list[int] = []
    after_gap = False
    for line, cells in records:
        filled = [cell for cell in cells if cell]
        if not filled:
            after_gap = line > last_data_line
        elif all(map(_RULE.fullmatch, filled)) or tuple(cells) == header.headings:
            continue
        elif _COMMENT.match(cells[0]) or (line > last_data_line and (after_gap or _is_prose(filled[0]))):
            skipped.append(line)
        elif any(cells[named_width:]):
            hint = ", or put quotes around numbers and names that hold a comma" if header.delimiter == "," else ""
            raise OpweaveError(
                f"line {line} has {len(cells)} cells, but the header on line {header.line} names {named_width}: "
                f"give every column a heading{hint}."
            )
        else:
            if len(cells) < named_width:
                if line == records[-1][0] and not text.endswith(("\n", "\r")) and not short:
                    raise OpweaveError(
                        f"line {line} ends after {len(cells)} of {named_width} cells, as if the file were cut short: "
                        "complete the row."
                    )
                short.append(line)
            rows.append(SheetRow(line, tuple((cells + [""] * width)[:width])))
    if skipped:
        notes.append(f"Comments are ignored ({line_list(skipped)}).")
    if short:
        notes.append(f"Rows shorter than the header are read as ending in empty cells ({line_list(short)}).")
    return rows


def _records(text: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each record from the header on, with the line on which it starts."""
    lines = _split_lines(text)[header.line - 1 :]
    # Only a quote that is never closed makes a record reach into the added line.
    reader = csv.reader([*lines, "\n"], delimiter=header.delimiter, skipinitialspace=True)
    while reader.line_num < len(lines):
        line = header.line + reader.line_num
        try:
            cells = next(reader)
        except csv.Error as error:
            raise OpweaveError(f"line {line} is not valid CSV ({error}): check its quotes.") from None
        if reader.line_num > len(lines):
            raise OpweaveError(f"line {line} opens a quote that is never closed: close or remove it.")
        yield line, [_clean(cell) for cell in cells]


def _split_lines(text: str) -> list[str]:
    return _LINE.findall(_COLOUR_CODE.sub("", text))


def _clean(cell: str) -> str:
    cell = cell.translate(_INVISIBLE).strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell  # Exports protect text as ="007".


def _is_prose(cell: str) -> bool:
    return len(cell.split()) > 2 or ": " in cell


def line_list(numbers: list[int]) -> str:
    return f"line {numbers[0]}" + (f" and {len(numbers) - 1} more" if len(numbers) > 1 else "")
