"""Races whole calls against plain eager. A graph's own race cannot see the Python around it, nor Dynamo's cost."""

from opweave.search.race import Pace, Race
from opweave.search.trial import EAGER, Standing, Trial
from opweave.search.watch import Watch

CAPTURED = Trial(None)
_FEWEST_CALLS_TO_SETTLE, _MOST_CALLS_TO_SETTLE = 2, 60  # Some graphs never do.
_MOST_SKIPS, _SKIPS_EARNED = 40, 0.5


class Referee:
    """Run `arm`, and `observe` it. It waits for the graphs' own searches first."""

    def __init__(self, eager_may_win: bool = True, is_final: bool = False) -> None:
        self.winner = CAPTURED
        self.settled = False
        self._yardsticks, self._is_final = () if eager_may_win else (EAGER,), is_final
        self._judge: Race[Trial] | Watch[Trial] | None = None
        self._calls_waited = self._restarts = 0
        self._skips_left = float(_MOST_SKIPS)

    @property
    def arm(self) -> Trial:
        return self._judge.arm if self._judge else CAPTURED

    @property
    def is_waiting(self) -> bool:
        return self._judge is None

    def standing(self) -> Standing | None:
        seconds = self._judge.seconds() if self._judge and self.settled else {}
        return Standing.of(seconds, self.winner) if seconds else None

    def wait(self, is_searching: bool, is_timed: bool) -> None:
        """Count a call while `is_waiting`. Where no timing may decide, it settles without a race."""
        self._calls_waited += 1
        if self._calls_waited < (_MOST_CALLS_TO_SETTLE if is_searching else _FEWEST_CALLS_TO_SETTLE):
            return
        if is_timed:
            self._judge = Race([CAPTURED, EAGER], Pace(), self._yardsticks)
        else:
            self.settled = True

    def may_skip(self) -> bool:
        """Ask about a call that did one-off work. If such calls are the rule, they are its real speed."""
        if may := self._skips_left >= 1:
            self._skips_left -= 1
        return may

    def observe(self, seconds: float) -> None:
        """Afterwards it `is_waiting` again if the machine has changed so much that the searches are in doubt."""
        judge = self._judge
        self._skips_left = min(self._skips_left + _SKIPS_EARNED, _MOST_SKIPS)
        if isinstance(judge, Watch):
            judge.observe(seconds)
            self.winner = judge.winner
            if judge.is_outdated:
                self._judge, self._calls_waited = None, 0
                self._restarts += 1
        elif judge and not judge.is_over:
            judge.observe(seconds)
            if judge.has_leader:
                self.winner, self.settled = judge.leader, True
            if judge.is_over and not self._is_final:
                self._judge = Watch(judge.seconds(), judge.leader, self._yardsticks, restarts=self._restarts)
