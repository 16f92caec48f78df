"""A candidate's calls through the compiled function. Neither an error nor a fault shows that it was there."""

import contextlib
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn import Module

from opweave.api.auto.candidate import fault_in_opweave
from opweave.capture.places import failure_of
from opweave.capture.size_watch import SizeWatch
from opweave.core.signals import handlers_errors_postponed
from opweave.jit.track_record import NO_GAIN, EarlierRun, TrackRecord

if TYPE_CHECKING:
    from opweave.jit.account import Estimate
    from opweave.jit.function_step import FunctionStep
    from opweave.reports.report import Report

_EARLY_CALLS, _CALLS_BETWEEN_LOOKS = 16, 8
_MODULES_OWN_CALL = Module._call_impl.__code__


class Ending(NamedTuple):
    reason: str
    tries_inside: bool


class Bet:
    def __init__(self, module: Module, name: str, sizes: SizeWatch, began: float) -> None:
        """It only looks in the cache. `began` is when work for it began."""
        self._sizes, self._record = sizes, TrackRecord.of_job((name, sys.argv), module)
        self.has_paid_before = self._record is not None and self._record.has_paid_before()
        self.earlier_run = self._record.earlier_run() if self._record else None
        reason = self._record and self._record.reason()
        self.ending = Ending(reason, tries_inside=reason != NO_GAIN) if reason else None
        self._step: FunctionStep | None = None
        self._calls = 0
        self.own_cost_s = time.perf_counter() - began  # What the compiled function's account does not have.

    def place(self) -> None:
        began = time.perf_counter()
        from opweave.jit.function_step import FunctionStep
        from opweave.runtime.context import Settings

        self._sizes.hurry(calls_left=0)
        self._step = FunctionStep(Settings(is_unasked=True), sizes=self._sizes, record=self._record)
        self.own_cost_s += time.perf_counter() - began

    @property
    def saved_s(self) -> float:
        return (self.estimate().seconds if self._step else 0.0) - self.own_cost_s

    def estimate(self) -> "Estimate":
        assert self._step is not None
        return self._step.saved()

    def report(self) -> "Report | None":
        return self._step.report() if self._step else None

    def call(self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        step = self._step
        assert step is not None
        with handlers_errors_postponed(_MODULES_OWN_CALL):
            try:
                result = step(module, args, kwargs)
            except Exception as error:
                if any(frame.f_code is _MODULES_OWN_CALL for frame, _ in traceback.walk_tb(error.__traceback__)):
                    raise
                was_rejected, fault = failure_of(error) is not None, fault_in_opweave(error)
            else:
                self._calls += 1
                if self._calls < _EARLY_CALLS or self._calls % _CALLS_BETWEEN_LOOKS == 0:
                    self.review()
                return result
        # Outside the handler, so that eager's error does not name ours as its context.
        if was_rejected:
            _raise_as_eager(module, args, kwargs)
        self.ending = Ending(fault, tries_inside=False)
        return module._call_impl(*args, **kwargs)

    def review(self) -> None:
        if self._step and not self.ending and (reason := self._step.why_it_cannot_gain()):
            self.ending = Ending(reason, tries_inside=reason != NO_GAIN)

    def remember_run(self, calls: int) -> None:
        report = self.report()
        speedup = report.eager_s / report.step_s if report and report.eager_s and report.step_s else None
        if self._record:
            self._record.note_run(EarlierRun(calls, speedup or (self.earlier_run and self.earlier_run.speedup)))

    def close(self) -> None:
        if self._step:
            with contextlib.suppress(Exception):  # After a fault, it may be in any state.
                self._step.close()


def _raise_as_eager(module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """The program has left buffers and the generator as eager would. Only eager has the frames of the user's code."""
    from opweave.capture.draws import private_draws

    buffers = [(buffer, buffer.clone()) for buffer in Module.buffers(module)]
    try:
        with private_draws(torch.get_rng_state()):
            module._call_impl(*args, **kwargs)
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
