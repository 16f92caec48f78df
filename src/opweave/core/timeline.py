"""When and where each operator ran, measured or simulated."""

from collections.abc import Sequence
from dataclasses import dataclass

from opweave.core.topology import Lane


@dataclass(frozen=True, slots=True)
class Timeline:
    """All three are indexed by operator."""

    start_s: Sequence[float]
    end_s: Sequence[float]
    lanes: Sequence[Lane]

    @property
    def makespan_s(self) -> float:
        return max(self.end_s, default=0.0)

    @property
    def durations_s(self) -> list[float]:
        return [end - start for start, end in zip(self.start_s, self.end_s, strict=True)]

    def core_use(self, cores: int) -> float:
        """The share of core time that operators held."""
        held_s = sum(seconds * len(lane) for seconds, lane in zip(self.durations_s, self.lanes, strict=True))
        return held_s / (cores * self.makespan_s) if self.makespan_s else 0.0
