"""The programs of one traced graph, by shape: recorded, derived from their neighbours, or known to run eagerly."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opweave.capture.interpolate import FEWEST_RECORDINGS, fit_captures
from opweave.capture.recording import Capture
from opweave.capture.traced import Signature, TracedGraph
from opweave.step.scheduled import Scheduled
from opweave.step.shapes import ShapeTable
from opweave.step.tail import TailFinder

OVERLAPPING_INPUTS = "a tensor that it writes shares memory with another input"
_MOST_PROGRAMS = 4  # For one shape.
_MOST_SERIES = 16
_MOST_RECORDINGS_PER_SERIES = FEWEST_RECORDINGS + 1


@dataclass
class Shape:
    capture: Capture | None  # None if it runs eagerly.
    problem: str = ""
    is_derived: bool = False  # From recordings of lengths on both sides, which have passed the self-check.
    programs: dict[Hashable, Scheduled] = field(default_factory=dict)  # By what follows the backward pass.
    tails: TailFinder = field(default_factory=TailFinder)
    tail_refused: bool = False
    across_ranks: Any = None  # Its pieces, if it is spread over ranks.

    def scheduled(
        self,
        key: Hashable,
        prepare: Callable[[Sequence[torch.Tensor] | None], Scheduled],
        operands: Callable[[], Sequence[torch.Tensor]],
    ) -> Scheduled:
        """The program under `key`. `prepare` makes it, given the operands for its self-check if that is due."""
        known = self.programs.get(key)
        if known and known.check_is_due():
            known.check_again(operands())
        if known and known.is_trusted:
            return known
        if known is None and len(self.programs) == _MOST_PROGRAMS:
            del self.programs[next(iter(self.programs))]
        self.programs[key] = prepare(None if self.is_derived else operands())
        return self.programs[key]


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


class Catalogue:
    def __init__(self, traced: TracedGraph) -> None:
        self._traced = traced
        self.table: ShapeTable[Shape] = ShapeTable()
        self._series: OrderedDict[Hashable, _Series] = OrderedDict()

    def find(self, signature: Signature, args: Sequence[Any]) -> Shape | None:
        if (shape := self.table.find(signature)) is not None:
            return shape
        if problem := self._traced.problem or self._traced.input_problem(args):
            return self.retire(signature, problem)
        for key, length in self._places_in_series(signature):
            series = self._series.get(key)
            if series and series.derive and series.spans(length) and self.table.should_derive():
                self.table.store(signature, shape := Shape(series.derive(length), is_derived=True))
                return shape
        return None

    def should_record(self, signature: Signature) -> bool:
        known = [(self._series.get(key), length) for key, length in self._places_in_series(signature)]
        widens = any(series and series.derive and not series.spans(length) for series, length in known)
        return self.table.should_record(signature, widens)

    def keep(self, signature: Signature, capture: Capture) -> None:
        self.table.store(signature, Shape(capture))
        for key, length in self._places_in_series(signature):
            self._series.setdefault(key, _Series()).add(length, capture)
            self._series.move_to_end(key)
        while len(self._series) > _MOST_SERIES:
            self._series.popitem(last=False)

    def retire(self, signature: Signature, problem: str) -> Shape:
        self.table.store(signature, shape := Shape(None, problem))
        for key, _ in self._places_in_series(signature):
            if key in self._series:
                self._series[key] = _Series(irregular=True)
        return shape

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
