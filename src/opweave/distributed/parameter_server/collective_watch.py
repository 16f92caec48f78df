"""Stops a worker that waits in a collective of the default group, which a server would never join."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from opweave.capture.communication import collectives_started_on
from opweave.core.errors import OpweaveError
from opweave.runtime.comm.faults import hang_up

_LOOK_EVERY_S = 0.5
_REFUSAL = (
    "The step calls a collective on the default process group, but a ParameterServer's servers take no part in a "
    "call. Give it a group of the workers alone, or use DataParallel."
)


class CollectiveWatch:
    def __init__(self) -> None:
        assert dist.group.WORLD is not None
        self._group = dist.group.WORLD
        self._count_before: int | None = None  # None between calls.
        self._has_hung_up = False
        self._closed = threading.Event()
        threading.Thread(target=_watch, args=(weakref.ref(self), self._closed), daemon=True).start()

    @contextmanager
    def during_call(self) -> Iterator[None]:
        self._count_before = collectives_started_on(self._group)
        try:
            yield
        except RuntimeError as error:
            if self._has_hung_up:
                raise OpweaveError(_REFUSAL) from error
            raise
        finally:
            self._count_before = None

    def look(self) -> None:
        count = collectives_started_on(self._group)  # First: a collective between calls is the user's own affair.
        before = self._count_before
        if before is not None and count > before and not self._has_hung_up:
            self._has_hung_up = True
            hang_up(self._group)

    def close(self) -> None:
        self._closed.set()


def _watch(reference: "weakref.ref[CollectiveWatch]", closed: threading.Event) -> None:
    while not closed.wait(_LOOK_EVERY_S) and (watch := reference()) is not None:
        watch.look()
        del watch
