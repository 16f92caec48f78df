"""When and where each operator ran, measured or simulated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opweave.core.arrays import Floats, Ints
from opweave.core.topology import Lane


class Transfers(NamedTuple):
    """One entry for each tensor and device that it was sent to."""

    producer: Ints
    sender: Ints
    receiver: Ints
    size_bytes: Floats
    start_s: Floats
    end_s: Floats


class Sample(NamedTuple):
    """One measured step."""

    call_s: float
    durations_s: Floats  # By operator.


@dataclass(frozen=True, slots=True)
class Timeline:
    """The first three are indexed by operator."""

    start_s: Sequence[float]
    end_s: Sequence[float]
    lanes: Sequence[Lane]
    transfers: Transfers | None = None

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
