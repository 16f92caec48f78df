"""Race one version against others: a settled step, and the time to settle. Run nothing else meanwhile.

A version is a commit, or a checkout's folder. Each trains in a process of its own, and they take short turns. Kernels
and plans are chosen from noisy timings, so every model gets several fresh pairs of processes, and a ratio's 95%
interval comes from how the pairs differ. The same version on both sides shows the noise.
"""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

import opweave
from benchmarks.measuring.arms import Arm, scheduled, settle
from benchmarks.measuring.intervals import interval_of, ratio_of_turns
from benchmarks.measuring.versions import ROOT, child_in, sources_of
from benchmarks.workloads.families import FAMILIES
from benchmarks.workloads.models import MODELS, square_mlp
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import executor_problem

_RELEASE = "450e87d"
WORKLOADS = MODELS | FAMILIES | {"tiny": partial(square_mlp, 16)}
_DETERMINISTIC_STEPS = 6
_TURN_S, _FEWEST_TIMED_CALLS = 0.1, 2
_HANDOVER_S = 0.02  # The other process has had the caches, and its idle threads still spin.
_LEAST_WARM_UP_S = 1.0


def calls_s(arm: Arm, fewest: int, least_s: float) -> list[float]:
    times_s, end = [], time.perf_counter() + least_s
    while len(times_s) < fewest or time.perf_counter() < end:
        times_s.append(arm.timed_step_s())
    return times_s


def turn_s(arm: Arm) -> float:
    """The mean, since stalls that keep happening are part of a step's cost."""
    calls_s(arm, 1, _HANDOVER_S)
    return fmean(calls_s(arm, _FEWEST_TIMED_CALLS, _TURN_S))


def deterministic_losses(model: str) -> list[str]:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    arm = scheduled(WORKLOADS[model](), "auto")
    return [arm.step(*arm.make_batch()).item().hex() for _ in range(_DETERMINISTIC_STEPS)]


def serve(model: str, warm_up: str) -> None:
    """Says where its opweave is, and then answers requests. The step has `strict=True`."""
    if problem := executor_problem():
        raise SystemExit(f"There is no native executor: {problem}")
    torch.manual_seed(0)
    arm = scheduled(WORKLOADS[model](), "auto")
    answers = {
        "settle": lambda: settle(arm)[1],
        "warm up": lambda: len(calls_s(arm, int(warm_up), _LEAST_WARM_UP_S)),
        "turn": lambda: turn_s(arm),
        "report": lambda: arm.step.report().to_dict(),
        "deterministic losses": lambda: deterministic_losses(model),
    }
    print(json.dumps(opweave.__file__), flush=True)
    for line in sys.stdin:
        print(json.dumps(answers[line.strip()]()), flush=True)


class Side(NamedTuple):
    """What one process measured."""

    settling_s: float
    turns_s: list[float]
    losses: list[str]


def fallbacks_in(report: dict[str, Any]) -> list[str]:
    """Anything that makes the time not that of the whole step, with all its kernels, on the native executor."""
    found = [*report["ran_eagerly"], *map(str, report.get("self_check", {}).get("mismatches", ()))]
    if report["scheduled_fraction"] != 1:
        found.append(f"only {report['scheduled_fraction']:.1%} of the operators were scheduled")
    return found


def race_once(model: str, versions: Sequence[Path], rounds: int, warm_up: int, compares_losses: bool) -> list[Side]:
    """With a fresh process for each version. They start together, and from then on only one works at a time."""
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(child_in(sources, __file__, model, str(warm_up))) for sources in versions]
        for child, sources in zip(children, versions, strict=True):
            if not Path(imported := child.answer()).is_relative_to(sources):
                raise SystemExit(f"The process for {sources} imported {imported} instead.")
        sides = []
        for child in children:
            sides.append(Side(child.ask("settle"), [], []))
            child.ask("warm up")
        order = list(zip(children, sides, strict=True))
        for _ in range(rounds):
            for child, side in order:
                side.turns_s.append(child.ask("turn"))
        for child, side, sources in zip(children, sides, versions, strict=True):
            if fallbacks := fallbacks_in(child.ask("report")):
                raise SystemExit(f"{model} fell back in {sources}: {'; '.join(fallbacks)}")
            if compares_losses:
                side.losses.extend(child.ask("deterministic losses"))
    return sides


