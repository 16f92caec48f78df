"""All that `enable()` watches in one process."""

import sys
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch.utils.data import dataloader

from opweave.api.auto.budget import Budget
from opweave.api.auto.candidate import Candidate
from opweave.api.auto.memory import MemoryReuse
from opweave.api.auto.modules import ModuleWatch
from opweave.api.auto.patches import Patches
from opweave.api.auto.updates import NativeUpdates


class Job:
    def __init__(self) -> None:
        self.memory, self.budget = MemoryReuse(), Budget()
        self.patches = Patches(self.memory.look)
        self.updates = NativeUpdates(self.patches, self.budget.rates)
        self._modules = ModuleWatch(self.patches, self.budget)
        self.budget.other_parts += [self.updates, self.memory]
        self.loading_s = 0.0  # Waiting for data loaders.
        self._earlier_s = 0.0  # Before the latest `begin`.
        self._began: float | None = None

    @property
    def candidates(self) -> list[Candidate]:
        """Those that have been called."""
        return [bidder for bidder in self.budget.bidders if isinstance(bidder, Candidate)]

    @property
    def seconds(self) -> float:
        return self._earlier_s + (0.0 if self._began is None else time.perf_counter() - self._began)

    def begin(self, thread: int) -> None:
        self.patches.thread, self._began = thread, time.perf_counter()
        self._modules.begin()
        self.updates.begin()
        self.patches.stand_in(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)

    def end(self) -> None:
        self._earlier_s, self._began = self.seconds, None
        self.patches.remove_all()
        for candidate in self.candidates:
            candidate.review()
            candidate.close()
        self.remember_run()
        self.memory.turn_off()
        if session := sys.modules.get("opweave.capture.dynamo.faithful.session"):
            session.uninstall()

    def remember_run(self) -> None:
        for candidate in self.candidates:
            candidate.remember_run()

    def _next_batch(self, original: Callable[..., Any], _: FrameType, args: Sequence[Any], __: Any) -> Any:
        began, before_s = time.perf_counter(), self.loading_s
        try:
            return original(*args)
        finally:
            self.loading_s = before_s + time.perf_counter() - began  # A loader may hold another.
