"""Devices and the links between them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from opweave.core.arrays import Floats, Ints

_ACCELERATORS = re.compile(
    r"gpu|cuda|tpu|xpu|npu|rocm|nvidia|tesla|geforce|radeon|gaudi|rtx|gtx"
    r"|(?<![a-z0-9])(t4|l4|l40s?|k80|p100|v100|a10g?|a[34]0|a100|a6000|g?[hb][128]00|mi[23][0-9]{2}x?)(?![a-z0-9])"
)


@dataclass(frozen=True, slots=True)
class Link:
    bytes_per_s: float = math.inf  # In each direction.
    latency_s: float = 0.0

    def transfer_s(self, size_bytes: float) -> float:
        return self.latency_s + size_bytes / self.bytes_per_s


@dataclass(frozen=True, slots=True)
class Device:
    """It runs one operator at a time. In a plan, device d is the lane (d,)."""

    name: str
    host: int
    kind: str = ""
    speed: float = 1.0
    memory_bytes: float = math.inf
    host_bytes_per_s: float = math.inf  # To other devices of its host.
    price_per_hour: float | None = None
    flops: float | None = None  # Only a model's config is timed by this and the next.
    memory_bytes_per_s: float | None = None

    @property
    def is_accelerator(self) -> bool:
        """As far as its kind tells."""
        return bool(_ACCELERATORS.search(self.kind))


@dataclass(frozen=True)
class Cluster:
    devices: tuple[Device, ...]
    network: Link = field(default_factory=Link)  # Each host's connection.
    contention: bool = True  # Whether transfers share a link's bandwidth.
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)  # Pairs with a link of their own.

    @classmethod
    def uniform(cls, count: int, network: Link | None = None, contention: bool = True) -> "Cluster":
        return cls(tuple(Device(f"device{host}", host) for host in range(count)), network or Link(), contention)

    @cached_property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(device.kind for device in self.devices))

    @cached_property
    def speeds(self) -> Floats:
        return np.array([device.speed for device in self.devices], float)

    @cached_property
    def hosts(self) -> Ints:
        return np.array([device.host for device in self.devices], np.int64)

    @cached_property
    def seconds_per_byte(self) -> Floats:
        """By sender and receiver."""
        inside = np.array([1 / device.host_bytes_per_s for device in self.devices])
        own = {pair: 1 / link.bytes_per_s for pair, link in self.links.items()}
        return self._by_pair(np.maximum.outer(inside, inside), 1 / self.network.bytes_per_s, own)

    @cached_property
    def latencies_s(self) -> Floats:
        """By sender and receiver."""
        own = {pair: link.latency_s for pair, link in self.links.items()}
        return self._by_pair(0.0, self.network.latency_s, own)

    @cached_property
    def ports(self) -> tuple[Ints, Ints]:
        """By sender and receiver: the port that a transfer leaves by, and the one that it enters by.

        A port is what transfers share: a host's connection, a device's connection within its host, or a pair's own
        link. Each direction is a port.
        """
        count = len(self.devices)
        same_host = self.hosts[:, None] == self.hosts
        _, host_numbers = np.unique(self.hosts, return_inverse=True)
        leaving = 2 * np.where(same_host, count + np.arange(count)[:, None], host_numbers[:, None])
        entering = leaving.T + 1
        for number, (one, other) in enumerate(self.links):
            port = 4 * (count + number)
            leaving[one, other], entering[one, other] = port, port + 1
            leaving[other, one], entering[other, one] = port + 2, port + 3
        return np.ascontiguousarray(leaving), np.ascontiguousarray(entering)

    def _by_pair(self, inside: Floats | float, between: float, own: Mapping[tuple[int, int], float]) -> Floats:
        table = np.where(self.hosts[:, None] == self.hosts, inside, between)
        for (one, other), value in own.items():
            table[one, other] = table[other, one] = value
        np.fill_diagonal(table, 0.0)
        return table
