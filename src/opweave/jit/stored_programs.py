"""Keeps the programs of a stored frame in the cache, so that a later run need not record them."""

import contextlib
import hashlib
from typing import Any

from opweave.capture.descriptions import UnstorableError
from opweave.capture.dynamo.stored.frames import FOLDER
from opweave.capture.dynamo.stored.pickling import dumps, loads
from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.record.recording import Capture
from opweave.capture.record.symbolic import GeneralCapture
from opweave.machine.collector import collector_paused
from opweave.machine.software import digest_of
from opweave.machine.trusted_files import newest_files, read_trusted, write_trusted

_MOST_STORED = 24  # In one run, beside those for any lengths.


class StoredPrograms:
    def __init__(self, traced: TracedGraph, form: str) -> None:
        """`form` tells apart the ways in which one graph can be recorded."""
        self._traced, self._form = traced, form
        self._left = _MOST_STORED
        self._is_outdated = False  # A read-only cache keeps what has been forgotten.

    def save(self, signature: Signature, capture: Capture) -> None:
        """A region's program without a backward pass is a guess at what its caller will do."""
        is_guess = self._form == "Region" and any(capture.differentiable) and not capture.seeded
        if self._left and not is_guess:
            self._left -= 1
            self._write(self._name(signature), capture)

    def load(self, signature: Signature) -> Capture | None:
        return self._read(self._name(signature))  # type: ignore[no-any-return]

    def save_general(self, signature: Signature, captures: list[GeneralCapture]) -> None:
        self._write(self._name(_with_any_lengths(signature)), captures)

    def load_general(self, signature: Signature) -> list[GeneralCapture]:
        return self._read(self._name(_with_any_lengths(signature))) or []

    def forget(self, signature: Signature) -> None:
        if self._traced.stored_as is None:
            return
        self._is_outdated = True
        for own in (signature, _with_any_lengths(signature)):
            for path in newest_files(FOLDER, self._name(own)):
                with contextlib.suppress(OSError):
                    path.unlink()

    def _name(self, signature: Signature) -> str:
        without_process = signature._replace(settings=signature.settings[1:])
        return f"{self._traced.stored_as}-{digest_of(self._form, without_process)}.program"

    def _write(self, name: str, value: Any) -> None:
        if self._traced.stored_as:
            references = {id(optimizer): number for number, optimizer in enumerate(self._traced.optimizers)}
            with contextlib.suppress(UnstorableError):  # It is recorded again in the next run.
                write_trusted(FOLDER, name, content := dumps(value, references))
                _mark(value, content)

    def _read(self, name: str) -> Any:
        paths = newest_files(FOLDER, name) if self._traced.is_loaded and not self._is_outdated else []
        content = next(filter(None, map(read_trusted, paths)), None)
        if not content:
            return None
        with collector_paused():
            value = loads(content, self._traced.optimizers.__getitem__)
        _mark(value, content)
        return value


def _mark(stored: Capture | list[GeneralCapture], content: bytes) -> None:
    """So that what is derived from each program can be stored too."""
    captures = [stored] if isinstance(stored, Capture) else [general.capture for general in stored]
    for number, capture in enumerate(captures):
        capture.program.digest = f"{hashlib.sha256(content).hexdigest()}-{number}"


def _with_any_lengths(signature: Signature) -> Signature:
    return signature._replace(lengths=(-1,), layouts=())
