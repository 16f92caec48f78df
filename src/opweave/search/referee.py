"""The race against plain eager: of a compiled function's whole calls, or of one region's passes.

It waits until the graphs have found their plans, races them against eager, and then watches the winner.
"""

from collections.abc import Sequence
from typing import Protocol

from opweave.search.race import Pace, Race
from opweave.search.trial import EAGER, Standing, Trial
from opweave.search.watch import Watch

CAPTURED = Trial(None)
_MOST_CALLS_TO_WAIT = 60  # Some graphs never finish their search.
_MOST_SKIPS, _SKIPS_EARNED = 40, 0.5
_MOST_SAVES = 4
_UNRACED_VISIT = 24
_PACE = Pace()


class Contender(Protocol):
    """A graph that runs in the calls."""

    @property
    def is_searching(self) -> bool: ...

    @property
    def has_program(self) -> bool: ...

    @property
    def remembered_s(self) -> tuple[float, float] | None:
        """A call's time with this graph and in eager, from an earlier race."""

    @property
    def own_race(self) -> "Referee | None":
        """One that stands for a race of the whole call."""

    def remember(self, captured_s: float, eager_s: float) -> None: ...

    def search_again(self) -> None: ...

    def make_room(self, for_eager: bool) -> None: ...


class Referee:
    """Run the arm that `begin_call` gives, and `observe` it."""

    def __init__(self, eager_may_win: bool = True, is_final: bool = False, is_patient: bool = False) -> None:
        """If `is_final`, the race's winner is never questioned. If `is_patient`, no one waits for it to settle."""
        self._is_patient = is_patient
        self.arm = self.winner = CAPTURED
        self.settled = self._is_unraced = False
        self._yardsticks, self._is_final = () if eager_may_win else (EAGER,), is_final
        self._judge: Race[Trial] | Watch[Trial] | None = None
        self._latest_arms = CAPTURED, CAPTURED
        self._stand_in: Referee | None = None
        self._calls_waited = self._restarts = self._saves = 0
        self._skips_left = float(_MOST_SKIPS)

    @property
    def is_racing(self) -> bool:
        judge = self._judge
        return judge.is_racing if isinstance(judge, Watch) else judge is not None and not judge.is_over

    @property
    def calls_left_in_visit(self) -> int:
        """Until then `arm` stays as it is. It is 0 while the graphs are searching, and after a final race."""
        if self._is_unraced:
            return _UNRACED_VISIT * self.settled
        is_judging = isinstance(self._judge, Watch) or self.is_racing
        return self._judge.calls_left_in_visit if self._judge and is_judging else 0

    def standing(self) -> Standing | None:
        if self._stand_in:
            return self._stand_in.standing()
        seconds = self._judge.seconds() if self._judge and self.settled else {}
        if not (self._judge and seconds):
            return None
        samples = self._judge.long_ratios(EAGER) if isinstance(self._judge, Watch) else ()
        return Standing(seconds[EAGER], seconds[self.winner], self.winner is EAGER, tuple(samples))

    def begin_call(self, graphs: Sequence[Contender]) -> Trial:
        """`arm`, with room made for it. That is done again in its second call, when the other's gradients are gone."""
        if self._latest_arms != (self.arm, self.arm):
            for graph in graphs:
                graph.make_room(for_eager=self.arm is EAGER)
            self._latest_arms = self._latest_arms[1], self.arm
        return self.arm

    def settle_without_race(self, graphs: Sequence[Contender]) -> None:
        """Count a call for which eager must not be timed."""
        self._calls_waited += 1
        self._is_unraced = self._judge is None
        self.settled |= self._has_waited_for(graphs)

    def observe(self, arm: Trial, seconds: float, graphs: Sequence[Contender], is_steady: bool = True) -> None:
        """`graphs` are those of the latest captured call. A call is not steady if it did one-off work."""
        self._is_unraced = False
        if self._judge is None:
            self._wait(graphs, seconds)
        elif arm is self.arm and (is_steady or not self._may_skip()):
            self._judge_call(self._judge, seconds, graphs)
        self.arm = self._judge.arm if self._judge else CAPTURED

    def observe_visit(self, calls_s: Sequence[float], graphs: Sequence[Contender]) -> None:
        """Takes at most `calls_left_in_visit` steady, captured calls."""
        if self._is_unraced:
            return
        if isinstance(self._judge, Watch) and not self._judge.is_racing:
            self._judge.pass_over(calls_s[:-1])
            calls_s = calls_s[-1:]
        for seconds in calls_s:
            self.observe(CAPTURED, seconds, graphs)

    def _has_waited_for(self, graphs: Sequence[Contender]) -> bool:
        return self._calls_waited >= _MOST_CALLS_TO_WAIT or not any(graph.is_searching for graph in graphs)

    def _wait(self, graphs: Sequence[Contender], call_s: float) -> None:
        self._calls_waited += 1
        self._stand_in = (graphs[0].own_race if len(graphs) == 1 else None) or self._stand_in
        self.settled |= self._stand_in is not None
        if self._stand_in or not self._has_waited_for(graphs):
            return
        remembered_s = graphs[0].remembered_s if len(graphs) == 1 and not (self._restarts or self._is_final) else None
        if remembered_s is None:
            pace = Pace.warm_for_calls_of(call_s) if self._is_patient else _PACE
            self._judge = Race([CAPTURED, EAGER], pace, self._yardsticks)
            self.settled |= not any(graph.has_program for graph in graphs)
            return
        captured_s, eager_s = remembered_s
        self.winner, self.settled = EAGER if eager_s < captured_s and not self._yardsticks else CAPTURED, True
        self._judge = Watch({CAPTURED: captured_s, EAGER: eager_s}, self.winner, self._yardsticks)

    def _may_skip(self) -> bool:
        """If calls with one-off work are the rule, they are the real speed."""
        if may := self._skips_left >= 1:
            self._skips_left -= 1
        return may

    def _judge_call(self, judge: Race[Trial] | Watch[Trial], seconds: float, graphs: Sequence[Contender]) -> None:
        self._skips_left = min(self._skips_left + _SKIPS_EARNED, _MOST_SKIPS)
        if isinstance(judge, Race) and judge.is_over:
            return
        was_racing, was_settled = self.is_racing, self.settled
        judge.observe(seconds)
        if isinstance(judge, Watch):
            self.winner = judge.winner
        elif judge.has_leader:
            self.winner, self.settled = judge.leader, True
        if isinstance(judge, Race) and judge.is_over and not self._is_final:
            self._judge = Watch(judge.seconds(), judge.leader, self._yardsticks, restarts=self._restarts)
        has_news = self.settled != was_settled or (was_racing and not self.is_racing)
        if has_news and len(graphs) == 1 and self._saves < _MOST_SAVES:
            self._saves += 1
            graphs[0].remember(judge.seconds()[CAPTURED], judge.seconds()[EAGER])
        if isinstance(judge, Watch) and judge.is_outdated:
            self._start_over(graphs)

    def _start_over(self, graphs: Sequence[Contender]) -> None:
        """The machine has changed so much that the searches are in doubt. Graphs that run notice that themselves."""
        self._judge, self._calls_waited = None, 0
        self._restarts += 1
        if self.winner is EAGER:
            for graph in graphs:
                graph.search_again()
