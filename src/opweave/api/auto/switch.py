"""`opweave.enable()` and `opweave.disable()`."""

import threading
from typing import TYPE_CHECKING

from opweave.api.auto.imports import ImportWatch
from opweave.machine.forks import call_in_children

if TYPE_CHECKING:
    from opweave.api.auto.job import Job


class _Switch:
    def __init__(self) -> None:
        self.job: Job | None = None  # Made once torch is there. It outlasts `disable()`, for the report.
        self.watch: ImportWatch | None = None  # Set while it is on.
        self.problem = ""  # Why there is no job, although torch is there.
        self._thread = 0

    def turn_on(self) -> None:
        self._thread = threading.get_ident()
        self.watch = ImportWatch("torch", self._begin)

    def _begin(self) -> None:
        try:
            from opweave.api.auto.job import Job
        except (ImportError, AttributeError) as error:  # A file of the user's may hide one of Python's modules.
            self.problem = str(error)
            return
        self.job = self.job or Job()
        self.job.begin(self._thread)

    def turn_off(self) -> None:
        if self.watch:
            self.watch.cancel()
            self.watch = None
            if self.job:
                self.job.end()

    def leave_child_alone(self) -> None:
        """A forked child is most often a data loader's worker."""
        if self.watch:
            self.watch.cancel()
        if self.job:
            self.job.patches.remove_all()
        self.job = self.watch = None


switch = _Switch()
call_in_children(switch.leave_child_alone)


class _Enabled:
    def __init__(self, was_on: bool) -> None:
        self._was_on = was_on

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if not self._was_on:
            disable()


def enable() -> _Enabled:
    """Speed up the PyTorch modules and optimizers that this thread calls again and again, until `disable()`.

    It is also a context manager. `opweave.report()` says what it has gained.
    """
    was_on = switch.watch is not None
    if not was_on:
        switch.turn_on()
    return _Enabled(was_on)


def disable() -> None:
    """Undo `enable()`, and release its threads and memory. The report stays."""
    switch.turn_off()
