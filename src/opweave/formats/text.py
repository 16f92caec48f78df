"""Decoding files that people type or save, in whichever encoding their editor chose."""

import re

from charset_normalizer import from_bytes

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MOST_CHAOS = 0.5  # The default, 0.2, suits prose and refuses tables of numbers with a few accented names.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # Not Escape, which colours captured output.
_ASCII_CHARACTER = re.compile(r"[\x00-\x7f]")
_SAMPLE_SIZE = 4096


def decode_text(data: bytes) -> str | None:
    """The text without its byte order mark, or None if the data is binary."""
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=_MOST_CHAOS).best()
    if match is None:
        return None
    text = str(match).lstrip("\ufeff").rstrip("\x1a")  # DOS ends a text file with Ctrl-Z.
    return None if _is_binary(text[:_SAMPLE_SIZE]) else text


def _is_binary(sample: str) -> bool:
    """A binary protobuf can decode: as UTF-8 with control characters, or as UTF-16 with no digit or separator."""
    if _CONTROL_CHARACTER.search(sample):
        return True
    return bool(sample) and not _ASCII_CHARACTER.search(sample)
