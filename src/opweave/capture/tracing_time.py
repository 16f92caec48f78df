"""How long this thread has spent on tracing and auditing. It imports with any release of torch."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _TracingTime(threading.local):
    unclaimed_s = 0.0

    @contextmanager
    def counting(self) -> Iterator[None]:
        began, before_s = time.perf_counter(), self.unclaimed_s
        try:
            yield
        finally:
            self.unclaimed_s = before_s + time.perf_counter() - began

    def claim(self) -> float:
        """The seconds since the last claim."""
        seconds, self.unclaimed_s = self.unclaimed_s, 0.0
        return seconds


tracing = _TracingTime()
