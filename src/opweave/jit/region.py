"""A captured piece of a model inside someone else's loop: its forward and its backward pass each run scheduled."""

import time
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

from opweave.capture.dynamo.thread_state import backward_is_partial
from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.record.hook_order import in_hook_order
from opweave.capture.record.recording import Capture, Recording, rerecord
from opweave.capture.tracing_time import tracing
from opweave.core.import_time import import_time
from opweave.ir.program import Ref
from opweave.jit.account import Account, Role
from opweave.jit.bridge import Owner, attach
from opweave.jit.captured_graph import CapturedGraph
from opweave.jit.passes import EagerRerun, Pass, RecordedPass, ScheduledPass, Tensors, YardstickPass
from opweave.jit.program_cache import CacheEntry
from opweave.jit.track_record import TrackRecord
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.untimed import timing_may_decide
from opweave.search.referee import CAPTURED, Referee
from opweave.search.trial import EAGER, Trial
from opweave.search.tuner import Tuner

_TIME_EAGER_EVERY = 16  # Timing its backward pass costs time, which a region that eager has won cannot afford often.
_LONG_PASSES_S = 0.02  # Beside these, guards and the Python round the graph take no noticeable time.
_RECORDINGS_WITHOUT_BACKWARD = 2  # After these, no backward pass is expected.
_referees: "weakref.WeakKeyDictionary[Tuner, Referee]" = weakref.WeakKeyDictionary()


