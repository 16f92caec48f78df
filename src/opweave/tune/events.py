"""What a trial's probes and output have said: which calls are its steps, and how long one takes."""

import json
import re
import time
from bisect import bisect_right
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

PRINTED = "the pattern"
_WARM_UP_STEPS, _WARM_UP_SHARE = 2, 0.3
_BLOCKS, _STILL_WARMING = 5, 1.25
_TAIL_BYTES = 4000
_NUMBER = re.compile(r"\d[\d,]*\.?\d*(e[-+]?\d+)?|\.\d+", re.IGNORECASE)

Stream = tuple[str, str]  # A process, and what repeats in it.


def steady_step_s(ends: list[float], least_s: float, final: bool) -> float | None:
    """None until there is enough. It is the median over blocks of steps, so that an odd pause does not count."""
    if len(ends) < 2:
        return None
    warm = ends[min(_WARM_UP_STEPS, len(ends) - 2)]
    kept = [end for end in ends if end >= warm + _WARM_UP_SHARE * least_s]
    kept = kept if len(kept) > 2 else ends[ends.index(warm) :]
    steps, span_s = len(kept) - 1, kept[-1] - kept[0]
    blocks = [float(block.mean()) for block in np.array_split(np.diff(kept), min(_BLOCKS, steps))]
    enough = span_s >= least_s and (steps >= _BLOCKS or (steps >= 2 and span_s >= 4 * least_s))
    warming = min(blocks[:2]) > _STILL_WARMING * median(blocks[-2:]) and span_s < 3 * least_s
    return median(blocks) if final or (enough and not warming) else None


class Events:
    def __init__(self, folder: Path, pattern: re.Pattern[str] | None) -> None:
        self.facts: dict[str, Any] = {}
        self.graphs: dict[str, str] = {}  # By stream.
        self.parked: set[str] = set()
        self.tail = b""
        self._folder, self._pattern, self._line = folder, pattern, b""
        self._offsets: dict[Path, int] = {}
        self._ends: defaultdict[Stream, list[float]] = defaultdict(list)
        self._certain: set[Stream] = set()
        self._printed_s: list[float] = []  # What the pattern's group says a step takes.

    def read_probes(self) -> None:
        for path in self._folder.glob("*.events"):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                lines = file.read().rpartition(b"\n")[0].splitlines()
            self._offsets[path] = self._offsets.get(path, 0) + sum(map(len, lines)) + len(lines)
            for event in map(json.loads, lines):
                self._take(path.stem, event)

    def _take(self, process: str, event: dict[str, Any]) -> None:
        if "step" in event:
            self._ends[process, event["step"]].append(event["at"])
            self._certain.update([(process, event["step"])] * event["certain"])
        elif "parked" in event:
            self.parked.add(process)
        elif "graph" in event:
            self.graphs[event["stream"]] = event["graph"]
        elif "framework" in event:  # A launcher may import one too, and a script both.
            self.facts.setdefault("frameworks", {}).setdefault(event["framework"], {})[process] = event
        elif "loaders" in event:
            self.facts["loaders"] = max(event["loaders"], self.facts.get("loaders", 0))
        else:
            self.facts.update(event)

    def read_output(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        if self._pattern:
            *lines, self._line = re.split(rb"[\r\n]", self._line[-_TAIL_BYTES:] + data)
            for match in filter(None, (self._pattern.search(line.decode(errors="replace")) for line in lines)):
                self._ends["", PRINTED].append(time.monotonic())
                for name in {"time", "rate"} & match.groupdict().keys():
                    if (number := _NUMBER.search(match[name] or "")) and (value := float(number[0].replace(",", ""))):
                        self._printed_s.append(value if name == "time" else 1 / value)

    @property
    def probed(self) -> Stream | None:
        """Training steps count before whatever else repeats; then what has gone on longest."""
        streams = [stream for stream in self._ends if stream[1] != PRINTED]
        return max(
            streams, key=lambda one: (one in self._certain, self._ends[one][-1] - self._ends[one][0]), default=None
        )

    @property
    def stream(self) -> Stream | None:
        return (("", PRINTED) if ("", PRINTED) in self._ends else None) if self._pattern else self.probed

    @property
    def stepping_processes(self) -> set[str]:
        return {process for process, name in self._ends if self.probed and name == self.probed[1]}

    @property
    def latest_step(self) -> float | None:
        return self._ends[self.stream][-1] if self.stream else None

    @property
    def prints_figures(self) -> bool:
        return bool(self._pattern and {"time", "rate"} & self._pattern.groupindex.keys())

    def ends_since(self, moment: float) -> list[float]:
        ends = self._ends[self.stream] if self.stream else []
        return ends[bisect_right(ends, moment) :]

    def step_s(self, least_s: float, final: bool) -> float | None:
        found = steady_step_s(self._ends[self.stream], least_s, final) if self.stream else None
        if self.prints_figures:
            return (
                median(self._printed_s[len(self._printed_s) // 3 :]) if self._printed_s and (found or final) else None
            )
        return found
