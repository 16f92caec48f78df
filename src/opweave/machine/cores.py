"""Finds the physical cores behind the affinity mask, and chooses those a step will use."""

import math
import os
import platform
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from opweave.core.topology import Core, Topology
from opweave.machine.quota import quota_cores

_SAME_KIND_SPEED = 0.85  # Cores of one kind differ a little in their top frequency.


@dataclass(frozen=True)
class Allowance:
    cores: int  # Physical ones, within affinity and quota.
    cpus: int  # Logical ones in the affinity mask, which is all that frameworks look at.
    threads: int  # Logical ones within the quota too.
    sockets: int

    def shared_by(self, ranks: int) -> "Allowance":
        cores, threads, sockets = (max(count // ranks, 1) for count in (self.cores, self.threads, self.sockets))
        return Allowance(cores, self.cpus, threads, sockets)


def allowance(root: Path = Path("/")) -> Allowance:
    mask, quota = _mask(), quota_cores(root)
    cores, threads = (max(1, math.floor(min(count, quota))) for count in (len(read_cores(mask, root)), len(mask)))
    sockets = {_read(root, cpu, "topology/physical_package_id") for cpu in mask}
    return Allowance(cores, len(mask), threads, min(len(sockets), cores))


def _mask() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def choose_topology(threads: int | None, default_threads: int) -> Topology:
    if _openmp_binds_threads():  # Then this thread's mask is one core, however many the process has.
        return Topology.flat(threads or max(1, math.floor(min(default_threads, quota_cores()))))
    return select_cores(read_cores(_mask()), quota_cores(), threads, default_threads)


def _openmp_binds_threads() -> bool:
    if "OMP_PROC_BIND" in os.environ:
        return os.environ["OMP_PROC_BIND"].strip().lower() != "false"
    return bool(os.environ.get("OMP_PLACES") or os.environ.get("GOMP_CPU_AFFINITY"))


def select_cores(cores: list[Core], quota: float, threads: int | None, default_threads: int) -> Topology:
    """Order the cores: the fastest first, node by node.

    Threads are pinned only when the step owns every core of the mask: otherwise several processes
    could see the same mask and crowd the same cores.
    """
    count = threads or max(1, math.floor(min(len(cores), default_threads, quota)))
    if count != len(cores):
        return Topology.flat(count)
    chosen = sorted(cores, key=lambda core: (-core.speed, core.node, core.cpus))
    if quota < sum(len(core.cpus) for core in cores):  # Spare hyper-threads would spend quota too.
        chosen = [replace(core, cpus=core.cpus[:1]) for core in chosen]
    return Topology(tuple(chosen), pinned=True)


def read_cores(mask: Collection[int], root: Path = Path("/")) -> list[Core]:
    """Without sysfs, every CPU counts as a core of its own."""
    siblings: dict[str, list[int]] = {}
    for cpu in sorted(mask):
        siblings.setdefault(_read(root, cpu, "topology/thread_siblings_list") or str(cpu), []).append(cpu)
    capacities = [_capacity(root, cpus[0]) for cpus in siblings.values()]
    nodes: dict[tuple[str, ...], int] = {}
    kinds: list[float] = []
    for capacity in sorted(capacities, reverse=True):
        if not kinds or capacity < _SAME_KIND_SPEED * kinds[-1]:
            kinds.append(capacity)
    cores = []
    for cpus, capacity in zip(siblings.values(), capacities, strict=True):
        numa = [entry.name for entry in _folder(root, cpus[0]).glob("node[0-9]*")]
        place = (_read(root, cpus[0], "topology/physical_package_id"), *numa)
        speed = min(kind for kind in kinds if kind >= capacity) / kinds[0]
        cores.append(Core(tuple(cpus), nodes.setdefault(place, len(nodes)), round(speed, 2)))
    return cores


@cache
def processor() -> tuple[str, str]:
    """The processor's name and its instruction set extensions."""
    fields: dict[str, str] = {}
    try:
        for line in Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    except OSError:
        pass
    return fields.get("model name", platform.machine()), fields.get("flags", fields.get("Features", ""))


def _capacity(root: Path, cpu: int) -> float:
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        if (text := _read(root, cpu, name)).isdigit() and int(text):
            return float(text)
    return 1.0


def _folder(root: Path, cpu: int) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def _read(root: Path, cpu: int, name: str) -> str:
    try:
        return (_folder(root, cpu) / name).read_text().strip()
    except OSError:
        return ""
