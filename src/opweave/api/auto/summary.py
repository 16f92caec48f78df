"""What `enable()` has done: a few lines for the end of a script, and the full report."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from opweave.core.units import format_seconds
from opweave.machine.reproducibility import is_reproducible

if TYPE_CHECKING:
    from opweave.api.auto.job import Job
    from opweave.reports.report import Report

_DOUBT_OF_UPDATES = 0.3  # Their eager time comes from a few calls.
_WATCHING_S = 3e-5  # What a watched call costs in a real loop, where our code has left the caches.
_UNSEEN_SHARE = 0.1  # Of the job. No call shows what we do to the rest of it, through caches, threads and the heap.
_UNSEEN_FAULT_COST = 3  # Page faults also take other threads' time and empty the caches, which is not measured.
_MOST_NAMED, _LEAST_SPEEDUP = 3, 1.05
_NOTABLE_SHARE, _NOTABLE_LOADING, _NOTABLE_GAIN = 0.05, 0.15, 0.02
_SHORT_CALLS = "its calls take under 0.15 ms each, too little to gain on. A larger batch would help"
_LEAST_SHARE_IN_MODULES = 0.3
_OUTSIDE_MODULES = (
    "most of the time is outside the calls of modules. If it goes to a loss, pass the whole step to opweave.compile"
)
_NOT_LONG_ENOUGH = "it had not run long enough to pay for a trace"


class _Facts(NamedTuple):
    reports: dict[str, "Report"]  # By a name that is unique.
    running: set[str]  # Those that have not been given up.
    saved_s: float
    interval_s: tuple[float, float]


class _Part(NamedTuple):
    seconds: float
    name: str
    reason: str
    callers: Sequence[tuple[str, int]] = ()

    @property
    def is_a_fault(self) -> bool:
        return "fault inside" in self.reason

    @property
    def title(self) -> str:
        """With the innermost line of the user's own that leads to it."""
        from opweave.capture.places import is_own_code

        lines = [f" at {os.path.basename(file)}:{line}" for file, line in self.callers if is_own_code(file)]
        return self.name + next(iter(lines), "")


def _facts_of(job: "Job") -> _Facts:
    reports: dict[str, Report] = {}
    running: set[str] = set()
    of_modules = []
    for candidate in job.candidates:
        candidate.review()
        if candidate.bet and (report := candidate.bet.report()):
            name = candidate.name
            name = f"{name} ({len(reports) + 1})" if name in reports else name
            reports[name] = report
            if not candidate.reason:
                running.add(name)
            of_modules.append(candidate.bet.estimate())
    watching_s = _WATCHING_S * (sum(each.calls for each in job.candidates) + job.updates.calls)
    cost_s = watching_s + sum(each.bet.own_cost_s for each in job.candidates if each.bet)
    saved_s = sum(own.seconds for own in of_modules) + job.updates.saved_s + job.memory.saved_s - cost_s
    # The modules' errors go together. The other doubts are independent of them and of each other.
    doubts_s = _DOUBT_OF_UPDATES * job.updates.as_eager_s, _UNSEEN_SHARE * job.seconds, watching_s
    faults_s = job.memory.gain_s
    below_s = math.hypot(sum(own.seconds - own.low_s for own in of_modules), faults_s, *doubts_s)
    above_s = math.hypot(sum(own.high_s - own.seconds for own in of_modules), _UNSEEN_FAULT_COST * faults_s, *doubts_s)
    return _Facts(reports, running, saved_s, (saved_s - below_s, saved_s + above_s))


def _left_alone(job: "Job") -> list[tuple[str, str]]:
    """Names and reasons, the largest part first."""
    from opweave.api.auto.candidate import State

    reasons = {State.TOO_SHORT: _SHORT_CALLS, State.WATCHED: _NOT_LONG_ENOUGH}
    parts = []
    for each in job.candidates:
        if each.state is not State.HANDED_OVER:
            seconds = each.work_s if each.takes_calls else each.share_of_work * job.seconds
            reason = each.reason or reasons[each.state]
            if each.unpaid_s and each.state is State.WATCHED:
                reason = f"the job is too short to repay about {each.unpaid_s:.0f} s of set-up. A longer one may gain"
            parts.append(_Part(seconds, each.name, reason, each.callers))
    if job.updates.reason:
        parts.append(_Part(job.updates.eager_s, "the optimizer", job.updates.reason))
    if job.memory.reason:
        parts.append(_Part(0.0, "the allocation of tensors", job.memory.reason))
    if _is_mostly_outside_modules(job):
        busiest = max(job.candidates, key=lambda each: each.work_s)
        parts.append(_Part(job.seconds / 2, "the rest of the loop", _OUTSIDE_MODULES, busiest.callers))
    notable = [part for part in parts if part.seconds > _NOTABLE_SHARE * job.seconds or part.is_a_fault]
    notable.sort(key=lambda part: (part.is_a_fault, part.seconds), reverse=True)
    return [(part.title, part.reason) for part in notable]


