"""What all reports share: plain tables, and saving as a page."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from opweave.core.files import FilePath, write_atomically
from opweave.core.text import printable


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def summary(rows: Iterable[tuple[str, str]]) -> Table:
    result = Table(box=None, show_header=False, pad_edge=False)
    result.add_column(style="bold")
    result.add_column(overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def save_page(path: FilePath, content: RenderableType) -> None:
    """One HTML file that opens offline."""
    console = Console(file=io.StringIO(), width=110, record=True, force_jupyter=False)
    console.print(content)
    write_atomically(path, console.export_html(inline_styles=True).encode(errors="replace"))
