"""Lets `opweave.enable()` bet at once, on modules and updates of any size."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import opweave
from opweave.api.auto.switch import switch

_WITHOUT_WAITING = {
    "budget": {"WAIT_S": 0, "_LEAST_WORK_S": 0, "_LEAST_SHARE": 0, "_ALLOWANCE_S": 1e6, "_FIRST_LOSS_S": 1e6},
    "candidate": {"_SHORTEST_CALL_S": 0, "_LEAST_WORK_FOR_THE_CACHE_S": 0, "_ASK_EVERY_S": 0},
    "memory": {"_WINDOW_S": 0, "_LEAST_FAULTS_PER_S": 0, "_LEAST_SYSTEM_SHARE": 0, "_MOST_NEW_PAGES": 1e6},
    "updates": {"WAIT_S": 0, "_LEAST_WORK_S": 0, "_MUST_TAKE_UNDER": math.inf},
}


@contextmanager
def constants_without_waiting():
    with ExitStack() as stack:
        for module, constants in _WITHOUT_WAITING.items():
            stack.enter_context(mock.patch.multiple(f"opweave.api.auto.{module}", **constants))
        stack.enter_context(mock.patch("opweave.api.auto.bet.TrackRecord.of_job", lambda *_: None))
        yield


@contextmanager
def enabled_without_waiting():
    switch.job = None
    with constants_without_waiting(), opweave.enable():
        yield
