"""The route of a step that is one graph."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch.fx import GraphModule
from torch.optim import Optimizer

from opweave.api.front_end import FrontEnd, GraphRunner
from opweave.api.route import PLAIN, Route
from opweave.api.whole import CpuWholeGraph, Ran, StepOrder, WholeGraph
from opweave.api.whole_cuda import CudaWholeGraph
from opweave.capture.dynamo.entrance import WATCHED, has_fixed_a_size, is_backward_watched
from opweave.capture.dynamo.guards import effect_on_update
from opweave.capture.dynamo.stored_history import stores_live_history
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.dynamo.undo import UndoneError, has_handlers
from opweave.capture.errors import UncapturableError
from opweave.capture.record.recorder import CPU
from opweave.distributed.local import Interleaver
from opweave.jit.reporting import Summary
from opweave.jit.trace_budget import RARE_LENGTHS, TraceBudget
from opweave.reports.report import Report
from opweave.runtime.batches import batch_shapes
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.cuda.device import Gpu
from opweave.runtime.cuda.runner import CudaRunner
from opweave.runtime.eager import EagerRunner
from opweave.runtime.runner import Mode, Runner, StepOutcome, StepRequest
from opweave.search.trial import EAGER

_STORES_HISTORY = "loss_fn stores a tensor through which a later loss could pass gradients. Detach it if none does"
_RECHECK_EVERY = 64  # While eager is the winner, look this often whether the graph is still the same.


class WholeRoute(Route):
    def __init__(
        self, eager: EagerRunner, context: StepContext, optimizers: Sequence[Optimizer], gpu: Gpu | None
    ) -> None:
        super().__init__(eager)
        self._context, self._optimizers, self._gpu = context, optimizers, gpu
        self._budget = budget = TraceBudget()
        self._has_handlers = False
        self._front_end = FrontEnd(
            self._add_graph,
            gpu.device if gpu else CPU,
            numbers_are_inputs=not gpu,
            undoes=self._undoes,
            may_trace=partial(_may_trace, budget, context),
        )
        self._graphs: list[WholeGraph] = []
        self._latest: Runner | None = None
        # By the batch's shapes, to go round Dynamo. An entry goes when the cache drops its program.
        self._wants_eager: WeakValueDictionary[Hashable, Runner] = WeakValueDictionary()
        self._any_wants_eager = False
        self._eager_calls = 0

    def forward(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, interleaver: Interleaver | None
    ) -> tuple[Any, StepOutcome]:
        if is_backward_watched():
            self._context.fallbacks[WATCHED] = None
            return super().forward(args, kwargs, request, interleaver)
        if self._any_wants_eager and (runner := self._runner_wanting_eager(args, kwargs)):
            result, _ = super().forward(args, kwargs, request, interleaver)
            return result, StepOutcome.of_eager_trial(runner)
        eager = self._eager
        if interleaver and (self._has_handlers or self._budget.is_tight):  # Eager may have to run after all.
            interleaver.catch_up()
            interleaver = None
        with contextlib.suppress(UndoneError):
            order = StepOrder(request, interleaver)
            result, outcome = self._front_end.call(eager.loss_fn, eager.model, args, kwargs, order)
            return result, outcome or PLAIN
        request.shield.release()
        return super().forward(args, kwargs, request, interleaver)

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], outcome: StepOutcome, step_s: float) -> None:
        if (runner := outcome.runner) is None:
            if outcome.mode in (Mode.REFUSED, Mode.FELL_BACK):
                self._latest, self.settled = None, True
            return
        if outcome.trial is not None:
            runner.finished(outcome.trial, step_s)
        self._latest, self.settled = runner, runner.winner is not None
        if runner.trial is EAGER:
            self._wants_eager[batch_shapes(args, kwargs)] = runner
            self._any_wants_eager = True
        elif self._any_wants_eager:
            self._wants_eager.pop(batch_shapes(args, kwargs), None)
            self._any_wants_eager = bool(self._wants_eager)

    def summary(self) -> Summary:
        latest, tables = self._latest, [graph.cache.table for graph in self._graphs]
        return Summary([latest] if isinstance(latest, CpuRunner) else [], latest.standing() if latest else None, tables)

    def described(self, report: Report) -> Report:
        if not isinstance(runner := self._latest, CudaRunner):
            return report
        return replace(report, gpu=runner.facts(), gpu_profile=runner.profile(), planned=runner.picture())

    def close(self) -> None:
        for graph in self._graphs:
            graph.cache.clear()
        self._front_end.close()

    def _runner_wanting_eager(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runner | None:
        runner = self._wants_eager.get(batch_shapes(args, kwargs))
        if runner is None or runner.begin_call() is not EAGER:
            return None
        self._eager_calls += 1
        return None if runner.winner is EAGER and self._eager_calls % _RECHECK_EVERY == 0 else runner

    def _undoes(self, module: GraphModule) -> bool:
        """Among several ranks an error that nothing handles ends the run, so nothing needs taking back."""
        self._has_handlers |= has_handlers(module)
        if self._gpu and has_handlers(module):
            raise UncapturableError("an operator that may raise is inside try, whose handler a graph would skip")
        return not self._gpu and (has_handlers(module) or not self._context.settings.parallel)

    def _add_graph(self, traced: TracedGraph, loss_position: int) -> GraphRunner[StepOrder, StepOutcome]:
        if effect := effect_on_update(self._optimizers):
            raise UncapturableError(effect)
        if stores_live_history(traced.module):
            raise UncapturableError(_STORES_HISTORY, worth_pieces=False)
        self._budget.traces += has_fixed_a_size()
        if self._gpu:
            self._graphs.append(CudaWholeGraph(traced, loss_position, self._context, self._gpu, self._optimizers))
        else:
            self._graphs.append(CpuWholeGraph(traced, loss_position, self._context))
        graph = self._graphs[-1]
        return partial(_run_with_identities, graph) if traced.has_repeats else graph.run


def _run_with_identities(graph: WholeGraph, args: Sequence[Any], order: StepOrder) -> Ran:
    outputs, outcome = graph.run(args, order)
    return graph.traced.with_identities(outputs, args), outcome


def _may_trace(budget: TraceBudget, context: StepContext, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if not (is_allowed := budget.allows(batch_shapes(args, kwargs))):
        context.warn(RARE_LENGTHS, "most calls of this step")
    return is_allowed
