"""Runs generated programs on two ranks, under DDP and under DataParallel. Status 1 if one differs."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from job import run_ranks

from generator.on_ranks.judging import outcomes_of
from generator.on_ranks.writing import generate, source_of

PROGRAMS_PER_LAUNCH, LIMIT_PER_PROGRAM_S = 20, 90


def parsed_arguments():
    parser = argparse.ArgumentParser(prog="python -m generator.on_ranks", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500, help="how many programs")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds instead")
    parser.add_argument("--failures", type=Path, default="generated-failures", help="the folder for failing programs")
    parser.add_argument("--show", action="store_true", help="print the programs, and run nothing")
    return parser.parse_args()


def launch(seeds, folder):
    """Returns the outcomes, or None if a rank has crashed or hung."""
    endings = run_ranks(2, outcomes_of, seeds, limit_s=LIMIT_PER_PROGRAM_S * (len(seeds) + 2))
    if ended := [ending.trace or ending.error for ending in endings if ending.error]:
        print(f"A rank has ended among the seeds {seeds}:", *ended, sep="\n", flush=True)
        return None
    for outcome in endings[0].value:
        if outcome.failure:
            folder.mkdir(parents=True, exist_ok=True)
            (path := folder / f"seed_{outcome.program.seed}_on_ranks.py").write_text(source_of(outcome.program))
            print(f"{outcome}\n    saved as {path}", flush=True)
        elif outcome.skipped_because:
            print(outcome, flush=True)
    return endings[0].value


def main():
    options = parsed_arguments()
    seeds = options.seeds or list(range(options.first, options.first + options.count))
    if options.show:
        print(*(source_of(generate(seed)) for seed in seeds), sep="\n")
        return 0
    outcomes, lost = [], 0
    for first in range(0, len(seeds), PROGRAMS_PER_LAUNCH):
        found = launch(seeds[first : first + PROGRAMS_PER_LAUNCH], options.failures)
        outcomes += found or []
        lost += found is None
        compared, scheduled = (
            sum(not each.skipped_because for each in outcomes),
            sum(each.is_scheduled for each in outcomes),
        )
        failed = sum(each.failure is not None for each in outcomes)
        print(f"{len(outcomes)} programs, {compared} compared, {scheduled} scheduled, {failed} failed", flush=True)
    return 1 if lost or any(outcome.failure for outcome in outcomes) else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("OPWEAVE_CACHE", cache)
        sys.exit(main())
