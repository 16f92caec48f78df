"""Decides which shapes are worth a recording, and keeps a bounded number of them.

Recording costs about as much as a few steps gain. The first shapes are recorded at once; later ones when they
have recurred and earlier recordings have paid for themselves. The rest run Dynamo's graph eagerly.
Only counts decide, never timings, so that deterministic runs repeat.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Entry = TypeVar("Entry")

MOST_SHAPES = 160
_FREE_RECORDINGS = 6
_HITS_PER_RECORDING = 3
_SIGHTINGS_NEEDED = 4
_HOPELESS_SIGHTINGS, _MOST_SIGHTINGS = 48, 1024


class ShapeTable(Generic[Entry]):
    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, Entry] = OrderedDict()  # Least recently used first.
        self.calls = self.hits = self.skipped = 0
        self._recordings = self._derivations = 0
        self._sightings: OrderedDict[Hashable, int] = OrderedDict()

    def find(self, signature: Hashable) -> Entry | None:
        self.calls += 1
        if (entry := self.entries.get(signature)) is not None:
            self.hits += 1
            self.entries.move_to_end(signature)
        return entry

    def should_derive(self) -> bool:
        """Whether to turn the latest miss into a hit. That is cheap, but must not go on for ever without reuse."""
        derive = self._derivations < MOST_SHAPES + (self.hits - self._derivations) // _HITS_PER_RECORDING
        self._derivations += derive
        self.hits += derive
        return derive

    def should_record(self, signature: Hashable) -> bool:
        """Call once after each miss."""
        self._sightings[signature] = seen = self._sightings.pop(signature, 0) + 1
        if len(self._sightings) > _MOST_SIGHTINGS:
            self._sightings.popitem(last=False)
        paid_for = self._recordings < _FREE_RECORDINGS + self.hits // _HITS_PER_RECORDING
        # A shape that keeps coming is recorded in any case, at ever longer intervals if recordings fail to finish.
        insists = seen >= 2 * _SIGHTINGS_NEEDED and seen.bit_count() == 1
        wanted = seen >= _SIGHTINGS_NEEDED
        record = self._recordings < _FREE_RECORDINGS or insists or (wanted and paid_for)
        self._recordings += record
        self.skipped += not record
        return record

    def is_hopeless(self) -> bool:
        """Whether many different calls, and most of all calls, have gone without a program."""
        return len(self._sightings) >= _HOPELESS_SIGHTINGS and self.skipped > self.hits

    def store(self, signature: Hashable, entry: Entry) -> None:
        self._sightings.pop(signature, None)
        self.entries[signature] = entry
        if len(self.entries) > MOST_SHAPES:
            self.entries.popitem(last=False)
