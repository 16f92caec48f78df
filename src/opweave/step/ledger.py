"""The running account of a step's calls."""

from collections import deque

from opweave.runtime.runner import StepOutcome


class Ledger:
    def __init__(self, accumulate: int) -> None:
        self.accumulate = accumulate
        self.batch_size: int | None = None
        self.calls = self.setup_calls = 0
        self.setup_s = 0.0
        self.between_calls_s: deque[float] = deque(maxlen=32)
        self._scheduled_ops = self._eager_ops = 0
        self._ended = 0.0

    @property
    def scheduled_fraction(self) -> float:
        """Of the latest call that was not made only for comparison."""
        return self._scheduled_ops / max(self._scheduled_ops + self._eager_ops, 1)

    def add(self, outcome: StepOutcome, began: float, ended: float, is_setup: bool) -> None:
        if self.calls:
            self.between_calls_s.append(began - self._ended)
        self.calls += 1
        self._ended = ended
        if is_setup:
            self.setup_s += ended - began
            self.setup_calls += 1
        if not outcome.is_yardstick:
            self._scheduled_ops, self._eager_ops = outcome.scheduled_ops, outcome.eager_ops
