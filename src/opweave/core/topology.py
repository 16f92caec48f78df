"""The cores a plan may use, and the lanes they can form."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

Lane = tuple[int, ...]  # Core numbers. An operator on a lane has one thread per core.


@dataclass(frozen=True, slots=True)
class Core:
    cpus: tuple[int, ...] = ()  # Its hyper-threads, as the operating system numbers them.
    node: int = 0  # Cores of one NUMA node and socket share a number.
    speed: float = 1.0  # Below 1 for an efficiency core.


@dataclass(frozen=True)
class Topology:
    """Cores 0..n-1, with those of one node and speed adjacent. Core n + i is the spare hyper-thread of core i."""

    cores: tuple[Core, ...]
    pinned: bool = False

    @classmethod
    def flat(cls, count: int) -> "Topology":
        return cls((Core(),) * count)

    @cached_property
    def whole(self) -> Lane:
        return tuple(range(len(self.cores)))

    @cached_property
    def spares(self) -> tuple[int, ...]:
        return tuple(len(self.cores) + number for number, core in enumerate(self.cores) if len(core.cpus) > 1)

    @cached_property
    def groups(self) -> tuple[Lane, ...]:
        """Runs of cores that share a node and a speed."""
        runs = groupby(self.whole, key=lambda number: (self.cores[number].node, self.cores[number].speed))
        return tuple(tuple(run) for _, run in runs)

    @cached_property
    def lanes(self) -> tuple[Lane, ...]:
        """The whole machine, each group, and their halves down to single cores; widest first.

        Each lane needs a thread team of its own, so planners keep to this small family.
        """
        lanes = list(dict.fromkeys((self.whole, *self.groups)))
        to_halve = list(self.groups)
        for lane in to_halve:
            if len(lane) > 1:
                middle = (len(lane) + 1) // 2
                to_halve += [lane[:middle], lane[middle:]]
                lanes += to_halve[-2:]
        return tuple(sorted(lanes, key=lambda lane: (-len(lane), -self.speed(lane), lane)))

    def speed(self, lane: Lane) -> float:
        """A team waits for its slowest core. The whole machine is profiled as it is, so it counts as 1."""
        if len(lane) == len(self.cores) and lane == self.whole:
            return 1.0
        return min(self.cores[core].speed if core < len(self.cores) else _SPARE_SPEED for core in lane)

    def cpus(self, lane: Lane) -> list[int]:
        """Where to pin the lane's threads; nowhere unless the plan owns every core."""
        if not self.pinned:
            return []
        count = len(self.cores)
        return [self.cores[core % count].cpus[core // count] for core in lane]


_SPARE_SPEED = 0.5  # Assumed: a hyper-thread shares its core with a busy sibling.
