"""The state of one compiled function: it decides how each call runs, and races each kind against plain eager."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from opweave.capture.node_numbers import number_of_next_node
from opweave.capture.private_api import moved_api
from opweave.capture.size_watch import SizeWatch
from opweave.capture.tracing_time import tracing
from opweave.jit.account import Account, Estimate, Role
from opweave.jit.contests import Contest, Contests
from opweave.jit.ledger import Ledger
from opweave.jit.outcome import Outcome, flags_among, kind_of
from opweave.jit.plain_calls import PlainCalls
from opweave.jit.reporting import Summary, captures_of, changing_sizes, step_report
from opweave.jit.track_record import NO_GAIN, TrackRecord, is_a_gain
from opweave.machine.collector import collector_paused
from opweave.machine.forks import forks_wait, recover_after_forks, was_abandoned
from opweave.reports.audits import Audits
from opweave.reports.report import Report
from opweave.reports.self_check import Findings
from opweave.rewrites.selfcheck.updates import update_findings
from opweave.runtime.batches import batch_shapes, batch_size
from opweave.runtime.context import Settings, StepContext
from opweave.runtime.cpu.build import executor_problem
from opweave.runtime.cpu.executor import is_in_lane
from opweave.runtime.cpu.release import release_leftovers
from opweave.runtime.interrupts import InterruptShield
from opweave.runtime.untimed import timing_may_decide
from opweave.search.referee import CAPTURED, Referee
from opweave.search.trial import EAGER

if TYPE_CHECKING:  # They import only if torch's private parts are in place.
    from opweave.jit.captured_graph import CapturedGraph
    from opweave.jit.ladder import Ladder
    from opweave.jit.streak import Streak

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Ran = tuple[Any, Outcome | None]  # With the call's result.
_TOO_SHORT_TO_WATCH_S, _UNWATCHED_CALLS = 1e-3, 31


class FunctionStep:
    """It holds neither the function nor its owner, which come with each call."""

    def __init__(
        self, settings: Settings, accumulate: int = 1, sizes: SizeWatch | None = None, record: TrackRecord | None = None
    ) -> None:
        """Without a watch on its `sizes`, the first call is traced. Without a `record`, it finds its own."""
        self.context, self._ledger = StepContext(settings), Ledger(accumulate, not settings.parallel)
        self.context.has_saved_time = self._ledger.has_saved_time
        self.plain = PlainCalls(self.context)
        self.lock = threading.RLock()  # Threads take turns.
        self.ladder: Ladder | None = None
        self.streak: Streak | None = None
        self.final_report: Report | None = None
        self._contests = Contests()
        self._latest: Contest | None = None
        self._active: Sequence[CapturedGraph] = ()  # Those of the latest captured call.
        needs_a_program = settings.strict or settings.memory_limit_bytes or settings.parallel
        self._watch = None if needs_a_program else sizes
        self._record = record
        self._is_running = self._has_given_up = False
        self._unwatched_calls_left = 0.0
        recover_after_forks(self)

    @property
    def settled(self) -> bool:
        if self.final_report:
            return self.final_report.settled
        return self._has_given_up or (self._latest is not None and self._latest.referee.settled)

    def saved(self) -> Estimate:
        """Against eager, so far."""
        self._end_streak()
        return self._ledger.saved()

    def why_it_cannot_gain(self) -> str | None:
        """None while it gains, or still may."""
        graphs = self._latest.graphs if self._latest else ()
        reasons = [*self.context.fallbacks, *(reason for graph in graphs for reason in graph.fallbacks)]
        if self._has_given_up or (self.settled and graphs and not any(graph.has_program for graph in graphs)):
            reason = next(iter(reasons), NO_GAIN)
            if self._record:
                self._record.note_race(None, is_decisive=True, reason=reason)
            return reason
        standings = [contest.referee.standing() for contest in self._contests.all()]
        if not any(standings) or any(map(is_a_gain, filter(None, standings))):
            return None
        if self._record and not self._ledger.has_saved_time():
            self._record.note_loss()
        return NO_GAIN

    def __call__(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.takes_unwatched_call() or is_in_lane():
            return function(*args, **kwargs)
        with self.lock:
            began = time.perf_counter()
            ran = self.streak and self.run_in_streak(function, args, kwargs, began)
            result, outcome = ran or self._run_and_watch_backward(function, args, kwargs, began)
            if outcome:
                self.book(outcome, args, kwargs, began, self.settled)
                self.step_aside_if_beaten(outcome)
            return result

    def takes_unwatched_call(self) -> bool:
        """Whether the caller is to run the function itself. Such a call is only counted."""
        if not self._unwatched_calls_left:
            return False
        self._unwatched_calls_left -= 1
        self._ledger.count_unwatched_call()
        return True

    def run_in_streak(self, function: Function, args: Args, kwargs: Kwargs, began: float) -> Ran | None:
        """As `run`, for a call like those before it. None if it is not, and then nothing has run."""
        streak, ladder = self.streak, self.ladder
        if self._is_running or not (streak and ladder and ladder.compiled):
            return None
        captured = ladder.compiled.find(function, args, kwargs)
        if captured is not streak.captured or streak.surroundings() != streak.first_surroundings:
            self._end_streak()
            return None
        self._is_running, self.plain.latest_s = True, None
        try:
            result = ladder.run(captured, function, args, kwargs)
        finally:
            self._is_running = False
        if streak.graph.bound is None:
            self._end_streak()
            return result, self._outcome_of(ladder, self._latest, None, began, flags_among(args, kwargs))
        streak.calls_left -= 1
        streak.starts += (began,)
        streak.calls_s += (time.perf_counter() - began,)
        if not (streak.calls_left or streak.book(self._ledger)):
            self._end_streak()
        return result, None

    def run(self, function: Function, args: Args, kwargs: Kwargs, began: float) -> Ran:
        """Hold the lock, and `book` the outcome if there is one."""
        if self._is_running:  # It calls itself.
            return function(*args, **kwargs), None
        self._is_running = True
        try:
            self._end_streak()
            if not torch.are_deterministic_algorithms_enabled():
                return self._run_alone(function, args, kwargs, began)
            with self.context.deterministic_threads():
                return self._run_alone(function, args, kwargs, began)
        finally:
            self._is_running = False

    def _run_and_watch_backward(self, function: Function, args: Args, kwargs: Kwargs, began: float) -> Ran:
        if self.ladder is None:
            return self.run(function, args, kwargs, began)
        first_node = number_of_next_node()
        result, outcome = self.run(function, args, kwargs, began)
        if outcome and outcome.arm and outcome.is_steady and (contest := outcome.contest) and self._may_time():
            made, scale = range(first_node, number_of_next_node()), contest.scale_for(batch_shapes(args, kwargs))
            contest.backward_passes.watch(outcome.arm, result, made, scale, contest.referee.is_racing)
        return result, outcome

    def _end_streak(self) -> None:
        if streak := self.streak:
            self.streak = None
            streak.graph.unbind()
            streak.book(self._ledger)

    def _run_alone(self, function: Function, args: Args, kwargs: Kwargs, began: float) -> tuple[Any, Outcome]:
        ladder = self._ladder_for(function, args, kwargs)
        if ladder is None or ladder.compiled is None or ladder.steps_aside():
            result = self.plain.run(function, args, kwargs)
            return result, Outcome(plain_s=self.plain.latest_s)
        captured, shapes = ladder.compiled.find(function, args, kwargs), batch_shapes(args, kwargs)
        flags = flags_among(args, kwargs)
        clues = (captured and id(captured.__code__), torch.is_grad_enabled(), flags)
        contest = self._contests.find(clues, shapes) if captured or not ladder.is_whole else None
        if contest and contest.referee.begin_call(contest.graphs) is EAGER and self._may_time():
            result = self.plain.run(function, args, kwargs)
            plain_s = self.plain.latest_s
            return result, Outcome(contest.kind, contest=contest, arm=EAGER, raced_s=plain_s or 0.0, plain_s=plain_s)
        if not (contest and contest.referee.settled and ladder.is_whole) or ladder.has_handlers:
            self.context.catch_up()  # Eager may have to run after all, and a race times the step alone.
            self.context.interleaver = None
        rung, self.plain.latest_s = ladder.compiled, None
        result = ladder.run(captured, function, args, kwargs)
        if ladder.compiled is not rung:
            self._contests.clear()
            self._latest = contest = None
        elif contest is None and (captured or not ladder.is_whole):
            contest = self._contests.add(clues, shapes, self._new_referee(ladder))
        return result, self._outcome_of(ladder, contest, captured, began, flags)

    def _ladder_for(self, function: Function, args: Args, kwargs: Kwargs) -> "Ladder | None":
        """None if this call is to run plainly."""
        settings = self.context.settings
        if self.ladder or self._has_given_up:
            return self.ladder
        what = "this step" if settings.for_train_step else "this function"
        if not (self._ledger.calls or settings.is_unasked):
            self._record = TrackRecord.of(settings, function, args, kwargs)
            if self._watch and self._record and self._record.has_paid_before():
                self._watch.hurry(calls_left=0 if settings.for_train_step else 1)  # The cache has its graph.
        if self._record and (reason := self._record.reason()):
            self.context.warn(TrackRecord.explained(reason), what)
            self._has_given_up, self._record = True, None
            return None
        if self._watch and not self._watch.allows_trace({"args": args, "kwargs": kwargs}, served_calls=0):
            return None  # Such a call also makes lazy state, for which a trace would be in vain.
        with forks_wait, collector_paused():
            if problem := moved_api() or (None if self.context.gpu else executor_problem()):
                self.context.fall_back(problem, what)
                self._has_given_up, self._record = True, None
                return None
            from opweave.jit.ladder import Ladder

            self.ladder = Ladder(self.context, self.plain, self._watch)
        return self.ladder

    def _may_time(self) -> bool:
        return timing_may_decide() and not self.context.recomputes

    def _new_referee(self, ladder: "Ladder") -> Referee:
        settings = self.context.settings
        eager_may_win = not (settings.strict or (settings.parallel and ladder.is_whole))
        is_final = settings.parallel or self.context.gpu is not None
        return Referee(eager_may_win, is_final, is_patient=settings.is_unasked)

    def _outcome_of(
        self, ladder: "Ladder", contest: Contest | None, captured: Function | None, began: float, flags: tuple[str, ...]
    ) -> Outcome:
        raced_s, plain_s, graphs = time.perf_counter() - began, self.plain.latest_s, ladder.called_since(began)
        self._has_given_up = ladder.compiled is None
        if graphs:
            self._active = graphs
            self._latest = contest
        kind = kind_of(graphs, flags)
        if contest:
            contest.kind, contest.graphs = kind, graphs
        return Outcome(
            kind=kind,
            scheduled_ops=sum(graph.scheduled_ops for graph in graphs) if plain_s is None else 0,
            eager_ops=sum(graph.eager_ops for graph in graphs),
            contest=contest,
            arm=CAPTURED,
            raced_s=raced_s,
            plain_s=plain_s,
            is_steady=not tracing.unclaimed_s and all(graph.is_steady for graph in graphs),
            used_autograd=plain_s is not None or not ladder.is_whole or not graphs,
            captured=captured,
        )

    def book(self, outcome: Outcome, args: Args, kwargs: Kwargs, began: float, was_settled: bool) -> None:
        contest, shapes, context = outcome.contest, batch_shapes(args, kwargs), self.context
        role = Role.STEADY if outcome.is_steady else Role.SETUP
        if contest and outcome.arm:
            self._latest, role = contest, Role.of(outcome.arm, contest.referee, outcome.is_steady)
            outcome = self._with_backward_passes(outcome, contest, contest.scale_for(shapes))
            self._observe(contest, outcome, contest.scale_for(shapes))
        self._ledger.batch_size = self._ledger.batch_size or batch_size(args, kwargs)
        account = self._ledger.book(outcome, role, shapes, began, is_setup=not (was_settled and outcome.is_steady))
        if self._record:
            self._keep_track(self._record, contest, account)
        context.quiet |= bool(context.warned) and not context.settings.for_train_step
        may_begin_streak = outcome.is_steady and outcome.plain_s is None
        if may_begin_streak and account and contest and outcome.captured and self.ladder:
            self.streak = self.ladder.streak_after(outcome.captured, contest, account, contest.scale_for(shapes))

    def _with_backward_passes(self, outcome: Outcome, contest: Contest, scale: float) -> Outcome:
        """A region's come after its call, so the race and the account get their times one call late."""
        self._ledger.add_later(sum(graph.claim_backward_s() for graph in self.ladder.graphs) if self.ladder else 0.0)
        is_eager = outcome.arm is EAGER
        timed_s = contest.backward_passes.usual_s(outcome.arm or CAPTURED, contest.referee.is_racing)
        usual_s = timed_s / scale if timed_s else sum(graph.usual_backward_s(is_eager) for graph in contest.graphs)
        return outcome._replace(raced_s=outcome.raced_s + usual_s, later_s=usual_s if is_eager else 0.0)

    def _keep_track(self, record: TrackRecord, contest: Contest | None, account: Account | None) -> None:
        standing = contest.referee.standing() if contest else None
        is_main_kind = account is not None and 2 * account.calls > self._ledger.calls
        is_decisive = self._has_given_up or (standing is not None and is_main_kind)
        record.note_race(standing, is_decisive, next(iter(self.context.fallbacks), None))

    def _observe(self, contest: Contest, outcome: Outcome, scale: float) -> None:
        referee, raced_s = contest.referee, outcome.raced_s
        if not self._may_time():
            referee.settle_without_race(contest.graphs)
            return
        if (gpu := self.context.gpu) and referee.is_racing:
            began = time.perf_counter()
            gpu.synchronize()
            raced_s += time.perf_counter() - began
        referee.observe(outcome.arm or CAPTURED, raced_s * scale, contest.graphs, outcome.is_steady)
        if gpu and referee.winner is EAGER and not referee.is_racing:
            for graph in contest.graphs:
                graph.unload()

    def step_aside_if_beaten(self, outcome: Outcome) -> None:
        """Looking at a short call that eager has won would cost a noticeable share of it."""
        referee = outcome.contest and outcome.contest.referee
        if self._has_given_up:
            self._unwatched_calls_left = math.inf
        elif referee and outcome.arm is referee.arm is referee.winner is EAGER and len(self._ledger.accounts) == 1:
            self._unwatched_calls_left = _UNWATCHED_CALLS if outcome.raced_s < _TOO_SHORT_TO_WATCH_S else 0

    def _recover_in_child(self) -> None:
        if streak := self.streak:  # Its plan is loaded only in the parent.
            self.streak = streak.graph.bound = None
            self._ledger.calls += len(streak.calls_s)
        if was_abandoned(self.lock):
            self._is_running = False
            self.context.shield = InterruptShield()
            self.context.close()

    def report(self) -> Report:
        with self.lock:
            return self.final_report or replace(self.report_with(), covers="the function")

    def report_with(self, reasons: Sequence[str] = (), optimizers: Sequence[torch.optim.Optimizer] = ()) -> Report:
        """The caller may have further `reasons` for running eagerly, and `optimizers` that it steps itself."""
        self._end_streak()
        ladder, context, graphs = self.ladder, self.context, self.ladder.graphs if self.ladder else []
        standing = self._latest.referee.standing() if self._latest and ladder and ladder.compiled else None
        summary = Summary.of_graphs(graphs, self._active, standing)
        stepped = [*optimizers, *(optimizer for graph in graphs for optimizer in graph.traced.optimizers)]
        findings = Findings.joined([context.self_check.findings, update_findings(stepped)])
        summary = summary._replace(reasons=[*context.fallbacks, *summary.reasons, *reasons])
        report = step_report(summary, self._ledger, context.settings.schedule, self.settled, findings)
        report = replace(report, audits=Audits.joined([context.audits]), captures=captures_of(graphs))
        report = replace(report, changing=changing_sizes(graphs, summary.runners, self._ledger))
        return self._active[0].described(report, standing) if context.gpu and self._active else report

    def close(self) -> None:
        with self.lock:
            if self.final_report is None:
                self.final_report = self.report()
                self.release()

    def release(self) -> None:
        """Dynamo's caches would keep the programs alive."""
        self._unwatched_calls_left, self.streak = math.inf, None
        if ladder := self.ladder:
            ladder.close()
            release_leftovers()
