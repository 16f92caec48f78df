"""The running account of a step's or a function's calls."""

import operator
import time
from collections import deque
from collections.abc import Sequence
from functools import reduce

from opweave.capture.tracing_time import tracing
from opweave.core.import_time import import_time
from opweave.jit.account import Account, Estimate, Role
from opweave.jit.outcome import Outcome
from opweave.runtime.batches import Shapes
from opweave.search.trial import EAGER

_MOST_SHAPES, _CALLS_TO_KEEP_A_ROW = 4, 3


class Ledger:
    def __init__(self, accumulate: int, claims_savings: bool) -> None:
        self.accumulate, self._claims_savings = accumulate, claims_savings
        self.batch_size: int | None = None
        self.calls = self.setup_calls = 0
        self.setup_s = 0.0
        self.between_calls_s: deque[float] = deque(maxlen=32)
        self.settled_calls_s: deque[float] = deque(maxlen=32)
        self.accounts: dict[tuple[str, Shapes | None], Account] = {}  # None stands for all other shapes.
        self.scheduled_fraction = 0.0  # Of the latest call that was not made only for comparison.
        self._ended = 0.0
        self._latest: Account | None = None

    def book(self, outcome: Outcome, role: Role, shapes: Shapes, began: float, is_setup: bool) -> Account | None:
        """A call that has just ended. It gets no account while its kind is unknown."""
        ended, contest = time.perf_counter(), outcome.contest
        seconds, tracing_s = ended - began, tracing.claim()
        self.add_calls([began], [seconds], is_setup)
        account = self._account_for(outcome.kind, shapes) if outcome.kind else self._latest
        if account is None:
            return None
        if self._latest is None:
            account.calls += self.calls - 1
        self._latest = account
        if outcome.plain_s is not None and not (outcome.arm is EAGER and role is Role.SETUP):
            role, own_s = Role.EAGER, outcome.plain_s
        else:
            own_s = max(seconds - tracing_s, 0.0)
        account.one_off_s += seconds - own_s + import_time.claim()
        account.add(role, own_s + outcome.later_s, contest.referee if contest and self._claims_savings else None)
        if contest is None or outcome.arm is contest.referee.winner:
            share = outcome.scheduled_ops / max(outcome.scheduled_ops + outcome.eager_ops, 1)
            self.scheduled_fraction = account.scheduled_fraction = share
        return account

    def add_later(self, seconds: float) -> None:
        """To the latest call."""
        if self._latest:
            self._latest.add_later(seconds)

    def saved(self) -> Estimate:
        return reduce(Estimate.plus, filter(None, map(Account.saved, self.accounts.values())), Estimate())

    def has_saved_time(self) -> bool:
        return self.saved().seconds > 0

    def count_unwatched_call(self) -> None:
        self.calls += 1
        if self._latest:
            self._latest.calls += 1

    def _account_for(self, kind: str, shapes: Shapes) -> Account:
        """`kind` says what the call does, such as training."""
        accounts = self.accounts
        if account := accounts.get((kind, shapes)) or accounts.get((kind, None)):
            return account
        own = [key for key in accounts if key[0] == kind]
        if len(own) < _MOST_SHAPES:
            first = f", input {' x '.join(map(str, shapes[0]))}" if shapes and shapes[0] else ""
            return accounts.setdefault((kind, shapes), Account(kind + first))
        account = accounts[kind, None] = Account(f"{kind}, changing sizes")
        for key in own:
            if accounts[key].calls < _CALLS_TO_KEEP_A_ROW:
                account.absorb(accounts.pop(key))
        return account

    def add_calls(self, starts: Sequence[float], calls_s: Sequence[float], is_setup: bool) -> None:
        ends = [self._ended, *map(operator.add, starts, calls_s)]
        gaps_s = list(map(operator.sub, starts, ends))
        self.between_calls_s.extend(gaps_s if self.calls else gaps_s[1:])
        self.calls += len(calls_s)
        self._ended = ends[-1]
        if is_setup:
            self.setup_s += sum(calls_s)
            self.setup_calls += len(calls_s)
        else:
            self.settled_calls_s.extend(calls_s)
