"""The programs of one traced graph, by shape: recorded, derived from their neighbours, or known to run eagerly."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opweave.capture.interpolate import FEWEST_RECORDINGS, fit_captures
from opweave.capture.recording import Capture
from opweave.capture.traced import Signature, TracedGraph
from opweave.rewrites.epilogue import Lowering
from opweave.runtime.cpu.runner import CpuRunner
from opweave.step.shapes import ShapeTable

OVERLAPPING_INPUTS = "a tensor that it writes shares memory with another input"
_MOST_PROGRAMS = 4  # For one shape.
_MOST_SERIES = 16
_MOST_RECORDINGS_PER_SERIES = FEWEST_RECORDINGS + 1


@dataclass
class CacheEntry:
    capture: Capture | None  # None if it runs eagerly.
    problem: str = ""
    is_derived: bool = False  # From recordings of lengths on both sides, which have passed the self-check.
    runners: dict[Hashable, Any] = field(default_factory=dict)  # By what follows the backward pass; of one class.
    lowering: Lowering | None = None
    seed: tuple[float, torch.Tensor] | None = None  # The latest loss scale, also as a tensor.
    refuses_epilogue: bool = False
    has_fresh_leaves: bool = False  # So the executor can set their gradients. It checks that again on each call.
    may_have_fresh_leaves: bool = True
    across_ranks: Any = None  # Its pieces, if it is spread over ranks.

    def ready_runner(self, key: Hashable) -> CpuRunner | None:
        """Ask once for each call. None if `checked_runner` has work to do."""
        runner: CpuRunner | None = self.runners.get(key)
        return runner if runner and runner.variants.need_no_check() else None

    def checked_runner(
        self,
        key: Hashable,
        operands: Sequence[torch.Tensor],
        make: Callable[[Sequence[torch.Tensor] | None], CpuRunner],
    ) -> CpuRunner:
        """`make` gets the operands for its self-check, or None if that may wait."""
        known: CpuRunner | None = self.runners.get(key)
        if known and known.variants.still_hold_on(operands):
            return known
        if known is None and len(self.runners) == _MOST_PROGRAMS:
            del self.runners[next(iter(self.runners))]
        runner = self.runners[key] = make(None if self.is_derived else operands)
        return runner


@dataclass
class _Series:
    """Recordings that differ in one length."""

    captures: dict[int, Capture] = field(default_factory=dict)
    derive: Callable[[int], Capture] | None = None
    irregular: bool = False

    def add(self, length: int, capture: Capture) -> None:
        if self.irregular:
            return
        self.captures[length] = capture
        self.derive = fit_captures(self.captures)
        if self.derive is None and len(self.captures) >= _MOST_RECORDINGS_PER_SERIES:
            self.irregular, self.captures = True, {}
        elif len(self.captures) > _MOST_RECORDINGS_PER_SERIES:
            del self.captures[sorted(self.captures)[1]]

    def spans(self, length: int) -> bool:
        return self.derive is not None and min(self.captures) <= length <= max(self.captures)


class ProgramCache:
    def __init__(self, traced: TracedGraph) -> None:
        self._traced = traced
        self.table: ShapeTable[CacheEntry] = ShapeTable()
        self._series: OrderedDict[Hashable, _Series] = OrderedDict()

    def find(self, signature: Signature, args: Sequence[Any]) -> CacheEntry | None:
        if (entry := self.table.find(signature)) is not None:
            return entry
        if problem := self._traced.problem or self._traced.input_problem(args):
            return self.retire(signature, problem)
        for key, length in self._places_in_series(signature):
            series = self._series.get(key)
            if series and series.derive and series.spans(length) and self.table.should_derive():
                self.table.store(signature, entry := CacheEntry(series.derive(length), is_derived=True))
                return entry
        return None

    def should_record(self, signature: Signature) -> bool:
        known = [(self._series.get(key), length) for key, length in self._places_in_series(signature)]
        widens = any(series and series.derive and not series.spans(length) for series, length in known)
        return self.table.should_record(signature, widens)

    def keep(self, signature: Signature, capture: Capture) -> None:
        self.table.store(signature, CacheEntry(capture))
        for key, length in self._places_in_series(signature):
            self._series.setdefault(key, _Series()).add(length, capture)
            self._series.move_to_end(key)
        while len(self._series) > _MOST_SERIES:
            self._series.popitem(last=False)

    def retire(self, signature: Signature, problem: str) -> CacheEntry:
        self.table.store(signature, entry := CacheEntry(None, problem))
        for key, _ in self._places_in_series(signature):
            if key in self._series:
                self._series[key] = _Series(irregular=True)
        return entry

    def clear(self) -> None:
        self.table.entries.clear()
        self._series.clear()

    def _places_in_series(self, signature: Signature) -> list[tuple[Hashable, int]]:
        """For each length in the signature: all the rest of it, and that length. Equal lengths move together."""
        if not self._traced.has_polynomial_sizes:
            return []
        return [
            ((signature.settings, tuple(None if other == length else other for other in signature.lengths)), length)
            for length in dict.fromkeys(signature.lengths)
        ]
