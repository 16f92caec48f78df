"""Shared libraries on Linux: saving one with its checksum, and loading it, even from a noexec mount."""

import ctypes
import hashlib
import os
from pathlib import Path

from opweave.core.files import write_atomically


def save_library(library: Path, content: bytes) -> None:
    write_atomically(library, content)
    write_atomically(library.with_suffix(".sha256"), _checksum(content))


def load_library(library: Path) -> None:
    """Raises OSError if it is damaged or does not load."""
    content = library.read_bytes()
    if library.with_suffix(".sha256").read_bytes() != _checksum(content):  # A truncated one would crash the process.
        raise OSError(f"{library} is damaged")
    if os.statvfs(library).f_flag & os.ST_NOEXEC:
        _load_from_memory(library, content)
    else:
        ctypes.CDLL(str(library.absolute()))


def _load_from_memory(library: Path, content: bytes) -> None:
    # It stays open: the loader knows a library by its path, and would take a later one with this number for it.
    descriptor = os.memfd_create(library.name)
    try:
        with open(descriptor, "wb", closefd=False) as copy:
            copy.write(content)
        ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        os.close(descriptor)
        raise OSError(f"{library} is on a noexec mount, and its copy in memory did not load: {error}") from error


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
