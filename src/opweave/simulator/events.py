"""The one event loop. Cores, devices and links all come here as tasks.

All that happens at one instant is taken in before any queue chooses its next task. O(E + V log V), plus a new
sharing of the ports whenever a transfer starts or ends.
"""

import math
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.core.compiled import HotLoop
from opweave.simulator.sharing import Traffic, no_traffic, share
from opweave.simulator.tasks import BY_ARRIVAL, BY_SUCCESSORS, NO_ROUTES, NONE, Dispatch, Routes, Tasks

Heap = list[tuple[float, int]]
_SAME_INSTANT = 1 + 1e-13  # Transfers that end together differ by rounding.


class TaskTimes(NamedTuple):
    """A task that never ran, because of a deadlock, starts and ends at infinity."""

    start_s: Floats
    end_s: Floats
    order: Ints  # Tasks, as they started.


def expect_tasks(count: int) -> None:
    """If many small runs will add up to a job worth compiling for, the first should not go without."""
    _LOOP.for_size(count)


def run_tasks(
    tasks: Tasks, routes: Routes = NO_ROUTES, dispatch: Dispatch | None = None, may_compile: bool = True
) -> TaskTimes:
    sending = int(np.count_nonzero(tasks.route != NONE))
    steps = len(tasks.amount) + sending * min(len(routes.ports), sending) // 8
    if dispatch and dispatch.rule == BY_SUCCESSORS:
        steps += len(tasks.amount) ** 2 // 200
    loop = _LOOP.for_size(steps) if may_compile else _LOOP.interpreted
    start_s, end_s, order = loop(tasks, routes, dispatch or Dispatch.by_arrival(), int(tasks.queue.max(initial=0)) + 1)
    return TaskTimes(np.array(start_s, float), np.array(end_s, float), np.array(order, np.int64))


def _run(tasks: Tasks, routes: Routes, dispatch: Dispatch, queues: int) -> tuple[list[float], list[float], list[int]]:
    amount, route_of, queue_of, _, first, follower, delay_s = tasks
    count = len(amount)
    waits = [waiting for waiting in tasks.waits]  # noqa: C416 (Numba has no list(array).)
    ready_s = [0.0] * count
    start_s = [math.inf] * count
    end_s = [math.inf] * count
    events = [(0.0, count + task) for task in range(count) if waits[task] == 0]  # t ends; count + t is ready.
    waiting = [events[:0] for _ in range(queues)]
    busy = [0] * queues
    to_ask = [0] * 0
    order = [0] * 0
    unfinished = [0] * (len(dispatch.first) - 1)
    for successor in dispatch.successor:
        unfinished[successor] += 1
    traffic = no_traffic(routes)
    sending = [events[:0] for _ in range(len(traffic.transfers))]
    now = shared_at = 0.0
    next_delivery, changed = math.inf, False
    while True:
        if len(events) and events[0][0] <= now:
            task = heappop(events)[1]
            if task < count:
                end_s[task] = now
                if queue_of[task] != NONE:
                    busy[queue_of[task]] = 0
                    to_ask.append(queue_of[task])
                for edge in range(first[task], first[task + 1]):
                    later = follower[edge]
                    if now + delay_s[edge] > ready_s[later]:
                        ready_s[later] = now + delay_s[edge]
                    waits[later] -= 1
                    if waits[later] == 0:
                        heappush(events, (ready_s[later], count + later))
                if task < len(unfinished):
                    for edge in range(dispatch.first[task], dispatch.first[task + 1]):
                        unfinished[dispatch.successor[edge]] -= 1
                continue
            task -= count
            if queue_of[task] != NONE:
                key = now if dispatch.rule == BY_ARRIVAL else 0.0
                if len(dispatch.priority):
                    key -= dispatch.priority[task]
                heappush(waiting[queue_of[task]], (key, task))
                to_ask.append(queue_of[task])
                continue
        elif len(to_ask):
            queue = to_ask.pop()
            if busy[queue] or len(waiting[queue]) == 0:
                continue
            if dispatch.rule == BY_SUCCESSORS:
                task = _take_most_awaited(waiting[queue], tasks, dispatch, unfinished, busy)
            else:
                task = heappop(waiting[queue])[1]
            busy[queue] = 1
        else:
            if changed:
                share(routes, traffic)
                next_delivery, changed = _next_delivery(traffic, sending, now), False
            now = min(events[0][0], next_delivery) if len(events) else next_delivery
            if now == math.inf:
                return start_s, end_s, order
            if now == next_delivery:
                _advance(traffic, sending, shared_at, now, events)
                shared_at, changed = now, True
            continue
        start_s[task] = now
        order.append(task)
        route = route_of[task]
        if route == NONE:
            heappush(events, (now + amount[task], task))
            continue
        if shared_at < now:
            _advance(traffic, sending, shared_at, now, events)
        shared_at, changed = now, True
        _send(traffic, sending[route], route, amount[task], task)


def _send(traffic: Traffic, heap: Heap, route: int, size_bytes: float, task: int) -> None:
    if len(heap) == 0:
        traffic.active.append(route)
        traffic.served_bytes[route] = 0.0
    heappush(heap, (traffic.served_bytes[route] + size_bytes, task))
    traffic.transfers[route] = len(heap)


def _next_delivery(traffic: Traffic, sending: list[Heap], now: float) -> float:
    soonest = math.inf
    for route in traffic.active:
        soonest = min(soonest, now + (sending[route][0][0] - traffic.served_bytes[route]) / traffic.bytes_per_s[route])
    return soonest


def _advance(traffic: Traffic, sending: list[Heap], since: float, now: float, events: Heap) -> None:
    """Move every transfer on, and end those that are through."""
    active, kept = traffic.active, 0
    for position in range(len(active)):
        route = active[position]
        heap = sending[route]
        served = traffic.served_bytes[route]
        rate = traffic.bytes_per_s[route]
        while len(heap) and since + (heap[0][0] - served) / rate <= now * _SAME_INSTANT:
            heappush(events, (now, heappop(heap)[1]))
        traffic.served_bytes[route] = served + (now - since) * rate
        traffic.transfers[route] = len(heap)
        if len(heap):
            active[kept] = route
            kept += 1
    while len(active) > kept:
        active.pop()


def _take_most_awaited(ready: Heap, tasks: Tasks, dispatch: Dispatch, unfinished: list[int], busy: list[int]) -> int:
    """The score of `msr`. It changes as others run, so each choice looks at every ready task."""
    best, best_score = 0, -1
    for position in range(len(ready)):
        task, score = ready[position][1], 0
        for edge in range(dispatch.first[task], dispatch.first[task + 1]):
            later = dispatch.successor[edge]
            queue = tasks.queue[later]
            score += 1 + (queue != tasks.queue[task]) + (unfinished[later] == 1) + 5 * (1 - busy[queue])
        if score > best_score or (score == best_score and ready[position] < ready[best]):
            best, best_score = position, score
    task = ready[best][1]
    ready[best] = ready[-1]
    ready.pop()
    return task


_LOOP = HotLoop(_run, no_traffic, share, _send, _next_delivery, _advance, _take_most_awaited)
