"""Keeps a step whose Python fixes a length, as a loop over time steps does, from being traced for every length.

A trace and its search cost as much as hundreds of steps gain. So after a few such traces, a shape gets one only when it
has come that often. Only counts decide, so that deterministic runs repeat.
"""

from collections import Counter
from collections.abc import Hashable

RARE_LENGTHS = "its Python depends on a size that keeps changing, as a loop over time steps does. Pad to a few sizes"
_FREE_TRACES, _MOST_TRACES = 3, 16
_SIGHTINGS_NEEDED = 200
_MOST_SHAPES = 1024


class TraceBudget:
    def __init__(self) -> None:
        self.traces = 0  # That have fixed a size which had changed.
        self._sightings: Counter[Hashable] = Counter()
        self._traced: set[Hashable] = set()

    @property
    def is_tight(self) -> bool:
        return self.traces >= _FREE_TRACES

    def allows(self, shapes: Hashable) -> bool:
        """Ask once for each call that no graph fits. A shape that has had a graph may need another, as for eval()."""
        if self.is_tight and shapes not in self._traced:
            if len(self._sightings) == _MOST_SHAPES:
                self._sightings.clear()
            self._sightings[shapes] += 1
            if self._sightings[shapes] < _SIGHTINGS_NEEDED or self.traces >= _MOST_TRACES:
                return False
        self._traced.add(shapes)
        return True
