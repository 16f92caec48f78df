"""The C library's heap, and the process's memory."""

import contextlib
import ctypes
import sys

import psutil


def release_malloc_memory() -> None:
    """What eager operators freed would otherwise stay resident."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(AttributeError, OSError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
