"""Reading and printing quantities."""

import math
import re

from opweave.core.errors import OpweaveError

_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(size: float | str, what: str) -> int:
    """A positive size from a number of bytes or from text such as "8GiB"."""
    value = math.nan
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _BYTES_PER_UNIT:
            value = float(match[1]) * _BYTES_PER_UNIT[match[2]]
    elif isinstance(size, int | float) and not isinstance(size, bool):
        value = size
    if not 1 <= value < math.inf:
        raise OpweaveError(f'{what} must be a positive number of bytes or a size such as "8GiB", not {size!r}.')
    return int(value)


def format_bytes(size_bytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
