"""Drives one search with the steps that the user's loop happens to make."""

from opweave.search.race import Request, Verdict, decide_without_timing, search
from opweave.search.store import load_verdict, save_verdict, verdict_path
from opweave.search.trial import EAGER, Observation, Trial


class Tuner:
    def __init__(self, request: Request, torch_version: str, eager_may_win: bool, deterministic: bool) -> None:
        self.request = request
        self._eager_may_win = eager_may_win
        self._path = verdict_path(request, torch_version)
        self.verdict = decide_without_timing(request) if deterministic else load_verdict(self._path, request)
        self.from_cache = self.verdict is not None and not deterministic
        self._steps = search(request)
        self.trial = self._winner(self.verdict) if self.verdict else next(self._steps)

    def observe(self, trial: Trial, observation: Observation) -> None:
        """A step that failed is never observed, so its trial is simply run again."""
        if self.verdict or trial is not self.trial:
            return
        try:
            self.trial = self._steps.send(observation)
        except StopIteration as finished:
            self.verdict = finished.value
            self.trial = self._winner(finished.value)
            save_verdict(self._path, finished.value)
        except BaseException:  # Ctrl-C while planning ends the generator.
            self._steps = search(self.request)
            self.trial = next(self._steps)
            raise

    def _winner(self, verdict: Verdict) -> Trial:
        eager_won = verdict.eager_s and verdict.step_s and verdict.eager_s < verdict.step_s
        return EAGER if eager_won and self._eager_may_win else verdict.trial
