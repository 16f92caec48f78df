"""Finds the race that a call belongs to. Each graph of a function has one for each range of batch sizes."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opweave.jit.backward_timer import BackwardTimer
from opweave.runtime.batches import Shapes
from opweave.search.referee import Referee
from opweave.search.request import NEARBY_FACTOR

if TYPE_CHECKING:
    from opweave.jit.captured_graph import CapturedGraph

_MOST_CLUES = 256


@dataclass
class Contest:
    referee: Referee
    elements: int  # In the arguments of its first call.
    kind: str = ""  # What its latest captured call did, as are the graphs.
    graphs: "Sequence[CapturedGraph]" = ()
    backward_passes: BackwardTimer = field(default_factory=BackwardTimer)

    def scale_for(self, shapes: Shapes) -> float:
        """Makes the time of a call comparable with that of the first."""
        return self.elements / _elements_in(shapes)


class Contests:
    def __init__(self) -> None:
        self._by_clues: dict[Hashable, list[Contest]] = {}

    def find(self, clues: Hashable, shapes: Shapes) -> Contest | None:
        """`clues` are what is known of a call before it runs."""
        for contest in self._by_clues.get(clues, ()):
            if 1 / NEARBY_FACTOR < contest.scale_for(shapes) < NEARBY_FACTOR:
                return contest
        return None

    def add(self, clues: Hashable, shapes: Shapes, referee: Referee) -> Contest:
        if len(self._by_clues) == _MOST_CLUES:
            self._by_clues.clear()
        self._by_clues.setdefault(clues, []).append(contest := Contest(referee, _elements_in(shapes)))
        return contest

    def all(self) -> list[Contest]:
        return [contest for contests in self._by_clues.values() for contest in contests]

    def clear(self) -> None:
        self._by_clues.clear()


def _elements_in(shapes: Shapes) -> int:
    return max(sum(map(math.prod, shapes)), 1)