class Region(CapturedGraph):
    what = "part of the model"

    def __init__(self, traced: TracedGraph, context: StepContext, graph_break: str | None) -> None:
        super().__init__(traced, context, graph_break, rerecord)
        self._eager_s = 0.0  # When it was last timed.
        self.setup_s = 0.0
        self.account = Account(f"{'training' if traced.is_differentiable else 'evaluation'}{traced.span}")
        self.claims_tracing = False  # Under the backend, where no front end of ours sees the whole call.
        self._record_of_job: TrackRecord | None = None
        self._scheduled_backward_s: deque[float] = deque(maxlen=5)  # For the tuned shape.
        self._unclaimed_backward_s = 0.0
        self._unfinished_recordings = 0
        self._has_seen_backward = False
        # Dynamo shares a graph between models of one class; one parameter of each tells whom it has served.
        self.served: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    @property
    def settled(self) -> bool:
        return self.referee.settled if self.referee else not super().is_searching

    @property
    def is_searching(self) -> bool:
        return super().is_searching or not self.settled

    @property
    def referee(self) -> Referee | None:
        """Of the latest program. Regions that share a search share their race too."""
        if not isinstance(runner := self.runner, CpuRunner):
            return None
        if runner.tuner not in _referees:
            settings = self.context.settings
            _referees[runner.tuner] = Referee(not (settings.strict or settings.parallel), is_final=settings.parallel)
        return _referees[runner.tuner]

    @property
    def remembered_s(self) -> None:
        """What its search remembers is the region's own race, not that of a whole call."""

    def remember(self, captured_s: float, eager_s: float) -> None:
        pass

    @property
    def own_race(self) -> Referee | None:
        standing = self.referee.standing() if self.referee else None
        return self.referee if standing and standing.step_s > _LONG_PASSES_S else None

    def usual_backward_s(self, in_eager: bool) -> float:
        """Until a caller has timed eager's, that is taken to be slower by as much as both passes are."""
        if not self._scheduled_backward_s:
            return 0.0
        seconds = median(self._scheduled_backward_s) / self._as_tuned_s(1.0)
        standing = self.referee.standing() if self.referee and in_eager else None
        return seconds * standing.eager_s / standing.step_s if standing else seconds

    def claim_backward_s(self) -> float:
        seconds, self._unclaimed_backward_s = self._unclaimed_backward_s, 0.0
        return seconds

    def _note_backward(self, was_scheduled: bool, seconds: float) -> None:
        self._unclaimed_backward_s += seconds
        if was_scheduled:
            self._scheduled_backward_s.append(self._as_tuned_s(seconds))

    def _as_tuned_s(self, seconds: float) -> float:
        return self.runner.as_tuned_s(seconds) if isinstance(self.runner, CpuRunner) else seconds

    def keep_track_in(self, record: TrackRecord) -> None:
        self._record_of_job = record
        record.regions.add(self)

    def begin_audit(self, args: Sequence[Any]) -> None:
        super().begin_audit(args)
        self._note_user(args)
        self.account.calls += 1
        self.cache.table.calls += 1

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        if self.claims_tracing:
            self.account.one_off_s += tracing.claim() + import_time.claim()
        self._note_user(args)
        return super().run(args)

    def _note_user(self, args: Sequence[Any]) -> None:
        if self.context.settings.is_unasked:  # No one asks by model, and a weak reference would stop `swap_tensors`.
            return
        for tensor in self.traced.tensors(args):
            if type(tensor) is torch.nn.Parameter:
                self.served[id(tensor)] = tensor
                break

    def _run_eagerly(self, args: Sequence[Any]) -> Sequence[Any]:
        self.account.calls += 1
        self.account.scheduled_fraction = 0.0
        self._unclaimed_backward_s += self.usual_backward_s(in_eager=True)
        return super()._run_eagerly(args)

    def _record(self, signature: Signature, args: Sequence[Any]) -> Sequence[Any]:
        if self.traced.made_leaf or self.traced.returns_aliases:
            self.retire(signature, self.traced.made_leaf or "it returns tensors that need gradients and share memory")
            return self.traced.run(args)
        self.account.calls += 1
        tensors = self.traced.tensors(args)
        rerun = EagerRerun(self.traced, args, tensors, is_first=True)
        recording = Recording(self.traced, args)
        on_recorded = partial(self._keep_with_backward, signature)
        on_spoiled = partial(self._on_spoiled, signature, tensors)
        recorded = RecordedPass(recording, on_recorded, partial(self._on_rerun, signature), on_spoiled)
        self._count_as_setup()
        is_forward_only = not self._has_seen_backward and self._unfinished_recordings >= _RECORDINGS_WITHOUT_BACKWARD
        if is_forward_only or not any(recording.differentiable):
            self._keep(signature, recording)
        else:
            weakref.finalize(recorded, _note_unfinished, weakref.ref(self)).atexit = False
        return self._attach(signature, recorded, rerun, in_hook_order(tensors, recording.hook_order))

    def _on_spoiled(self, signature: Signature, tensors: list[torch.Tensor], complete: Tensors) -> None:
        """Eager has delivered these gradients by the time that it raises."""
        self.cache.retire(signature, "a tensor that its backward pass needs is changed in place before that")
        leaves = [position for position in complete if tensors[position].is_leaf]
        if leaves and not backward_is_partial():
            torch.autograd.backward([tensors[at] for at in leaves], [complete[at] for at in leaves])

    def _count_as_setup(self) -> None:
        seconds = time.perf_counter() - self.called_at
        self.setup_s += seconds
        self.account.one_off_s += seconds

    def _keep_with_backward(self, signature: Signature, recording: Recording) -> None:
        self._expect_backward_passes()
        self._keep(signature, recording)

    def _expect_backward_passes(self) -> None:
        if not self._has_seen_backward and self._unfinished_recordings >= _RECORDINGS_WITHOUT_BACKWARD:
            self.close()  # Its programs have none.
        self._has_seen_backward = True

    def _keep(self, signature: Signature, recording: Recording) -> None:
        if recording.problem:
            self.retire(signature, recording.problem)
        elif signature not in self.cache.table.entries:
            self.cache.keep(signature, recording.capture())

    def _run_program(
        self, signature: Signature, entry: CacheEntry, capture: Capture, args: Sequence[Any]
    ) -> Sequence[Any]:
        tensors = self.traced.tensors(args)
        runner, was_ready = entry.cpu_runner(tensors, partial(self._prepare, capture))
        self.runner = runner
        referee = self.referee
        assert referee is not None
        self.eager_won = referee.winner is EAGER
        self.is_steady = was_ready and referee.settled and referee.arm is referee.winner
        if self.eager_won and referee.arm is EAGER and self._can_skip_timing(referee):
            referee.observe(EAGER, self._eager_s, [runner])
            return self._run_eagerly(args)
        rerun = EagerRerun(self.traced, args, tensors, runner.may_draw) if any(capture.differentiable) else None
        trial = EAGER if referee.begin_call([runner]) is EAGER else runner.trial
        on_timed = partial(self._timed, runner, referee, trial)
        forward: Pass
        if trial is EAGER:
            forward = YardstickPass(self.traced, args, capture, on_timed, partial(self._on_rerun, signature))
        else:
            forward = ScheduledPass(capture, runner, trial, tensors, on_timed)
        self.scheduled_ops = 0 if self.eager_won else runner.size
        self.account.scheduled_fraction = float(self.scheduled_ops > 0)
        return self._attach(signature, forward, rerun, in_hook_order(tensors, capture.hook_order))

    def _can_skip_timing(self, referee: Referee) -> bool:
        is_due = not self._eager_s or self.cache.table.calls % _TIME_EAGER_EVERY == 0
        return not (is_due or referee.is_racing)

    def _timed(self, runner: CpuRunner, referee: Referee, trial: Trial, seconds: float) -> None:
        arm, tuned_s = EAGER if trial is EAGER else CAPTURED, runner.as_tuned_s(seconds)
        role = Role.of(arm, referee, is_steady=not runner.is_searching)
        if arm is EAGER:
            self._eager_s = tuned_s
        else:
            runner.finished(trial, seconds)
        if timing_may_decide():
            referee.observe(arm, tuned_s, [runner])
        else:
            referee.settle_without_race([runner])
        self.account.add(role, seconds, referee)
        if (record := self._record_of_job) and referee.settled and not record.has_paid:
            record.note_race(referee.standing(), all(region.settled for region in record.regions), None)

    def _prepare(self, capture: Capture, operands: Sequence[torch.Tensor] | None) -> CpuRunner:
        counts = len(self.traced.tensor_positions), sum(type(output) is Ref for output in capture.outputs)
        runner = CpuRunner(capture.program, self.context, operands, counts if capture.seeded else None)
        self._count_as_setup()
        return runner

    def _attach(
        self, signature: Signature, forward: Pass, rerun: EagerRerun | None, tensors: list[torch.Tensor]
    ) -> Sequence[Any]:
        on_timed = partial(self._note_backward, isinstance(forward, ScheduledPass))
        return attach(forward, rerun, tensors, Owner(partial(self._on_rerun, signature), on_timed, self._lock))

    def _on_rerun(self, signature: Signature, seeded: tuple[int, ...], cause: str | None = None) -> None:
        """A rerun costs a second forward pass, so a shape that would need it regularly runs eagerly instead."""
        self._expect_backward_passes()
        if cause:
            self.retire(signature, cause)
        elif (capture := self.cache.capture_like(signature)) and capture.seeded != seeded:
            self.retire(signature, "its backward passes start from different outputs")


def _note_unfinished(reference: "weakref.ref[Region]") -> None:
    if (region := reference()) is not None:
        region._unfinished_recordings += 1
