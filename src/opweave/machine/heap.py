"""The C library's heap, and the process's memory."""

import contextlib
import ctypes
import mmap
import sys
from functools import cache
from pathlib import Path
from typing import Any

import psutil


def release_malloc_memory() -> None:
    """What eager operators freed would otherwise stay resident."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(AttributeError, OSError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def release_library_pages(name: str) -> None:
    """Of a loaded library that is seldom called. They come back from its file when they are needed. For Linux."""
    for start, end in _unchanged_ranges_of(name):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@cache
def _unchanged_ranges_of(name: str) -> list[tuple[int, int]]:
    """The loader has written to some that are read-only now. Those have anonymous pages."""
    mappings: list[Any] = psutil.Process().memory_maps(grouped=False)
    own = [item for item in mappings if Path(item.path).name == name]
    ranges = [item.addr.split("-") for item in own if "w" not in item.perms and not item.anonymous]
    return [(int(start, 16), int(end, 16)) for start, end in ranges]


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
