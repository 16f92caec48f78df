"""The modules of one structure, in one gradient mode: watched in eager, then handed over, or left alone."""

import enum
import sys
import time
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from opweave.api.auto.budget import Budget
from opweave.api.auto.forecast import set_up_s, weights_times_rows, would_save
from opweave.capture.size_watch import SizeWatch
from opweave.core.signals import handlers_errors_postponed
from opweave.machine.reproducibility import is_reproducible

if TYPE_CHECKING:
    from opweave.api.auto.bet import Bet

_SHORTEST_CALL_S = 1.5e-4  # Guards and the bridge to autograd cost about as much as a shorter call could gain.
_CALLS_TO_JUDGE_LENGTH, _CALLS_BEFORE_THE_CACHE = 24, 2
_WITH_BACKWARD = 3  # A forward and a backward pass, over the forward pass alone.
_ASK_EVERY_S, _MOST_IDLE_S = 0.1, 1.0
_LEAST_WORK_FOR_THE_CACHE_S = 0.05  # Looking there takes about as long.
_MARGIN_AFTER_REFUSAL = 1.5  # Forecasts are noisy, and a bet late in the job would lose most.
_LEAST_UNTIMED_WORK = 2_000_000  # Weights times rows. It stands for the shortest call where nothing may be timed.


class State(enum.Enum):
    WATCHED = enum.auto()
    HANDED_OVER = enum.auto()
    OPENED = enum.auto()  # It cannot be captured, so the modules inside it are candidates.
    TOO_SHORT = enum.auto()
    HANDED_BACK = enum.auto()  # It gained nothing, and nor would the modules inside it.


