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
_MOST_ROWS = 16


def draw_timeline(picture: Picture, width: int = 77) -> Text:
    """Each character shows the phase that took most of its slice."""
    graph, timeline, names = picture
    used = sorted({core for lane in set(timeline.lanes) for core in lane if core < len(names)})
    shown = range(len(names)) if len(names) <= _MOST_ROWS else used[:: -(-len(used) // _MOST_ROWS)]
    margin = min(max([8, *(len(names[row]) for row in shown)]), 20)
    columns = width - margin - 1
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
    text.append(
        f"{'':{margin}} {format_seconds(timeline.makespan_s)}: F forward, I input gradient, W weight gradient, U update"
    )
    return text
