"""A random walk over drafts at one temperature, by Metropolis's rule."""

import math
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.core.compiled import HotLoop
from opweave.planners.placement import draft as drafts
from opweave.planners.placement import moves
from opweave.planners.placement.draft import (
    PlacementDraft,
    Times,
    estimate,
    find_tails,
    move_in_order,
    trace_critical_path,
)
from opweave.planners.placement.instance import Instance, Tables
from opweave.planners.placement.moves import Move, draw, free_position, longest_through_s, move_some, settle

_CRITICAL_SHARE = 0.8  # Of moves, those that begin on the critical path.
_PYTHON_SLOWDOWN = 300
_PROPOSAL_WORK = 20  # In the estimate's time for one operator.


class Notes(NamedTuple):
    times: Times  # Of the draft.
    trial: Times
    best: Times  # Of the shortest makespan in the latest walk, with `best_device`.
    best_device: Ints
    path: Ints
    head_s: Floats
    tail_s: Floats


class Walker:
    def __init__(self, instance: Instance, tables: Tables, devices: Ints, order: Ints, seed: int) -> None:
        self._instance = instance
        self._tables = tables
        count = len(devices)
        self._move = Move.of(tables, 1 + seed % (moves.MODULUS - 1))
        best_device, path = np.zeros((2, count), np.int64)
        times, trial, best = (Times.of(count) for _ in range(3))
        self._notes = Notes(times, trial, best, best_device, path, np.zeros(count), np.zeros(count))
        self.jump_to(devices, order)

    def jump_to(self, devices: Ints, order: Ints) -> None:
        self._draft = PlacementDraft.of(self._instance, self._tables, devices, order)
        self.walk(0, 0.0)

    def walk(self, iterations: int, temperature_s: float) -> float:
        """An iteration is the work of one estimate. Returns the shortest makespan met; `best` has that placement."""
        by_time = _by_time(self._notes.times) if iterations else self._draft.order
        arguments = self._tables, self._draft, self._move, self._notes, by_time
        if WALK.is_ready(*arguments, iterations, temperature_s):
            best_s, self._cost, self.path_length = WALK.compiled(*arguments, iterations, temperature_s)
        else:
            few = math.ceil(iterations / _PYTHON_SLOWDOWN)
            best_s, self._cost, self.path_length = _walk(*arguments, few, temperature_s)
        return best_s

    def reorder(self, urgency: float, allowed_s: float) -> None:
        """Try a whole new order: by start time at `urgency` 0, and by the longest remaining path at 1."""
        draft, cost = self._draft, self._cost
        remaining_s = self._instance.remaining_s(draft.seconds, draft.edge_s[draft.inward_edge])
        order = np.argsort((1 - urgency) * self._notes.times.start_s - urgency * remaining_s, kind="stable")
        self._draft = draft._replace(order=order, position=np.argsort(order))
        self.walk(0, 0.0)
        if self._cost > cost + allowed_s:
            self._draft = draft
            self.walk(0, 0.0)

    @property
    def current(self) -> tuple[Ints, Ints]:
        """Devices by operator, and their order."""
        return self._draft.device.copy(), _by_time(self._notes.times)

    @property
    def best(self) -> tuple[Ints, Ints]:
        return self._notes.best_device.copy(), _by_time(self._notes.best)


def _by_time(times: Times) -> Ints:
    return np.lexsort((times.end_s, times.start_s))


def _walk(
    tables: Tables,
    draft: PlacementDraft,
    move: Move,
    notes: Notes,
    by_time: Ints,
    iterations: int,
    temperature_s: float,
) -> tuple[float, float, int]:
    count = len(draft.order)
    best_s, cost = estimate(tables, draft, notes.times)
    _keep_as_best(draft, notes)
    length = trace_critical_path(tables, draft, notes.times, notes.path)
    find_tails(tables, draft, by_time, notes.tail_s)
    for op in range(count):
        notes.head_s[op] = notes.times.end_s[op]
    screen_s, work = best_s, iterations * (count + _PROPOSAL_WORK)
    reordering_share = min(0.3, 10 / count)  # Screening cannot thin these moves out, so large graphs get few.
    while work > 0:
        allowed_s = -temperature_s * math.log(draw(move))
        on_path = int(draw(move) * length) if draw(move) < _CRITICAL_SHARE else length
        op = notes.path[on_path] if on_path < length else int(draw(move) * count)
        position, moved = draft.position[op], 0
        work -= _PROPOSAL_WORK
        if draw(move) < reordering_share:
            move_in_order(draft, op, free_position(tables, draft, move, op))
            promising = draft.position[op] != position
        else:
            moved, freed_s = move_some(tables, draft, move, op, notes.path[on_path:length])
            work -= _PROPOSAL_WORK * moved // 2
            promising = moved > 0 and freed_s >= 0
            if promising:
                through_s = longest_through_s(tables, draft, move, moved, notes.head_s, notes.tail_s)
                promising = through_s <= screen_s + allowed_s + freed_s / 2
        if promising:
            work -= count
            makespan_s, new_cost = estimate(tables, draft, notes.trial)
            if new_cost <= cost + allowed_s:
                settle(tables, draft, move, moved, False)
                cost = new_cost
                _copy(notes.trial, notes.times)
                length = trace_critical_path(tables, draft, notes.times, notes.path)
                if makespan_s < best_s:
                    best_s = makespan_s
                    _keep_as_best(draft, notes)
                continue
        settle(tables, draft, move, moved, True)
        move_in_order(draft, op, position)
    return best_s, cost, length


def _copy(source: Times, target: Times) -> None:
    for op in range(len(source.end_s)):
        target.start_s[op], target.end_s[op] = source.start_s[op], source.end_s[op]
        target.follows[op] = source.follows[op]


def _keep_as_best(draft: PlacementDraft, notes: Notes) -> None:
    _copy(notes.times, notes.best)
    for op in range(len(draft.device)):
        notes.best_device[op] = draft.device[op]


WALK = HotLoop(
    _walk,
    *(_copy, _keep_as_best, estimate, find_tails, move_in_order, trace_critical_path, drafts.move_unit),
    *(draw, free_position, longest_through_s, move_some, settle, moves.neighbour),
    allocates=False,
)
