"""What one call of a TrainStep asks for, and what became of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch

from opweave.capture.optimizers import OptimizerView
from opweave.runtime.cpu.executor import LoadedPlan
from opweave.search.trial import Trial
from opweave.step.interrupts import InterruptShield
from opweave.step.scheduled import Scheduled

if TYPE_CHECKING:
    from opweave.capture.recording import Capture


class Interleaver(Protocol):
    """Has work to do between the parts of a step, and may still owe the weights an update."""

    def catch_up(self) -> None:
        """Make the weights final. It is called before anything else reads them."""

    def run_in_pieces(
        self, scheduled: Scheduled, capture: "Capture", inputs: Sequence[torch.Tensor]
    ) -> Sequence[Any] | None:
        """Run the program and accumulate its gradients. Returns the graph's outputs, or None to decline."""


@dataclass
class Call:
    loss_scale: float  # The gradient that the backward pass starts from.
    optimizers: OptimizerView | None  # Given if the updates may run inside the graph.
    max_norm: float | None
    shield: InterruptShield
    interleaver: Interleaver | None = None

    backward_done: bool = False
    grad_norm: torch.Tensor | None = None  # Set if the graph clipped.
    updated: list[torch.Tensor] = field(default_factory=list)  # The parameters that the graph updated.
    all_updated: bool = False
    updated_elsewhere: bool = False  # By parameter servers.
    setting_up: bool = False
    fell_back: bool = False
    plain_eager: bool = False  # Nothing of opweave takes part, not even its update kernel.
    scheduled: Scheduled | None = None
    trial: Trial | None = None
    plans: list[LoadedPlan] = field(default_factory=list)
    scheduled_ops: int = 0
    eager_ops: int = 0

    def catch_up(self) -> None:
        if self.interleaver:
            self.interleaver.catch_up()
