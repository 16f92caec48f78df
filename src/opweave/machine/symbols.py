"""Finds functions that a loaded library does not export, in its ELF symbol table."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

_LITTLE_ENDIAN_ELF64, _SYMBOL_TABLE, _FUNCTION = b"\x7fELF\x02\x01", 2, 2
_SECTION = np.dtype(
    [("", "V4"), ("type", "<u4"), ("", "V16"), ("offset", "<u8"), ("size", "<u8"), ("link", "<u4"), ("", "V20")]
)
_SYMBOL = np.dtype([("name", "<u4"), ("info", "u1"), ("", "V3"), ("value", "<u8"), ("", "V8")])
_CHUNK_BYTES = 24 << 16  # The tables take 100 MB, so they are read in parts, each of whole symbols.


def addresses_in(library: str, functions: Sequence[str]) -> list[int] | None:
    """`library` is a file's name. None if it is not loaded, is stripped, or lacks one of them."""
    try:
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, _, offset, _, inode, *path = line.split(maxsplit=5)
            if path and path[0].endswith(f"/{library}") and not int(offset, 16):
                with open(path[0], "rb") as file:
                    is_the_loaded_file = os.fstat(file.fileno()).st_ino == int(inode)
                    values = _values_of(file, functions) if is_the_loaded_file else None
                return values and [int(span.partition("-")[0], 16) + value for value in values]
    except OSError:
        pass
    return None


def _values_of(file: BinaryIO, functions: Sequence[str]) -> list[int] | None:
    header = file.read(64)
    if not header.startswith(_LITTLE_ENDIAN_ELF64):
        return None
    start, count = struct.unpack_from("<Q12xH", header, 40)
    sections = np.frombuffer(os.pread(file.fileno(), count * _SECTION.itemsize, start), _SECTION)
    for table in sections[sections["type"] == _SYMBOL_TABLE]:
        names = _places_of(file, sections[table["link"]], functions)
        values = {}
        for first in range(0, int(table["size"]), _CHUNK_BYTES):
            symbols = np.frombuffer(_read(file, table, first, _CHUNK_BYTES), _SYMBOL)
            for symbol in symbols[np.isin(symbols["name"], list(names)) & (symbols["info"] % 16 == _FUNCTION)]:
                values[names[symbol["name"]]] = int(symbol["value"])
        if len(values) == len(functions):
            return [values[function] for function in functions]
    return None


def _places_of(file: BinaryIO, strings: np.void, functions: Sequence[str]) -> dict[int, str]:
    places = {}
    overlap_bytes = max(map(len, functions))
    for first in range(0, int(strings["size"]), _CHUNK_BYTES):
        chunk = _read(file, strings, first, _CHUNK_BYTES + overlap_bytes)
        for function in functions:
            if (found := chunk.find(f"{function}\0".encode())) >= 0:
                places[first + found] = function
    return places


def _read(file: BinaryIO, section: np.void, first: int, size_bytes: int) -> bytes:
    return os.pread(file.fileno(), min(size_bytes, int(section["size"]) - first), int(section["offset"]) + first)
