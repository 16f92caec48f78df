"""A run of captured calls that are alike. They are only timed, and are booked together now and then."""

from collections.abc import Callable
from typing import Any

from opweave.capture.dynamo.thread_state import surroundings
from opweave.jit.account import Account, Role
from opweave.jit.contests import Contest
from opweave.jit.function_graph import FunctionGraph
from opweave.jit.ledger import Ledger
from opweave.search.referee import CAPTURED, Referee


class Streak:
    def __init__(
        self, captured: Callable[..., Any], graph: FunctionGraph, referee: Referee, account: Account, scale: float
    ) -> None:
        self.captured, self.graph = captured, graph
        self.surroundings, self.first_surroundings = surroundings, surroundings()
        self._referee, self._account, self._scale = referee, account, scale
        self.calls_left = referee.calls_left_in_visit
        self.calls_s: list[float] = []
        self.starts: list[float] = []

    @classmethod
    def after(cls, captured: Callable[..., Any], contest: Contest, account: Account, scale: float) -> "Streak | None":
        """None unless the next calls are to run as one program that has found its plan."""
        referee, graph = contest.referee, contest.graphs[0] if len(contest.graphs) == 1 else None
        if (
            referee.arm is CAPTURED
            and referee.calls_left_in_visit
            and isinstance(graph, FunctionGraph)
            and graph.bind()
        ):
            return cls(captured, graph, referee, account, scale)
        return None

    def book(self, ledger: Ledger) -> bool:
        """Books the calls so far. Returns whether the race against eager lets it go on."""
        calls_s, self.calls_s = self.calls_s, []
        starts, self.starts = self.starts, []
        referee, table = self._referee, self.graph.cache.table
        if calls_s:
            self._account.add(Role.of(CAPTURED, referee, is_steady=True), sum(calls_s), referee, len(calls_s))
            ledger.add_calls(starts, calls_s, is_setup=not referee.settled)
            table.calls += len(calls_s)
            table.hits += len(calls_s)
            referee.observe_visit([seconds * self._scale for seconds in calls_s], [self.graph])
        self.calls_left = referee.calls_left_in_visit
        return referee.arm is CAPTURED and self.calls_left > 0
