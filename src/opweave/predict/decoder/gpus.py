"""The GPUs of a job: their data sheets, and how its groups of ranks lie on the hosts."""

import math
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Ints
from opweave.core.cluster import Cluster, Device
from opweave.core.errors import OpweaveError

_GIB = 2**30
_USUAL_FLOPS_PER_BYTE = 200
USUAL_KIND = "h100"


class _DataSheet(NamedTuple):
    """Of the SXM module, without sparsity."""

    half_flops: float  # On tensor cores.
    single_flops: float  # Without TF32, as PyTorch multiplies by default.
    memory_bytes_per_s: float
    memory_bytes: float
    host_bytes_per_s: float  # NVLink, in each direction.


DATA_SHEETS = {
    "v100": _DataSheet(125e12, 15.7e12, 900e9, 32 * _GIB, 150e9),
    "a100-40gb": _DataSheet(312e12, 19.5e12, 1555e9, 40 * _GIB, 300e9),
    "a100-80gb": _DataSheet(312e12, 19.5e12, 2039e9, 80 * _GIB, 300e9),
    "h100": _DataSheet(989e12, 67e12, 3350e9, 80 * _GIB, 450e9),
    "h200": _DataSheet(989e12, 67e12, 4800e9, 141 * _GIB, 450e9),
}


def usual_host(kind: str) -> Cluster:
    return Cluster(tuple(Device(f"gpu{number}", 0, kind) for number in range(8)))


def with_data_sheets(cluster: Cluster, precision: str) -> Cluster:
    """They fill in what the cluster file leaves out."""
    return replace(cluster, devices=tuple(_completed(device, precision) for device in cluster.devices))


def _sheet_of(device: Device) -> _DataSheet | None:
    return DATA_SHEETS.get(re.sub("[ _]", "-", device.kind))


def _completed(device: Device, precision: str) -> Device:
    if (sheet := _sheet_of(device)) is None:
        if device.flops is None:
            raise OpweaveError(
                f"There is no data sheet for the cluster's kind {device.kind!r:.60}. Give the device its flops and "
                f"memory_bandwidth, or one of the kinds {', '.join(DATA_SHEETS)}."
            )
        return replace(device, memory_bytes_per_s=device.memory_bytes_per_s or device.flops / _USUAL_FLOPS_PER_BYTE)
    return replace(
        device,
        flops=device.flops or (sheet.single_flops if precision == "fp32" else sheet.half_flops),
        memory_bytes_per_s=device.memory_bytes_per_s or sheet.memory_bytes_per_s,
        memory_bytes=sheet.memory_bytes if device.memory_bytes == math.inf else device.memory_bytes,
        host_bytes_per_s=sheet.host_bytes_per_s if device.host_bytes_per_s == math.inf else device.host_bytes_per_s,
    )


def notes_on_gpus(cluster: Cluster, precision: str) -> list[str]:
    """Of a cluster as its file gave it."""
    notes, models = [], {replace(device, name="", host=0, price_per_hour=None) for device in cluster.devices}
    if len(models) > 1:
        notes.append("The devices differ. All ranks wait for the slowest in use, and are held to the least memory.")
    if any(_sheet_of(device) is None and device.memory_bytes_per_s is None for device in models):
        notes.append(f"Without memory_bandwidth, a byte is taken to cost {_USUAL_FLOPS_PER_BYTE} operations.")
    if len(cluster.devices) > 1 and len({device.host for device in cluster.devices}) == len(cluster.devices):
        notes.append("Each GPU has a host of its own. If they share hosts, give per_host in the cluster.")
    if "v100" in cluster.kinds and precision == "bf16":
        notes.append("A V100 has no bf16, so the figures are those of fp16.")
    if cluster.links:
        notes.append("For a config, the cluster's [[link]] entries are left out.")
    return notes


class RankGroup(NamedTuple):
    """The worst placed of several groups that all communicate at once."""

    size: int
    hosts: int
    sharing: int  # How many groups use one host's link.
    has_neighbours: bool  # Whether some of its ranks share a host.

    @classmethod
    def worst_of(cls, hosts: Ints) -> "RankGroup":
        """`hosts` is by group and member."""
        spanned = [set(members) for members in hosts.tolist()]
        leaving = Counter(host for own in spanned if len(own) > 1 for host in own)
        size, counts = hosts.shape[1], list(map(len, spanned))
        return cls(size, max(counts), max(leaving.values(), default=1), min(counts) < size)


class RankGrid:
    """Ranks count through a tensor-parallel group first, then the replicas, then the stages, as in Megatron."""

    def __init__(self, cluster: Cluster, stages: int, replicas: int) -> None:
        devices = cluster.devices
        self.stages, self.replicas, self.workers = stages, replicas, len(devices)
        self.network = cluster.network
        self.flops = min((device.flops or 0) * device.speed for device in devices)
        self.memory_bytes_per_s = min((device.memory_bytes_per_s or 0) * device.speed for device in devices)
        self.memory_bytes = min(device.memory_bytes for device in devices)
        self.host_bytes_per_s = min(device.host_bytes_per_s for device in devices)
        self.hosts = len(set(cluster.hosts.tolist()))
        self._grid = grid = cluster.hosts.reshape(stages, replicas, -1)
        self.tensor_group = RankGroup.worst_of(grid.reshape(stages * replicas, -1))
        self.replica_group = RankGroup.worst_of(grid.transpose(0, 2, 1).reshape(-1, replicas))
        self._pairs: dict[tuple[int, int], RankGroup] = {}

    def between(self, stage: int, other: int) -> RankGroup:
        if (stage, other) not in self._pairs:
            pairs = np.column_stack([self._grid[stage].ravel(), self._grid[other].ravel()])
            self._pairs[stage, other] = RankGroup.worst_of(pairs)
        return self._pairs[stage, other]
