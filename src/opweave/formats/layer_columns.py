"""The columns of a layer table, and which headings mean them."""

import difflib
import functools
from collections.abc import Sequence
from dataclasses import replace

from opweave.core.errors import OpweaveError
from opweave.core.units import BYTES_PER_UNIT
from opweave.formats.spreadsheet import Header, SheetRow, heading_words, quoted
from opweave.formats.spreadsheet_numbers import Measure, NumberColumn

_TIME = Measure(
    {
        unit: scale
        for short, long, scale in (("", "", 1.0), ("m", "milli", 1e-3), ("u", "micro", 1e-6), ("n", "nano", 1e-9))
        for unit in (f"{short}s", f"{short}sec", f"{long}seconds")
    },
    example_unit="ms",
)
_SIZE = Measure(BYTES_PER_UNIT | {"bytes": 1}, example_unit="bytes or MiB", is_whole=True)
TIME_COLUMNS = ("forward_ms", "backward_ms", "input_grad_ms", "weight_grad_ms")
_SIZE_COLUMNS = ("parameter_bytes", "output_bytes", "saved_bytes", "saved_for_weight_bytes")
_MEASURES = dict.fromkeys(TIME_COLUMNS, _TIME) | dict.fromkeys(_SIZE_COLUMNS, _SIZE)
_STEMS = {column: "".join(column.split("_")[:-1]) for column in _MEASURES}
_COLUMNS = ("name", *_MEASURES)
_OTHER_WORDS = {  # They name a column only if no heading has its own name.
    "name": ("layer", "layers", "module", "block"),
    "forward": ("fwd", "fw"),
    "backward": ("bwd", "bw"),
    "parameter": ("param", "params", "weights"),
    "output": ("activation", "activations", "outputs"),
}
_FILLER_WORDS = ("time", "size", "in")
_MISSPELT, _RELATED = 0.8, 0.55  # Likeness from which a heading is refused, or offered for a missing column.


def header_score(headings: Sequence[str]) -> float:
    """How much a row looks like a layer table's header: zero unless it has two headings and names a quantity."""
    # Statements of TOML, JSON, Python and protobuf text can hold the same words.
    short = [heading for heading in headings[:200] if 0 < len(heading) < 60 and not set(heading) & set('={}":')]
    likeness: dict[str, float] = {}
    for heading in short:
        ratio, column = _closest(heading, _COLUMNS)
        if ratio >= _MISSPELT:
            likeness[column] = max(ratio, likeness.get(column, 0))
    is_table = len(short) > 1 and (likeness.keys() - {"name"} or (likeness and any(map(_is_time, short))))
    return sum(likeness.values()) if is_table else 0


def merge_units_row(header: Header, rows: list[SheetRow]) -> tuple[Header, list[SheetRow]]:
    """Moves a first row that holds units, such as "ms", into the headings."""
    units = ["".join(heading_words(cell)) for cell in rows[0].cells] if rows else []
    is_unit = [unit in _TIME.scales or unit in _SIZE.scales for unit in units]
    if sum(is_unit) < 2 or any(character.isdigit() for unit in units for character in unit):
        return header, rows
    headings = (
        f"{heading} ({unit})" if named else heading
        for heading, unit, named in zip(header.headings, units, is_unit, strict=True)
    )
    return replace(header, headings=tuple(headings)), rows[1:]


def match_columns(header: Header, rows: Sequence[SheetRow], notes: list[str]) -> tuple[int, dict[str, NumberColumn]]:
    """The position of the names, and the columns of numbers under their documented names."""
    found: dict[str, tuple[int, str]] = {}
    others, named = [], {_meaning(heading)[0] for heading in header.headings}
    for index, heading in enumerate(header.headings):
        column, unit = _meaning(heading)
        if not column and (guess := _meaning(_in_usual_words(heading)))[0] not in named:
            column, unit = guess
            named.add(column)
            if column == "output_bytes":
                notes.append(
                    f"Column {quoted(heading)} is read as what a layer hands on; saved_bytes gives what it keeps."
                )
        if column in found:
            raise OpweaveError(
                f"line {header.line}: columns {found[column][0] + 1} and {index + 1} are both {column}: remove one."
            )
        if column:
            found[column] = index, unit
        elif heading or any(row.cells[index] for row in rows):
            others.append(heading)
    _check_complete(header, set(found), others)
    if others:
        listed = ", ".join(quoted(heading) if heading else "one without a heading" for heading in others[:10])
        notes.append(f"These columns are ignored: {listed}{' and more' if len(others) > 10 else ''}.")
    name_index, _ = found.pop("name")
    columns = {column: NumberColumn(index, _MEASURES[column], unit) for column, (index, unit) in found.items()}
    for column, number_column in columns.items():
        if column in TIME_COLUMNS and _TIME.scales.get(number_column.unit, 1e-3) != 1e-3:
            notes.append(f"Column {quoted(header.headings[number_column.index])} is read in {number_column.unit}.")
    return name_index, columns


