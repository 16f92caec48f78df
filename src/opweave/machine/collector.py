"""Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()
