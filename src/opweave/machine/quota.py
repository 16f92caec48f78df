"""The quotas that control groups put on this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def quota_cores(root: Path = Path("/")) -> float:
    """The tightest cgroup v1 or v2 quota on the process or its ancestors; infinite if there is none."""
    return min(map(_quota_of, _group_folders(root, "cpu")), default=math.inf)


def memory_quota_bytes(root: Path = Path("/")) -> float:
    limits = [math.inf]
    for folder in _group_folders(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _group_folders(root: Path, controller: str) -> Iterator[Path]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    base = root / "sys/fs/cgroup"
    for line in memberships:
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        # In a container the mount's root is the group itself, so every ancestor is tried.
        relative = PurePosixPath(group.lstrip("/"))
        for mount in {base / controllers, base / controller} if controllers else {base}:
            for ancestor in (relative, *relative.parents):
                yield mount / ancestor


def _quota_of(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota_us, period_us = map(int, " ".join((folder / name).read_text() for name in names).split())
        except (OSError, ValueError):  # Absent, or "max".
            continue
        if quota_us > 0 and period_us > 0:
            return quota_us / period_us
    return math.inf
