"""Cache files whose content is run as code. Only those that no other user could have written are read.

Whatever goes wrong here costs only time: a file that is damaged, foreign or missing reads as None.
"""

import contextlib
import hashlib
import os
import stat
import uuid
from pathlib import Path

from opweave.machine.cache import cache_folder, cached_files, keep_within_bound
from opweave.machine.reproducibility import is_reproducible

_DIGEST_BYTES = 16
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


def write_trusted(folder_name: str, name: str, content: bytes) -> None:
    folder = cache_folder(folder_name)
    draft = folder / f".{uuid.uuid4().hex}.tmp"
    with contextlib.suppress(OSError):
        try:
            with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
                file.write(_digest_of(name, content) + content)
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)
    keep_within_bound(folder)


def newest_files(folder_name: str, pattern: str) -> list[Path]:
    """None in a reproducible run, since what it found would change which of its calls run eagerly."""
    if is_reproducible():
        return []
    written_at = {}
    for path in cached_files(folder_name, pattern):
        with contextlib.suppress(OSError):  # Another process may have removed it.
            written_at[path] = path.stat().st_mtime_ns
    return sorted(written_at, key=written_at.__getitem__, reverse=True)


def read_trusted(path: Path) -> bytes | None:
    try:
        with open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            if not (_is_trusted(os.fstat(file.fileno())) and _is_trusted(path.parent.stat())):
                return None
            digest, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return content if digest == _digest_of(path.name, content) else None


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & _WRITABLE_BY_OTHERS


def _digest_of(name: str, content: bytes) -> bytes:
    """With the name, so that one entry cannot pass for another."""
    return hashlib.blake2b(name.encode() + content, digest_size=_DIGEST_BYTES).digest()
