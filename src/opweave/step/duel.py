"""Races a step that runs in pieces against plain eager, since the Python between the pieces costs time too."""

from statistics import median

_ROUNDS = 3


class Duel:
    def __init__(self) -> None:
        self._seconds: dict[bool, list[float]] = {True: [], False: []}
        self._elements = 0

    @property
    def decided(self) -> bool:
        return len(self._seconds[False]) > _ROUNDS

    @property
    def eager_is_next(self) -> bool:
        if self.decided:
            return self.times_s()[0] < self.times_s()[1]
        return len(self._seconds[True]) <= len(self._seconds[False])

    def observe(self, eager: bool, seconds: float, elements: int) -> None:
        """Batches may differ in size, so times are scaled to the first one."""
        self._elements = self._elements or elements
        self._seconds[eager].append(seconds * self._elements / elements)

    def times_s(self) -> tuple[float, float]:
        """Eager's and ours. The first round only warms up."""
        return median(self._seconds[True][1:]), median(self._seconds[False][1:])
