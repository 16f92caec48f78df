"""Decoding files that people type or save, in whichever encoding their editor chose."""

import math
import re

from charset_normalizer import CharsetMatch, from_bytes

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MOST_CHAOS = math.inf  # Chaos is distance from prose, which a table of numbers and rare names is not.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # Not Escape, which colours captured output.
_ASCII_CHARACTER = re.compile(r"[\x00-\x7f]")
_SAMPLE_SIZE = 4096


def decode_text(data: bytes) -> str | None:
    """The text without its byte order mark, or None if the data is binary."""
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=_MOST_CHAOS, preemptive_behaviour=False)
    match = max(matches, key=_is_surely_utf_8, default=None)  # Otherwise the first, which is the likeliest.
    if match is None:
        return None
    text = str(match).lstrip("\ufeff").rstrip("\x1a")  # DOS ends a text file with Ctrl-Z.
    return None if _is_binary(text[:_SAMPLE_SIZE]) else text


def _is_surely_utf_8(match: CharsetMatch) -> bool:
    """Other encodings hardly ever form its sequences of several bytes, however unusual the characters are."""
    return match.encoding == "utf_8" and match.multi_byte_usage > 0


def _is_binary(sample: str) -> bool:
    """A binary protobuf can decode: as UTF-8 with control characters, or as UTF-16 with no digit or separator."""
    if _CONTROL_CHARACTER.search(sample):
        return True
    return bool(sample) and not _ASCII_CHARACTER.search(sample)
