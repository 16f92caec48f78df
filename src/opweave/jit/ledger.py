"""The running account of a step's or a function's calls."""

from collections import deque
from collections.abc import Sequence

from opweave.jit.account import Account

Shapes = Sequence[Sequence[int]]  # Of the tensors among a call's arguments.
_MOST_SHAPES, _CALLS_TO_KEEP_A_ROW = 4, 3


class Ledger:
    def __init__(self, accumulate: int = 1) -> None:
        self.accumulate = accumulate
        self.batch_size: int | None = None
        self.calls = self.setup_calls = 0
        self.setup_s = 0.0
        self.between_calls_s: deque[float] = deque(maxlen=32)
        self.settled_calls_s: deque[float] = deque(maxlen=32)
        self.accounts: dict[tuple[str, Shapes | None], Account] = {}  # None stands for all other shapes.
        self.scheduled_fraction = 0.0  # Of the latest call that was not made only for comparison.
        self._ended = 0.0

    def account_for(self, kind: str, shapes: Shapes) -> Account:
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

    def add(self, began: float, ended: float, is_setup: bool) -> None:
        if self.calls:
            self.between_calls_s.append(began - self._ended)
        self.add_several([ended - began], ended, is_setup)

    def add_several(self, calls_s: Sequence[float], ended: float, is_setup: bool) -> None:
        self.calls += len(calls_s)
        self._ended = ended
        if is_setup:
            self.setup_s += sum(calls_s)
            self.setup_calls += len(calls_s)
        else:
            self.settled_calls_s.extend(calls_s)

    def note_share(self, account: Account, scheduled_ops: int, eager_ops: int) -> None:
        self.scheduled_fraction = account.scheduled_fraction = scheduled_ops / max(scheduled_ops + eager_ops, 1)
