"""Judges programs in one pair of processes. Both ranks run all of this in step."""

import contextlib
import re
from dataclasses import dataclass, replace

import opweave
from generator.comparison import compare
from generator.on_ranks.front_ends import DDP_TIMEOUT_S, TIMEOUT_S, Ddp, Replicated
from generator.on_ranks.pair import Pair
from generator.on_ranks.writing import generate, source_of
from generator.program import Program
from generator.running import run, run_with_other_rounding

_NOISY_RUNS = 4
_LOOP_OVER_STATE = re.compile(r"(state|tensor|key)\d")
_REFUSAL_WHEN_SHARDED = "holds only a share of the optimizer's state"


@dataclass(frozen=True)
class Outcome:
    program: Program
    failure: str | None = None
    skipped_because: str | None = None  # It raises under DDP, or is refused as the docs say.
    is_scheduled: bool = False

    def __str__(self):
        rules = ", ".join(piece.rule for piece in self.program.pieces)
        said = f"skipped: {self.skipped_because:.200}" if self.skipped_because else self.failure or "agrees"
        return f"seed {self.program.seed} ({rules}): {said}"


def outcomes_of(rank, seeds, front=Replicated):
    """A failing program comes with as few pieces as it needs."""
    pair = Pair(rank)
    outcomes = [_with_fewest_pieces(pair, judge(pair, generate(seed), front), front) for seed in seeds]
    pair.leave()
    return outcomes


def judge(pair, program, front):
    source = source_of(program)
    with pair.process_group(DDP_TIMEOUT_S):
        expected = run(source, Ddp, _stop_at_an_error)
    if error := pair.on_any_rank(expected.ending and f"under DDP, {expected.ending!r}"):
        return Outcome(program, skipped_because=error)
    with pair.process_group(TIMEOUT_S):
        got, is_scheduled = _run_and_close(source, front)
    if refusal := pair.on_any_rank(_REFUSAL_WHEN_SHARDED in str(got.ending) and str(got.ending)):
        return Outcome(program, skipped_because=refusal)
    if failure := pair.on_any_rank(_difference(pair.rank, expected, got, ())):
        with pair.process_group(DDP_TIMEOUT_S):
            noisy = [run_with_other_rounding(source, seed, Ddp).calls for seed in range(_NOISY_RUNS)]
        failure = pair.on_any_rank(_difference(pair.rank, expected, got, noisy))
    return Outcome(program, failure, is_scheduled=is_scheduled)


def _stop_at_an_error(variables):
    if isinstance(variables["result"], Exception):
        raise variables["result"]


def _run_and_close(source, front):
    got, is_scheduled = run(source, front), False
    while front.steps:
        step = front.steps.pop()
        is_scheduled = step.report().to_dict()["scheduled_fraction"] > 0
        with contextlib.suppress(opweave.OpweaveError):  # Whatever stopped it is in `got`.
            step.close()
    for facts in got.calls:
        if facts["optimizer.state", "type"] == "WatchableState":  # A subclass, through which uses are noticed.
            facts["optimizer.state", "type"] = "defaultdict"
    return got, is_scheduled


def _difference(rank, expected, got, noisy):
    calls = [list(map(_with_state_as_a_whole, each)) for each in (expected.calls, got.calls, *noisy)]
    if difference := compare(calls[0], calls[1], "TrainStep", calls[2:]).difference:
        cause = got.ending or next(iter(got.messages.values()), "")
        return f"rank {rank}, look {str(difference).removeprefix('call ')} {cause!s:.300}"
    return None


def _with_state_as_a_whole(facts):
    """A loop over a sharded state meets only this rank's share, which is put together in another order and layout."""
    kept = {
        (path, aspect): value
        for (path, aspect), value in facts.items()
        if not _LOOP_OVER_STATE.match(path) and not (path.startswith("optimizer.state") and aspect == "strides")
    }
    return kept | {("optimizer.state", "keys"): sorted(facts["optimizer.state", "keys"])}


def _with_fewest_pieces(pair, outcome, front):
    """Smaller edits could leave one rank waiting in a collective."""
    for piece in outcome.program.pieces[1:] if outcome.failure else ():
        rest = tuple(other for other in outcome.program.pieces if other is not piece)
        if (smaller := judge(pair, replace(outcome.program, pieces=rest), front)).failure:
            outcome = smaller
    return outcome
