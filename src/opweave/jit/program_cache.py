"""The programs of one traced graph, by shape: recorded, made from one for any lengths, or known to run eagerly."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.record.recording import Capture
from opweave.capture.record.symbolic import GeneralCapture, Rerecord, generalised
from opweave.jit.shapes import ShapeTable
from opweave.jit.state_inputs import StateInputs
from opweave.jit.stored_programs import StoredPrograms
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.cuda.updates import DeviceUpdates

OVERLAPPING_INPUTS = "a tensor that it writes shares memory with another input"
NEW_SHAPES = "nearly every call brings new shapes, and one of its operators has no form for any sizes"
_MOST_FAMILIES = 16
_SLOW_TO_PREPARE, _MISSES_PER_RESIZABLE = 200, 4  # With so many operators, it costs more than so many calls gain.
_RECORDINGS_BEFORE_GENERALISING, _MOST_ATTEMPTS, _MOST_RESIZABLE = 2, 3, 12


@dataclass
class CacheEntry:
    capture: Capture | None  # None if it runs eagerly.
    problem: str = ""
    is_derived: bool = False  # For one shape of many, so its self-check waits until it recurs.
    runners: dict[Hashable, Any] = field(default_factory=dict)  # One on a CPU; on a GPU, by the kernels' settings.
    device_updates: DeviceUpdates | None = None
    across_ranks: Any = None  # Its pieces, if it is spread over ranks.
    state_inputs: list[StateInputs] | None = None  # For each optimizer that a function's program steps.

    def cpu_runner(
        self, operands: Sequence[torch.Tensor], make: Callable[[Sequence[torch.Tensor] | None], CpuRunner]
    ) -> tuple[CpuRunner, bool]:
        """Ask once for each call. Also says whether it was ready without a self-check.

        `make` gets the operands for that check, or None if it may wait.
        """
        known: CpuRunner | None = self.runners.get(None)
        if known and known.variants.need_no_check():
            return known, True
        if not (known and known.variants.still_hold_on(operands)):
            known = self.runners[None] = make(None if self.is_derived else operands)
        return known, self.is_derived


NOT_YET = CacheEntry(None)  # For lengths far from the usual ones, which run eagerly until they recur.


@dataclass
class _Family:
    """The calls that differ only in their lengths."""

    recordings: dict[tuple[int, ...], Capture] = field(default_factory=dict)  # The latest few.
    general: list[GeneralCapture] = field(default_factory=list)
    resizable: list[CacheEntry] = field(default_factory=list)  # Each for a range of lengths that its rewrites suit.
    misses: int = 0  # Since the latest of those was made.
    attempts: int = 0
    has_new_recording: bool = False


class ProgramCache:
    def __init__(self, traced: TracedGraph, form: str, resizes: bool, rerecord: Rerecord) -> None:
        """If it `resizes`, one entry serves many shapes. Otherwise each gets its own, with ints for sizes."""
        self._traced, self._resizes, self._rerecord = traced, resizes, rerecord
        self._stored = StoredPrograms(traced, form)
        self.table: ShapeTable[CacheEntry] = ShapeTable()
        self._families: OrderedDict[Hashable, _Family] = OrderedDict()

    def find(self, signature: Signature, args: Sequence[Any], may_wait: bool = False) -> CacheEntry | None:
        """If the call `may_wait`, it may get `NOT_YET`."""
        if (entry := self.table.find(signature)) is not None:
            return entry
        family = self._families.get(signature.settings)
        for entry in family.resizable if family else ():
            assert entry.capture is not None
            if (lengths := entry.capture.program.lengths) and lengths.admits(signature.lengths):
                lengths.values = signature.lengths
                self.table.hits += 1
                return entry
        if problem := self._traced.problem or self._traced.input_problem(args):
            return self.retire(signature, problem)
        if family is None and (stored := self._stored.load_general(signature)):
            family = self._families[signature.settings] = _Family(general=stored)
        if family is None or (general := self._general_for(family, signature, args)) is None:
            return self._loaded(signature)
        if self._resizes and len(family.resizable) < _MOST_RESIZABLE:
            family.misses += 1
            is_costly = family.resizable and len(general.capture.program.instructions) >= _SLOW_TO_PREPARE
            if may_wait and is_costly and family.misses < _MISSES_PER_RESIZABLE:
                return NOT_YET
            family.misses = 0
            family.resizable.append(entry := CacheEntry(general.at(signature.lengths)))
            self.table.hits += 1
        elif self.table.should_derive():
            self.table.store(signature, entry := CacheEntry(general.fixed_at(signature.lengths), is_derived=True))
        else:
            entry = None
        return entry

    def entries(self) -> list[CacheEntry]:
        resizable = (entry for family in self._families.values() for entry in family.resizable)
        return [*self.table.entries.values(), *resizable]

    def _loaded(self, signature: Signature) -> CacheEntry | None:
        if (capture := self._stored.load(signature)) is None:
            return None
        self.table.hits += 1
        return self._add(signature, capture)

    def _general_for(self, family: _Family, signature: Signature, args: Sequence[Any]) -> GeneralCapture | None:
        if known := next((general for general in family.general if general.lengths.admits(signature.lengths)), None):
            return known
        is_worth_it = len(family.recordings) >= _RECORDINGS_BEFORE_GENERALISING and family.attempts < _MOST_ATTEMPTS
        if not (is_worth_it and family.has_new_recording):
            return None
        family.attempts, family.has_new_recording = family.attempts + 1, False
        if found := generalised(self._traced, args, family.recordings, self._rerecord):
            family.general.append(found)
            self._stored.save_general(signature, family.general)
        return found

    def capture_like(self, signature: Signature) -> Capture | None:
        """Its own, or else one for other lengths."""
        if entry := self.table.entries.get(signature):
            return entry.capture
        family = self._families.get(signature.settings)
        return family.general[-1].capture if family and family.general else None

    def keep(self, signature: Signature, capture: Capture) -> CacheEntry:
        self._stored.save(signature, capture)
        return self._add(signature, capture)

    def _add(self, signature: Signature, capture: Capture) -> CacheEntry:
        self.table.store(signature, entry := CacheEntry(capture))
        if self._traced.symbols is None:
            return entry
        family = self._families.setdefault(signature.settings, _Family())
        family.recordings[signature.lengths], family.has_new_recording = capture, True
        if len(family.recordings) > _RECORDINGS_BEFORE_GENERALISING + _MOST_ATTEMPTS:
            del family.recordings[next(iter(family.recordings))]
        self._families.move_to_end(signature.settings)
        if len(self._families) > _MOST_FAMILIES:
            self._families.popitem(last=False)
        return entry

    def retire(self, signature: Signature, problem: str) -> CacheEntry:
        self.table.store(signature, entry := CacheEntry(None, problem))
        self._stored.forget(signature)
        if signature.settings in self._families:
            self._families[signature.settings] = _Family(attempts=_MOST_ATTEMPTS)
        return entry

    def forget(self, signature: Signature) -> None:
        """Its program no longer fits, and nor would one for other lengths."""
        self.table.entries.pop(signature, None)
        self._families.pop(signature.settings, None)
        self._stored.forget(signature)

    def why_hopeless(self) -> str | None:
        if not self.table.is_hopeless():
            return None
        return self._traced.fixed_number or NEW_SHAPES

    def clear(self) -> None:
        self.table.entries.clear()
        self._families.clear()
