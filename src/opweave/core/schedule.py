"""A pipeline's stages, and what each device does in turn."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

PIPELINE_SCHEDULES = ("auto", "gpipe", "1f1b", "fast-forward", "modulo")
USUAL_MICROBATCHES = 8


class Action(NamedTuple):
    kind: Literal["F", "I", "W", "B"]  # Forward, input gradient, weight gradient, or both gradients.
    stage: int
    microbatch: int

    @property
    def name(self) -> str:
        """As in PyTorch's CSV, such as 1F0."""
        return f"{self.stage}{self.kind}{self.microbatch}"


@dataclass(frozen=True)
class Allocation:
    """Stage s is the layers from first_layers[s] up to the next stage's, and runs on devices[s]."""

    first_layers: tuple[int, ...]
    devices: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    """Each stage takes its micro-batches in rising order, for each kind of action."""

    allocation: Allocation
    actions: tuple[tuple[Action, ...], ...]  # By device.
    made_by: str
