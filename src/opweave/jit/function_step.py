"""The state of one compiled function: each kind of call races plain eager, and goes into the ledger."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from opweave.capture.private_api import moved_api
from opweave.capture.tracing_time import tracing
from opweave.jit.account import Account, Role
from opweave.jit.ledger import Ledger, Shapes
from opweave.jit.reporting import Summary, step_report
from opweave.machine.forks import forks_wait, recover_after_forks, was_abandoned
from opweave.reports.report import Report
from opweave.reports.self_check import Findings
from opweave.rewrites.selfcheck.updates import update_findings
from opweave.runtime.batches import batch_shapes, batch_size, outline_of
from opweave.runtime.context import Settings, StepContext
from opweave.runtime.cpu.build import executor_problem
from opweave.runtime.cpu.executor import is_in_lane
from opweave.runtime.cpu.release import release_leftovers
from opweave.search.referee import Referee
from opweave.search.trial import EAGER

if TYPE_CHECKING:
    from opweave.jit.captured_graph import CapturedGraph
    from opweave.jit.function_route import FunctionRoute

Function = Callable[..., Any]
_MOST_CLUES = 256
_TOO_SHORT_TO_WATCH_S, _UNWATCHED_CALLS = 1e-3, 31


class FunctionStep:
    """It holds neither the function nor its owner, which come with each call."""

    def __init__(self, settings: Settings) -> None:
        self._context, self._ledger = StepContext(settings), Ledger()
        self._route: FunctionRoute | None = None
        self._lock = threading.RLock()  # Threads take turns.
        self._is_running = self._has_begun = False
        self._first_call: dict[str, Any] | None = None  # Its outline.
        self._kinds: dict[Hashable, str] = {}  # By what is known before a call: what the latest such call did.
        self._referees: dict[Account, Referee] = {}
        self._latest: Account | None = None
        self._plain_calls_left = 0.0
        self._first_elements: dict[Account, int] = {}
        self.final_report: Report | None = None
        recover_after_forks(self)

    @property
    def settled(self) -> bool:
        if self.final_report:
            return self.final_report.settled
        return self._plain_calls_left == math.inf or (self._latest is not None and self._referees[self._latest].settled)

    def __call__(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._plain_calls_left:
            self._plain_calls_left -= 1
            self._ledger.calls += 1
            if self._latest:
                self._latest.calls += 1
            return function(*args, **kwargs)
        if is_in_lane():
            return function(*args, **kwargs)
        with self._lock:
            if self._is_running:  # It calls itself.
                return function(*args, **kwargs)
            self._is_running = True
            try:
                if not torch.are_deterministic_algorithms_enabled():
                    return self._call(function, args, kwargs, is_timed=True)
                with self._context.deterministic_threads():  # There no timing may decide which kernels run.
                    return self._call(function, args, kwargs, is_timed=False)
            finally:
                self._is_running = False

    def _call(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], is_timed: bool) -> Any:
        began = time.perf_counter()
        if self._first_call is None and not self._context.settings.strict:
            return self._first_call_plainly(function, args, kwargs)
        if (route := self._route) is None:
            with forks_wait:
                route = self._open_route()
        if route is None or (compiled := route.compiled) is None:
            self._plain_calls_left = math.inf
            return self(function, args, kwargs)
        if compiled.is_nested():
            return function(*args, **kwargs)
        captured, shapes = compiled.find(function, args, kwargs), batch_shapes(args, kwargs)
        flags = _flags_among(args, kwargs)
        clues = (captured and id(captured.__code__), torch.is_grad_enabled(), flags)
        expected = self._ledger.account_for(self._kinds[clues], shapes) if clues in self._kinds else None
        if expected in self._referees and is_timed and self._referees[expected].arm is EAGER:
            result = function(*args, **kwargs)
            self._book_eager_call(expected, shapes, began)
            return result
        result = route.run(captured, function, args, kwargs)
        kind = _kind_of(route.active, flags)
        if (captured or not compiled.is_whole) and len(self._kinds) < _MOST_CLUES:
            self._kinds[clues] = kind
        account = self._ledger.account_for(kind, shapes)
        if account not in self._referees:
            self._referees[account] = Referee(eager_may_win=not self._context.settings.strict)
            self._ledger.batch_size = self._ledger.batch_size or batch_size(args, kwargs)
        self._book_captured_call(route, account, shapes, began, is_timed)
        return result

    def _first_call_plainly(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """It makes lazy state, and the next shows which sizes change: tracing it would often be in vain."""
        self._first_call = outline_of({"args": args, "kwargs": kwargs})
        result = function(*args, **kwargs)
        self._ledger.calls += 1
        return result

    def _open_route(self) -> "FunctionRoute | None":
        """Imported late, since it needs torch's private parts to be in place."""
        if problem := moved_api() or executor_problem():
            self._context.fall_back(problem, "this function")
            return None
        from opweave.jit.function_route import FunctionRoute

        self._route = FunctionRoute(self._context, self._first_call or {})
        return self._route

    def _book_eager_call(self, account: Account, shapes: Shapes, began: float) -> None:
        ended, referee, ledger = time.perf_counter(), self._referees[account], self._ledger
        self._latest = account
        self._observe(account, shapes, ended - began)
        account.add(Role.EAGER, ended - began, referee)
        ledger.add(began, ended, is_setup=not referee.settled)
        if referee.winner is EAGER:
            ledger.note_share(account, 0, 1)
            if referee.arm is EAGER and ended - began < _TOO_SHORT_TO_WATCH_S and len(ledger.accounts) == 1:
                self._plain_calls_left = _UNWATCHED_CALLS

    def _book_captured_call(
        self, route: "FunctionRoute", account: Account, shapes: Shapes, began: float, is_timed: bool
    ) -> None:
        ended, tracing_s, referee, active = time.perf_counter(), tracing.claim(), self._referees[account], route.active
        self._latest = account
        is_steady = not tracing_s and all(graph.is_steady for graph in active)
        role = Role.STEADY if is_steady and referee.settled and referee.winner is not EAGER else Role.SETUP
        if referee.is_waiting:
            referee.wait(any(graph.is_searching for graph in active), is_timed and not self._context.recomputes)
        elif is_timed and referee.arm is not EAGER and (is_steady or not referee.may_skip()):
            self._observe(account, shapes, ended - began)
        if self._has_begun:
            account.one_off_s += tracing_s
            account.add(role, ended - began - tracing_s, referee)
        else:  # It has also loaded opweave.
            account.one_off_s += ended - began
            account.calls += 1 + self._ledger.calls
            self._has_begun = True
        self._ledger.add(began, ended, is_setup=not referee.settled)
        if referee.winner is not EAGER:
            scheduled_ops = sum(graph.scheduled_ops for graph in active)
            self._ledger.note_share(account, scheduled_ops, sum(graph.eager_ops for graph in active))
        self._context.quiet |= bool(self._context.warned)

    def _observe(self, account: Account, shapes: Shapes, seconds: float) -> None:
        referee, elements = self._referees[account], max(sum(map(math.prod, shapes)), 1)
        arm = referee.arm
        referee.observe(seconds * self._first_elements.setdefault(account, elements) / elements)  # Sizes may change.
        if referee.arm is arm and not referee.is_waiting:
            return
        for graph in self._route.active if self._route else ():
            if referee.is_waiting and referee.winner is EAGER:
                graph.search_again()
            if graph.runner and referee.arm is not arm:
                graph.runner.make_room(for_eager=referee.arm is EAGER)

    def _recover_in_child(self) -> None:
        if was_abandoned(self._lock):
            self._is_running = False
            self._context.close()

    def report(self) -> Report:
        with self._lock:
            return self.final_report or self._report()

    def _report(self) -> Report:
        route, context = self._route, self._context
        standing = self._referees[self._latest].standing() if self._latest and route and route.compiled else None
        summary = Summary.of_graphs(route.graphs, route.active, standing) if route else Summary()
        optimizers = [optimizer for graph in (route.graphs if route else ()) for optimizer in graph.traced.optimizers]
        findings = Findings.joined([context.self_check.findings, update_findings(optimizers)])
        summary = summary._replace(reasons=[*context.fallbacks, *summary.reasons])
        report = step_report(summary, self._ledger, context.settings.schedule, self.settled, findings)
        return replace(report, covers="the function")

    def close(self) -> None:
        with self._lock:
            if self.final_report is None:
                self.final_report = self._report()
                self.release()

    def release(self) -> None:
        """Dynamo's caches would keep the programs alive."""
        self._plain_calls_left = math.inf
        if route := self._route:
            route.close()
            release_leftovers()


def _flags_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    flags = [str(value) for value in args if type(value) is bool]
    return (*flags, *[f"{name}={value}" for name, value in kwargs.items() if type(value) is bool])


def _kind_of(graphs: "Sequence[CapturedGraph]", flags: tuple[str, ...]) -> str:
    updates = sum(graph.traced.update_count for graph in graphs)
    if updates > 1:
        kind = f"training with {updates} updates"
    elif any(graph.traced.touches_gradients for graph in graphs):
        kind = "training"
    elif any(graph.traced.is_differentiable for graph in graphs):
        kind = "with gradients"
    else:
        kind = "evaluation" if graphs else "plain Python"
    return f"{kind} ({', '.join(flags)})" if flags else kind
