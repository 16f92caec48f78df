"""Joins a partitioner and a scheduler into a plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from opweave.core.arrays import Ints
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.planners.names import AUTO, PARTITIONERS, SCHEDULERS
from opweave.planners.placement.bound import Bound, lower_bound
from opweave.planners.placement.by_rank import batch_split, critical_path_first, hash_units
from opweave.planners.placement.by_traffic import depth_first, mite
from opweave.planners.placement.heft import heft
from opweave.planners.placement.instance import Instance
from opweave.planners.placement.packing import pack, require_a_device_for_each_unit
from opweave.planners.placement.room import DeadEndError, Room
from opweave.planners.placement.schedulers import schedule
from opweave.simulator.devices import run_in_order

_RULES: dict[str, Callable[[Room], Ints | None]] = dict(
    zip(PARTITIONERS, (hash_units, batch_split, critical_path_first, mite, depth_first, heft), strict=True)
)
OWN_ORDER = "own order"


@dataclass(frozen=True)
class Placement:
    partitioner: str
    scheduler: str
    plan: Plan
    timeline: Timeline
    makespan_s: float


class Placer:
    def __init__(self, instance: Instance) -> None:
        require_a_device_for_each_unit(instance)
        self.instance = instance
        self._partitions: dict[str, tuple[Ints, Ints | None]] = {}
        self._placements: dict[tuple[str, str], Placement] = {}

    @cached_property
    def bound(self) -> Bound:
        return lower_bound(self.instance)

    def place(self, partitioner: str, scheduler: str = AUTO) -> Placement:
        """With `auto` as the scheduler, `heft` keeps its own order, and the others get the best of the three."""
        if partitioner not in self._partitions:
            self._partitions[partitioner] = self._partition(_RULES[partitioner])
        devices, order = self._partitions[partitioner]
        if (partitioner, scheduler) not in self._placements:
            if scheduler != AUTO:
                placement = self.scheduled(partitioner, devices, scheduler)
            elif order is not None:
                placement = self.ordered(partitioner, devices, order)
            else:
                placement = shortest(*(self.place(partitioner, name) for name in SCHEDULERS))
            self._placements[partitioner, scheduler] = placement
        return self._placements[partitioner, scheduler]

    def every_pair(self) -> list[Placement]:
        """The paper's 18, and HEFT in its own order."""
        return [*(self.place(*pair) for pair in product(PARTITIONERS, SCHEDULERS)), self.place("heft")]

    def scheduled(self, partitioner: str, devices: Ints, scheduler: str) -> Placement:
        order, timeline = schedule(self.instance, devices, scheduler)
        plan = Plan.on_devices(order, devices, f"{partitioner} + {scheduler}")
        return Placement(partitioner, scheduler, plan, timeline, timeline.makespan_s)

    def ordered(self, partitioner: str, devices: Ints, order: Ints) -> Placement:
        instance, plan = self.instance, Plan.on_devices(order, devices, partitioner)
        timeline = run_in_order(instance.graph, instance.times.placed(devices), plan, instance.cluster)
        return Placement(partitioner, OWN_ORDER, plan, timeline, timeline.makespan_s)

    def _partition(self, rule: Callable[[Room], Ints | None]) -> tuple[Ints, Ints | None]:
        kept: dict[int, int] = {}
        while True:
            room = Room(self.instance, kept)
            try:
                order = rule(room)
            except DeadEndError:
                kept = dict(self._packing[: 4 * len(kept) + 1])
            else:
                return room.device_of[self.instance.unit_of], order

    @cached_property
    def _packing(self) -> list[tuple[int, int]]:
        return list(pack(self.instance).items())


def shortest(*placements: Placement) -> Placement:
    return min(placements, key=lambda placement: placement.makespan_s)
