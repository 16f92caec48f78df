"""Runs generated programs in eager and through opweave. Status 1 if one fails, or if too few are scheduled."""

import argparse
import os
import sys
import tempfile
import time

from generator.campaign import Tally, run_campaign
from generator.program import FRONT_ENDS
from generator.replay import save
from generator.writing import generate

PROGRAMS_BETWEEN_LINES = 25


def parsed_arguments():
    parser = argparse.ArgumentParser(prog="python -m generator", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000, help="how many programs")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds instead")
    parser.add_argument("--workers", type=int, default=2, help="how many processes")
    parser.add_argument("--front-ends", nargs="+", choices=FRONT_ENDS, default=FRONT_ENDS)
    parser.add_argument("--failures", default="generated-failures", help="the folder for failing programs")
    parser.add_argument("--no-shrinking", action="store_true", help="save failing programs as they are")
    parser.add_argument("--show", action="store_true", help="print the programs, and run nothing")
    return parser.parse_args()


def main():
    options = parsed_arguments()
    seeds = options.seeds or range(options.first, options.first + options.count)
    if options.show:
        print(*(generate(seed).source(front_end) for seed in seeds for front_end in options.front_ends), sep="\n")
        return 0
    tally, began = Tally(), time.monotonic()
    for outcomes, failure in run_campaign(seeds, options.workers, options.front_ends, not options.no_shrinking):
        tally.add(outcomes)
        if failure:
            failing = ", ".join(outcome.front_end for outcome in outcomes if outcome.problem)
            print(f"{failure}\n    fails through {failing}; saved as {save(failure, options.failures)}", flush=True)
        if tally.programs % PROGRAMS_BETWEEN_LINES == 0 or tally.programs == len(seeds):
            print(f"{time.monotonic() - began:.0f} s: {tally}", flush=True)
    if not tally.is_mostly_scheduled:
        print("Fewer than half of the programs ran on the native executor.")
    return 1 if tally.failed or not tally.is_mostly_scheduled else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("OPWEAVE_CACHE", cache)
        sys.exit(main())
