"""Makes one rank's actions. A strategy supplies the work behind each name, and nothing of the order."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from opweave.core.rank_plan import Kind, RankAction

Finish = Callable[[], object]
# By an action's name: a function of its subject. One that starts a transfer returns what finishes it.
Work = Mapping[str, Callable[[Any], Any]]


class Interpreter:
    def __init__(self) -> None:
        self.spans: list[tuple[RankAction, float, float]] = []  # Of the runs since it was last cleared.
        self._in_flight: dict[Hashable, Finish | None] = {}

    def perform(self, actions: Iterable[RankAction], work: Work) -> None:
        """A wait for a transfer that is over, as when a deferred update was needed early, does nothing."""
        for action in actions:
            if action.kind is Kind.WAIT:
                if finish := self._in_flight.pop(action.transfer, None):
                    finish()
            elif action.kind is Kind.RUN:
                began = time.perf_counter()
                work[action.name](action.subject)
                self.spans.append((action, began, time.perf_counter()))
            else:
                self._in_flight[action.transfer] = work[action.name](action.subject)
