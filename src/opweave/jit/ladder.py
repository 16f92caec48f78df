"""The fallbacks of a compiled function: one graph while that works, then pieces, and last plain eager."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from opweave.capture import operators
from opweave.capture.dynamo import effects
from opweave.capture.dynamo.analysis import GraphAnalysis, analyse
from opweave.capture.dynamo.entrance import CompiledCall, has_fixed_a_size
from opweave.capture.dynamo.faithful.gradients import AFTER_A_BREAK, has_live_outputs
from opweave.capture.dynamo.faithful.hooked_weights import break_if_weights_get_hooks, reads_after_backward
from opweave.capture.dynamo.faithful.restarts import Break, trace_again_with
from opweave.capture.dynamo.guards import skip_function
from opweave.capture.dynamo.stored_history import stores_live_history
from opweave.capture.dynamo.thread_state import WATCHED, is_backward_watched
from opweave.capture.dynamo.undo import UndoneError, has_handlers, undo_for
from opweave.capture.errors import MAY_RAISE_ON_AN_ITEM, OPTIMIZER, UncapturableError
from opweave.capture.record.recorder import CPU
from opweave.capture.size_watch import Outline, SizeWatch
from opweave.jit.audit.audit import PlainTurn, audited
from opweave.jit.captured_graph import CapturedGraph, called_since
from opweave.jit.function_graph import FunctionGraph
from opweave.jit.plain_calls import PlainCalls
from opweave.jit.region import Region
from opweave.jit.streak import Streak
from opweave.jit.trace_budget import RARE_LENGTHS, TraceBudget
from opweave.runtime.batches import batch_shapes
from opweave.runtime.context import StepContext
from opweave.runtime.cuda import device

Function = Callable[..., Any]
_TRACES_BEFORE_DOUBT, _CALLS_PER_TRACE = 6, 3
_SLOW_TO_TRACE = 48  # Nodes.
# They cost little, or follow from another.
_HARMLESS_BREAKS = (OPTIMIZER, MAY_RAISE_ON_AN_ITEM, AFTER_A_BREAK, Break.AT_GRADIENTS.value)
_STORES_HISTORY = "loss_fn stores a tensor through which a later loss could pass gradients. Detach it if none does"


class Ladder:
    def __init__(self, context: StepContext, plain: PlainCalls, watch: SizeWatch | None) -> None:
        """The `watch` has allowed the first trace. Without one, every call may be traced."""
        self._context, self._plain = context, plain
        self._what = "this step" if context.settings.for_train_step else "this function"
        self._watch, self._served_calls = watch, 0
        # None once it has given up.
        self.compiled: CompiledCall | None = self._new_entrance(whole=True, earlier=watch.earlier if watch else ())
        self.graphs: list[CapturedGraph] = []
        self.has_handlers = False
        self._budget = TraceBudget()
        self._calls = self._traced_calls = 0
        self._has_succeeded = watch is not None

    @property
    def is_whole(self) -> bool:
        return self.compiled is not None and self.compiled.is_whole

    def run(self, captured: Function | None, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`captured` is what `compiled.find` gave."""
        self._calls += 1
        self._served_calls += captured is not None
        if not (captured or self._may_trace(function, args, kwargs)):
            return self._plain.run(function, args, kwargs)
        failure = None  # Eager runs outside the handlers, so that its error does not name ours as its context.
        try:
            if captured:
                with self._context.shield:
                    result = captured(function, args, kwargs)
            else:
                result = self._run_through_dynamo(function, args, kwargs)
        except UndoneError:
            pass
        except UncapturableError as error:
            if not self.is_whole:
                raise
            failure = error
        else:
            self._has_succeeded = True
            if type(result) is PlainTurn:
                return result.around(partial(self._plain.run, function, args, kwargs))
            return result
        if failure:
            return self._run_after(failure, function, args, kwargs)
        return self._plain.run(function, args, kwargs)

    def steps_aside(self) -> bool:
        """Whether this call must run plainly, because someone else wants to see its operators."""
        if CompiledCall.is_nested():
            return True
        if is_watched := is_backward_watched():
            self._context.fallbacks[WATCHED] = None
        return is_watched

    def called_since(self, began: float) -> list[CapturedGraph]:
        return called_since(self.graphs, began)

    streak_after = staticmethod(Streak.after)

    def close(self) -> None:
        for graph in self.graphs:
            graph.close()
        if self.compiled:
            self.compiled.close()
        self.compiled = None
        self._context.close()

    def _may_trace(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """A TrainStep's graphs change less by accident, so only Dynamo's own limit stops it."""
        compiled, is_step = self.compiled, self._context.settings.for_train_step
        is_in_doubt = self._traced_calls >= max(_TRACES_BEFORE_DOUBT, self._calls / _CALLS_PER_TRACE) and not is_step
        if compiled and is_in_doubt:
            change = compiled.what_changed(function, args, kwargs)
            shown = f" ({change})" if change else ""
            reason = f"it keeps changing{shown}, and has been traced {self._traced_calls} times"
            self._step_down(UncapturableError(reason, worth_pieces=False))
        elif compiled and compiled.backend.has_had_enough:
            self._step_down(UncapturableError("its graph breaks cut it into too many pieces", worth_pieces=False))
        if self._is_watched(args, kwargs):
            return False
        if self.is_whole and not self._budget.allows(batch_shapes(args, kwargs)):
            self._context.warn(RARE_LENGTHS, f"most calls of {self._what}")
            return False
        return self.compiled is not None

    def _is_watched(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if self._watch is None or not self.is_whole or sum(graph.traced.size for graph in self.graphs) < _SLOW_TO_TRACE:
            return False
        return not self._watch.allows_trace({"args": args, "kwargs": kwargs}, self._served_calls)

    def _run_through_dynamo(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        compiled = self.compiled
        assert compiled is not None
        traces, known = compiled.backend.most_traces, len(self.graphs)
        self._context.catch_up()
        result = compiled.through_dynamo(function, args, kwargs)
        self._traced_calls += compiled.backend.most_traces > traces
        for graph in self.graphs[known:]:
            if graph.graph_break and not any(harmless in graph.graph_break for harmless in _HARMLESS_BREAKS):
                self._warn(graph.graph_break, f"part of {self._what}")
        return result

    def _run_after(
        self, failure: UncapturableError, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        # After good calls, a new graph break is often on the way to an error, as when a bad batch is logged.
        is_new = self._has_succeeded and not self._context.settings.strict
        if not (failure.maybe_users_error or is_new):
            self._step_down(failure)
            return self.run(None, function, args, kwargs)
        # If the user's code is at fault, this raises, and the next call is traced afresh.
        result = self._plain.run(function, args, kwargs)
        self._step_down(failure)
        return result

    def _step_down(self, failure: UncapturableError) -> None:
        reason, in_pieces = str(failure), failure.worth_pieces and self._context.gpu is None
        in_pieces &= not self._context.settings.is_unasked
        if in_pieces and reason.startswith(_HARMLESS_BREAKS):
            self._context.fallbacks[reason] = None
        else:
            self._warn(reason, f"part of {self._what}" if in_pieces else self._what)
        self.close()
        if in_pieces:
            self.graphs, self._traced_calls = [], 0
            self.compiled = self._new_entrance(whole=False, earlier=())

    def _warn(self, reason: str, what: str) -> None:
        self._context.fall_back(reason, what)
        self._context.quiet = True

    def _new_entrance(self, whole: bool, earlier: Iterable[Outline]) -> CompiledCall:
        """Under a memory limit a graph may go unaudited, so it is not taken from the cache."""
        settings = self._context.settings
        stored_as = None if settings.memory_limit_bytes else f"{self._what}, on ranks: {settings.parallel}"
        return CompiledCall(self._add_graph, whole, earlier, stored_as, leaves_no_patch=settings.is_unasked)

    def _add_graph(self, given: GraphModule | GraphAnalysis) -> Function:
        if isinstance(given, GraphModule):
            calls = [node.target for node in given.graph.nodes if node.op.startswith("call")]
            if all(target is effects.zero_gradients for target in calls):
                return given.forward
        analysis = self._analyse(given) if isinstance(given, GraphModule) else given
        traced, context = analysis.traced, self._context
        operators.declare()
        self._budget.traces += analysis.fixes_a_size
        self.has_handlers |= analysis.has_handlers
        graph: CapturedGraph
        if traced.is_differentiable and not traced.touches_gradients:
            graph = Region(traced, context, analysis.graph_break)
        else:
            graph = FunctionGraph(traced, context, analysis.graph_break, self.is_whole)
        self.graphs.append(graph)
        return audited(graph, analysis, self.is_whole)

    def _analyse(self, module: GraphModule) -> GraphAnalysis:
        context, is_whole = self._context, self.is_whole
        self._refuse_live_results(module)
        if is_whole and context.gpu is None and not (context.settings.for_train_step or _is_differentiable(module)):
            context.gpu = device.gpu_of(_tensors_among(module.graph.find_nodes(op="placeholder")))
        try:
            analysis = analyse(module, context.gpu.device if context.gpu else CPU, may_run_plainly=is_whole)
            if analysis.traced.reads_data and is_whole:
                raise UncapturableError(analysis.traced.reads_data)
        except UncapturableError as error:
            if is_whole:
                raise
            context.fallbacks[str(error)] = None
            skip_function(str(error))
        traced = analysis.traced
        if traced.touches_gradients:
            may_read_a_hooks_result = not context.settings.for_train_step and reads_after_backward()
            traced.shares_python_with_hooks = analysis.changes_objects or may_read_a_hooks_result
            if traced.shares_python_with_hooks and not is_whole:
                break_if_weights_get_hooks(traced.module, traced.leaves)
        analysis.fixes_a_size = is_whole and has_fixed_a_size()
        analysis.has_handlers = is_handled = has_handlers(module)
        if context.gpu and is_handled:
            raise UncapturableError("an operator that may raise is inside try, whose handler a graph would skip")
        # Among several ranks an error that nothing handles ends the run, so nothing needs taking back.
        if not (context.gpu or (context.settings.parallel and not is_handled)):
            analysis.undo = undo_for(module)
        return analysis

    def _refuse_live_results(self, module: GraphModule) -> None:
        """A program's results cannot be differentiated. A TrainStep detaches those that it returns."""
        if self.is_whole and self._context.settings.for_train_step:
            if stores_live_history(module):
                raise UncapturableError(_STORES_HISTORY, worth_pieces=False)
        elif effects.touches_gradients(module) and has_live_outputs(module):
            trace_again_with(Break.AT_GRADIENTS)


def _tensors_among(nodes: Sequence[Any]) -> list[torch.Tensor]:
    return [example for node in nodes if isinstance(example := node.meta.get("example_value"), torch.Tensor)]


def _is_differentiable(module: GraphModule) -> bool:
    """Whether its backward pass is the caller's."""
    outputs = _tensors_among(module.graph.output_node().all_input_nodes)
    return any(output.requires_grad for output in outputs) and not effects.touches_gradients(module)
