"""What the event loop runs. Every kind of plan is lowered to these."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Edges, Floats, Ints, grouped

NONE = -1
BY_PRIORITY, BY_ARRIVAL, BY_SUCCESSORS = range(3)


class Tasks(NamedTuple):
    """A task waits for its edges, then for its queue, and then takes its time or sends its bytes."""

    amount: Floats  # Seconds; bytes for a task with a route.
    route: Ints
    queue: Ints  # A queue serves one task at a time.
    waits: Ints  # How many edges lead to it.
    first: Ints  # The edges out of task t are first[t] to first[t + 1].
    follower: Ints
    delay_s: Floats

    @classmethod
    def of(
        cls,
        amount: Floats,
        edges: Sequence[tuple[Ints, Ints, Floats | float]],
        route: Ints | None = None,
        queue: Ints | None = None,
    ) -> "Tasks":
        """Each entry of `edges` is (earlier tasks, later tasks, delays)."""
        count = len(amount)
        earlier, later = (np.concatenate([part[side] for part in edges]) for side in (0, 1))
        delay_s = np.concatenate([np.broadcast_to(delays, len(tasks)) for tasks, _, delays in edges])
        first, order = grouped(earlier, count)
        unset = np.full(count, NONE)
        route, queue = (unset if column is None else column for column in (route, queue))
        return cls(amount, route, queue, np.bincount(later, minlength=count), first, later[order], delay_s[order])


class Routes(NamedTuple):
    """A route crosses two ports. The transfers through a port share it, max-min fairly."""

    ports: Ints  # Route r crosses ports[2r] and ports[2r + 1].
    bytes_per_s: Floats  # By port.


class Dispatch(NamedTuple):
    """How a free queue chooses. Ties go to the higher priority, then to the lower task."""

    rule: int
    priority: Floats  # For BY_ARRIVAL: empty, or how many seconds earlier each task counts as having come.
    first: Ints  # For BY_SUCCESSORS: the successors of task t are successor[first[t]:first[t + 1]].
    successor: Ints

    @classmethod
    def by_arrival(cls, head_start_s: Floats | None = None) -> "Dispatch":
        return cls.by_priority(np.zeros(0) if head_start_s is None else head_start_s)._replace(rule=BY_ARRIVAL)

    @classmethod
    def by_priority(cls, priority: Floats) -> "Dispatch":
        return cls(BY_PRIORITY, priority, np.zeros(1, np.int64), np.zeros(0, np.int64))

    @classmethod
    def by_successors(cls, priority: Floats, edges: Edges) -> "Dispatch":
        count = len(priority)
        source, target = np.divmod(np.unique(edges.source * count + edges.target), count)
        return cls(BY_SUCCESSORS, priority, grouped(source, count)[0], target)


NO_ROUTES = Routes(np.zeros(0, np.int64), np.zeros(0))
