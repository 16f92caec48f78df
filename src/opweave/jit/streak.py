"""A run of settled calls that are alike. They are only timed, and are booked together now and then."""

from collections.abc import Callable
from typing import Any

from opweave.capture.dynamo.entrance import surroundings
from opweave.jit.account import Account, Role
from opweave.jit.contests import Contest
from opweave.jit.function_graph import FunctionGraph
from opweave.jit.ledger import Ledger
from opweave.runtime.cpu.runner import CpuRunner
from opweave.search.referee import CAPTURED


class Streak:
    def __init__(
        self, captured: Callable[..., Any], graph: FunctionGraph, contest: Contest, account: Account, scale: float
    ) -> None:
        assert isinstance(graph.runner, CpuRunner) and graph.runner.tuner.watch and contest.referee.watch
        self.captured, self.graph = captured, graph
        self.surroundings, self.first_surroundings = surroundings, surroundings()
        self._referee, self._runner, self._account, self._scale = contest.referee, graph.runner, account, scale
        self._calls_watch, self._runs_watch = contest.referee.watch, graph.runner.tuner.watch
        self._trial = graph.runner.trial
        # The plans' own watch gets the program's share of each call's time.
        self._share = min(graph.runner.latest_s * scale / self._calls_watch.winner_s, 1.0)
        self.calls_left = self._calls_watch.window_calls
        self.calls_s: list[float] = []
        self.ended = 0.0

    @classmethod
    def after(cls, captured: Callable[..., Any], contest: Contest, account: Account, scale: float) -> "Streak | None":
        """None unless the winners of both races run unchallenged, as one program."""
        referee, graph = contest.referee, contest.graphs[0] if len(contest.graphs) == 1 else None
        if not (referee.watch and referee.arm is referee.winner is CAPTURED and isinstance(graph, FunctionGraph)):
            return None
        if not (isinstance(graph.runner, CpuRunner) and graph.runner.tuner.watch and graph.bind()):
            return None
        return cls(captured, graph, contest, account, scale)

    def book(self, ledger: Ledger) -> bool:
        """Books the calls so far. Returns whether the watches let it go on."""
        calls_s, self.calls_s = self.calls_s, []
        if not calls_s:
            return True
        runner, referee, table = self._runner, self._referee, self.graph.cache.table
        self._account.add(Role.STEADY, sum(calls_s), referee, len(calls_s))
        ledger.add_settled(calls_s, self.ended)
        table.calls, table.hits = table.calls + len(calls_s), table.hits + len(calls_s)
        tuned_share = runner.as_tuned_s(self._share)
        self._calls_watch.pass_over([seconds * self._scale for seconds in calls_s[:-1]])
        self._runs_watch.pass_over([seconds * tuned_share for seconds in calls_s[:-1]])
        runner.finished(self._trial, calls_s[-1] * self._share)
        referee.observe(CAPTURED, calls_s[-1] * self._scale, [self.graph])
        self.calls_left = self._calls_watch.window_calls
        return referee.watch is self._calls_watch and runner.tuner.watch is self._runs_watch
