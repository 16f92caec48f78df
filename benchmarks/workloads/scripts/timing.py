"""With --turns, a script times itself: for each number on its input it steps that long, and prints a step's time.

That is how `tuning.py` checks the tuner without its probe.
"""

import argparse
import os
import sys
import time

_WARM_UP_STEPS = 5


class Stopwatch:
    def __init__(self, description: str | None, choices: list[str]) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("workload", choices=choices)
        parser.add_argument("--turns", action="store_true")
        self.options, self._ends = parser.parse_args(), list[float]()
        self._steps, self._seconds = _WARM_UP_STEPS, 0.0

    def step_ended(self) -> None:
        if not self.options.turns:
            return
        (ends := self._ends).append(time.perf_counter())
        if len(ends) > self._steps and ends[-1] - ends[0] > self._seconds:
            print("seconds", (ends[-1] - ends[0]) / (len(ends) - 1), flush=True)
            if not (line := sys.stdin.readline()):
                os._exit(0)
            self._ends, self._steps, self._seconds = [], 2, float(line)
