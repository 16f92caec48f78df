"""Decoding files that people type or save, in whichever encoding their editor chose."""

import codecs
import re

_SAMPLE_SIZE = 4096
_ENCODING_BY_MARK = {  # UTF-32 comes first, because its little-endian mark starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # Not Escape, which colours captured output.


def decode_text(data: bytes) -> str | None:
    """The text without its byte order mark, or None if the data is binary."""
    encoding = _wide_or_marked_encoding(data[:_SAMPLE_SIZE])
    if encoding:
        text = data.decode(encoding, errors="replace")  # A file cut inside a character is still text.
    elif _is_binary(data[:_SAMPLE_SIZE].decode("latin-1")):
        return None
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return None if _is_binary(text[:_SAMPLE_SIZE]) else text.lstrip("\ufeff").rstrip("\x1a")


def _wide_or_marked_encoding(sample: bytes) -> str | None:
    for mark, encoding in _ENCODING_BY_MARK.items():
        if sample.startswith(mark):
            return encoding
    # Digits and punctuation in UTF-16 leave every other byte zero.
    even_zeros, odd_zeros = sample[0::2].count(0), sample[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(sample) / 4:
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return None


def _is_binary(sample: str) -> bool:
    return _CONTROL_CHARACTER.search(sample.rstrip("\x1a")) is not None  # DOS ends a text file with Ctrl-Z.
