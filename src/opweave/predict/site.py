"""Where the workers would run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opweave.core.cluster import Cluster, Device, Link


@dataclass(frozen=True)
class Site:
    cluster: Cluster  # Workers take its devices in order.
    receiving: Link = field(default_factory=Link)  # What a message takes of the receiver's own time.
    server_devices: tuple[int, ...] = ()  # Else each server is a further host.
    action_s: float = 0.0  # The host's time for each action of a pipeline, beyond what the profile has.

    @classmethod
    def uniform(cls, network: Link, receiving: Link | None = None) -> "Site":
        return cls(Cluster.uniform(1, network), receiving or Link())

    def for_job(self, workers: int, servers: int = 0) -> Cluster:
        """Workers, then servers. A cluster that is too small is repeated."""
        own = self.cluster.devices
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


def slowest_link(cluster: Cluster, ring: Sequence[int]) -> Link:
    """Between neighbours."""
    pairs = np.array(ring[:-1], np.int64), np.array(ring[1:], np.int64)
    per_byte = float(cluster.seconds_per_byte[pairs].max(initial=0.0))
    return Link(1 / per_byte if per_byte else np.inf, float(cluster.latencies_s[pairs].max(initial=0.0)))