def _check_complete(header: Header, found: set[str], others: list[str]) -> None:
    absent = tuple(column for column in _COLUMNS if column not in found)
    if absent:
        misspelt = []
        for heading in others:
            ratio, column = _closest(heading[:60], absent)
            if ratio >= _MISSPELT and ratio >= _closest(heading[:60], _COLUMNS)[0]:
                misspelt.append(f"unknown column {quoted(heading)}; did you mean {column}?")
        if misspelt:
            raise OpweaveError(f"line {header.line}: {' And '.join(misspelt)}")
    halves = ["input_grad_ms", "weight_grad_ms"]
    backward = halves if "backward_ms" not in found and found.intersection(halves) else ["backward_ms"]
    for column in ("name", "forward_ms", *backward):
        if column not in found:
            ratio, heading = max(((_closest(other[:60], (column,))[0], other) for other in others), default=(0, ""))
            if column == "name" and others and header.headings[0] == others[0]:
                ratio, heading = 1, others[0]
            raise OpweaveError(
                f"line {header.line}: there is no column {column}, and a layer table needs name, forward_ms, and "
                "either backward_ms or both input_grad_ms and weight_grad_ms"
                + (f"; did you mean {column} for {quoted(heading)}?" if ratio >= _RELATED else ".")
            )


def _meaning(heading: str) -> tuple[str, str]:
    """The column that a heading names and its unit; either may be empty."""
    words = [word for word in heading_words(heading) if word not in _FILLER_WORDS]
    joined = "".join(words).replace("gradient", "grad")
    if joined in ("name", "layername"):
        return "name", ""
    for column, stem in _STEMS.items():
        if not joined.startswith(stem):
            continue
        unit = joined.removeprefix(stem)
        scales = _MEASURES[column].scales
        if unit in ("s", "mss") and words[-1] != "s":  # "Backwards" is not in seconds.
            continue
        if unit in scales or (not unit and column in TIME_COLUMNS):
            return column, unit
        for prefix in ("s", "bytes") if column in _SIZE_COLUMNS else ("ms",):  # "Parameters (MB)", "Saved bytes (MiB)"
            if unit.removeprefix(prefix) in scales:
                return column, unit.removeprefix(prefix)
    return "", ""


def _in_usual_words(heading: str) -> str:
    usual = {other: word for word, others in _OTHER_WORDS.items() for other in others}
    return " ".join(usual.get(word, word) for word in heading_words(heading))


def _is_time(heading: str) -> bool:
    return heading_words(heading)[-1:] == ["ms"]


@functools.lru_cache(maxsize=1024)
def _closest(heading: str, columns: tuple[str, ...]) -> tuple[float, str]:
    """The likeness, from 0 to 1, of the column that is most like the heading, and that column."""
    for likeness, spelling in ((1, heading), (_MISSPELT, _in_usual_words(heading))):
        if (column := _meaning(spelling)[0]) in columns:
            return likeness, column
    words = heading_words(heading)
    if not any(map(str.isalpha, words)):
        return 0, columns[0]
    return max((_likeness(words, column), column) for column in columns)


def _likeness(words: list[str], column: str) -> float:
    if column == "name" and sorted("".join(words)) == sorted(column):
        return _MISSPELT  # Two swapped letters are much of so short a word.
    if column in _MEASURES and words[-1] in _MEASURES[column].scales:
        words = [*words[:-1], column.rpartition("_")[2]]  # Any unit of the right kind is as good as the usual one.
    elif column in _SIZE_COLUMNS and "".join(words) == _STEMS[column]:
        return _MISSPELT
    return difflib.SequenceMatcher(None, "".join(words), column.replace("_", "")).ratio()
