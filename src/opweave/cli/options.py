"""The arguments that commands share."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from opweave.core.errors import OpweaveError
from opweave.core.files import write_atomically
from opweave.core.units import parse_seconds
from opweave.formats.limits import MAX_QUANTITY

GraphPath = Annotated[
    Path, typer.Argument(metavar="FILE", help="A graph, profile, layer table, trace, model or config.json.")
]
CostsPath = Annotated[Path | None, typer.Option("--costs", help="A trace whose measured times replace the graph's.")]
BytesPerParameter = Annotated[
    float | None, typer.Option(help="A weight with its gradient and optimizer state. Else the profile's, or 16.")
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=SIZE", help="An ONNX model's dynamic axis, once for each.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Html = Annotated[Path | None, typer.Option(help="Save the report as one HTML page, with its figures.")]
Output = Annotated[Path | None, typer.Option(help="Save the result as JSON.")]
Trace = Annotated[Path | None, typer.Option(help="Save a Chrome trace for Perfetto.")]
_MOST_BYTES_PER_PARAMETER = 1024


def check_count(flag: str, count: int | None, most: int = 2**20) -> None:
    if count is not None and not 1 <= count <= most:
        raise OpweaveError(f"{flag} must be from 1 to {most:,}, not {count}.")


def check_bytes_per_parameter(size: float | None) -> None:
    if size is not None and not 0 < size <= _MOST_BYTES_PER_PARAMETER:
        raise OpweaveError(
            f"--bytes-per-parameter must be above 0 and at most {_MOST_BYTES_PER_PARAMETER}, not {size}."
        )


def check_choice(flag: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise OpweaveError(f"{flag} must be one of {', '.join(choices)}; not {value!r}.")


def parse_shapes(texts: Sequence[str] | None) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in texts or ():
        if not (match := re.fullmatch(r"\s*(.+?)\s*=\s*([0-9]{1,9})\s*", text)) or not int(match[2]):
            raise OpweaveError(f"--shape takes an axis and a size from 1, such as batch=32; not {text!r}.")
        if sizes.setdefault(match[1], int(match[2])) != int(match[2]):
            raise OpweaveError(f"--shape gives {match[1]!r} two sizes.")
    return sizes


def parse_time_s(flag: str, text: str) -> float:
    if (seconds := parse_seconds(text, flag)) > MAX_QUANTITY:
        raise OpweaveError(f"{flag} is too large: {text!r}.")
    return seconds


def show(report: Any, facts: dict[str, Any], as_json: bool, html: Path | None, output: Path | None = None) -> None:
    """`output` gets the facts as JSON."""
    import json

    import msgspec
    from rich.console import Console

    from opweave.reports.page import save_page

    if output:
        write_atomically(output, msgspec.json.encode(facts))
    if html:
        save_page(html, report)
    if as_json:
        print(json.dumps(facts, allow_nan=False))
    else:
        Console(highlight=False).print(report)
