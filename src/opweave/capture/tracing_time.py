"""How long Dynamo has worked for opweave in this thread. It imports with any release of torch."""

import threading


class _TracingTime(threading.local):
    unclaimed_s = 0.0

    def claim(self) -> float:
        """The seconds since the last claim."""
        seconds, self.unclaimed_s = self.unclaimed_s, 0.0
        return seconds


tracing = _TracingTime()
