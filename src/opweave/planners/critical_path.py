"""Choose thread counts and order together, along the critical path.

    cores 0, 1 | F1  F2  F3 | I3  I2  I1 | W1 |      wide while nothing else is ready,
               |            |     W3  W2 |    |      narrow while other work fills the rest

Ready operators are served by longest remaining path, ties in program order. One with slack takes the
narrowest lane on which it stays off the critical path. A critical one takes the width that spends the
least core time: its own, that of cores left idle or waiting for it, and `price` times the ready work
that it uses up as cover, since that work could hide a worse-scaling operator later. It prefers the lane
that holds its input. O(E + V (log V + lanes)). Greedy, so `auto` tries several styles.
"""

import math
from dataclasses import dataclass

from opweave.core.plan import Plan
from opweave.core.topology import Lane
from opweave.planners.board import Board
from opweave.planners.problem import Problem


@dataclass(frozen=True, slots=True)
class Style:
    price: float = 0.0  # 0 seeks efficiency, 1 the fastest count for each critical operator.
    cover: float = 1.0  # How much more work the ready operators are expected to release.
    prompt_updates: bool = True  # Update while the gradient is in cache, and beside work that is not bound by memory.
    narrowest: int = 1  # Lanes with fewer cores are not used.


class _CriticalPathPlanner:
    def __init__(self, problem: Problem, style: Style) -> None:
        self.style, self.costs, topology = style, problem.costs, problem.topology
        self.cores = len(topology.cores)
        lanes = [lane for lane in topology.lanes if len(lane) >= style.narrowest]
        self.speeds = {lane: topology.speed(lane) for lane in lanes}
        self.by_width: dict[int, list[Lane]] = {}
        for lane in reversed(lanes):
            self.by_width.setdefault(len(lane), []).insert(0, lane)
        self.seconds = {width: self._crowded_s(width) for width in self.by_width}
        fastest_s = [min(times) for times in zip(*self.seconds.values(), strict=True)]
        narrowest = min(self.seconds)
        self.work_s = [seconds * narrowest for seconds in self.seconds[narrowest]]
        typical_s = [(a + b) / 2 for a, b in zip(fastest_s, self.seconds[narrowest], strict=True)]
        remaining_s = problem.graph.remaining_path_s(typical_s)
        self.tail_s = [path - own for path, own in zip(remaining_s, typical_s, strict=True)]
        self.board = Board(problem, _priorities(problem, remaining_s, style), lanes)
        self.usable = sum({1 << core for lane in lanes for core in lane})
        self.last_lane: list[Lane] = [topology.whole] * self.cores
        self.backlog_s = 0.0  # Core time of the ready operators.

    def _crowded_s(self, width: int) -> list[float]:
        factor = self.costs.slowdown(-(-self.cores // width), self.cores, self.cores)
        return [seconds * factor for seconds in self.costs.at(width)]

    def plan(self) -> Plan:
        board = self.board
        while not board.done:
            self.backlog_s += sum([self.work_s[op] for op in board.newly_ready])
            self._fill_idle_cores()
            board.advance()
        return board.plan("critical-path")

    def _fill_idle_cores(self) -> None:
        board = self.board
        waiting: list[int] = []
        deadline_s = math.inf  # When the lane that an urgent operator waits for comes free.
        while board.busy != self.usable and len(waiting) < _BACKFILL_TRIES and (op := board.take()) is not None:
            lane, wait_s = self._choose_lane(op) if not waiting else self._backfill_lane(op, deadline_s)
            if wait_s:
                waiting.append(op)
                deadline_s = min(deadline_s, board.now_s + wait_s)
                continue
            board.start(op, lane, self._duration_s(op, lane))
            self.backlog_s -= self.work_s[op]
            if self.last_lane[lane[0]] != lane or self.last_lane[lane[-1]] != lane:
                for core in lane:
                    self.last_lane[core] = lane
        for op in waiting:
            board.put_back(op)

    def _choose_lane(self, op: int) -> tuple[Lane, float]:
        """The lane for the most urgent operator, and how long it has to wait for it."""
        board, now_s = self.board, self.board.now_s
        horizon_s = occupied_s = 0.0
        for end_s, other in board.running:
            horizon_s = max(horizon_s, end_s + self.tail_s[other])
            occupied_s += (end_s - now_s) * len(board.lanes[other])
        slack_s = horizon_s - now_s - self.tail_s[op]
        ready_s = max(self.backlog_s - self.work_s[op], 0.0) * self.style.cover
        idle_cores = self.cores - board.busy.bit_count()
        best: tuple[float, Lane, float] = (math.inf, (), 0.0)
        for width in self.by_width:
            lane, wait_s = self._idle_lane(op, width), 0.0
            if lane is None:
                lane, wait_s = self._soonest_lane(width)
            seconds = self._duration_s(op, lane)
            if not wait_s and seconds <= slack_s:
                return lane, 0.0
            beside_s = (self.cores - width) * seconds
            uncovered_s = max(beside_s - occupied_s - ready_s, 0.0)
            covered_s = max(beside_s - occupied_s - uncovered_s, 0.0)
            spent_s = width * seconds + uncovered_s + self.style.price * covered_s + wait_s * idle_cores
            if spent_s < best[0]:
                best = (spent_s, lane, wait_s)
        return best[1], best[2]

    def _backfill_lane(self, op: int, deadline_s: float) -> tuple[Lane, float]:
        for width in self.by_width:
            lane = self._idle_lane(op, width)
            if lane and self.board.now_s + self._duration_s(op, lane) <= deadline_s:
                return lane, 0.0
        return (), math.inf

    def _idle_lane(self, op: int, width: int) -> Lane | None:
        board = self.board
        if (source := board.released_by[op]) >= 0:
            home = board.lanes[source]
            if len(home) == width and self.speeds[home] == 1 and board.is_idle(home):
                return home
        return next(filter(board.is_idle, self.by_width[width]), None)

    def _soonest_lane(self, width: int) -> tuple[Lane, float]:
        board = self.board
        busy = board.busy
        for end_s, other in sorted(board.running):
            busy &= ~board.masks[board.lanes[other]]
            for lane in self.by_width[width]:
                if not busy & board.masks[lane]:
                    return lane, max(end_s - board.now_s, _INSTANT_S)
        raise AssertionError("Every lane is idle once all running operators have ended.")

    def _duration_s(self, op: int, lane: Lane) -> float:
        seconds = self.seconds[len(lane)][op] / self.speeds[lane]
        if self.last_lane[lane[0]] != lane:
            return seconds + self.costs.switch_s
        source = self.board.released_by[op]
        return seconds + self.costs.handoff_s if source >= 0 and self.board.lanes[source] != lane else seconds


def _priorities(problem: Problem, remaining_s: list[float], style: Style) -> list[float]:
    """A prompt update inherits the urgency of its gradient, and so goes before the next weight gradient."""
    priorities = [-path for path in remaining_s]
    for number, op in enumerate(problem.graph.ops if style.prompt_updates else ()):
        if op.phase == "update":
            gradients = [source for source in op.inputs if problem.graph.ops[source].phase == "weight_grad"]
            priorities[number] = min((priorities[source] for source in gradients), default=priorities[number])
    return priorities


_BACKFILL_TRIES = 4
_INSTANT_S = 1e-12


def plan_critical_path(problem: Problem, style: Style) -> Plan:
    return _CriticalPathPlanner(problem, style).plan()
