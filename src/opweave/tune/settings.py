"""The settings that can be tried, and the environment variables that make each."""

import ctypes.util
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from opweave.machine.cores import Allowance
from opweave.planners.width import recommendations

# glibc then keeps freed memory, instead of handing it back and faulting it in again on every step.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_MAX_": "0", "MALLOC_TOP_PAD_": str(2**26)}
_GLIBC_DEFAULTS = {"MALLOC_TRIM_THRESHOLD_": str(2**17), "MALLOC_MMAP_MAX_": "65536", "MALLOC_TOP_PAD_": str(2**17)}
_JEMALLOC_KEEPS = {"MALLOC_CONF": "oversize_threshold:0,dirty_decay_ms:-1,muzzy_decay_ms:-1"}
_LIBRARIES = {"jemalloc": ("jemalloc",), "tcmalloc": ("tcmalloc_minimal", "tcmalloc")}
_WAITING = {"active": ("ACTIVE", "infinite", "infinite"), "passive": ("PASSIVE", "0", "0")}


@dataclass(frozen=True)
class Setting:
    """None leaves a thing as the environment has it."""

    pools: int | None = None
    threads: int | None = None
    allocator: str | None = None
    waiting: str | None = None
    binding: bool | None = None

    def __str__(self) -> str:
        counts = [
            f"{count} {name}{'s' * (count > 1)}"
            for count, name in ((self.pools, "pool"), (self.threads, "thread"))
            if count
        ]
        parts = [" x ".join(counts), self.allocator, self.waiting and f"{self.waiting} waiting"]
        parts += [None if self.binding is None else "bound" if self.binding else "unbound"]
        return ", ".join(filter(None, parts)) or "as it is"

    def changes(self) -> int:
        return sum(getattr(self, field.name) is not None for field in fields(self))


DEFAULT = Setting()


class Space:
    """`facts` are what the probe saw of the script under the default."""

    def __init__(
        self, facts: Mapping[str, Any], machine: Allowance, environment: Mapping[str, str] = os.environ
    ) -> None:
        self._environment, self._framework = environment, facts.get("framework")
        self._ranks, self._loaders = facts.get("ranks", 1), facts.get("loaders", 0)
        self._is_tensorflow, self._fixed = self._framework == "TensorFlow", "overridden" in facts
        self._has_openmp, self._width = facts.get("has_openmp", True), facts.get("width")
        self.machine = machine.shared_by(self._ranks)
        default = machine.cpus if self._is_tensorflow else None
        self._default = (
            (facts.get("pools") or default) if self._is_tensorflow else None,
            facts.get("threads") or default,
        )

    def shaped(self, base: Setting, pools: int, threads: int) -> Setting:
        """Eager PyTorch runs one operator at a time, so it has no pools."""
        shape = pools if self._is_tensorflow else None, threads
        return (
            replace(base, pools=None, threads=None)
            if self._fixed or shape == self._default
            else replace(base, pools=shape[0], threads=threads)
        )

    def starts(self) -> dict[str, Setting]:
        width = self._width if isinstance(self._width, float) else None
        named = recommendations(width, self.machine.cores, self.machine.sockets)
        return {} if self._fixed else {name: self.shaped(DEFAULT, *shape) for name, shape in named.items()}

    def moves(self, around: Setting) -> Iterator[list[Setting]]:
        """The neighbours, a list for each thing that can change."""
        yield [replace(around, allocator=name) for name in self.allocators]
        yield self._shapes(around)
        several = self._has_openmp and (around.threads or self._default[1] or self.machine.cores) > 1
        yield [replace(around, waiting=name) for name in _WAITING if several]
        yield [replace(around, binding=bound) for bound in self.bindings if several or self._is_bound]

    @property
    def bindings(self) -> list[bool]:
        """Ranks would all bind to the same cores, and a loader's workers inherit the first one."""
        return [False] if self._is_bound else [True] * (self._ranks == 1 and not self._loaders)

    @property
    def _is_bound(self) -> bool:
        binds = self._environment.get("OMP_PROC_BIND", "false").lower() != "false"
        return binds or any(name in self._environment for name in ("OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"))

    def _shapes(self, around: Setting) -> list[Setting]:
        cores, most = self.machine.cores, self.machine.threads
        ladder = sorted({2**power for power in range(most.bit_length())} | {cores, most, max(cores - self._loaders, 1)})
        pools, threads = around.pools or self._default[0] or 1, around.threads or self._default[1] or cores

        def beside(count: int) -> list[int]:
            return [rung for rung in ladder if rung < count][-1:] + [rung for rung in ladder if rung > count][:1]

        shapes = [(pools, count) for count in (*beside(threads), max((cores - self._loaders) // pools, 1))]
        if self._is_tensorflow:
            for count in beside(pools):
                shapes += [(count, max(cores // count, 1)), (count, min(threads, most))]
        return [self.shaped(around, *shape) for shape in shapes]

    @cached_property
    def _libraries(self) -> dict[str, str]:
        found = {
            name: next(filter(None, map(ctypes.util.find_library, files)), "") for name, files in _LIBRARIES.items()
        }
        return {name: file for name, file in found.items() if file}

    @property
    def allocators(self) -> list[str]:
        preloaded = [name for name in _LIBRARIES if name in self._environment.get("LD_PRELOAD", "")]
        is_changed = preloaded or _KEEP_MEMORY.keys() & self._environment.keys()
        return [
            "tuned glibc",
            *(name for name in self._libraries if name not in preloaded),
            *["glibc"] * bool(is_changed),
        ]

    def variables(self, setting: Setting) -> dict[str, str]:
        """It also sets whatever in the environment would overrule the setting."""
        own, others = dict[str, str](), dict[str, str]()
        if setting.threads:
            own |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(setting.threads))
            (others if self._framework else own)["OPENBLAS_NUM_THREADS"] = str(setting.threads)
        if setting.pools:
            own |= {"TF_NUM_INTEROP_THREADS": str(setting.pools), "TF_NUM_INTRAOP_THREADS": str(setting.threads)}
        if setting.waiting:
            own["OMP_WAIT_POLICY"], others["GOMP_SPINCOUNT"], others["KMP_BLOCKTIME"] = _WAITING[setting.waiting]
        if setting.binding is not None:
            own |= {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"} if setting.binding else {"OMP_PROC_BIND": "false"}
            others["KMP_AFFINITY"] = "none"
        if setting.allocator:
            preloaded = filter(None, re.split(r"[ :]", self._environment.get("LD_PRELOAD", "")))
            kept = [file for file in preloaded if not any(name in file for name in _LIBRARIES)]
            library = self._libraries.get(setting.allocator)
            (own if library else others)["LD_PRELOAD"] = ":".join([library, *kept] if library else kept)
            own |= {"tuned glibc": _KEEP_MEMORY, "jemalloc": _JEMALLOC_KEEPS}.get(setting.allocator, {})
            others |= _GLIBC_DEFAULTS if setting.allocator == "glibc" else {}
        return own | {name: value for name, value in others.items() if self._environment.get(name, value) != value}
