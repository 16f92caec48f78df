"""What tracing a micro-batch gives."""

from dataclasses import dataclass
from typing import Any

import torch

from opweave.ir.program import Ref


@dataclass
class PendingCall:
    """A call of `loss_fn` whose program has been found, but has not run."""

    prepared: Any  # What the strategy has made of its program.
    inputs: list[torch.Tensor]
    outputs: list[tuple[Ref, torch.Tensor]]  # To be filled in.
    result: Any = None
