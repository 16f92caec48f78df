"""`OPWEAVE_REPRODUCIBLE=1`: neither a timing nor what the cache holds may decide anything that changes rounding."""

import os

from opweave.core.errors import OpweaveError


def is_reproducible() -> bool:
    value = os.environ.get("OPWEAVE_REPRODUCIBLE", "").strip()
    if value not in ("", "0", "1"):
        raise OpweaveError(f"OPWEAVE_REPRODUCIBLE must be 1 or 0, not {value!r}.")
    return value == "1"
