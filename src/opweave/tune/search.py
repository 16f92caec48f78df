"""Hill climbing over settings within a budget of time (after Wang et al., 2021, whose guideline is where it starts).

The default and the published settings are tried first. From the best, one thing at a time is changed while that
gains. The leaders then meet the default in interleaved rounds, and only a gain beyond noise displaces it.
Greedy: it misses two changes that only help together.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from opweave.core.errors import OpweaveError
from opweave.core.units import format_seconds
from opweave.machine.cores import Allowance
from opweave.tune.runner import TrialResult, TrialRunner
from opweave.tune.scores import Scores
from opweave.tune.settings import DEFAULT, Setting, Space

_WORTH_MOVING = 1.02
_FINAL_SHARE = 0.4
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 6
_BACKEND_STEPS = 60
_BACKEND_SETUP_S = 12.0
_BACKEND_SHARE = 0.25
_HOW_TO_MEASURE = "Give --step-pattern, a regular expression for a line that it prints each step, or --whole-process."


class ScriptError(OpweaveError):
    """The script fails as it is. `output` is the end of what it printed."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


@dataclass
class Result:
    space: Space
    facts: dict[str, object]
    scores: Scores
    names: dict[str, Setting]  # The published settings.
    best: Setting = DEFAULT
    log: list[tuple[Setting, TrialResult]] = field(default_factory=list)
    backend_step_s: float | None = None
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)


def ending_of(outcome: TrialResult) -> str:
    if outcome.problem == "failed":
        assert outcome.status
        return (
            f"failed with status {outcome.status}" if outcome.status > 0 else f"was ended by signal {-outcome.status}"
        )
    return {"hung": "hung", "no steps": "took no steps in time"}.get(outcome.problem or "", "was interrupted")


