"""Drives the search, its refinement and the watch with the steps that the user's loop happens to make."""

from typing import NoReturn

from opweave.search.refine import CLOSE_TO_EAGER, refine
from opweave.search.request import Request, Verdict
from opweave.search.search import decide_without_timing, search
from opweave.search.store import load_verdict, save_verdict, verdict_path
from opweave.search.trial import EAGER, Observation, Standing, Steps, Trial
from opweave.search.watch import Watch

_CALLS_BEFORE_REFINING = 6  # A profile that is saved soon after settling needs some samples of the winner.


class Tuner:
    """Run `trial`, and `observe` it. From the first verdict on there is a `winner`, which stands until shown wrong."""

    def __init__(self, request: Request, build: str, *, eager_may_win: bool, is_timed: bool, is_final: bool) -> None:
        """`build` names the software, for the store. If `is_final`, the first verdict is never questioned."""
        self.request = request
        self._eager_may_win, self._is_final = eager_may_win, is_final or not is_timed
        self._path = verdict_path(request, build)
        self._watch: Watch[Trial] | None = None
        self._restarts = 0
        self.trial: Trial
        self.winner: Trial | None = None
        self.verdict = load_verdict(self._path, request) if is_timed else decide_without_timing(request)
        self.from_cache = is_timed and self.verdict is not None
        self.is_searching = self.verdict is None
        self._start()

    @property
    def is_racing(self) -> bool:
        return not self._is_final and (self.is_searching or self._watch is None or self._watch.is_racing)

    def standing(self) -> Standing | None:
        if self.verdict is None or self.winner is None or not self.verdict.eager_s:
            return None
        return Standing.of(self._watch.seconds() if self._watch else _seconds_in(self.verdict), self.winner)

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
            verdict = self.verdict
            if self.is_searching or verdict is None:
                verdict = yield from search(self.request)
                self.from_cache = self.is_searching = False
                save_verdict(self._path, verdict)
            winner = self._adopt(verdict)
            while self._is_final:
                yield winner
            if not verdict.is_refined and (winner is not EAGER or verdict.step_s < CLOSE_TO_EAGER * verdict.eager_s):
                for _ in range(_CALLS_BEFORE_REFINING):
                    yield winner
                verdict = yield from refine(self.request, verdict, self._eager_may_win)
                save_verdict(self._path, verdict)
                winner = self._adopt(verdict)
            yield from self._watched(verdict, winner)
            self.is_searching, self._restarts = True, self._restarts + 1

    def _adopt(self, verdict: Verdict) -> Trial:
        eager_won = self._eager_may_win and 0 < verdict.eager_s < verdict.step_s
        self.verdict, self._watch = verdict, None
        self.winner = EAGER if eager_won else verdict.trial
        return self.winner

    def _watched(self, verdict: Verdict, winner: Trial) -> Steps[None]:
        seconds = _seconds_in(verdict)
        prepared_s = seconds | dict.fromkeys(verdict.finalists, verdict.profiled_s)
        yardsticks = () if self._eager_may_win else (EAGER,)
        self._watch = watch = Watch(seconds, winner, yardsticks, prepared_s, self._restarts)
        while not watch.is_outdated:
            observation = yield watch.arm
            watch.observe(observation.step_s)
            self.winner = watch.winner


def _seconds_in(verdict: Verdict) -> dict[Trial, float]:
    """Until a race or probe says otherwise, the finalists count as equally fast."""
    return dict.fromkeys(verdict.finalists, verdict.step_s) | ({EAGER: verdict.eager_s} if verdict.eager_s else {})
