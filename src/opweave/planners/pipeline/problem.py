"""What every pipeline planner is given."""

import math
from dataclasses import dataclass, field
from statistics import median

from opweave.core.cluster import Link

_MESSAGES_IN_FLIGHT = 4  # One in and one out, in each direction.


@dataclass(frozen=True, slots=True)
class Layer:
    """The finest part that a stage is made of. Figures are for one micro-batch."""

    name: str
    forward_s: float
    input_grad_s: float
    weight_grad_s: float
    output_bytes: int = 0  # All that crosses a cut after it, skip connections included; as much comes back.
    saved_bytes: int = 0  # Held from the start of its forward until its input gradient ends.
    saved_for_weight_bytes: int = 0  # Held from then until its weight gradient ends.
    resident_bytes: int = 0  # Held all step, and counted against the limit.


@dataclass(frozen=True)
class PipelineProblem:
    layers: tuple[Layer, ...]
    devices: int
    microbatches: int
    link: Link = field(default_factory=Link)  # Each device's connection.
    memory_limit_bytes: float = math.inf  # Per device, inclusive.
    action_s: float = 0.0  # What the host spends on each action, whatever its size.
    speeds: tuple[float, ...] = ()  # By device, if they differ. The layers' times are at speed 1.

    def speed_of(self, device: int) -> float:
        return self.speeds[device] if self.speeds else 1.0

    @property
    def unplanned_bytes(self) -> float:
        """What a rank needs beyond its schedule's figure: messages, and a backward pass's results and operands."""
        messages_bytes = _MESSAGES_IN_FLIGHT * median(layer.output_bytes for layer in self.layers)
        return messages_bytes + sum(layer.saved_for_weight_bytes for layer in self.layers) / self.devices
