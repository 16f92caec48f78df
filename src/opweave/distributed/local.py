"""What a strategy needs from the step on its own rank, and what it offers to that step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch

from opweave.ir.program import Ref
from opweave.runtime.runner import StepOutcome, StepRequest

if TYPE_CHECKING:  # They import only if torch's private parts are in place.
    from opweave.capture.record.recording import Capture
    from opweave.runtime.cpu.runner import CpuRunner


class Interleaver(Protocol):
    """Has work to do between the parts of a step, and may still owe the weights an update."""

    def catch_up(self) -> None:
        """Make the weights final. It is called before anything else reads them."""

    def run_in_pieces(
        self, runner: "CpuRunner", capture: "Capture", inputs: Sequence[torch.Tensor]
    ) -> Sequence[Any] | None:
        """Run the program and accumulate its gradients. Returns the graph's outputs, or None to decline."""


class LocalWork(Protocol):
    """The forward and backward passes of the whole model, on this rank."""

    has_executor: bool

    @property
    def settled(self) -> bool: ...

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, interleaver: Interleaver | None
    ) -> tuple[Any, StepOutcome]: ...

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], outcome: StepOutcome, step_s: float) -> None: ...

    def new_tracer(self, before_recording: Callable[[], None], prepare: "Prepare") -> "Tracer": ...


@dataclass
class PendingCall:
    """A call of `loss_fn` whose program has been found, but has not run."""

    prepared: Any  # What `Prepare` made of its program.
    inputs: list[torch.Tensor]
    outputs: list[tuple[Ref, torch.Tensor]]  # To be filled in.
    result: Any = None


# Called once for each shape, with its inputs; and with inputs for dry runs, if it has just been recorded.
Prepare = Callable[["Capture", list[torch.Tensor], list[torch.Tensor] | None], Any]


class Tracer(Protocol):
    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any], trains: bool) -> PendingCall: ...

    def close(self) -> None: ...
