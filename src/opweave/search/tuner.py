"""Drives the search, its refinement and the watch with the steps that the user's loop happens to make."""

from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from opweave.search.race import typical_s
from opweave.search.refine import refine
from opweave.search.request import Request, Verdict
from opweave.search.search import search
from opweave.search.store import load_verdict, save_verdict, verdict_path
from opweave.search.trial import Observation, Steps, Trial
from opweave.search.watch import Watch

_CALLS_BEFORE_REFINING = 6  # A profile that is saved soon after settling needs some samples of the winner.
_MOST_WAITING_S = 20.0  # A job that has saved nothing by then may owe that to a close choice.


class Tuner:
    """Run `trial`, and `observe` it. From the first verdict on there is a `winner`, which stands until shown wrong."""

    def __init__(
        self,
        request: Request,
        build: str,
        fixed: Verdict | None = None,
        *,
        is_final: bool,
        may_refine: Callable[[], bool] = lambda: True,
    ) -> None:
        """`build` names the software, for the store. If `is_final`, the first verdict is never questioned.

        With a `fixed` verdict, nothing is searched.
        Close choices are raced once `may_refine` says that the job can afford it.
        """
        self.request, self._may_refine = request, may_refine
        self._is_final = is_final or fixed is not None
        self._path = verdict_path(request, build)
        self._watch: Watch[Trial] | None = None
        self._restarts = 0
        self.trial: Trial
        self.winner: Trial | None = None
        self.verdict = fixed or load_verdict(self._path, request)
        self.from_cache = fixed is None and self.verdict is not None
        self.is_searching = self.verdict is None
        self._start()

    @property
    def is_racing(self) -> bool:
        return not self._is_final and (self.is_searching or self._watch is None or self._watch.is_racing)

    @property
    def watch(self) -> Watch[Trial] | None:
        """Set while the winner runs unchallenged."""
        return None if self.is_racing else self._watch

    def remember(self, captured_s: float, eager_s: float) -> None:
        """Keeps the result of the race against eager for the next run."""
        if self.verdict:
            self.verdict = replace(self.verdict, raced_s=(captured_s, eager_s))
            save_verdict(self._path, self.request, self.verdict)

    def observe(self, trial: Trial, observation: Observation) -> None:
        """A step that failed is never observed, so its trial is simply run again."""
        if trial is not self.trial:
            return
        try:
            self.trial = self._steps.send(observation)
        except BaseException:  # Ctrl-C while planning ends the generator.
            self._start()
            raise

    def search_again(self) -> None:
        if not self._is_final:
            self.is_searching = True
            self._start()

    def _start(self) -> None:
        self._steps = self._all_steps()
        self.trial = next(self._steps)

    def _all_steps(self) -> Steps[NoReturn]:
        while True:
            if self.is_searching or self.verdict is None:
                self.verdict = yield from search(self.request)
                self.from_cache = self.is_searching = False
                save_verdict(self._path, self.request, self.verdict)
            self.winner, self._watch = self.verdict.trial, None
            while self._is_final:
                yield self.winner
            if not self.verdict.is_refined:
                refined = yield from self._refined(self.verdict)
                self.verdict, self.winner = replace(refined, raced_s=self.verdict.raced_s), refined.trial
                save_verdict(self._path, self.request, self.verdict)
            yield from self._watched(self.verdict)
            self.is_searching, self._restarts = True, self._restarts + 1

    def _refined(self, verdict: Verdict) -> Steps[Verdict]:
        calls_s: list[float] = []
        while not calls_s or not (self._may_refine() or sum(calls_s) > _MOST_WAITING_S):
            for _ in range(_CALLS_BEFORE_REFINING + len(calls_s) // 4):
                calls_s.append((yield verdict.trial).step_s)
        step_s = typical_s(calls_s[1 - _CALLS_BEFORE_REFINING :])  # The first has loaded the plan.
        timed = replace(verdict, step_s=step_s, profiled_s=max(step_s, verdict.profiled_s))
        return (yield from refine(self.request, timed))

    def _watched(self, verdict: Verdict) -> Steps[None]:
        """Until a race or probe says otherwise, the finalists count as equally fast."""
        seconds = dict.fromkeys(verdict.finalists, verdict.step_s)
        prepared_s = dict.fromkeys(verdict.finalists, verdict.profiled_s)
        self._watch = watch = Watch(seconds, verdict.trial, prepared_s=prepared_s, restarts=self._restarts)
        while not watch.is_outdated:
            observation = yield watch.arm
            watch.observe(observation.step_s)
            self.winner = watch.winner
