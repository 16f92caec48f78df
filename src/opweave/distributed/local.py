"""What a strategy needs from the step on its own rank, and what it tells that step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from opweave.jit.outcome import Outcome
from opweave.runtime.context import Interleaver


class StepRequest(NamedTuple):
    loss_scale: float  # The gradient that the backward pass starts from.
    max_norm: float | None


class Applied(NamedTuple):
    """How much of the clipping and the update a strategy has seen to."""

    grad_norm: torch.Tensor | None = None  # Set if the gradients have been clipped.
    is_complete: bool = False


class LocalWork(Protocol):
    """The forward and backward passes of the whole model, on this rank."""

    has_executor: bool

    @property
    def settled(self) -> bool: ...

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, interleaver: Interleaver | None
    ) -> tuple[Any, Outcome]: ...
