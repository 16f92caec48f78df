"""Tells whether code has changed since an earlier run, by its files' sizes and times."""

import hashlib
import os
import sys
from functools import cache
from pathlib import Path


def digest_of(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def file_stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@cache
def own_key() -> str:
    """Of Python and opweave. Any change to opweave's files counts, since not every one comes with a new version."""
    files = sorted(str(path) for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".h", ".cpp"))
    return digest_of(sys.version, sys.flags.optimize, list(map(file_stamp, files)))
