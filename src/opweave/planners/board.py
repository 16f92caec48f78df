"""The state that list planners share: the clock, the idle cores, and the ready operators by priority."""

from collections.abc import Sequence
from heapq import heappop, heappush

from opweave.core.plan import Plan
from opweave.core.topology import Lane
from opweave.planners.memory import MemoryBudget
from opweave.planners.problem import Problem


class Board:
    """A planner takes ready operators, starts them on idle lanes, and advances to the next ending.

    Lower priorities come first, ties in program order. Sets of cores are bit masks.
    """

    def __init__(self, problem: Problem, priority: Sequence[float], lanes: Sequence[Lane]) -> None:
        graph = problem.graph
        self.now_s = 0.0
        self.busy = 0
        self.running: list[tuple[float, int]] = []  # A heap of (end, operator).
        self.masks = {lane: sum(1 << core for core in lane) for lane in lanes}
        self.lanes: list[Lane] = [()] * len(graph.ops)
        self.released_by = [-1] * len(graph.ops)  # The predecessor that ended last.
        self.newly_ready = [op for op, predecessors in enumerate(graph.predecessors) if not predecessors]
        self._successors = graph.successors
        self._waiting = [len(predecessors) for predecessors in graph.predecessors]
        self._priority = priority
        self._ready = sorted((priority[op], op) for op in self.newly_ready)
        self._held: list[int] = []  # A heap of ready operators for which there is no memory yet.
        self._memory = MemoryBudget(graph, problem.memory_limit_bytes)
        self._holds: dict[int, int] = {}  # Operator -> the one whose end made room for it.
        self._order: list[int] = []

    @property
    def done(self) -> bool:
        return len(self._order) == len(self.lanes)

    def take(self) -> int | None:
        """Remove and return the most urgent ready operator that fits in memory."""
        while self._ready:
            op = heappop(self._ready)[1]
            if self._memory.admits(op):
                return op
            heappush(self._held, op)
        return None

    def put_back(self, op: int) -> None:
        heappush(self._ready, (self._priority[op], op))

    def is_idle(self, lane: Lane) -> bool:
        return not self.busy & self.masks[lane]

    def start(self, op: int, lane: Lane, seconds: float) -> None:
        self._order.append(op)
        self._memory.start(op)
        self.lanes[op] = lane
        self.busy |= self.masks[lane]
        heappush(self.running, (self.now_s + seconds, op))

    def advance(self) -> None:
        """Move the clock to the next ending, and release what waited for it."""
        self.now_s = self.running[0][0]
        self.newly_ready = []
        while self.running and self.running[0][0] <= self.now_s:
            op = heappop(self.running)[1]
            self.busy &= ~self.masks[self.lanes[op]]
            self._memory.finish(op)
            for successor in self._successors[op]:
                self._waiting[successor] -= 1
                if not self._waiting[successor]:
                    self.released_by[successor] = op
                    self.newly_ready.append(successor)
                    self.put_back(successor)
        for _ in range(_READMITTED_PER_ENDING):
            if self._held and self._memory.admits(self._held[0]):
                self._holds[self._held[0]] = op
                self.put_back(heappop(self._held))

    def plan(self, made_by: str) -> Plan:
        holds = tuple((earlier, later) for later, earlier in self._holds.items())
        return Plan(tuple(self._order), tuple(self.lanes), made_by, holds)


# Readmitting every held operator after every ending would take quadratic time.
_READMITTED_PER_ENDING = 3
