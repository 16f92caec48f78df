"""Takes the calls of a traced frame until its graph has agreed with the user's own code.

The first call is made twice. Dynamo's bytecode runs on the results of a dry run, and its changes to Python's objects
are noted and taken back. Then the user's code runs for real. The two are compared when it returns, or at its graph
break if it has one.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from opweave.capture.dynamo.analysis import GraphAnalysis
from opweave.capture.dynamo.detour import FrameCall
from opweave.capture.dynamo.host_code import HostCode
from opweave.capture.tracing_time import tracing
from opweave.jit.audit.dry_call import DryCall, PostponedError, UnauditableError
from opweave.jit.captured_graph import CapturedGraph, Outputs
from opweave.reports.audits import Audits

Run = Callable[..., Outputs]
_MOST_TRIES = 3
CUSTOM_OPERATOR = "a custom operator would run twice"
_OTHER_DRAWS = "another thread kept drawing random numbers"


class PlainTurn(NamedTuple):
    """What a whole function's call returns in place of a result. Its caller is to run the function through `around`."""

    around: Callable[[Callable[[], Any]], Any]


def audited(graph: CapturedGraph, analysis: GraphAnalysis, is_whole: bool = False) -> Run:
    """What Dynamo's bytecode is to call."""
    run = analysis.host_code.around(graph.__call__)
    if analysis.undo:
        run = analysis.undo.around(run)
    audit = analysis.detour.handler() or _Audit(graph.context.audits, analysis, is_whole)
    assert isinstance(audit, _Audit)
    audit.graphs.append(graph)
    if graph.traced.has_custom_operators:
        audit.skip(CUSTOM_OPERATOR)
    return partial(audit.run_graph, graph, analysis.host_code, run)


def mismatch_reason(difference: str) -> str:
    return f"the audit compared its graph with your own function, and {difference}"


class _Audit:
    def __init__(self, log: Audits, analysis: GraphAnalysis, is_whole: bool) -> None:
        self.graphs: list[CapturedGraph] = []
        self._log, self._is_whole, self._detour = log, is_whole, analysis.detour
        self._detour.handler = weakref.ref(self)
        self._names, self._has_handlers = analysis.names, analysis.has_handlers
        self._touched = analysis.touched  # They are known only for the first call.
        self._dry_calls: dict[int, DryCall] = {}  # By thread.
        self._mismatch: str | None = None
        self._tries = 0

    def run_graph(self, graph: CapturedGraph, host_code: HostCode, run: Run, *inputs: Any) -> Outputs:
        if self._dry_calls and (dry := self._dry_calls.get(threading.get_ident())):
            return dry.rehearse(graph, host_code, inputs)
        self._detour.tally.calls += 1
        return run(*inputs)

    def __call__(self, call: FrameCall) -> Any:
        if self._mismatch:
            self._give_up(self._mismatch)
            return self._run_own_code(call, None)
        dry, self._touched = DryCall(self._touched, self._names, len(self.graphs)), None
        self._dry_calls[threading.get_ident()] = dry
        skips = False
        try:
            with tracing.counting():
                dry.run(call)
            if dry.error and self._has_handlers:  # A real call would be taken back, and eager would reach the handler.
                raise PostponedError
        except PostponedError:
            dry.is_comparable = False
        except UnauditableError as error:
            self.skip(str(error))
            skips = True
        finally:
            del self._dry_calls[threading.get_ident()]
        return call.run_captured() if skips else self._run_own_code(call, dry if dry.is_comparable else None)

    def _run_own_code(self, call: FrameCall, dry: DryCall | None) -> Any:
        if self._is_whole:
            return PlainTurn(partial(self._compare_at_end, dry) if dry else lambda run: run())
        if dry is None:
            return call.run_original()
        if self._detour.graph_break is None:
            return self._compare_at_end(dry, call.run_original)
        with dry.noting_new_tensors():
            run = partial(call.run_original, lambda: self._judge(dry, dry.difference_at_break()))
            return self._compare_at_end(dry, run)

    def _compare_at_end(self, dry: DryCall, run: Callable[[], Any]) -> Any:
        try:
            result = run()
        except Exception as error:
            if not (dry.is_judged or dry.error or isinstance(error, MemoryError | torch.OutOfMemoryError)):
                self._reject(f"only your function raised {type(error).__name__}")
            raise
        if not dry.is_judged:
            self._judge(dry, dry.difference_at_end(result))
        return result

    def _judge(self, dry: DryCall, difference: str | None) -> None:
        dry.is_judged = True
        if difference is None:
            self._detour.is_open = False
            self._log.passed += len(self.graphs)
        elif dry.error or not dry.may_have_met_other_draws():
            self._give_up(self._reject(difference))
        else:
            self._tries += 1
            if self._tries == _MOST_TRIES:
                self.skip(_OTHER_DRAWS)

    def _reject(self, difference: str) -> str:
        self._log.mismatches.append(difference)
        self._mismatch = mismatch_reason(difference)
        return self._mismatch

    def _give_up(self, reason: str) -> None:
        for graph in self.graphs:
            graph.begin_call()
            graph.give_up(reason)

    def skip(self, reason: str) -> None:
        self._detour.is_open, self._touched = False, None
        if reason:
            self._log.skip(reason)
