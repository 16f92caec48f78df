"""Any report as one HTML page that opens offline: its text and tables as they are, and its figures drawn.

Names reach the page only as escaped text or inside JSON, and its policy forbids it every request.
"""

from collections.abc import Iterator
from html import escape
from importlib.resources import files
from itertools import zip_longest
from typing import Any

import msgspec
from rich.console import Group
from rich.table import Table

from opweave.core.files import FilePath, write_atomically
from opweave.reports.figures import Figure, Figures

_STYLES = ("uplot/uPlot.min.css", "page.css")
_SCRIPTS = ("uplot/uPlot.iife.min.js", "shared.js", "timeline.js", "chart.js")
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'"


def save_page(path: FilePath, report: Any) -> None:
    write_atomically(path, page_of(report).encode(errors="replace"))


def framed(report: Any) -> str:
    """For a notebook. The frame keeps the page's styles and scripts apart from the notebook's."""
    looks = 'title="opweave report" style="width: 100%; height: 900px; border: 0; resize: vertical"'
    return f'<iframe {looks} sandbox="allow-scripts" srcdoc="{escape(page_of(report))}"></iframe>'


def page_of(report: Any) -> str:
    """The report's first text is its finding."""
    figures: list[Figure] = []
    body, title = [], ""
    for part in _parts(report):
        if isinstance(part, Figures):
            for figure in filter(None, part.make()):
                body.append(f'<section id="figure-{len(figures)}"><h2>{escape(figure["title"])}</h2></section>')
                figures.append(figure)
        elif isinstance(part, Table):
            body.append(_table(part))
        elif text := escape(str(part)):
            tag = "p" if not getattr(part, "style", "") else "h2" if title else "h1"
            body.append(f"<{tag}>{text}</{tag}>")
            title = title or text
    data = msgspec.json.encode(figures).decode().replace("<", r"\u003c")
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>opweave: {title}</title>\n<style>{_inlined(_STYLES)}</style>",
            "<main>\n<header>opweave</header>",
            *body,
            "<noscript>The figures need JavaScript.</noscript>\n</main>",
            f'<script type="application/json" id="figures">{data}</script>',
            f'<script type="module">/* uPlot\n{_inlined(["uplot/LICENSE"])}*/',
            f"{_inlined(_SCRIPTS)}\ndrawFigures();</script>",
            "</html>\n",
        ]
    )


def _parts(item: Any) -> Iterator[Any]:
    if hasattr(item, "__rich__"):
        yield from _parts(item.__rich__())
    elif isinstance(item, Group):
        for part in item.renderables:
            yield from _parts(part)
    else:
        yield item


def _table(table: Table) -> str:
    def row(cells: Any, tags: Any) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell, tag in zip(cells, tags, strict=True))

    count = len(table.columns)
    tags = ["td"] * count if table.show_header else ["th", "td"]
    rows = [row([column.header for column in table.columns], ["th"] * count)] * table.show_header
    rows += [row(cells, tags) for cells in zip_longest(*(column.cells for column in table.columns), fillvalue="")]
    kind = "columns" if table.show_header else "summary"
    return f'<div class="{kind}"><table>{"".join(rows)}</table></div>' if table.row_count else ""


def _inlined(names: Any) -> str:
    return "\n".join((files("opweave.reports") / "web" / name).read_text(encoding="utf-8") for name in names)
