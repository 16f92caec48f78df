"""How far to trust a result that comes from a file. Every output carries this."""

from collections.abc import Iterable
from typing import Any

from opweave.core.decoder import CONFIG_KIND
from opweave.core.estimates import ESTIMATE_NOTE
from opweave.formats.records import Source


def origin_of(source: Source, further_notes: Iterable[str] = ()) -> dict[str, Any]:
    is_estimated, notes = source.times == "estimated", [*source.notes, *further_notes]
    if is_estimated and source.kind != CONFIG_KIND and ESTIMATE_NOTE not in source.notes:
        notes.insert(0, ESTIMATE_NOTE)
    return {"source": source.kind, "estimated": is_estimated, "notes": notes}
