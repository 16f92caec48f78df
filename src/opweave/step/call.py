"""What one call of a TrainStep asks for, and what became of it."""

from dataclasses import dataclass, field

import torch

from opweave.capture.optimizers import OptimizerView
from opweave.runtime.cpu.executor import LoadedPlan
from opweave.search.trial import Trial
from opweave.step.interrupts import InterruptShield
from opweave.step.scheduled import Scheduled


@dataclass
class Call:
    loss_scale: float  # The gradient that the backward pass starts from.
    optimizers: OptimizerView | None  # Given if the updates may run inside the graph.
    max_norm: float | None
    shield: InterruptShield

    backward_done: bool = False
    grad_norm: torch.Tensor | None = None  # Set if the graph clipped.
    updated: list[torch.Tensor] = field(default_factory=list)  # The parameters that the graph updated.
    all_updated: bool = False
    setting_up: bool = False
    fell_back: bool = False
    plain_eager: bool = False  # Nothing of opweave takes part, not even its update kernel.
    scheduled: Scheduled | None = None
    trial: Trial | None = None
    plans: list[LoadedPlan] = field(default_factory=list)
    scheduled_ops: int = 0
    eager_ops: int = 0
