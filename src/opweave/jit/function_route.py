"""Runs a compiled function's calls through Dynamo: as one graph while that works, and else in pieces."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.entrance import CompiledCall, graph_break_of
from opweave.capture.dynamo.faithful.gradients import AFTER_A_BREAK, has_live_outputs
from opweave.capture.dynamo.faithful.restarts import Break, trace_again_with
from opweave.capture.dynamo.guards import guarded_graph, skip_function
from opweave.capture.dynamo.host_code import HostCode
from opweave.capture.dynamo.undo import UndoneError
from opweave.capture.errors import MAY_RAISE_ON_AN_ITEM, OPTIMIZER, UncapturableError
from opweave.jit.captured_graph import CapturedGraph, called_since
from opweave.jit.function_graph import FunctionGraph
from opweave.jit.region import Region
from opweave.runtime.context import StepContext

_TRACES_BEFORE_DOUBT, _CALLS_PER_TRACE = 6, 3
# They cost little, or follow from another.
_HARMLESS_BREAKS = (OPTIMIZER, MAY_RAISE_ON_AN_ITEM, AFTER_A_BREAK, Break.AT_GRADIENTS.value)


class FunctionRoute:
    def __init__(self, context: StepContext, earlier: Mapping[str, Any]) -> None:
        """`earlier` is the `outline_of` a call that has run plainly."""
        self._context, context.races_eager = context, False
        self.compiled: CompiledCall | None = CompiledCall(
            self._add_graph, whole=True, earlier=earlier
        )  # None once it has given up.
        self.graphs: list[CapturedGraph] = []
        self.active: list[CapturedGraph] = []  # Those of the latest call.
        self._calls = self._traced_calls = 0
        self._has_succeeded = False

    def run(
        self, captured: Callable[..., Any] | None, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """`captured` is what `compiled.find` gave."""
        self._calls += 1
        began = time.perf_counter()
        try:
            result = (captured or self._run_through_dynamo)(function, args, kwargs)
        except UndoneError:
            pass  # Outside the handler, eager's error does not name this one as its context.
        else:
            self.active, self._has_succeeded = called_since(self.graphs, began), True
            return result
        return function(*args, **kwargs)

    def close(self) -> None:
        for graph in self.graphs:
            graph.close()
        if self.compiled:
            self.compiled.close()
        self.compiled = None
        self._context.close()

    def _run_through_dynamo(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        compiled = self.compiled
        if compiled and self._traced_calls >= max(_TRACES_BEFORE_DOUBT, self._calls / _CALLS_PER_TRACE):
            change = compiled.what_changed(function, args, kwargs)
            reason = f"it keeps changing{f' ({change})' * bool(change)}, and has been traced {self._traced_calls} times"
            self._take_next_route(UncapturableError(reason, worth_pieces=False))
        elif compiled and compiled.backend.has_had_enough:
            self._take_next_route(UncapturableError("its graph breaks cut it into too many pieces", worth_pieces=False))
        if (compiled := self.compiled) is None:
            return function(*args, **kwargs)
        frames, known = compiled.backend.frames, len(self.graphs)
        try:
            result = compiled.through_dynamo(function, args, kwargs)
        except UncapturableError as error:
            if not compiled.is_whole:
                raise
            failure = error
        else:
            self._traced_calls += compiled.backend.frames > frames
            for graph in self.graphs[known:]:
                if graph.graph_break and not any(harmless in graph.graph_break for harmless in _HARMLESS_BREAKS):
                    self._warn(graph.graph_break, CapturedGraph.what)
            return result
        # After good calls, a new graph break is often on the way to an error, as when a bad batch is logged.
        is_new = self._has_succeeded and not self._context.settings.strict
        if not (failure.maybe_users_error or is_new):
            self._take_next_route(failure)
            return self._run_through_dynamo(function, args, kwargs)
        result = function(
            *args, **kwargs
        )  # If the user's code is at fault, it raises, and the next call is traced afresh.
        self._take_next_route(failure)
        return result

    def _take_next_route(self, failure: UncapturableError) -> None:
        reason = str(failure)
        if failure.worth_pieces and reason.startswith(_HARMLESS_BREAKS):
            self._context.fallbacks[reason] = None
        else:
            self._warn(reason, CapturedGraph.what if failure.worth_pieces else "this function")
        self.close()
        if failure.worth_pieces:
            self.graphs, self._traced_calls, self._context.races_eager = [], 0, True
            self.compiled = CompiledCall(self._add_graph, whole=False, earlier={})

    def _warn(self, reason: str, what: str) -> None:
        self._context.fall_back(reason, what)
        self._context.quiet = True

    def _add_graph(self, module: GraphModule) -> Callable[..., Any]:
        assert self.compiled is not None
        calls = [node.target for node in module.graph.nodes if node.op.startswith("call")]
        if all(target is effects.zero_gradients for target in calls):
            return module.forward
        if effects.touches_gradients(module) and has_live_outputs(module):
            trace_again_with(Break.AT_GRADIENTS)
        host_code = HostCode(module)
        try:
            traced = guarded_graph(host_code.module)
            if traced.reads_data and self.compiled.is_whole:
                raise UncapturableError(traced.reads_data)
        except UncapturableError as error:
            if self.compiled.is_whole:
                raise
            self._context.fallbacks[str(error)] = None
            skip_function(str(error))
        kind = Region if traced.is_differentiable and not traced.touches_gradients else FunctionGraph
        self.graphs.append(kind(traced, self._context, graph_break_of(module)))
        return host_code.around(self.graphs[-1].__call__)
