"""Gets a step's gradients by the best route that is open: one graph, pieces, or plain eager."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.fx import GraphModule
from torch.optim import Optimizer

from opweave.capture.dynamo import (
    WATCHED,
    CompiledLoss,
    UncapturableError,
    is_backward_watched,
)
from opweave.capture.guards import traced_whole
from opweave.runtime.cpu.build import executor_problem
from opweave.search.trial import EAGER
from opweave.step.batches import batch_shapes, tensors_in
from opweave.step.call import Call
from opweave.step.eager import EagerGradients
from opweave.step.engine import Engine
from opweave.step.region import region_of
from opweave.step.scheduled import Scheduled
from opweave.step.whole import WholeStep

_MOST_CALLS_TO_SETTLE_PIECES = 60
_RECHECK_EVERY = 64  # While eager is the winner, look this often whether the graph is still the same.


class Gradients(EagerGradients):
    def __init__(
        self, model: torch.nn.Module, loss_fn: Callable[..., Any], engine: Engine, optimizers: Sequence[Optimizer]
    ) -> None:
        super().__init__(model, loss_fn)
        self._engine, self._optimizers = engine, optimizers
        self._compiled: CompiledLoss | None = None
        self._route = "untried"  # Then "whole", "pieces" or "eager".
        self._call: Call | None = None
        # By the batch's shapes, to go round Dynamo. An entry goes when the table of shapes drops its program.
        self._wants_eager: WeakValueDictionary[Hashable, Scheduled] = WeakValueDictionary()
        self._calls = self._pieces_calls = 0
        self._duelling: tuple[bool, int] | None = None

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call, step_s: float) -> None:
        if call.scheduled and call.trial:
            call.scheduled.finished(call.trial, call.plans, step_s)
            self.latest, self.settled = call.scheduled, call.scheduled.settled
            if call.scheduled.tuner.trial is EAGER:
                self._wants_eager[batch_shapes(args, kwargs)] = call.scheduled
            elif self._wants_eager:
                self._wants_eager.pop(batch_shapes(args, kwargs), None)
        elif self._duelling:
            self.duel.observe(self._duelling[0], step_s, self._duelling[1])
            self.settled = self.duel.decided
        elif call.fell_back or self._route == "eager":
            self.latest, self.settled = None, True

    def close(self) -> None:
        self._drop_graphs()
        del self.model, self._loss_fn, self._optimizers  # Dynamo never lets go of a backend, and so of this object.

    def _drop_graphs(self) -> None:
        for catalogue in self.catalogues():
            catalogue.clear()
        for region in self.regions:
            region.scheduled = None
        if self._compiled:
            self._compiled.close()
        self._compiled = self.latest = None
        self._wants_eager.clear()
        self._engine.close()

    def _forward(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call) -> Any:
        self._calls += 1
        self._duelling = None
        if self._route == "untried":
            self._start()
        if watched := is_backward_watched():
            self._engine.fallbacks[WATCHED] = None
        if self._route == "eager" or watched or self._eager_is_wanted(args, kwargs, call):
            return super()._forward(args, kwargs, call)
        assert self._compiled is not None
        if self._route == "pieces":
            call.catch_up()
        began, self._call = time.perf_counter(), call
        try:
            result = self._compiled(self._loss_fn, self.model, args, kwargs)
        except UncapturableError as error:
            failure = error
        else:
            if self._route == "pieces":
                self._count_pieces(began, call)
            return result
        finally:
            self._call = None
        return self._after_failed_capture(failure, args, kwargs, call)

    def _start(self) -> None:
        if problem := executor_problem():
            self._engine.fall_back(problem)
            self._route = "eager"
        else:
            self._compiled, self._route = CompiledLoss(self._compile_whole, whole=True), "whole"
            self.native = True

    def _eager_is_wanted(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call) -> bool:
        if self._route == "pieces":
            return self._duel_wants_eager(args, kwargs)
        scheduled = self._wants_eager.get(batch_shapes(args, kwargs)) if self._wants_eager else None
        if scheduled is None or scheduled.tuner.trial is not EAGER:
            return False
        if scheduled.settled and self._calls % _RECHECK_EVERY == 0:
            return False
        call.scheduled, call.trial, call.setting_up = scheduled, EAGER, not scheduled.settled
        return True

    def _duel_wants_eager(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        self._pieces_calls += 1
        pieces_settled = self._pieces_calls > 2 and all(region.settled for region in self.active_regions)
        if torch.are_deterministic_algorithms_enabled():  # No timing may decide which kernels run.
            self.settled = pieces_settled
            return False
        if not self.duel.decided:
            if not pieces_settled and self._pieces_calls < _MOST_CALLS_TO_SETTLE_PIECES:
                return False
            elements = sum(item.numel() for item in tensors_in([args, kwargs]))
            self._duelling = (self.duel.eager_is_next, max(elements, 1))
        return self.duel.eager_is_next

    def _count_pieces(self, began: float, call: Call) -> None:
        """What runs between the pieces is not seen; each break counts as one eager operator."""
        self.active_regions = [region for region in self.regions if region.called_at >= began]
        call.eager_ops += 1
        for region in self.active_regions:
            if region.ran_scheduled and region.scheduled:
                call.scheduled_ops += region.scheduled.size
            else:
                call.eager_ops += region.traced.size
            call.eager_ops += region.breaks

    def _after_failed_capture(
        self, failure: UncapturableError, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call
    ) -> Any:
        call.catch_up()
        # If the user's code is at fault, eager raises the real error here, and the next call is captured afresh.
        result = self._loss_fn(self.model, *args, **kwargs) if failure.maybe_users_error else None
        in_pieces = failure.worth_pieces and self._route == "whole"
        self._engine.fall_back(str(failure), "part of this step" if in_pieces else "this step")
        self._engine.quiet = True
        self._drop_graphs()
        self.wholes, self.settled = [], False
        self._route, self.native = "pieces" if in_pieces else "eager", in_pieces
        if in_pieces:
            self._compiled = CompiledLoss(self._compile_piece, whole=False)
        return result if failure.maybe_users_error else self._forward(args, kwargs, call)

    def _compile_whole(self, module: GraphModule, _: list[Any]) -> Callable[..., Any]:
        traced, position = traced_whole(module, self._optimizers)
        if position is None:  # No tensor where the loss should be; the caller will say so.
            return module.forward
        whole = WholeStep(traced, position, self._engine)
        self.wholes.append(whole)
        return lambda *inputs: whole.run(inputs, self._call)  # type: ignore[arg-type]

    def _compile_piece(self, module: GraphModule, _: list[Any]) -> Callable[..., Any]:
        self.regions.append(region_of(module, self._engine))
        return self.regions[-1].__call__