class Search:
    def __init__(self, runner: TrialRunner, machine: Allowance, deadline: float, tell: Callable[[str], None]) -> None:
        self._runner = runner
        self._deadline = deadline
        self._tell = tell
        self._scores = Scores()
        self._failed = set[Setting]()
        self._reserved_s = 0.0
        first, notes = self._first_trial()
        space = Space(first.facts, machine)
        self._result = Result(space, first.facts, self._scores, space.starts(), notes=notes)
        self._record(DEFAULT, first)

    def _first_trial(self) -> tuple[TrialResult, list[str]]:
        runner, left_s = self._runner, self._left_s
        first = runner.run({}, left_s, "inspect")
        if first.problem == "failed":
            raise ScriptError(f"The script {ending_of(first)} before anything was changed.", first.output)
        if first.problem == "interrupted":
            raise KeyboardInterrupt
        if first.problem == "no steps" and first.status == 0 and not runner.pattern:
            runner.whole_process = True
            note = "The script never steps, as far as can be seen, so its whole run is timed, start-up included."
            return TrialResult(first.facts["run_s"], first.duration_s, None, 0, facts=first.facts), [note]
        if first.problem:
            waited = f"the budget of {left_s:.0f} s"
            if first.problem == "hung":
                message = f"The script hangs: at the end of {waited} it was idle. Does it wait for input?"
            elif runner.whole_process:
                message = f"The script did not end within {waited}. Raise --budget, or leave out --whole-process."
            elif runner.pattern:
                message = f"The script never steps: too few lines matched --step-pattern within {waited}."
            else:
                message = f"The script never steps, or not within {waited}. {_HOW_TO_MEASURE}"
            raise ScriptError(message, first.output)
        return first, []

    @property
    def _left_s(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def _trial_s(self) -> float:
        return median(outcome.duration_s for _, outcome in self._result.log)

    @property
    def _affordable(self) -> int:
        return 0 if self._runner.interrupts else int((self._left_s - self._reserved_s) / (1.05 * self._trial_s))

    def run(self) -> Result:
        result, backend_s = self._result, self._backend_s()
        self._reserved_s = min(backend_s, _BACKEND_SHARE * self._left_s) if backend_s < self._left_s / 2 else 0.0
        self._climb(min(round(_FINAL_SHARE * self._affordable), 3 * _LEAST_ROUNDS))
        self._final()
        if backend_s and not self._runner.interrupts:
            self._try_backend()
        result.interrupted = self._runner.interrupts > 0
        return result

    def _try(self, setting: Setting) -> None:
        limit_s = min(self._left_s, 3 * self._result.log[0][1].duration_s + 5)
        outcome = self._runner.run(self._result.space.variables(setting), limit_s)
        if outcome.step_s or outcome.problem == "failed" or (self._left_s > 0 and not self._runner.interrupts):
            self._record(setting, outcome)

    def _record(self, setting: Setting, outcome: TrialResult) -> None:
        self._result.log.append((setting, outcome))
        self._scores.paired = self._runner.has_yardstick
        if outcome.step_s:
            self._scores.add(setting, outcome.step_s)
        elif setting not in self._failed:
            self._failed.add(setting)
            last_line = next(reversed(outcome.output.strip().splitlines()), "") * (outcome.problem == "failed")
            said = any(last_line in note for note in self._result.notes) or not last_line
            self._result.notes.append(
                f"Run {setting}, the script {ending_of(outcome)}{'.' if said else f': {last_line}'}"
            )
        ending = format_seconds(outcome.step_s) if outcome.step_s else ending_of(outcome)
        self._tell(f"trial {len(self._result.log)}: {setting}: {ending} ({max(self._left_s, 0):.0f} s left)")

    def _leaders(self) -> list[Setting]:
        return [setting for setting in self._scores.ranked() if setting == DEFAULT or setting not in self._failed]

    def _climb(self, kept_back: int) -> None:
        scores, current = self._scores, DEFAULT

        def explore(settings: list[Setting]) -> Setting:
            for setting in dict.fromkeys(settings):
                if self._affordable > kept_back and setting not in scores.times_s and setting not in self._failed:
                    self._try(setting)
            leader = self._leaders()[0]
            return leader if scores.step_s(leader) * _WORTH_MOVING < scores.step_s(current) else current

        current, before = explore(list(self._result.names.values())), None
        while current != before:
            before = current
            for kind in range(len(list(self._result.space.moves(current)))):
                leader = explore(list(self._result.space.moves(current))[kind])
                if leader != current and self._affordable > 2 * kept_back:  # One lucky trial must not lead it astray.
                    self._try(leader)
                    leader = explore([])
                current = leader
        if self._affordable <= kept_back and not self._runner.interrupts:
            self._result.notes.append("The budget ended the search; a larger --budget would try more.")

    def _final(self) -> None:
        scores = self._scores
        finalists = [setting for setting in self._leaders() if setting != DEFAULT][
            : 1 + (self._affordable >= 3 * _LEAST_ROUNDS)
        ]
        scores.begin_final()
        for number in range(_MOST_ROUNDS if finalists else 0):
            order = [DEFAULT, *finalists][:: 1 if number % 2 else -1]
            if not (order := order[: max(self._affordable, 0)]):
                break
            for setting in order:
                if not self._runner.interrupts:
                    self._try(setting)
            finalists = sorted(set(finalists) - self._failed, key=scores.step_s)
            if number + 1 >= _LEAST_ROUNDS:
                finalists = finalists[:1]
                if (
                    not finalists
                    or scores.beats(finalists[0], DEFAULT)
                    or scores.step_s(finalists[0]) > scores.step_s(DEFAULT)
                ):
                    break
        self._result.best = next((setting for setting in finalists if scores.beats(setting, DEFAULT)), DEFAULT)

    def _backend_s(self) -> float:
        """How long its trial would take; 0 if the script is not one for the backend."""
        facts, runner = self._result.facts, self._runner
        if not str(facts.get("steps")).startswith("optimizer") or runner.whole_process:
            return 0.0
        if not facts.get("has_opweave"):
            self._result.notes.append("The opweave backend was not tried: the script's Python cannot import opweave.")
            return 0.0
        return self._trial_s + _BACKEND_SETUP_S + _BACKEND_STEPS * self._scores.step_s(DEFAULT)

    def _try_backend(self) -> None:
        result = self._result
        if self._left_s < self._trial_s + _BACKEND_STEPS / 2 * self._scores.step_s(result.best) + 2:
            result.notes.append("The budget left no time to try the opweave backend.")
            return
        self._tell('trying backend="opweave"')
        outcome = self._runner.run(result.space.variables(result.best), self._left_s - 1, "backend")
        if why := outcome.facts.get("backend"):
            result.notes.append(f"The opweave backend was not tried: {why}.")
        elif outcome.step_s:
            result.backend_step_s = outcome.step_s
        elif outcome.problem == "failed":
            result.notes.append(f"With the opweave backend, the script {ending_of(outcome)}.")
        elif outcome.problem != "interrupted":
            result.notes.append("The opweave backend had not settled when the script or the budget ended.")
