"""Keeps a reordered step under a memory limit without ever blocking it.

The frontier is the first unfinished operator in program order. Memory in use is at most what program
order holds at the frontier, plus the live buffers of operators started ahead of it. So an operator may
run ahead while those buffers fit between the limit and the highest point program order has yet to
reach. The frontier itself may always run. Conservative: what running ahead frees is not credited.
"""

from itertools import accumulate

from opweave.core.graph import Graph


class MemoryBudget:
    def __init__(self, graph: Graph, limit_bytes: int) -> None:
        count = len(graph.ops)
        self._buffers = graph.buffers
        highest_to_come = list(accumulate(reversed(graph.ordinary_live_bytes), max))[::-1]
        self._room_bytes = [limit_bytes - highest for highest in highest_to_come]
        self._ahead_by_op = [0] * count  # Live bytes of each operator; they count while it is ahead.
        self._touched: list[list[int]] = [[] for _ in range(count)]
        self._users_left = [len(buffer.users) + 1 + buffer.kept for buffer in graph.buffers]
        for number, buffer in enumerate(graph.buffers):
            self._ahead_by_op[buffer.producer] += buffer.size_bytes
            for op in (buffer.producer, *buffer.users):
                self._touched[op].append(number)
        self._started, self._finished = [False] * count, [False] * (count + 1)
        self._frontier = self._ahead_bytes = 0

    def admits(self, op: int) -> bool:
        return op == self._frontier or self._ahead_bytes + self._ahead_by_op[op] <= self._room_bytes[self._frontier]

    def start(self, op: int) -> None:
        if op > self._frontier:
            self._started[op] = True
            self._ahead_bytes += self._ahead_by_op[op]

    def finish(self, op: int) -> None:
        for number in self._touched[op]:
            self._users_left[number] -= 1
            if not self._users_left[number] and (buffer := self._buffers[number]).producer > self._frontier:
                self._ahead_by_op[buffer.producer] -= buffer.size_bytes
                self._ahead_bytes -= buffer.size_bytes
        self._finished[op] = True
        while self._finished[self._frontier]:
            self._frontier += 1
            if self._frontier < len(self._started) and self._started[self._frontier]:
                self._ahead_bytes -= self._ahead_by_op[self._frontier]
