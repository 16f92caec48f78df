"""Reading and printing quantities."""

import math
import re
from decimal import Decimal

from opweave.core.errors import OpweaveError

_PREFIXES = {"": 1} | {
    prefix + infix: base**power for power, prefix in enumerate("kmgt", 1) for infix, base in (("", 1000), ("i", 1024))
}
BYTES_PER_UNIT = {f"{prefix}b": scale for prefix, scale in _PREFIXES.items()}
_SECONDS_PER_UNIT = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}
_SECONDS_PER_UNIT |= {"m": 60, "min": 60, "h": 3600}
_QUANTITY = re.compile(r"\s*((?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\d\s]*)\s*")
_RATE = re.compile(r"((?i:[kmgt]i?)?)((?i:bits?|bytes?)|b|B)(?i:/s|ps|/sec)")
_FLOPS = re.compile(r"([kmgtp])?(?:flops?(?:/s)?)?")
_FLOP_PREFIXES = _PREFIXES | {"p": 1000**5}


def parse_bytes(size: float | str, what: str, least: int = 1) -> int:
    """A size from a number of bytes or from text such as "8GiB"."""
    number, unit = _split(size)
    value = number * BYTES_PER_UNIT.get(unit.lower() or "b", math.nan)
    if not least <= value < math.inf:
        wanted = "a positive number" if least else "a number"
        raise OpweaveError(f'{what} must be {wanted} of bytes or a size such as "8GiB", not {size!r}.')
    return int(value)


def parse_seconds(time: float | str, what: str) -> float:
    number, unit = _split(time)
    value = number * _SECONDS_PER_UNIT.get(unit.lower(), math.nan)
    if not 0 <= value < math.inf:
        raise OpweaveError(f'{what} must be a number of seconds or a time such as "50us", not {time!r}.')
    return value


def parse_bytes_per_s(rate: float | str, what: str) -> float:
    """From bytes per second or text such as "10Gbit/s". As on data sheets, b is a bit and B a byte."""
    value, unit = _split(rate)
    if match := _RATE.fullmatch(unit):
        if match[2] == "b" and unit.islower() and not unit.endswith("ps"):
            raise OpweaveError(f"{what} is {rate!r}, which could be bits or bytes. Write Gbit/s or GB/s.")
        value *= _PREFIXES[match[1].lower()] / (8 if match[2] == "b" or match[2].lower().startswith("bit") else 1)
    if (unit and not match) or not value >= 1e-9:
        raise OpweaveError(
            f'{what} must be a positive number of bytes per second or a rate such as "10Gbit/s", not {rate!r}.'
        )
    return value


def parse_flops(rate: float | str, what: str) -> float:
    number, unit = _split(rate)
    match = _FLOPS.fullmatch(unit.lower())
    if not match or not 1 <= (value := number * _FLOP_PREFIXES[match[1] or ""]) < math.inf:
        raise OpweaveError(f'{what} must be operations per second or a rate such as "312TFLOP/s", not {rate!r}.')
    return value


def _split(quantity: object) -> tuple[float, str]:
    if isinstance(quantity, str) and (match := _QUANTITY.fullmatch(quantity)):
        return float(match[1]), match[2]
    if isinstance(quantity, float) or (type(quantity) is int and abs(quantity) < 2**200):
        return float(quantity), ""
    return math.nan, ""


def format_bytes(size_bytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def format_number(value: float, digits: int = 3) -> str:
    """With at least that many significant digits, and never with an exponent."""
    if abs(value) >= 10**digits:
        return f"{value:,.0f}"
    return f"{Decimal(f'{value:.{digits}g}'):,f}"


def format_bytes_per_s(bytes_per_s: float) -> str:
    bits = 8 * bytes_per_s
    if bits == math.inf:
        return "unlimited"
    return f"{format_number(bits / 1e9)} Gbit/s" if bits >= 9.995e8 else f"{format_number(bits / 1e6)} Mbit/s"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
