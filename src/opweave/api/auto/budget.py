"""Keeps the account of time spent and saved, and decides which bet on a capture may be placed.

The first bet is placed after two seconds of repeated calls. Later ones are paid for out of savings, and out of a small
share of the job's time, so that a job in which nothing pays stays close to eager. No bet is placed if the
job is known to end before it could pay.
"""

import time
from collections.abc import Iterable
from typing import Protocol

from opweave.api.auto.forecast import RateWatch

WAIT_S = 2.0
_LEAST_WORK_S, _LEAST_SHARE = 1.0, 0.1  # Of a module that is worth a bet: its time so far, and its share of the job.
_ALLOWANCE_S, _ALLOWED_SHARE = 2.0, 0.03
_LEAST_COST_S = 0.7  # Of a bet.
_FIRST_LOSS_S, _FIRST_LOSS_SHARE, _LATER_LOSS_SHARE = 3.0, 0.07, 0.03


class Part(Protocol):
    @property
    def saved_s(self) -> float: ...


class Bidder(Part, Protocol):
    first_called_at: float
    work_s: float  # Its time in eager so far, with a guess for its backward passes.

    @property
    def is_watched(self) -> bool: ...


class Budget:
    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.bidders: list[Bidder] = []
        self.other_parts: list[Part] = []
        self.rates = RateWatch()
        self.bets = 0

    @property
    def saved_s(self) -> float:
        parts: Iterable[Part] = (*self.bidders, *self.other_parts)
        return sum(part.saved_s for part in parts)

    def allows_bet_on(self, bidder: Bidder) -> bool:
        now = time.perf_counter()
        watched_s = now - bidder.first_called_at
        if watched_s < WAIT_S or bidder.work_s < max(_LEAST_WORK_S, _LEAST_SHARE * watched_s):
            return False
        if any(other.is_watched and other.work_s > 2 * bidder.work_s for other in self.bidders):
            return False
        funds_s = self.saved_s + _ALLOWANCE_S + _ALLOWED_SHARE * (now - self.began)
        return not self.bets or funds_s >= _LEAST_COST_S + _ALLOWANCE_S / 2

    def bearable_loss_s(self, left_s: float, is_first_run: bool) -> float:
        job_s = time.perf_counter() - self.began + left_s
        return max(_FIRST_LOSS_S, _FIRST_LOSS_SHARE * job_s) if is_first_run else _LATER_LOSS_SHARE * job_s