class Candidate:
    def __init__(self, class_name: str, weights: int, budget: Budget, has_gradients: bool) -> None:
        self.name = class_name if has_gradients else f"{class_name} without gradients"
        self.state, self.takes_calls = State.WATCHED, True
        self.reason = ""  # Why it runs eagerly.
        self.unpaid_s = 0.0  # The set-up, if its bet was kept back because the job would end too soon.
        self.callers: list[tuple[str, int]] = []  # Of its first call: files and lines, the innermost first.
        self.bet: Bet | None = None
        self.calls, self.first_called_at, self.work_s = 0, 0.0, 0.0
        self._budget, self._work_factor = budget, _WITH_BACKWARD if has_gradients else 1
        self._sizes, self._weights = SizeWatch(), weights
        self._latest_s = deque[float](maxlen=_CALLS_TO_JUDGE_LENGTH)  # Calls that raised are not among them.
        self._asked_at_s = 0.0  # Its work when it last asked for a bet.
        self.last_called_at = 0.0

    @property
    def is_watched(self) -> bool:
        """And still in use."""
        idle_s = time.perf_counter() - self.last_called_at
        return self.state is State.WATCHED and idle_s < _MOST_IDLE_S + _WITH_BACKWARD * max(self._latest_s, default=0.0)

    @property
    def share_of_work(self) -> float:
        """Of the time in which it was watched."""
        return min(self.work_s / max(self.last_called_at - self.first_called_at, 1e-9), 1.0) if self.calls > 2 else 0.0

    @property
    def saved_s(self) -> float:
        return self.bet.saved_s if self.bet else 0.0

    def call(self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.state is State.WATCHED:
            self._consider(module, args, kwargs)
        self.calls += 1
        if self.state is State.HANDED_OVER:
            assert self.bet is not None
            try:
                return self.bet.call(module, args, kwargs)
            finally:
                self._leave_if_ended()
        began = time.perf_counter()
        result = module._call_impl(*args, **kwargs)
        self.last_called_at = time.perf_counter()
        self._latest_s.append(self.last_called_at - began)
        self.work_s += self._latest_s[-1] * self._work_factor
        return result

    def _consider(self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not self.calls:
            self.first_called_at = time.perf_counter()
            self.callers = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
            self._budget.bidders.append(self)
        if is_reproducible():
            self._consider_by_counts(module, args, kwargs)
        else:
            self._consider_by_times(module, args, kwargs)

    def _consider_by_counts(self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        with handlers_errors_postponed():
            try:
                from opweave.api.auto.bet import Bet
                from opweave.runtime.untimed import prepare_to_repeat

                prepare_to_repeat()
                self._sizes.note({"args": args, "kwargs": kwargs})
                if self.calls < _CALLS_TO_JUDGE_LENGTH:
                    return
                if weights_times_rows(module, (args, dict(kwargs))) < _LEAST_UNTIMED_WORK:
                    self._leave(State.TOO_SHORT, "")
                    return
                self.bet = Bet(module, self.name, self._sizes, time.perf_counter())
                self.bet.place()
                self.state = State.HANDED_OVER
            except Exception as error:
                self._leave(State.HANDED_BACK, fault_in_opweave(error))

    def _consider_by_times(self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.calls == _CALLS_TO_JUDGE_LENGTH and self._latest_s and median(self._latest_s) < _SHORTEST_CALL_S:
            self._leave(State.TOO_SHORT, "")
            return
        is_due = self.work_s > self._asked_at_s + _ASK_EVERY_S
        if self.calls > _CALLS_BEFORE_THE_CACHE and not is_due and (self.bet or not self._may_ask()):
            return
        with handlers_errors_postponed():
            try:
                self._sizes.note({"args": args, "kwargs": kwargs})
                if self._may_ask() and (is_due or self.bet is None):
                    self._asked_at_s = self.work_s
                    self._bet_if_allowed(module)
            except Exception as error:
                self._leave(State.HANDED_BACK, fault_in_opweave(error))

    def _may_ask(self) -> bool:
        is_long = len(self._latest_s) >= _CALLS_BEFORE_THE_CACHE and min(self._latest_s) > _SHORTEST_CALL_S / 2
        return is_long and self.work_s > _LEAST_WORK_FOR_THE_CACHE_S

    def _bet_if_allowed(self, module: Module) -> None:
        if self.bet is None:
            began = time.perf_counter()
            from opweave.api.auto.bet import Bet

            self.bet = Bet(module, self.name, self._sizes, began)
        self._leave_if_ended()
        if self.state is not State.WATCHED:
            return
        was_paid = self.bet.has_paid_before
        if (was_paid or self._budget.allows_bet_on(self)) and self._may_pay_in_time(self.bet):
            self.bet.place()
            self.state = State.HANDED_OVER
            self._budget.bets += 0 if was_paid else 1

    def _may_pay_in_time(self, bet: "Bet") -> bool:
        earlier, watched_s = bet.earlier_run, time.perf_counter() - self.first_called_at
        left_s = self._budget.rates.seconds_left()
        if earlier and earlier.calls > self.calls:  # It may have been stopped early, so the longer forecast counts.
            left_s = max(left_s or 0.0, (earlier.calls - self.calls) * watched_s / self.calls)
        if left_s is None and not self.unpaid_s:
            return True
        share = min(self.work_s / watched_s, 1.0)
        cost_s = set_up_s(self._weights, share * watched_s / self.calls, is_cached=bet.has_paid_before)
        needed_s = cost_s - self._budget.bearable_loss_s(left_s or 0.0, is_first_run=earlier is None)
        # What has run counts in part, since more may follow a forecast's end, as another fold or trial does.
        work_s = share * ((left_s or 0.0) + watched_s / 2)
        margin = _MARGIN_AFTER_REFUSAL if self.unpaid_s else 1.0
        may_pay = would_save(margin * needed_s, work_s, earlier.speedup if earlier else None)
        if not may_pay and left_s:
            self.unpaid_s = cost_s
        return may_pay

    def remember_run(self) -> None:
        if self.bet and self.state in (State.WATCHED, State.HANDED_OVER):
            self.bet.remember_run(self.calls)

    def review(self) -> None:
        """Before a report."""
        if self.bet and self.state is State.HANDED_OVER:
            self.bet.review()
            self._leave_if_ended()

    def _leave_if_ended(self) -> None:
        if self.bet and (ending := self.bet.ending):
            self._leave(State.OPENED if ending.tries_inside else State.HANDED_BACK, ending.reason)

    def _leave(self, state: State, reason: str) -> None:
        self.state, self.reason, self.takes_calls = state, reason, state is State.HANDED_BACK
        self.close()

    def close(self) -> None:
        if self.bet:
            self.bet.close()


def fault_in_opweave(error: Exception) -> str:
    return f"a fault inside opweave ({error!r:.160})"
