"""The C library's heap, and the process's memory."""

import contextlib
import ctypes
import resource


def release_malloc_memory() -> None:
    """What eager operators freed would otherwise stay resident."""
    with contextlib.suppress(AttributeError, OSError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
