"""The route of a step with graph breaks. The Python between its regions costs time too, so all of it races eager."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from opweave.capture.dynamo import WATCHED, CompiledLoss, is_backward_watched
from opweave.distributed.local import Interleaver
from opweave.runtime.batches import tensors_in
from opweave.runtime.context import StepContext
from opweave.runtime.eager import EagerRunner
from opweave.runtime.runner import Mode, StepOutcome, StepRequest
from opweave.search.race import Pace, Race
from opweave.search.trial import EAGER, Standing, Trial
from opweave.search.watch import Watch
from opweave.step.region import Region, region_of
from opweave.step.reporting import Summary
from opweave.step.route import Route

_PIECES = Trial(None)
_FEWEST_CALLS_TO_SETTLE, _MOST_CALLS_TO_SETTLE = 2, 60  # Some regions never do.


class PiecesRoute(Route):
    def __init__(self, eager: EagerRunner, context: StepContext) -> None:
        super().__init__(eager)
        self._context = context
        self._compiled = CompiledLoss(self._add_region, whole=False)
        self._regions: list[Region] = []
        self._active: list[Region] = []  # Those of the latest call in pieces.
        self._referee: Race[Trial] | Watch[Trial] | None = None  # None while the regions make their own searches.
        self._winner = _PIECES
        self._calls_waited = self._restarts = self._first_elements = 0

    def forward(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, interleaver: Interleaver | None
    ) -> tuple[Any, StepOutcome]:
        if is_backward_watched():
            self._context.fallbacks[WATCHED] = None
            return super().forward(args, kwargs, request, interleaver)
        is_timed = not torch.are_deterministic_algorithms_enabled()  # There no timing may decide which kernels run.
        trial = self._referee.arm if self._referee and is_timed else _PIECES
        if trial is EAGER:
            result, outcome = super().forward(args, kwargs, request, interleaver)
        else:
            if interleaver:
                interleaver.catch_up()
            began = time.perf_counter()
            result = self._compiled(self._eager.loss_fn, self._eager.model, args, kwargs)
            self._active = [region for region in self._regions if region.called_at >= began]
            scheduled_ops = sum(region.scheduled_ops for region in self._active)
            eager_ops = 1 + sum(region.eager_ops for region in self._active)  # What runs between them is not seen.
            outcome = StepOutcome(Mode.TRACED, scheduled_ops, eager_ops)
        return result, outcome._replace(trial=trial, is_yardstick=is_timed and trial is not self._winner)

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], outcome: StepOutcome, step_s: float) -> None:
        if outcome.trial is None:
            return
        if torch.are_deterministic_algorithms_enabled():
            self.settled = self._regions_have_settled()
        elif self._referee is not None:
            elements = max(sum(tensor.numel() for tensor in tensors_in([args, kwargs])), 1)
            self._first_elements = self._first_elements or elements
            self._observe(self._referee, step_s * self._first_elements / elements)  # Batches may differ in size.
        elif self._regions_have_settled():
            self._referee = Race([_PIECES, EAGER], Pace())

    def summary(self) -> Summary:
        seconds = self._referee.seconds() if self._referee and self.settled else {}
        return Summary(
            runners=[region.runner for region in self._active if region.runner],
            standing=Standing.of(seconds, self._winner) if seconds else None,
            tables=[region.cache.table for region in self._regions],
            reasons=[reason for region in self._active for reason in region.fallbacks],
        )

    def close(self) -> None:
        for region in self._regions:
            region.cache.clear()
            region.runner = None
        self._compiled.close()
        del self._eager  # Dynamo never lets go of a backend, and so of this object.

    def _regions_have_settled(self) -> bool:
        self._calls_waited += 1
        if self._calls_waited >= _MOST_CALLS_TO_SETTLE:
            return True
        return self._calls_waited >= _FEWEST_CALLS_TO_SETTLE and not any(region.is_searching for region in self._active)

    def _observe(self, referee: Race[Trial] | Watch[Trial], step_s: float) -> None:
        if isinstance(referee, Watch):
            referee.observe(step_s)
            self._winner = referee.winner
            if referee.is_outdated:
                self._start_over()
        elif not referee.is_over:
            referee.observe(step_s)
            if referee.has_leader:
                self._winner, self.settled = referee.leader, True
            if referee.is_over and not self._context.settings.parallel:
                self._referee = Watch(referee.seconds(), referee.leader, restarts=self._restarts)

    def _start_over(self) -> None:
        if self._winner is EAGER:  # Otherwise the regions have been running, and watch for themselves.
            for region in self._active:
                if region.runner:
                    region.runner.tuner.search_again()
        self._referee, self._calls_waited = None, 0
        self._restarts += 1

    def _add_region(self, module: GraphModule, _: list[Any]) -> Callable[..., Any]:
        self._regions.append(region_of(module, self._context))
        return self._regions[-1].__call__
