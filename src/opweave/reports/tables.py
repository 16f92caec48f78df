"""What all reports share: text that stays text, and plain tables."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rich.table import Table
from rich.text import Text

from opweave.core.text import printable

Item = TypeVar("Item")


def first_and_last(items: Sequence[Item], most: int, gap: Callable[[int], Item]) -> list[Item]:
    """Of too many, the first ones, a stand-in for a count of others, and the last."""
    if len(items) <= most + 1:
        return list(items)
    return [*items[: most - 1], gap(len(items) - most), items[-1]]


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def summary(rows: Iterable[tuple[str, str]], notes: Iterable[str] = ()) -> Table:
    result = Table(box=None, show_header=False, pad_edge=False)
    result.add_column(style="bold")
    result.add_column(overflow="fold")
    for row in [*rows, *(("note", note) for note in notes)]:
        result.add_row(*map(plain, row))
    return result
