"""Runs the user's command once, in a fresh process, until its step time is known."""

import os
import re
import select
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from opweave.tune.events import Events
from opweave.tune.processes import Family
from opweave.tune.widths import width_of

_PROBE = Path(__file__).with_name("probe")
_POLL_S, _CHECK_S = 0.1, 0.2
_WAIT_FOR_STEP_S, _WAIT_FOR_SAVE_S = 3.0, 300.0
_IDLE_SHARE = 0.05

Problem = Literal["failed", "hung", "no steps", "interrupted"]


@dataclass(frozen=True)
class Outcome:
    step_s: float | None
    duration_s: float
    problem: Problem | None = None
    status: int | None = None  # If it ended by itself.
    output: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class Runner:
    command: Sequence[str]
    folder: Path
    pattern: re.Pattern[str] | None = None
    whole_process: bool = False
    least_s: float = 1.0  # Of steps, after the warm-up.
    interrupts: int = 0  # A signal handler counts them.

    def run(self, variables: Mapping[str, str], limit_s: float, task: str = "") -> Outcome:
        folder, began = Path(tempfile.mkdtemp(dir=self.folder)), time.monotonic()
        environment = {**os.environ, **variables, "OPWEAVE_TUNE_TASK": task, "PYTHONUNBUFFERED": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_PROBE), os.environ.get("PYTHONPATH"))))
        events, family = Events(folder, self.pattern), Family(self.command, environment, folder)
        try:
            step_s, problem = self._watch(family, events, began + limit_s)
            status, run_s = family.status, time.monotonic() - began
            self._stop(family, events, folder, step_s)
        finally:
            family.end()
        if status:
            step_s, problem = None, "failed"
        elif status == 0 and self.whole_process:
            step_s, problem = run_s, None
        facts = self._facts(events, task) | {"run_s": run_s}
        shutil.rmtree(folder, ignore_errors=True)
        return Outcome(step_s, time.monotonic() - began, problem, status, events.tail.decode(errors="replace"), facts)

    def _listen(self, family: Family, events: Events, seconds: float) -> None:
        assert family.root.stdout
        pipe, deadline = family.root.stdout.fileno(), time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left_s)[0]:
            events.read_output((data := os.read(pipe, 2**16)) or b"\n")
            if not data:
                time.sleep(0.005)
                break
        events.read_probes()

    def _watch(self, family: Family, events: Events, deadline: float) -> tuple[float | None, Problem | None]:
        stepped, look_at, busy = False, deadline - 1.0, (0.0, 0.0)
        while family.status is None and not self.interrupts and time.monotonic() < deadline:
            self._listen(family, events, _POLL_S if self.whole_process else _CHECK_S)
            if not stepped and (stepped := events.stream is not None):
                family.note_open_files()
            if not self.whole_process and (step_s := events.step_s(self.least_s, final=False)):
                return step_s, None
            if time.monotonic() > look_at:
                look_at, busy = deadline + 1, (time.monotonic(), family.busy_s())
        if self.interrupts:
            return None, "interrupted"
        if family.status is not None:
            self._listen(family, events, _POLL_S)
        else:
            now, usual_s = time.monotonic(), events.step_s(self.least_s, final=True) or 0.0
            is_idle = family.busy_s() - busy[1] < _IDLE_SHARE * (now - busy[0])
            if is_idle and (events.latest_step or 0.0) < now - 5 * usual_s - 1:
                return None, "hung"
        step_s = None if self.whole_process else events.step_s(self.least_s, final=True)
        return step_s, None if step_s else "no steps"

    def _stop(self, family: Family, events: Events, folder: Path, step_s: float | None) -> None:
        """Each process that steps waits at its next boundary. Ranks that wait for such a one never get there."""
        (folder / "draft").write_text(events.probed[1] if events.probed else "", encoding="utf-8")
        (folder / "draft").replace(folder / "stop")
        began = time.monotonic()
        patience_s = _WAIT_FOR_STEP_S + (2 * (step_s or 0.0) if not self.pattern else 0.0) if events.probed else 0.0
        give_up_at = began + patience_s
        while family.status is None and self.interrupts < 2 and time.monotonic() < began + _WAIT_FOR_SAVE_S:
            at_boundary = bool(events.parked) and events.parked >= events.stepping_processes
            if at_boundary or time.monotonic() >= give_up_at:
                if family.hold_unless_saving():
                    return
                give_up_at = time.monotonic() + max(min(patience_s, 1.0), 0.1)  # A save may have further files.
            self._listen(family, events, 0.03)

    def _facts(self, events: Events, task: str) -> dict[str, Any]:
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