def race(model: str, versions: list[Path], options: argparse.Namespace) -> list[list[Side]]:
    """For each pair, the sides in the order of `versions`. They take turns at going first."""
    pairs: list[list[Side]] = []
    began = time.perf_counter()
    while True:
        first, compares_losses = len(pairs) % len(versions), options.deterministic and not pairs
        sides = race_once(model, versions[first:] + versions[:first], options.rounds, options.warm_up, compares_losses)
        pairs.append(sides[-first:] + sides[:-first])
        spent_s = time.perf_counter() - began
        steps = ", ".join(f"{median(side.turns_s) * 1e3:.3f}" for side in pairs[-1])
        print(f"{model}, pair {len(pairs)}, after {spent_s:.0f} s: {steps} ms", file=sys.stderr, flush=True)
        if len(pairs) >= options.pairs and spent_s + spent_s / len(pairs) > options.seconds:
            return pairs


def ratios_in(pairs: list[list[Side]]) -> list[list[float]]:
    """By column, the ratio in each pair: the step and the settling, against each other version."""
    columns = []
    for other in range(1, len(pairs[0])):
        columns.append([ratio_of_turns(sides[0].turns_s, sides[other].turns_s) for sides in pairs])
        columns.append([sides[0].settling_s / sides[other].settling_s for sides in pairs])
    return columns


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--version", default=str(ROOT), help="the version that is judged; by default this checkout")
    add("--against", nargs="+", default=[_RELEASE], help="each gets its own columns, and a process beside every pair")
    add("--models", nargs="+", choices=list(WORKLOADS), default=list(MODELS))
    add("--pairs", type=int, default=3, help="the fewest for a model")
    add("--seconds", type=float, default=60, help="a model gets more pairs as long as all of them fit in this time")
    add("--rounds", type=int, default=8, help="the turns of each process")
    add("--warm-up", type=int, default=60, help="untimed calls after settling, in which close races end")
    add("--deterministic", action="store_true", help="also compare the first losses in that mode, bit for bit")
    options = parser.parse_args()
    if options.pairs < 2 or options.rounds < 1:
        parser.error("an interval needs at least two pairs, of at least one round")
    return options


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> None:
    options, models, notes = parse_options(), [], []
    with contextlib.ExitStack() as stack:
        versions = [stack.enter_context(sources_of(name)) for name in (options.version, *options.against)]
        print(f"{processor()[0]}; torch {torch.__version__}, {torch.get_num_threads()} threads.")
        print(f"Times of {options.version} over the other's, with 95% intervals. Below 1 is faster.\n")
        headings = [f"{what} / {Path(name).name or name}" for name in options.against for what in ("step", "settling")]
        print_row("model", "pairs", "step ms", *headings)
        print_row("---", *["---:"] * (2 + len(headings)))
        for model in options.models:
            pairs = race(model, versions, options)
            models.append(ratios_in(pairs))
            step_s = median(median(sides[0].turns_s) for sides in pairs)
            print_row(model, len(pairs), f"{step_s * 1e3:.2f}", *map(interval_of, models[-1]))
            if options.deterministic:
                own, *others = (side.losses for side in pairs[0])
                notes.append(f"{model}: {'the same' if all(own == other for other in others) else 'different'}")
    print_row("geometric mean", "", "", *(interval_of(*column) for column in zip(*models, strict=True)))
    if notes:
        print(f"\nThe first {_DETERMINISTIC_STEPS} losses in deterministic mode. {'; '.join(notes)}.")


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
