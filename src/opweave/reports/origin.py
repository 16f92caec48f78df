"""How far to trust a result that comes from a file. Every output carries this."""

from typing import Any

from opweave.core.estimates import ESTIMATE_NOTE
from opweave.formats.records import Source


def notes_of(source: Source) -> list[str]:
    unsaid = source.times == "estimated" and ESTIMATE_NOTE not in source.notes
    return [ESTIMATE_NOTE] * unsaid + source.notes


def origin_of(source: Source) -> dict[str, Any]:
    return {"source": source.kind, "estimated": source.times == "estimated", "notes": notes_of(source)}
