"""What all reports share: text that stays text, and plain tables."""

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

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
