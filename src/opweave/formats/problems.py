"""Puts a schema's complaint in the user's terms: the entry by its name, and the key that was probably meant."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec.inspect


def explain(error: Exception, document: Any, schema: type) -> str:
    problem, _, path = str(error).rpartition(" - at `") if " - at `" in str(error) else (str(error), "", "$`")
    path = path.rpartition("$")[2].strip(".`")
    place = f"In {path}" if path else "At the top"
    if entry := re.match(r"(\w+)\[(\d+)\]", path):
        item = document[entry[1]][int(entry[2])]
        if isinstance(item, dict) and isinstance(item.get("name"), str):
            place += f" ({item['name']!r:.80})"
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        keys = set(_keys(msgspec.inspect.type_info(schema))) - {unknown[1]}
        return f"{place}: unknown key {unknown[1]!r:.80}.{suggestion(unknown[1], keys)}"
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return f"{place}: the key {missing[1]!r} is missing."
    return f"{place}: {problem[0].lower()}{problem[1:200]}."


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:200].lower(), known, n=1, cutoff=0.7)
    return f" Did you mean {close[0]!r}?" if close else ""


def _keys(kind: msgspec.inspect.Type) -> Iterator[str]:
    if isinstance(kind, msgspec.inspect.StructType):
        for field in kind.fields:
            yield field.name
            yield from _keys(field.type)
    elif isinstance(kind, msgspec.inspect.ListType):
        yield from _keys(kind.item_type)
    elif isinstance(kind, msgspec.inspect.UnionType):
        for member in kind.types:
            yield from _keys(member)
