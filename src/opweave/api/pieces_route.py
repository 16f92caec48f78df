"""The route of a step with graph breaks. The Python between its regions costs time too, so all of it races eager."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from opweave.api.route import Route
from opweave.capture.dynamo.entrance import WATCHED, CompiledLoss, is_backward_watched
from opweave.distributed.local import Interleaver
from opweave.jit.captured_graph import called_since
from opweave.jit.region import Region, region_of
from opweave.jit.reporting import Summary
from opweave.runtime.batches import tensors_in
from opweave.runtime.context import StepContext
from opweave.runtime.eager import EagerRunner
from opweave.runtime.runner import Mode, StepOutcome, StepRequest
from opweave.search.referee import CAPTURED, Referee
from opweave.search.trial import EAGER


class PiecesRoute(Route):
    def __init__(self, eager: EagerRunner, context: StepContext) -> None:
        super().__init__(eager)
        self._context = context
        self._compiled = CompiledLoss(self._add_region, whole=False)
        self._regions: list[Region] = []
        self._active: list[Region] = []  # Those of the latest call in pieces.
        self.judge = self._referee = Referee(is_final=context.settings.parallel)
        self._first_elements = 0

    def forward(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, interleaver: Interleaver | None
    ) -> tuple[Any, StepOutcome]:
        if is_backward_watched():
            self._context.fallbacks[WATCHED] = None
            return super().forward(args, kwargs, request, interleaver)
        is_timed = not torch.are_deterministic_algorithms_enabled()  # There no timing may decide which kernels run.
        trial = self._referee.arm if is_timed else CAPTURED
        if trial is EAGER:
            result, outcome = super().forward(args, kwargs, request, interleaver)
        else:
            if interleaver:
                interleaver.catch_up()
            began = time.perf_counter()
            result = self._compiled(self._eager.loss_fn, self._eager.model, args, kwargs)
            self._active = called_since(self._regions, began)
            scheduled_ops = sum(region.scheduled_ops for region in self._active)
            eager_ops = 1 + sum(region.eager_ops for region in self._active)  # What runs between them is not seen.
            outcome = StepOutcome(Mode.TRACED, scheduled_ops, eager_ops)
        return result, outcome._replace(trial=trial, is_yardstick=is_timed and trial is not self._referee.winner)

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], outcome: StepOutcome, step_s: float) -> None:
        if outcome.trial is None:
            return
        referee, is_timed = self._referee, not torch.are_deterministic_algorithms_enabled()
        if referee.is_waiting:
            referee.wait(any(region.is_searching for region in self._active), is_timed)
        elif is_timed:
            elements = max(sum(tensor.numel() for tensor in tensors_in([args, kwargs])), 1)
            self._first_elements = self._first_elements or elements
            referee.observe(step_s * self._first_elements / elements)  # Batches may differ in size.
            if referee.is_waiting and referee.winner is EAGER:  # Otherwise the regions have watched for themselves.
                for region in self._active:
                    region.search_again()
        self.settled = referee.settled

    def summary(self) -> Summary:
        return Summary.of_graphs(self._regions, self._active, self._referee.standing())

    def close(self) -> None:
        for region in self._regions:
            region.close()
        self._compiled.close()
        del self._eager  # A cycle would keep the model until the next collection.

    def _add_region(self, module: GraphModule, _: list[Any]) -> Callable[..., Any]:
        region, run = region_of(module, self._context)
        self._regions.append(region)
        return run
