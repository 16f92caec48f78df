"""One run of the user's command, in a fresh process, which can be held at a step boundary and let go again."""

import os
import re
import select
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from opweave.tune.events import Events
from opweave.tune.processes import Family
from opweave.tune.widths import width_of

_PROBE = Path(__file__).with_name("probe")
_POLL_S, _QUICK_POLL_S = 0.1, 0.03
_WAIT_FOR_STEP_S, _WAIT_FOR_SAVE_S = 3.0, 300.0
_IDLE_SHARE = 0.05

Problem = Literal["failed", "hung", "no steps", "interrupted"]


class TrialProcess:
    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        task: str,
        pattern: re.Pattern[str] | None,
        home: Path,
        interrupts: Callable[[], int],
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=home))
        self._task = task
        self._interrupts = interrupts
        environment = {**os.environ, **variables, "OPWEAVE_TUNE_TASK": task, "PYTHONUNBUFFERED": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_PROBE), os.environ.get("PYTHONPATH"))))
        self.events, self.family = Events(self._folder, pattern), Family(command, environment, self._folder)
        self._is_held, self._step_s = False, 0.0

    def _listen(self, seconds: float) -> None:
        assert self.family.root.stdout
        pipe, deadline = self.family.root.stdout.fileno(), time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left_s)[0]:
            self.events.read_output((data := os.read(pipe, 2**16)) or b"\n")
            if not data:
                time.sleep(0.005)
                break
        self.events.read_probes()

    def _may_go_on(self, deadline: float) -> bool:
        return self.family.status is None and not self._interrupts() and time.monotonic() < deadline

    def watch(self, least_s: float | None, deadline: float) -> tuple[float | None, Problem | None]:
        """Until it has stepped steadily for `least_s`; with None, until it ends."""
        family, events = self.family, self.events
        stepped = False
        look_at = deadline - 1.0
        busy = (0.0, 0.0)
        while self._may_go_on(deadline):
            self._listen(_POLL_S)
            if not stepped and (stepped := events.stream is not None):
                family.note_open_files()
            if least_s and (step_s := events.step_s(least_s, final=False)):
                self._step_s = step_s * (not events.prints_figures)
                return step_s, None
            if time.monotonic() > look_at:
                look_at, busy = deadline + 1, (time.monotonic(), family.busy_s())
        if self._interrupts():
            return None, "interrupted"
        if family.status is not None:
            self._listen(_POLL_S)
        step_s, now = events.step_s(least_s, final=True) if least_s else None, time.monotonic()
        is_idle = family.status is None and family.busy_s() - busy[1] < _IDLE_SHARE * (now - busy[0])
        if is_idle and (events.latest_step or 0.0) < now - 5 * (step_s or 0.0) - 1:
            return None, "hung"
        return step_s, None if step_s else "no steps"

    def hold(self) -> None:
        """Each process that steps waits at its next boundary. Ranks that wait for such a one never get there."""
        events, began = self.events, time.monotonic()
        (self._folder / "draft").write_text(events.probed[1] if events.probed else "", encoding="utf-8")
        (self._folder / "draft").replace(self._folder / "stop")
        patience_s = _WAIT_FOR_STEP_S + 2 * self._step_s if events.probed else 0.0
        give_up_at = began + patience_s
        while not self._is_held and self.family.status is None and self._interrupts() < 2:
            at_boundary = bool(events.parked) and events.parked >= events.stepping_processes
            if at_boundary or time.monotonic() >= give_up_at:
                self._is_held = self.family.hold_unless_saving() or time.monotonic() > began + _WAIT_FOR_SAVE_S
                give_up_at = time.monotonic() + max(min(patience_s, 1.0), 0.1)  # A save may have further files.
            self._listen(0.001 if self._is_held else _QUICK_POLL_S)

    def turn_s(self, least_s: float, deadline: float) -> float | None:
        """Lets it go for some steps, and returns the time of one. The first, in which it wakes up, does not count."""
        (self._folder / "stop").unlink(missing_ok=True)
        self.events.parked.clear()
        self._is_held, began = False, time.monotonic()
        self.family.let_go()
        while self._may_go_on(deadline) and (
            len(ends := self.events.ends_since(began)) < 2 or ends[-1] < began + least_s
        ):
            self._listen(_QUICK_POLL_S)
        self.hold()
        ends = self.events.ends_since(began)
        return (ends[-1] - ends[0]) / (len(ends) - 1) if len(ends) > 1 else None

    def end(self) -> None:
        try:
            self.hold()
        finally:
            self.family.end()
            shutil.rmtree(self._folder, ignore_errors=True)

    def facts(self) -> dict[str, Any]:
        events, task = self.events, self._task
        facts, stream = dict(events.facts), events.stream
        frameworks = facts.pop("frameworks", {})
        by_tensorflow = bool(events.graphs) or (events.probed and events.probed[1].startswith(("tf.", "Session")))
        name = "TensorFlow" if "TensorFlow" in frameworks and (by_tensorflow or len(frameworks) == 1) else "PyTorch"
        if processes := frameworks.get(name):
            own = processes.get(events.probed[0] if events.probed else "") or max(
                processes.values(), key=lambda one: one["ranks"]
            )
            facts = own | facts | {"ranks": max(own["ranks"], len(events.stepping_processes))}
        if task == "inspect":
            facts["width"] = width_of(facts.pop("ops", None), events.graphs, events.probed and events.probed[1])
        return facts | {"steps": stream and stream[1]}
