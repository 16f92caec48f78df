"""Judges many programs on several workers, and shrinks those that fail."""

import queue
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from generator.program import FRONT_ENDS, Program
from generator.shrinking import shrink
from generator.verdict import Verdict
from generator.worker import Worker
from generator.writing import generate

_NOISY_RUNS_WHILE_SHRINKING = 1


@dataclass(frozen=True)
class Outcome:
    program: Program
    front_end: str
    verdict: Verdict

    @property
    def problem(self):
        return self.verdict.failure or (self.verdict.flaw and f"eager cannot run it: {self.verdict.flaw}")

    def __str__(self):
        rules = ", ".join(piece.rule for piece in self.program.pieces)
        return f"seed {self.program.seed} through {self.front_end} ({rules}): {self.problem or 'agrees'}"


@dataclass
class Tally:
    programs: int = 0
    failed: int = 0
    cut_short: int = 0
    scheduled: Counter = field(default_factory=Counter)  # By front end.
    whole: Counter = field(default_factory=Counter)  # Scheduled, and with no reason for any eager work.

    def add(self, outcomes):
        self.programs += 1
        self.failed += any(outcome.problem for outcome in outcomes)
        self.cut_short += any(outcome.verdict.is_cut_short for outcome in outcomes)
        for outcome in outcomes:
            self.scheduled[outcome.front_end] += outcome.verdict.is_scheduled
            self.whole[outcome.front_end] += outcome.verdict.is_scheduled and not outcome.verdict.reasons

    @property
    def is_mostly_scheduled(self):
        return all(2 * count >= self.programs for count in self.scheduled.values())

    def __str__(self):
        shares = ", ".join(
            f"{front_end} {count / self.programs:.0%} ({self.whole[front_end] / self.programs:.0%} whole)"
            for front_end, count in self.scheduled.items()
        )
        counts = f"{self.programs} programs, {self.failed} failed, {self.cut_short} cut short by rounding"
        return f"{counts}; scheduled: {shares}"


def outcome_of(program, front_end, judge, **options):
    """`judge` is `running.judge` or a worker's. What `strict=True` refuses is run without it."""
    verdict = judge(program.source(front_end), front_end, **options)
    if verdict.kind == "refusal" and (lenient := program.without("strict")) != program:
        return outcome_of(lenient, front_end, judge, **options)
    return Outcome(program, front_end, verdict)


def shrunk(outcome, judge):
    """The smallest program found that fails in the same aspect. It is `outcome` itself if that does not hold up."""
    front_end, kind = outcome.front_end, outcome.verdict.kind

    def still_fails(program):
        return judge(program.source(front_end), front_end, noisy_runs=_NOISY_RUNS_WHILE_SHRINKING).kind == kind

    program = outcome.program
    if outcome.verdict.call is not None:
        program = replace(program, calls=min(program.calls, outcome.verdict.call + 3))
    small = outcome_of(shrink(program, still_fails), front_end, judge)
    return small if small.verdict.failure else outcome


def run_campaign(seeds, workers=1, front_ends=FRONT_ENDS, shrinks=True):
    """Yields, in the order of the seeds, a program's outcomes and its first failure, if it has one."""
    pool, idle = [Worker() for _ in range(workers)], queue.SimpleQueue()
    for worker in pool:
        idle.put(worker)

    def examine(seed):
        worker = idle.get()
        try:
            outcomes = [outcome_of(generate(seed), front_end, worker.judge) for front_end in front_ends]
            failure = next((outcome for outcome in outcomes if outcome.problem), None)
            if shrinks and failure and failure.verdict.kind not in (None, "hang"):
                print(f"Shrinking seed {seed}, which fails through {failure.front_end}.", flush=True)
                failure = shrunk(failure, worker.judge)
            return outcomes, failure
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(workers)
    try:
        yield from threads.map(examine, seeds)
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in pool:
            worker.close()
