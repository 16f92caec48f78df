"""Where the workers would run, and what a calibration knows about that."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.cluster import Cluster, Device, Link
from opweave.core.errors import OpweaveError
from opweave.formats.calibration import Calibration
from opweave.formats.problems import suggestion
from opweave.planners.replica_plan import Overheads
from opweave.predict.step import WorkerStep


@dataclass(frozen=True)
class Site:
    cluster: Cluster  # Workers take its devices in order.
    calibration: Calibration | None = None
    server_devices: tuple[int, ...] = ()  # Else each server is a further host.
    action_s: float = 0.0  # The host's time for each action of a pipeline, beyond what the profile has.
    is_one_host: bool = False  # Whether further workers and servers join the first host instead.

    @property
    def costs(self) -> Calibration:
        return self.calibration or _NO_COSTS

    @property
    def receiving(self) -> Link:
        """What a message takes of its receiver's processor once it has arrived.

        Gloo works on a message's bytes while they arrive, so its measured bandwidths already include that.
        """
        if self.costs.lost_s_per_byte is None:
            return self.costs.receiving
        return Link(latency_s=self.costs.receive_s_per_message)

    def disturbance(self, computing_s: float, sending_s: float) -> Link:
        """What a message takes from a rank's computing. It loses time only while it does both at once."""
        if (lost_s := self.costs.lost_s_per_byte) is None:
            return self.receiving
        if sending_s > computing_s:
            lost_s *= computing_s / sending_s
        return Link(1 / lost_s if lost_s else math.inf, self.receiving.latency_s)

    def overheads_of(self, step: WorkerStep) -> Overheads:
        """Filling a bucket reads and writes each byte, and so does handing back its mean."""
        if not (step.is_own_profile and self.costs.copy_bytes_per_s):
            return step.overheads
        return replace(step.overheads, pack_s_per_byte=4 / self.costs.copy_bytes_per_s)

    def share_of_link(self, bytes_per_s: float | None) -> float:
        """Of one of the calibration's bandwidths. As a share, it also holds where a flag overrules the link."""
        return bytes_per_s / self.costs.bandwidth_bytes_per_s if bytes_per_s else 1.0

    def waiting_factor(self, workers: int) -> float:
        """The slowest of that many workers, against the usual one."""
        return 1 + self.costs.straggling * expected_maximum(workers)

    def threads_of(self, step: WorkerStep, device: Device, ranks: int) -> int | None:
        """Of each of a host's ranks, if they divide its cores."""
        if device.is_accelerator or not (self.costs.cores_per_host and step.threads):
            return None
        return min(max(self.costs.cores_per_host // ranks, 1), step.threads)

    def slowdowns(self, step: WorkerStep, cluster: Cluster, workers: int) -> Floats:
        """By worker: its computing time over the profile's."""
        ranks = Counter(device.host for device in cluster.devices)
        computing = Counter(device.host for device in cluster.devices[:workers])
        factors = []
        for device in cluster.devices[:workers]:
            factor = step.slowdown_on(device)
            if threads := self.threads_of(step, device, ranks[device.host]):
                at_once = min(computing[device.host], self.costs.cores_per_host or 1)
                factor *= step.slowdown_with(threads) * computing[device.host] / at_once
                factor *= 1 + self.costs.crowding * (at_once - 1)
            factors.append(factor)
        return np.array(factors)

    def for_job(self, workers: int, servers: int = 0) -> Cluster:
        """Workers, then servers. A cluster that is too small is repeated."""
        own = self.cluster.devices
        if self.is_one_host:
            return replace(self.cluster, devices=own[:1] * (workers + servers))
        free = [number for number in range(len(own)) if number not in self.server_devices]
        hosts = max(device.host for device in own) + 1
        places = [(free[number % len(free)], number // len(free)) for number in range(workers)]
        places += [(number, 0) for number in self.server_devices[:servers]]
        devices = [replace(own[number], host=own[number].host + copy * hosts) for number, copy in places]
        spare = hosts * (workers // len(free) + 1)
        devices += [Device(f"server{number}", spare + number) for number in range(len(devices) - workers, servers)]
        position = {place: number for number, place in enumerate(places)}
        links = {
            (position[one, copy], position[other, copy]): link
            for (one, other), link in self.cluster.links.items()
            for copy in range(workers // len(free) + 1)
            if (one, copy) in position and (other, copy) in position
        }
        return replace(self.cluster, devices=tuple(devices), links=links)


_NO_COSTS = Calibration(bandwidth_bytes_per_s=math.inf)


def expected_maximum(count: int) -> float:
    """Of that many standard normal draws, by Blom's formula."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def devices_named(cluster: Cluster, names: str) -> Cluster:
    """`names` has commas between them."""
    numbers = {device.name: number for number, device in enumerate(cluster.devices)}
    wanted = [name if name in numbers else name.strip() for name in names.split(",")]
    for name in wanted:
        if name not in numbers:
            raise OpweaveError(f"There is no device {name!r}.{suggestion(name, numbers)}")
    return part_of(cluster, [numbers[name] for name in dict.fromkeys(wanted)])


def part_of(cluster: Cluster, numbers: Sequence[int]) -> Cluster:
    place = {number: position for position, number in enumerate(numbers)}
    links = {
        (place[one], place[other]): link for (one, other), link in cluster.links.items() if {one, other} <= place.keys()
    }
    return replace(cluster, devices=tuple(cluster.devices[number] for number in numbers), links=links)


def with_share_of_network(cluster: Cluster, share: float) -> Cluster:
    if share == 1:
        return cluster
    return replace(cluster, network=replace(cluster.network, bytes_per_s=cluster.network.bytes_per_s * share))


def slowest_link(cluster: Cluster, ring: Sequence[int]) -> Link:
    """Between neighbours."""
    pairs = np.array(ring[:-1], np.int64), np.array(ring[1:], np.int64)
    per_byte = float(cluster.seconds_per_byte[pairs].max(initial=0.0))
    return Link(1 / per_byte if per_byte else np.inf, float(cluster.latencies_s[pairs].max(initial=0.0)))
