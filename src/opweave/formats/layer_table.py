"""Reading a layer table: a CSV with a row per layer, in forward order.

Each row becomes three operators that share a device. A forward reads the forward before it; the input gradient and
the weight gradient both read their own forward and the input gradient of the next row.
"""

import math
import re
from dataclasses import dataclass

from opweave.core.errors import OpweaveError
from opweave.core.graph import Phase
from opweave.formats.layer_columns import TIME_COLUMNS, header_score, match_columns, merge_units_row
from opweave.formats.limits import MAX_OPS
from opweave.formats.records import FileOp, GraphFile, Source
from opweave.formats.spreadsheet import find_header, quoted, read_rows
from opweave.formats.spreadsheet_numbers import read_numbers

_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|overall)( .*|:)?|", re.IGNORECASE)
_ROUNDING = 0.01  # How far a sum may be from its rounded parts, relatively.


@dataclass(frozen=True, slots=True)
class _Layer:
    line: int
    name: str
    values: dict[str, float]  # Of the cells that are filled, by column; in seconds and bytes.


def is_layer_table(text: str) -> bool:
    return not _JSON_START.match(text) and find_header(text, header_score) is not None


def read_layer_table(text: str) -> GraphFile:
    header = find_header(text, header_score)
    if header is None:
        raise OpweaveError("no header was found: start the table with a line such as name,forward_ms,backward_ms.")
    if max(text.count("\n"), text.count("\r")) > MAX_OPS // 3:
        raise OpweaveError(f"the table has more than {MAX_OPS // 3:,} lines: merge layers.")
    notes: list[str] = []
    header, rows = merge_units_row(header, read_rows(text, header, notes))
    name_index, columns = match_columns(header, rows, notes)
    layers = [
        _Layer(
            row.line,
            row.cells[name_index],
            {column: value for column, value in zip(columns, values, strict=True) if value is not None},
        )
        for row, values in zip(rows, read_numbers(header, rows, list(columns.values())), strict=True)
    ]
    layers = _without_totals(layers, notes)
    if not layers:
        raise OpweaveError(f"there are no layers under the header on line {header.line}: add a row for each.")
    _check_names(layers)
    neighbours = zip(layers, [None, *layers[:-1]], [*layers[1:], None], strict=True)
    return GraphFile(
        source=Source(kind="layer table", times="given", counts={"layers": len(layers)}, notes=notes),
        ops=[op for layer, previous, following in neighbours for op in _ops(layer, previous, following)],
    )


def _without_totals(layers: list[_Layer], notes: list[str]) -> list[_Layer]:
    """Leaves out rows that are called a total, or nothing, and that are the sum of the others."""
    sums: dict[str, float] = {}
    for layer in layers:
        if not _TOTAL.fullmatch(layer.name):
            for column, value in layer.values.items():
                sums[column] = sums.get(column, 0) + value
    kept = []
    for layer in layers:
        if _TOTAL.fullmatch(layer.name):
            compared = [column for column in layer.values if column in TIME_COLUMNS] or list(layer.values)
            if compared and all(_agree(layer.values[column], sums.get(column, math.inf)) for column in compared):
                notes.append(f"Line {layer.line} is the total of the other rows, and is left out.")
                continue
            if layer.name.lower() != "sum":  # That is a common operator.
                notes.append(f"{quoted(layer.name)} on line {layer.line} is not the others' sum, so it is a layer.")
        kept.append(layer)
    return kept


def _agree(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING)


def _check_names(layers: list[_Layer]) -> None:
    lines: dict[str, int] = {}
    for layer in layers:
        if not layer.name:
            raise OpweaveError(f"line {layer.line} has no name: give every layer one.")
        if lines.setdefault(layer.name, layer.line) != layer.line:
            raise OpweaveError(
                f"line {layer.line} has a duplicate name, {quoted(layer.name)}, as on line {lines[layer.name]}: "
                "give every layer its own."
            )


def _times_s(layer: _Layer) -> tuple[float, float, float]:
    """Forward, input gradient and weight gradient."""
    forward, backward, input_grad, weight_grad = map(layer.values.get, TIME_COLUMNS)
    place = f"line {layer.line} ({quoted(layer.name)})"
    if forward is None:
        raise OpweaveError(f"{place} has no forward_ms: write a time, or 0.")
    if backward is None:
        if input_grad is None and weight_grad is None:
            raise OpweaveError(f"{place} has no backward_ms, nor input_grad_ms and weight_grad_ms: write a time, or 0.")
        if input_grad is None or weight_grad is None:
            missing = "input_grad_ms" if input_grad is None else "weight_grad_ms"
            raise OpweaveError(f"{place} has no {missing}: write a time, or 0.")
        return forward, input_grad, weight_grad
    if input_grad is None:
        input_grad = backward / 2 if weight_grad is None else max(0, backward - weight_grad)
    if weight_grad is None:
        weight_grad = max(0, backward - input_grad)
    if not _agree(input_grad + weight_grad, backward):
        raise OpweaveError(
            f"{place} has backward_ms {backward * 1e3:g}, but input_grad_ms and weight_grad_ms add up to "
            f"{(input_grad + weight_grad) * 1e3:g}: correct them, or keep only one form."
        )
    return forward, input_grad, weight_grad


def _ops(layer: _Layer, previous: _Layer | None, following: _Layer | None) -> list[FileOp]:
    phases: tuple[Phase, ...] = ("forward", "input_grad", "weight_grad")
    forward, input_grad, weight_grad = (
        FileOp(name=f"{layer.name}/{phase}", seconds=seconds, phase=phase, layer=layer.name, colocate=layer.name)
        for phase, seconds in zip(phases, _times_s(layer), strict=True)
    )
    forward.output_bytes = layer.values.get("output_bytes", 0)
    forward.parameter_bytes = layer.values.get("parameter_bytes", 0)
    forward.saved_bytes = layer.values.get("saved_bytes", 0)
    forward.saved_for_weight_bytes = layer.values.get("saved_for_weight_bytes", 0)
    forward.memory_bytes = forward.parameter_bytes + forward.saved_bytes
    if previous:
        forward.inputs = [f"{previous.name}/forward"]
        input_grad.output_bytes = previous.values.get("output_bytes", 0)
    for gradient in (input_grad, weight_grad):
        gradient.inputs = [forward.name, f"{following.name}/input_grad"] if following else [forward.name]
    return [forward, input_grad, weight_grad]
