"""torch.compile with a compiled optimizer, under jemalloc or tcmalloc.

An allocator serves a whole process, so this arm lives in one of its own and takes a step when it is asked to.
"""

import ctypes.util
import json
import os
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from benchmarks.measuring.arms import Tuning, interleave, plain_loop
from benchmarks.workloads.models import MODELS

# jemalloc's settings are those of PyTorch's own CPU launcher: it never gives pages back.
_JEMALLOC = "oversize_threshold:1,background_thread:true,metadata_thp:auto,dirty_decay_ms:-1,muzzy_decay_ms:-1"
_LIBRARIES = {"jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal"}


class PeerProcess:
    def __init__(self, model: str, tuning: Tuning, allocator: str, compiled: bool = True) -> None:
        library = ctypes.util.find_library(_LIBRARIES[allocator])
        if library is None:
            sys.exit(f"{allocator} is missing: apt-get install libjemalloc2 libtcmalloc-minimal4")
        self._process = subprocess.Popen(
            [sys.executable, __file__, json.dumps([model, asdict(tuning), compiled, library])],
            env=os.environ | {"LD_PRELOAD": library, "MALLOC_CONF": _JEMALLOC},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def timed_step_s(self) -> float:
        assert self._process.stdin and self._process.stdout
        print(file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def __enter__(self) -> "PeerProcess":
        return self

    def __exit__(self, *_: Any) -> None:
        self._process.communicate()


def best_allocator(model: str, tuning: Tuning) -> str:
    """Judged on eager steps, which allocate most."""
    with PeerProcess(model, tuning, "jemalloc", False) as one, PeerProcess(model, tuning, "tcmalloc", False) as other:
        times_s = interleave({"jemalloc": one, "tcmalloc": other}, rounds=6)
    return min(times_s, key=times_s.__getitem__)


def _serve(model: str, tuning: dict[str, Any], compiled: bool, library: str) -> None:
    with open("/proc/self/maps") as maps:
        assert library in maps.read(), f"{library} was not loaded"
    answers, sys.stdout = sys.stdout, sys.stderr
    arm = plain_loop(MODELS[model](), Tuning(**tuning), compile_loss=compiled, compile_optimizer=compiled)
    for _ in sys.stdin:
        print(arm.timed_step_s(), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
