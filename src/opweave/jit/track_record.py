"""Remembers whether scheduling a job paid, so that its next run does not spend seconds to find that out again.

The record lapses when opweave, torch, the processor, the size of the batch or any file of the user's own changes.
"""

import json
import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from opweave.capture.first_look import first_look, software_key
from opweave.capture.places import is_own_code
from opweave.machine.reproducibility import is_reproducible
from opweave.machine.software import digest_of, file_stamp
from opweave.machine.trusted_files import newest_files, read_trusted, write_trusted
from opweave.runtime.batches import batch_shapes

if TYPE_CHECKING:  # `enable()` asks for a record before it needs anything else.
    from opweave.runtime.context import Settings
    from opweave.search.trial import Standing

_FOLDER, _PAID = "jobs", b"paid"
NO_GAIN = "plain eager was as fast"
_LEAST_SPEEDUP = 1.05


def is_a_gain(standing: "Standing") -> bool:
    return standing.eager_s > _LEAST_SPEEDUP * standing.step_s


class EarlierRun(NamedTuple):
    calls: int
    speedup: float | None  # None if it has never been raced.


class TrackRecord:
    def __init__(self, name: str) -> None:
        self.name = name
        self.has_paid = self._is_written = False
        self.regions: weakref.WeakSet[Any] = weakref.WeakSet()  # Under the backend, where each has its own race.

    @classmethod
    def of(
        cls,
        settings: "Settings",
        function: Callable[..., Any] | CodeType,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> "TrackRecord | None":
        """None where eager is no alternative."""
        if settings.strict or settings.parallel or settings.memory_limit_bytes:
            return None
        size = sum(map(math.prod, batch_shapes(args, kwargs))).bit_length()
        return cls.of_job((first_look([*args, *kwargs.values()]), size, settings), function)

    @classmethod
    def of_job(cls, description: Any, function: Callable[..., Any] | CodeType) -> "TrackRecord | None":
        """None where no timing may decide, or where code can change without a file, as in a notebook."""
        if torch.are_deterministic_algorithms_enabled() or is_reproducible() or not _file_of(sys.modules["__main__"]):
            return None
        files = sorted(file for file in map(_file_of, list(sys.modules.values())) if file and is_own_code(file))
        job = description, first_look(function), torch.get_num_threads()
        return cls(digest_of(software_key(), job, [(file, file_stamp(file)) for file in files]))

    def reason(self) -> str | None:
        """Why an earlier run gained nothing."""
        content = self._read()
        return content.decode() if content and content != _PAID else None

    def has_paid_before(self) -> bool:
        return self._read() == _PAID

    def earlier_run(self) -> EarlierRun | None:
        content = next(filter(None, map(read_trusted, newest_files(_FOLDER, digest_of(self.name, "run")))), None)
        return EarlierRun(*json.loads(content)) if content else None

    def note_run(self, run: EarlierRun) -> None:
        write_trusted(_FOLDER, digest_of(self.name, "run"), json.dumps(run).encode())

    def _read(self) -> bytes | None:
        return next(filter(None, map(read_trusted, newest_files(_FOLDER, self.name))), None)

    @staticmethod
    def explained(reason: str) -> str:
        return f"an earlier run gained nothing, since {reason}. It is tried again after an edit"

    def note_race(self, standing: "Standing | None", is_decisive: bool, reason: str | None) -> None:
        """A race that brings no gain counts only if it `is_decisive` for the job."""
        if standing and is_a_gain(standing):
            self._note_gain()
        elif is_decisive:
            self._note_no_gain(reason or NO_GAIN)

    def note_loss(self) -> None:
        """The job has been handed back without ever repaying its set-up, whatever an early race has said."""
        write_trusted(_FOLDER, self.name, NO_GAIN.encode())

    def _note_no_gain(self, reason: str) -> None:
        if not (self.has_paid or self._is_written):
            self._is_written = True
            write_trusted(_FOLDER, self.name, reason.encode(errors="replace"))

    def _note_gain(self) -> None:
        if not self.has_paid:
            self.has_paid = True
            write_trusted(_FOLDER, self.name, _PAID)


def _file_of(module: Any) -> str | None:
    """It wakes no lazy module."""
    file = object.__getattribute__(module, "__dict__").get("__file__") if isinstance(module, type(sys)) else None
    return file if isinstance(file, str) else None
