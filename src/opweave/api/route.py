"""A route is a way to make a step's forward pass. This one is plain eager, and works with any release of torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from opweave.distributed.local import Interleaver
from opweave.jit.reporting import Summary
from opweave.reports.report import Report
from opweave.runtime.eager import EagerRunner
from opweave.runtime.runner import Mode, StepOutcome, StepRequest
from opweave.search.referee import Referee

PLAIN = StepOutcome(Mode.PLAIN, eager_ops=1)


class Route:
    def __init__(self, eager: EagerRunner) -> None:
        self._eager = eager
        self.settled = False
        self.judge: Referee | None = None  # If whole calls race, and not just a program.

    def forward(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, interleaver: Interleaver | None
    ) -> tuple[Any, StepOutcome]:
        """Returns the result of `loss_fn`. If it raises `UncapturableError`, nothing has run."""
        if interleaver:
            interleaver.catch_up()
        return self._eager.forward(args, kwargs), PLAIN

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], outcome: StepOutcome, step_s: float) -> None:
        self.settled = True

    def summary(self) -> Summary:
        return Summary()

    def described(self, report: Report) -> Report:
        return report

    def close(self) -> None:
        """Nothing is held."""
