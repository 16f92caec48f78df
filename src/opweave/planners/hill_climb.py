"""Threads per operator, and operators side by side (Liu et al., 2019).

S1: each operator has a fastest thread count. S2: operators of one type share that of the largest.
S3: idle cores go to a ready operator that ends no later than those running, on the fewest of its three
fastest counts; failing that, the longest ready operator starts when its threads are free.
S4: while one operator holds every core, the shortest ready ones run on spare hyper-threads.

Our choices: counts are the widths of the topology's lanes, and each decision looks at the 8 longest ready
operators, which keeps it O(E + V log V). It ignores the critical path and interference.
"""

from collections.abc import Mapping

from opweave.core.plan import Plan
from opweave.core.topology import Lane
from opweave.planners.board import Board
from opweave.planners.problem import Problem

_LOOK_AT = 8
_MOST_CHANGE_IN_THREADS = 2


def co_run_threads(seconds: Mapping[int, float], shared: int, idle_cores: int, left_s: float) -> int | None:
    """Strategy S3 for one operator with the S2 count `shared`; None if no candidate is admissible."""
    fastest = sorted(seconds, key=lambda threads: (seconds[threads], threads))[:3]
    admissible = [threads for threads in fastest if threads <= idle_cores and seconds[threads] <= left_s]
    if not admissible:
        return None
    return min(admissible) if abs(min(admissible) - shared) <= _MOST_CHANGE_IN_THREADS else shared


def shared_threads(problem: Problem) -> list[int]:
    """Strategies S1 and S2."""
    widths = sorted({len(lane) for lane in problem.topology.lanes})
    alone_s = problem.costs.at(1)
    largest: dict[str, int] = {}
    for number, op in enumerate(problem.graph.ops):
        if alone_s[number] > alone_s[largest.setdefault(op.type, number)]:
            largest[op.type] = number
    fastest = {
        op_type: min((problem.costs.at(width)[number], width) for width in widths)[1]
        for op_type, number in largest.items()
    }
    return [fastest[op.type] for op in problem.graph.ops]


class _HillClimbPlanner:
    def __init__(self, problem: Problem) -> None:
        self.costs, self.topology = problem.costs, problem.topology
        self.widths = {len(lane) for lane in self.topology.lanes}
        self.shared = shared_threads(problem)
        self.spares: list[Lane] = [(core,) for core in self.topology.spares]
        longest_first = [-self.costs.at(threads)[op] for op, threads in enumerate(self.shared)]
        self.board = Board(problem, longest_first, [*self.topology.lanes, *self.spares])

    def plan(self) -> Plan:
        while not self.board.done:
            while self._start_one():
                pass
            self.board.advance()
        return self.board.plan("hill-climb")

    def _start_one(self) -> bool:
        board = self.board
        idle = {len(lane): lane for lane in reversed(self.topology.lanes) if board.is_idle(lane)}
        if not idle and not self.spares:
            return False
        ready: list[int] = []
        while len(ready) < _LOOK_AT and (op := board.take()) is not None:
            ready.append(op)
        choice = (self._on_cores(ready, idle) if idle else self._on_spare(ready)) if ready else None
        for op in ready:
            if choice and op == choice[0]:
                board.start(op, choice[1], self._seconds(*choice))
            else:
                board.put_back(op)
        return choice is not None

    def _on_cores(self, ready: list[int], idle: dict[int, Lane]) -> tuple[int, Lane] | None:
        left_s = self._left_s()
        if self.board.running:
            for op in ready:
                seconds = {width: self.costs.at(width)[op] for width in self.widths}
                if (threads := co_run_threads(seconds, self.shared[op], max(idle), left_s)) in idle:
                    return op, idle[threads]
        lane = idle.get(self.shared[ready[0]])
        return (ready[0], lane) if lane else None

    def _on_spare(self, ready: list[int]) -> tuple[int, Lane] | None:
        if all(self.board.lanes[op] != self.topology.whole for _, op in self.board.running):
            return None
        op = min(ready, key=self.costs.at(1).__getitem__)
        spare = next(filter(self.board.is_idle, self.spares), None)
        return (op, spare) if spare and self._seconds(op, spare) <= self._left_s() else None

    def _left_s(self) -> float:
        return max((end_s for end_s, _ in self.board.running), default=0.0) - self.board.now_s

    def _seconds(self, op: int, lane: Lane) -> float:
        return self.costs.at(len(lane))[op] / self.topology.speed(lane)


def plan_hill_climb(problem: Problem) -> Plan:
    return _HillClimbPlanner(problem).plan()
