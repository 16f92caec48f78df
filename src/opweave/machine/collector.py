"""Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_has_seen_frozen = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many lasting objects. Each full collection meanwhile would visit all of torch's too.

    Its garbage is collected at the end. What is left joins the oldest generation without setting off a full collection.
    """
    if not gc.isenabled():
        yield
        return
    gc.collect(1)  # So that the caller's young garbage does not grow old with ours.
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if not _has_frozen_objects():
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def _has_frozen_objects() -> bool:
    """Whether the program has ever been seen to call `gc.freeze()`. Counting them visits each, so it is done once."""
    global _has_seen_frozen
    _has_seen_frozen = _has_seen_frozen or gc.get_freeze_count() > 0
    return _has_seen_frozen
