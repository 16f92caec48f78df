"""`auto`: simulated annealing from the best of the paper's pairs, so it never does worse than any that it ran.

It cools in cycles, each from a new temperature and most from the best so far. The walk goes by a quick estimate
that knows neither contention nor the schedulers. Where those matter, the simulator accepts or refuses each leg of
the walk, and legs shorten when it refuses. Only the simulator's makespan is ever reported.
"""

import math
import random
import time
from dataclasses import dataclass, replace

from opweave.core.arrays import Ints
from opweave.planners.names import AUTO
from opweave.planners.placement.placer import OWN_ORDER, Placement, Placer, shortest
from opweave.planners.placement.walk import Walker

_LIKELIEST_FIRST = ("heft", "dfs", "critical-path", "mite", "batch-split", "hash")
_CYCLE_PER_OP = 200  # Iterations.
_FRUITLESS_CYCLES = 150
_WORK_PER_LEG = 300_000  # Operators estimated.
_SIMULATION_WORK = (40, 40_000)  # A simulation costs as much as estimating this many operators: for each, and once.
_COLDEST = 0.015  # Temperatures are in units of the mean time per operator on the critical path.


@dataclass(frozen=True)
class Effort:
    """With `iterations`, the clock is never read, so a seed gives the same placement on any machine."""

    budget_s: float = 15.0
    iterations: int | None = None
    seed: int = 0


def search(placer: Placer, scheduler: str = AUTO, effort: Effort | None = None) -> Placement:
    return _Annealer(placer, scheduler, effort or Effort()).run()


class _Annealer:
    def __init__(self, placer: Placer, scheduler: str, effort: Effort) -> None:
        self._placer = placer
        self._scheduler = scheduler
        self._instance = placer.instance
        self._chance = random.Random(effort.seed)
        timed = effort.iterations is None
        self._deadline = time.monotonic() + effort.budget_s if timed else math.inf
        self._iterations_left = math.inf if effort.iterations is None else effort.iterations
        self._starts = self._baselines(time.monotonic() + effort.budget_s / 2 if timed else math.inf)
        self._best = shortest(*self._starts)
        self._good_enough_s = placer.bound.seconds * (1 + 1e-9)
        cluster = self._instance.cluster
        self._contended = cluster.contention and bool(cluster.seconds_per_byte.any())

    def run(self) -> Placement:
        cycle = fruitless = 0
        while self._may_go_on() and fruitless < _FRUITLESS_CYCLES:
            before_s = self._best.makespan_s
            start = self._best
            if cycle == 1 or (cycle and self._chance.random() < 0.25):
                start = self._starts[0] if cycle == 1 else self._chance.choice(self._starts)
            self._cool(start, 0.5 if cycle == 0 else 0.1 * 30 ** self._chance.random())
            cycle, fruitless = cycle + 1, 0 if self._best.makespan_s < before_s * (1 - 1e-6) else fruitless + 1
        return replace(
            self._best, partitioner=AUTO, scheduler=OWN_ORDER if self._scheduler == AUTO else self._scheduler
        )

    def _baselines(self, deadline: float) -> list[Placement]:
        """The best for each partitioner, as many as there is time for. HEFT's comes first, whatever the time."""
        best = {"heft": self._placer.place("heft", self._scheduler)}
        for scheduler in ("pct", "fifo", "msr") if self._scheduler == AUTO else (self._scheduler,):
            for partitioner in _LIKELIEST_FIRST:
                if time.monotonic() < deadline:
                    placement = self._placer.place(partitioner, scheduler)
                    best[partitioner] = shortest(best.get(partitioner, placement), placement)
        return list(best.values())

    def _may_go_on(self) -> bool:
        unfinished = self._best.makespan_s > self._good_enough_s
        return unfinished and self._iterations_left > 0 and time.monotonic() < self._deadline

    def _cool(self, start: Placement, hottest: float) -> None:
        count, tables = len(start.plan.order), self._instance.tables
        supervised = self._contended or self._scheduler != AUTO
        if self._contended:  # Dearer transfers stand in for the sharing that the estimate cannot see.
            tables = tables._replace(seconds_per_byte=tables.seconds_per_byte * (1 + self._chance.random() ** 2))
        held = start.plan.devices, start.plan.sequence
        walker = Walker(self._instance, tables, *held, self._chance.getrandbits(31))
        began = time.monotonic()
        held_s = start.makespan_s
        unit_s = start.makespan_s / walker.path_length
        length = min(_CYCLE_PER_OP * max(count, 20), self._iterations_left)
        longest_leg = leg = max(20.0, min(_WORK_PER_LEG / count, length / 12))
        done = progress = 0.0
        best_s, best = math.inf, held
        while progress < 1 and self._may_go_on():
            temperature_s = unit_s * hottest * (_COLDEST / hottest) ** progress
            spent = math.ceil(min(leg, self._iterations_left))
            if (estimate_s := walker.walk(spent, temperature_s)) < best_s:
                best_s, best = estimate_s, walker.best
            if leg * 4 > longest_leg or self._chance.random() < 0.1:
                walker.reorder(self._chance.choice((0.0, 0.3, 0.7, 1.0)), temperature_s)
            if supervised:
                spent += _SIMULATION_WORK[0] + _SIMULATION_WORK[1] // max(count, 1000)
                current = walker.current
                makespan_s = self._offer(*current).makespan_s
                if makespan_s <= held_s + self._chance.expovariate(1) * temperature_s * 3:
                    held = current
                    held_s = makespan_s
                    leg = min(leg * 1.3, longest_leg)
                else:
                    walker.jump_to(*held)
                    leg = max(leg * 0.8, 3)
            done, self._iterations_left = done + spent, self._iterations_left - spent
            progress = max(done / length, (time.monotonic() - began) / max(self._deadline - began, 1e-9))
            if best_s <= self._good_enough_s and not supervised:
                break
        if supervised or best_s < self._best.makespan_s:
            self._offer(*best)
        if self._contended and self._scheduler == AUTO:  # A fixed order suffers when transfers come late.
            self._best = shortest(self._best, self._placer.scheduled(AUTO, held[0], "pct"))

    def _offer(self, devices: Ints, order: Ints) -> Placement:
        if self._scheduler == AUTO:
            placement = self._placer.ordered(AUTO, devices, order)
        else:
            placement = self._placer.scheduled(AUTO, devices, self._scheduler)
        self._best = shortest(self._best, placement)
        return placement
