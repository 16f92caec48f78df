"""How long importing opweave's front ends has taken. The first report to claim that counts it as a cost."""

import importlib
import time
from types import ModuleType


class _ImportTime:
    _unclaimed_s = 0.0

    def import_module(self, name: str) -> ModuleType:
        importlib.import_module("torch")  # The user needs it anyway.
        began = time.perf_counter()
        module = importlib.import_module(name)
        self._unclaimed_s += time.perf_counter() - began
        return module

    def claim(self) -> float:
        seconds, self._unclaimed_s = self._unclaimed_s, 0.0
        return seconds


import_time = _ImportTime()
