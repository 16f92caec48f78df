"""Gets a step's gradients by the best route that is open: one graph, pieces, or plain eager."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.api.arguments import check_schedule
from opweave.api.route import PLAIN, Route
from opweave.capture.errors import UncapturableError
from opweave.capture.private_api import moved_api
from opweave.distributed.local import Interleaver, Prepare, Tracer
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.build import executor_problem
from opweave.runtime.cuda.device import gpu_of
from opweave.runtime.eager import EagerRunner
from opweave.runtime.runner import StepOutcome, StepRequest


class LocalStep:
    """The routes through Dynamo are imported late, since they need torch's private parts to be in place."""

    def __init__(
        self, model: torch.nn.Module, loss_fn: Callable[..., Any], context: StepContext, optimizers: Sequence[Optimizer]
    ) -> None:
        gpu = gpu_of(model)
        check_schedule(context.settings.schedule, on_gpu=gpu is not None)
        self.model, self._context, self._optimizers = model, context, optimizers
        self._gpu = None if context.settings.parallel else gpu
        self.eager = EagerRunner(model, loss_fn)
        self.route = Route(self.eager)
        self.has_executor = self._has_trained = False
        if problem := moved_api():
            context.fall_back(problem)
        self._capture_is_untried = not problem

    @property
    def settled(self) -> bool:
        return self.route.settled

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, interleaver: Interleaver | None
    ) -> tuple[Any, StepOutcome]:
        """Run `loss_fn` and the backward pass. Returns the result of `loss_fn`."""
        if self._capture_is_untried:
            self._open_whole_route()
        try:
            result, outcome = self._forward(args, kwargs, request, interleaver)
            if not outcome.includes_backward:
                self.eager.backward(result, request.loss_scale)
        except Exception as error:
            self.eager.explain(error)
            raise
        return result, outcome

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], outcome: StepOutcome, step_s: float) -> None:
        self._has_trained = True
        self.route.finished(args, kwargs, outcome, step_s)

    def new_tracer(self, before_recording: Callable[[], None], prepare: Prepare) -> Tracer:
        from opweave.api.stand_ins import StandInTracer

        return StandInTracer(self.eager, before_recording, prepare)

    def close(self) -> None:
        settled = self.settled
        self._close_route()
        self.route.settled = settled

    def _open_whole_route(self) -> None:
        if not self._gpu and (problem := executor_problem()):
            self._context.fall_back(problem)
        else:
            from opweave.api.whole_route import WholeRoute

            self.route = WholeRoute(self.eager, self._context, self._optimizers, self._gpu)
            self.has_executor = not self._gpu
        self._capture_is_untried = False

    def _forward(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, interleaver: Interleaver | None
    ) -> tuple[Any, StepOutcome]:
        try:
            return self.route.forward(args, kwargs, request, interleaver)
        except UncapturableError as error:
            failure = error
        request.shield.release()
        # After good calls, a new graph break is often on the way to an error, as when a bad batch is logged.
        is_new = self._has_trained and not self._context.settings.strict
        if not (failure.maybe_users_error or is_new):
            self._take_next_route(failure)
            return self.route.forward(args, kwargs, request, interleaver)
        # If the user's code is at fault, eager raises the real error here, and the next call is captured afresh.
        result, _ = Route(self.eager).forward(args, kwargs, request, interleaver)
        self._take_next_route(failure)
        return result, PLAIN

    def _take_next_route(self, failure: UncapturableError) -> None:
        in_pieces = failure.worth_pieces and not self._gpu
        self._context.fall_back(str(failure), "part of this step" if in_pieces else "this step")
        self._context.quiet = True
        self._close_route()
        self.has_executor = in_pieces
        if in_pieces:
            from opweave.api.pieces_route import PiecesRoute

            self.route = PiecesRoute(self.eager, self._context)

    def _close_route(self) -> None:
        self.route.close()
        self._context.close()
        self.route = Route(self.eager)
