"""Races a few exchanges on real steps. The ranks pool their times, so all pick the same one."""

from collections.abc import Sequence
from statistics import median

from opweave.planners.data_parallel import Exchange
from opweave.runtime.distributed.peers import Peers

_UPDATES_EACH = 4  # The first loads the pieces, and waits for the previous exchange's work.
_MUST_GAIN = 1.03  # Over the simulator's favourite; a few steps are noisy.


class ExchangeRace:
    def __init__(self, peers: Peers, exchanges: Sequence[Exchange]) -> None:
        self._peers, self._exchanges = peers, exchanges
        self._times_s: list[float] = []
        self.exchange, self.decided = exchanges[0], len(exchanges) == 1

    def observe(self, seconds: float) -> None:
        self._times_s.append(seconds)
        turn = len(self._times_s) // _UPDATES_EACH
        if turn == len(self._exchanges):
            starts = range(0, len(self._times_s), _UPDATES_EACH)
            totals = self._peers.summed([median(self._times_s[first + 1 : first + _UPDATES_EACH]) for first in starts])
            totals[0] /= _MUST_GAIN
            turn, self.decided = totals.index(min(totals)), True
        self.exchange = self._exchanges[turn]
