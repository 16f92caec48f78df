"""The C library's heap."""

import contextlib
import ctypes


def release_malloc_memory() -> None:
    """What eager operators freed would otherwise stay resident."""
    with contextlib.suppress(AttributeError, OSError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