def _is_mostly_outside_modules(job: "Job") -> bool:
    """It is known only while every call is timed, and says something only of a loop."""
    from opweave.api.auto.candidate import State

    modules = job.candidates
    if not modules or any(each.state not in (State.WATCHED, State.HANDED_BACK) for each in modules):
        return False
    looped_s = max(each.last_called_at for each in modules) - modules[0].first_called_at
    known_s = sum(each.work_s for each in modules) + job.loading_s + job.updates.eager_s + job.updates.native_s
    return looped_s > job.seconds / 2 and known_s < _LEAST_SHARE_IN_MODULES * looped_s


def summary_lines(job: "Job | None", problem: str = "") -> list[str]:
    if problem:
        return [f"The script ran in eager, because opweave could not start: {problem}"]
    if job is None:
        return ["The script did not use PyTorch, so there was nothing to speed up."]
    facts = _facts_of(job)
    if is_reproducible():
        scheduled = [name for name, report in facts.reports.items() if report.scheduled_fraction]
        lines = [f"A reproducible run, so eager was not timed. Scheduled: {', '.join(scheduled) or 'no module'}."]
    else:
        lines = [_balance(facts, job.seconds)]
        if sped_up := _sped_up(job, facts):
            lines.append(f"Sped up: {'; '.join(sped_up)}.")
    if left := _left_alone(job):
        from opweave.reports.causes import remedy_for

        name, reason = left[0]
        lines.append(" ".join(filter(None, [f"Not sped up: {name}: {reason}.", remedy_for(reason)])))
    if (share := job.loading_s / max(job.seconds, 1e-9)) > _NOTABLE_LOADING:
        waited = f"{format_seconds(job.loading_s)}, {share:.0%} of the time, went to loading data."
        lines.append(f"{waited} Raise the DataLoader's num_workers, or prepare the data once beforehand.")
    return lines


def _balance(facts: _Facts, seconds: float) -> str:
    low_s, high_s = facts.interval_s
    if low_s <= 0 <= high_s or abs(facts.saved_s) < 0.1:
        return f"No measurable difference from eager ({low_s:+.1f} to {high_s:+.1f} s saved), in {seconds:.1f} s."
    least_s, most_s = sorted((abs(low_s), abs(high_s)))
    verb = "Saved" if facts.saved_s > 0 else "Lost"
    return f"{verb} {abs(facts.saved_s):.1f} s ({least_s:.1f} to {most_s:.1f} s) against eager, in {seconds:.1f} s."


def _gains(report: "Report") -> bool:
    has_lost = report.eager_s and report.step_s and report.eager_s < _LEAST_SPEEDUP * report.step_s
    return bool(report.scheduled_fraction) and not has_lost


def _sped_up(job: "Job", facts: _Facts) -> list[str]:
    gaining = [(name, report) for name, report in facts.reports.items() if name in facts.running and _gains(report)]
    gaining.sort(key=lambda pair: -(pair[1].saved_s or 0.0))
    found = []
    for name, report in gaining[:_MOST_NAMED]:
        pace = f"{report.eager_s / report.step_s:.1f}x" if report.eager_s and report.step_s else "still being profiled"
        found.append(f"{name}, {pace} in {report.calls:,} calls")
    if gaining[_MOST_NAMED:]:
        found.append(f"{len(gaining) - _MOST_NAMED} more modules")
    if (updates := job.updates).native_steps and updates.as_eager_s > _LEAST_SPEEDUP * updates.native_s:
        found.append(f"the optimizer, {updates.as_eager_s / updates.native_s:.1f}x")
    if job.memory.gain_s > _NOTABLE_GAIN * job.seconds:
        found.append(f"eager operators, by about {job.memory.gain_s:.1f} s of page faults")
    return found


def report_of(job: "Job | None") -> "Report":
    """That of the module which has saved most, with the rows and the account of all."""
    from opweave.reports.audits import Audits
    from opweave.reports.report import GraphRow, Report

    if job is None:
        return Report.of_nothing()
    facts, updates = _facts_of(job), job.updates
    reports = list(facts.reports.values())
    main = max(reports, key=lambda own: (own.scheduled_fraction > 0, own.saved_s or 0.0), default=Report.of_nothing())
    rows = [row._replace(name=f"{name}: {row.name}") for name, report in facts.reports.items() for row in report.graphs]
    if steps := updates.native_steps:
        rows.append(GraphRow("the optimizer", steps, updates.native_s / steps, updates.as_eager_s / steps, 1.0))
    reasons = [f"{name}: {reason}" for name, reason in _left_alone(job)]
    return replace(
        main,
        calls=sum(row.calls for row in rows),
        saved_s=facts.saved_s,
        saved_s_interval=facts.interval_s,
        graphs=tuple(rows),
        ran_eagerly=tuple(reasons),
        audits=Audits.joined(report.audits for report in reports),
        covers=next((name for name, report in facts.reports.items() if report is main), "the job"),
        loading_s=job.loading_s,
    )
