"""With --seconds, a script times itself and ends. That is how `tuning.py` checks the tuner independently."""

import argparse
import os
import time
from statistics import median


class Stopwatch:
    def __init__(self, description: str | None, choices: list[str]) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("workload", choices=choices)
        parser.add_argument("--seconds", type=float)
        self.options, self._ends = parser.parse_args(), list[float]()

    def step_ended(self) -> None:
        ends, seconds = self._ends, self.options.seconds
        if seconds:
            ends.append(time.perf_counter())
            if len(ends) > 8 and ends[-1] - ends[3] > seconds:
                kept = ends[max(3, len(ends) // 4) :]
                stride = max((len(kept) - 1) // 5, 1)
                print(
                    median((b - a) / stride for a, b in zip(kept[::stride], kept[stride::stride], strict=False)),
                    flush=True,
                )
                os._exit(0)
