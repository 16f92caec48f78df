"""Gets a file's bytes, unpacked and within the limits."""

import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.core.units import format_bytes
from opweave.formats.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_FILE_BYTES, MAX_NESTING

_CHUNK_BYTES = 2**22


@contextmanager
def blamed_on(path: FilePath) -> Iterator[None]:
    """Put the file's name before any complaint."""
    try:
        yield
    except OpweaveError as error:
        raise OpweaveError(f"{os.fspath(path)}: {error}") from None
    except RecursionError:
        raise OpweaveError(f"{os.fspath(path)}: It is nested too deeply; the limit is {MAX_NESTING} levels.") from None
    except MemoryError:
        raise OpweaveError(f"{os.fspath(path)}: There is not enough memory to read it.") from None


def read_bytes(path: FilePath, limit_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode) and not file.isatty():
                raise OpweaveError("This is a device, not a file.")
            if status.st_size > limit_bytes:
                raise OpweaveError(f"It is larger than the limit of {format_bytes(limit_bytes)}.")
            data = file.read() if status.st_size else _drain(file, limit_bytes)
    except OSError as error:
        raise OpweaveError(f"Cannot read it: {error.strerror}.") from None
    if data.startswith(b"\x1f\x8b"):
        packed = io.BytesIO(data)
        try:
            data = _drain(gzip.GzipFile(fileobj=packed), limit_bytes, packed)
        except EOFError:
            raise OpweaveError("The gzip file is cut short.") from None
        except (OSError, zlib.error) as error:
            raise OpweaveError(f"The gzip file is damaged: {error}.") from None
    if not data:
        raise OpweaveError("The file is empty.")
    return data


def _drain(stream: io.BufferedIOBase, limit_bytes: int, packed: io.BytesIO | None = None) -> bytes:
    data = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        data.write(chunk)
        if data.tell() > limit_bytes:
            raise OpweaveError(f"It holds more than the limit of {format_bytes(limit_bytes)}.")
        if packed and data.tell() > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed.tell()):
            raise OpweaveError(
                f"The gzip file expands more than the limit of {MAX_EXPANSION} to 1. If it is sound, unpack it first."
            )
    return data.getvalue()
