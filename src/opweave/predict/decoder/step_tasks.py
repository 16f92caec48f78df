"""A decoder's step as tasks for the simulator. One rank stands for each stage, with a GPU and a link to its replicas.

    GPU   | layer 3 | layer 2  | layer 1  |          | update |
    link  | gather 2 | reduce 3, gather 1 | reduce 2 ... |

A layer's weights are gathered while the layer before it runs, and its gradient is reduced while the next ones run.
Sharded gradients are reduced after every backward pass and sharded weights are gathered for every pass; otherwise each
happens once in a step. An action that needs neither is one task. Tasks name their work, and get their times later, so
that a fit can try many costs on them.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.decoder import Sharding
from opweave.core.picture import Picture
from opweave.core.schedule import Action, Schedule
from opweave.planners.replica_plan import ALL_GATHER, ALL_REDUCE, BACKWARD, FORWARD, REDUCE_SCATTER, UPDATE
from opweave.predict.decoder.gpus import RankGrid, RankGroup
from opweave.predict.point import picture
from opweave.simulator.events import TaskTimes, run_tasks
from opweave.simulator.tasks import Tasks

INPUT_GRAD, WEIGHT_GRAD, SEND, BLOCKED, TIED = "input_grad", "weight_grad", "send", "blocked", "tied"
HALF_REDUCE = "half of an all-reduce"
_PHASES = {"F": (FORWARD,), "I": (INPUT_GRAD,), "W": (WEIGHT_GRAD,), "B": (INPUT_GRAD, WEIGHT_GRAD)}


class Work(NamedTuple):
    what: str
    subject: str | RankGroup  # A kind of layer, or the ranks that a message joins.


class StepTasks:
    def __init__(
        self, schedule: Schedule, kinds: Sequence[str], grid: RankGrid, sharding: Sharding, is_tied: bool
    ) -> None:
        """`kinds` is by layer."""
        self._grid, self._sharding, self._devices = grid, sharding, schedule.allocation.devices
        self._stages = [kinds[low:high] for low, high in pairwise((*schedule.allocation.first_layers, len(kinds)))]
        self._last_microbatch = max(action.microbatch for action in schedule.actions[0])
        self._names: list[str] = []
        self._lanes: list[str] = []
        self._terms: dict[tuple[Work, ...], int] = {}  # The distinct sums of work.
        self._term_of: list[int] = []
        self._edges: list[tuple[int, int]] = []
        self._latest: dict[str, int] = {}  # By lane.
        self._spans: dict[tuple[str, int, int], tuple[int, int]] = {}  # By action: its first and last task.
        for device, actions in enumerate(schedule.actions):
            for action in actions:
                self._add_action(device, action)
        self._connect_stages()
        self._add_updates(is_tied)
        self.works = list(dict.fromkeys(work for term in self._terms for work in term))
        self._counts = np.array([[counts[work] for work in self.works] for counts in map(Counter, self._terms)], float)
        self._terms_by_task = np.array(self._term_of)
        earlier, later = np.array(self._edges, np.int64).T
        self._tasks = Tasks.of(np.zeros(len(self._names)), [(earlier, later, 0.0)])

    def run(self, works_s: Floats) -> TaskTimes:
        """`works_s` is beside `works`."""
        return run_tasks(self._tasks._replace(amount=(self._counts @ works_s)[self._terms_by_task]))

    def end_of_microbatch(self, microbatch: int) -> int:
        """The task."""
        return self._spans["I", 0, microbatch][1]

    def picture_of(self, times: TaskTimes) -> Picture:
        return picture(self._names, self._lanes, times.start_s, times.end_s, np.arange(len(self._names)))

    def _add(self, name: str, lane: str, works: Sequence[Work], after: Sequence[int] = (), in_turn: bool = True) -> int:
        task = len(self._names)
        self._names.append(name)
        self._lanes.append(lane)
        self._term_of.append(self._terms.setdefault(tuple(works), len(self._terms)))
        self._edges += [(earlier, task) for earlier in after]
        if in_turn:
            if lane in self._latest:
                self._edges.append((self._latest[lane], task))
            self._latest[lane] = task
        return task

    def _add_action(self, device: int, action: Action) -> None:
        kind, stage, microbatch = action
        layers = self._stages[stage] if kind == "F" else self._stages[stage][::-1]
        name, lane = FORWARD if kind == "F" else BACKWARD, _gpu_of(device)
        gathers, reduces = self._gathers(action), self._reduces(action)
        if gathers or reduces:
            first = self._add(name, lane, ())
            coming = [self._start(ALL_GATHER, device, layers[0])] if gathers else []
            for layer, following in zip(layers, [*layers[1:], None], strict=True):
                awaited = coming
                coming = [self._start(ALL_GATHER, device, following)] if gathers and following else []
                last = self._add(name, lane, [Work(phase, layer) for phase in _PHASES[kind]], awaited)
                if reduces:
                    self._start(REDUCE_SCATTER if self._sharding else ALL_REDUCE, device, layer)
            if reduces and self._sharding >= Sharding.GRADIENTS:  # Whole gradients must not pile up.
                self._add(name, lane, (), [self._latest[_link_of(device)]])
        else:
            first = last = self._add(name, lane, [Work(phase, layer) for layer in layers for phase in _PHASES[kind]])
        self._spans["I" if kind == "B" else kind, stage, microbatch] = first, last

    def _gathers(self, action: Action) -> bool:
        if self._grid.replicas == 1 or not self._sharding or action.kind == "W":
            return False
        return self._sharding is Sharding.WEIGHTS or (action.kind == "F" and action.microbatch == 0)

    def _reduces(self, action: Action) -> bool:
        if self._grid.replicas == 1 or action.kind in "FI":
            return False
        return self._sharding >= Sharding.GRADIENTS or action.microbatch == self._last_microbatch

    def _start(self, collective: str, device: int, layer: str) -> int:
        halves, gpu = 2 if collective == ALL_REDUCE else 1, _gpu_of(device)
        task = self._add(collective, _link_of(device), [Work(HALF_REDUCE, layer)] * halves, [self._latest[gpu]])
        self._add(collective, gpu, [Work(BLOCKED, layer)] * halves)
        return task

    def _connect_stages(self) -> None:
        for (kind, stage, microbatch), (_, last) in self._spans.items():
            following = stage + 1 if kind == "F" else stage - 1
            if kind == "W" or not 0 <= following < len(self._stages):
                continue
            sender, receiver = self._devices[stage], self._devices[following]
            works = [Work(SEND, self._grid.between(sender, receiver))] if sender != receiver else []
            sent = self._add(SEND, f"stage {sender} to {receiver}", works, [last], in_turn=False)
            self._edges.append((sent, self._spans[kind, following, microbatch][0]))

    def _add_updates(self, is_tied: bool) -> None:
        lanes = [(_gpu_of(device), _link_of(device)) for device in range(self._grid.stages)]
        awaited = [[self._latest[lane] for lane in own if lane in self._latest] for own in lanes]
        first, last = self._devices[0], self._devices[-1]
        if is_tied and first != last:  # The two copies add up their gradients.
            work = Work(TIED, self._grid.between(first, last))
            awaited[last] = [self._add(ALL_REDUCE, _gpu_of(first), [work], awaited[first] + awaited[last])]
        for device, after in enumerate(awaited):
            own = [layers for layers, home in zip(self._stages, self._devices, strict=True) if home == device]
            self._add(UPDATE, _gpu_of(device), [Work(UPDATE, layer) for layers in own for layer in layers], after)


def _gpu_of(device: int) -> str:
    return f"stage {device}"


def _link_of(device: int) -> str:
    return f"stage {device} to its replicas"
