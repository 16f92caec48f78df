"""Where each operator runs, and in what order."""

from dataclasses import dataclass

import numpy as np

from opweave.core.arrays import Ints
from opweave.core.topology import Lane, Topology

PROFILING = "profile"  # The maker of plans that run once, to time their operators.


@dataclass(frozen=True, slots=True)
class Plan:
    """Each core or device serves its operators in the sequence `order`. `lanes` is indexed by operator."""

    order: tuple[int, ...]
    lanes: tuple[Lane, ...]
    made_by: str
    holds: tuple[tuple[int, int], ...] = ()  # (earlier, later): extra edges that keep memory within its limit.

    @classmethod
    def on_devices(cls, order: Ints, devices: Ints, made_by: str) -> "Plan":
        lanes = [(device,) for device in range(devices.max(initial=0) + 1)]
        return cls(tuple(order.tolist()), tuple([lanes[device] for device in devices.tolist()]), made_by)

    def barrier_in(self, topology: Topology) -> Lane | None:
        """An operator on every core is a barrier, unless spare hyper-threads work beside it."""
        return topology.whole if all(lane[-1] < len(topology.cores) for lane in set(self.lanes)) else None

    @property
    def sequence(self) -> Ints:
        return np.array(self.order, np.int64)

    @property
    def devices(self) -> Ints:
        """By operator, for a plan on a cluster."""
        return np.array([lane[0] for lane in self.lanes], np.int64)
