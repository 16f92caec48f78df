"""A timeline for the terminal: a row per core or device, a character per slice of time."""

from rich.text import Text

from opweave.core.picture import Picture
from opweave.core.text import printable
from opweave.core.units import format_seconds

_MARKS = {
    "forward": ("F", "blue"),
    "input_grad": ("I", "red"),
    "weight_grad": ("W", "yellow"),
    "update": ("U", "green"),
    "idle": (".", "bright_black"),
}
_TITLES = {"forward": "forward", "input_grad": "input gradient", "weight_grad": "weight gradient", "update": "update"}
_MOST_ROWS, _WIDTH = 16, 77


def draw_timeline(picture: Picture) -> Text:
    """Each character shows the phase that took most of its slice."""
    graph, timeline, names = picture
    used = sorted({core for lane in set(timeline.lanes) for core in lane if core < len(names)})
    shown = list(range(len(names)))
    if len(names) > _MOST_ROWS:
        shown = sorted({*used[:: -(-len(used) // _MOST_ROWS)], used[-1]})
    margin = min(max([8, *(len(names[row]) for row in shown)]), 20)
    columns = _WIDTH - margin - 1
    slice_s = timeline.makespan_s / columns or 1.0
    cells = {core: [dict.fromkeys(_MARKS, 0.0) for _ in range(columns)] for core in shown}
    for op, start_s, end_s, lane in zip(graph.ops, timeline.start_s, timeline.end_s, timeline.lanes, strict=True):
        for column in range(int(start_s / slice_s), min(int(end_s / slice_s) + 1, columns)):
            seconds = min(end_s, (column + 1) * slice_s) - max(start_s, column * slice_s)
            for core in cells.keys() & lane:
                cells[core][column][op.phase] += seconds
    text = Text()
    for core, row in cells.items():
        text.append(f"{printable(names[core]):<{margin}.{margin}} ")
        for cell in row:
            phase = "idle" if sum(cell.values()) < slice_s / 2 else max(cell, key=cell.__getitem__)
            text.append(*_MARKS[phase])
        text.append("\n")
    phases = {op.phase for op in graph.ops}
    key = ", ".join(f"{_MARKS[phase][0]} {title}" for phase, title in _TITLES.items() if phase in phases)
    text.append(f"{'':{margin}} {format_seconds(timeline.makespan_s)}: {key}")
    return text
