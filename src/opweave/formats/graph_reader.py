"""Reads the graph file, as people write it too."""

import json
from typing import Any

import msgspec

from opweave.core.errors import OpweaveError
from opweave.formats.problems import explain
from opweave.formats.records import GRAPH_FORMAT, GRAPH_VERSION, GraphFile


def parse_json(data: bytes | str) -> Any:
    """Python's own parser, unlike the faster ones, reports a line, and lets us see NaN and repeated keys."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :].strip()
        cut_short = error.msg.startswith("Unterminated") or not rest or (len(rest) < 8 and rest[-1] not in "]}`")
        problem = "the file is cut short" if cut_short else error.msg
        raise OpweaveError(f"Not valid JSON at line {error.lineno}, column {error.colno}: {problem}.") from None
    except ValueError as error:
        raise OpweaveError(f"Not valid JSON: {error}.") from None


def check_version(document: dict[str, Any], newest: int, what: str) -> None:
    version = document.get("version", newest)
    if type(version) not in (int, float) or version % 1 or version < 1:
        raise OpweaveError(f"The version must be a whole number from 1, not {version!r:.60}.")
    if version > newest:
        raise OpweaveError(
            f"This {what} has format version {version}, newer than version {newest} that this opweave reads. "
            "Upgrade opweave."
        )
    document["version"] = newest


def read_graph_file(data: bytes) -> GraphFile:
    document = parse_json(data)
    if not isinstance(document, dict) or not document.keys() & {"format", "ops"}:
        raise OpweaveError(f'This JSON is neither a trace nor a graph, which begins {{"format": "{GRAPH_FORMAT}".')
    if document.get("format", GRAPH_FORMAT) != GRAPH_FORMAT:
        raise OpweaveError(f'The format is {document["format"]!r:.60}, but a graph has "{GRAPH_FORMAT}".')
    check_version(document, GRAPH_VERSION, "graph")
    try:
        file = msgspec.convert(document, GraphFile, str_keys=True)
        if b"\\u" in data:
            msgspec.json.encode(file)
        return file
    except UnicodeError:
        raise OpweaveError("A \\u escape holds half of a character (a lone surrogate).") from None
    except msgspec.ValidationError as error:
        raise OpweaveError(explain(error, document, GraphFile)) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                owner = f" in {fields['name']!r:.60}" if "name" in fields else ""
                raise OpweaveError(f"The key {key!r:.60} appears twice{owner}.")
            seen.add(key)
    return fields
