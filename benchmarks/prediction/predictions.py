"""Compare predictions with real runs on one host and on the testbed's links, as root. Run nothing else meanwhile.

Predictions come from the commands, given a one-process profile and a calibration. Profiles, calibrations and
measurements are kept in FOLDER, and are not made again while they are there.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring.accuracy import Outcome, print_accuracy
from benchmarks.measuring.cluster_runs import STEP, Network, Run, command, measure, save_calibration, save_profile
from benchmarks.measuring.two_ranks import shared_cache
from benchmarks.workloads.cluster_models import BATCHES
from opweave.machine.cores import allowance, processor

_MBIT = 1e6 / 8
_MICROBATCHES, _CROWD = 4, 4
_CALIBRATED_HOSTS = 3
_TIMED_S = 2.5
_WAITING = "vgg"


class Site(NamedTuple):
    network: Network
    model: str


SITES = {
    "one host": Site(Network(), "dense"),
    "jumbo": Site(Network("jumbo", 300 * _MBIT), "convolutional"),
    "strict": Site(Network("strict", 100 * _MBIT), "convolutional"),
    "shallow": Site(Network("shallow", 200 * _MBIT), "dense"),
    "slow": Site(Network("strict", 50 * _MBIT), "small"),
    "held out": Site(Network("jumbo-shallow", 200 * _MBIT), "dense"),
}


class Case(NamedTuple):
    strategy: str
    flags: tuple[object, ...]
    run: Run
    batches_per_call: float = 1  # Profiled ones, for each rank that makes the call.


def cases_of(site: Site) -> Iterator[Case]:
    """Real computing has a core for each worker. Across links a server is mostly idle, and needs none of its own."""
    model, batch = site.model, BATCHES[site.model]
    served, updates = (2, 6) if site.network.bytes_per_s else (1, 20)
    code = STEP.format("ParameterServer()")
    turns = [1, 2, _CROWD] if model == "small" else [served]  # It leaves the cores mostly idle.
    yield Case("async-ps", (), Run(model, max(turns) + 1, code, turns, batch, seconds=_TIMED_S))
    code = STEP.format("ParameterServer(asynchronous=False)")
    yield Case("sync-ps", (), Run(model, served + 1, code, [served], batch, updates))
    yield Case("all-reduce", (), Run(model, 2, STEP.format("DataParallel()"), [2], batch, updates))
    code = STEP.format("DataParallel(shard_optimizer=True)")
    yield Case("all-reduce", ("--shard-optimizer",), Run(model, 2, code, [2], batch, updates))
    run = Run(model, 2, STEP.format(f"Pipeline({_MICROBATCHES})"), [2], batch * _MICROBATCHES, updates // 2)
    yield Case("pipeline", ("--microbatches", _MICROBATCHES), run, _MICROBATCHES / 2)
    if site.network.bytes_per_s and model != "small":
        code = STEP.format("ParameterServer()")
        run = Run(_WAITING, _CROWD + 1, code, [1, _CROWD], BATCHES[_WAITING], seconds=2 * _TIMED_S)
        yield Case("async-ps", (), run)


def _with_profile(run: Run, path: Path, site: Site) -> Run:
    if run.model == _WAITING:
        return run
    return replace(run, profile=str(path), profile_threads=1 if site.network.bytes_per_s else allowance().cores)


def outcomes_at(name: str, folder: Path) -> Iterator[tuple[Case, Outcome]]:
    site = SITES[name]
    cases, waiting = list(cases_of(site)), folder / f"{_WAITING}.json"
    runs = [_with_profile(case.run, folder / f"{name} {number}.json", site) for number, case in enumerate(cases)]
    calibration, measurements = folder / f"{name} calibration.json", folder / f"{name} measured.json"
    if not waiting.exists():
        save_profile(_WAITING, waiting)
    if not calibration.exists():
        save_calibration(site.network, _CALIBRATED_HOSTS if site.network.bytes_per_s else 2, calibration)
    if not measurements.exists():
        measurements.write_text(json.dumps(measure(site.network, runs)))
    for case, run, rates in zip(cases, runs, json.loads(measurements.read_text()), strict=True):
        flags = "--strategy", case.strategy, "--workers", ",".join(map(str, run.turns)), *case.flags
        points = command("predict", run.profile or waiting, "--calibration", calibration, *flags)["points"]
        for point, rate in zip(points, rates, strict=True):
            outcome = Outcome(rate * case.batches_per_call, point["steps_per_s"], point["interval"])
            what = " ".join(map(str, (case.strategy, *case.flags)))
            cells = name, case.run.model, what, point["workers"], f"{outcome.measured:.2f}", f"{outcome.error:+.1%}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            yield case, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES))
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    options.folder.mkdir(exist_ok=True)
    print(f"{processor()[0]}\n| site | model | strategy | workers | batches a second | error |")
    by_site: dict[str, list[Outcome]] = defaultdict(list)
    by_strategy: dict[str, list[Outcome]] = defaultdict(list)
    with shared_cache():
        for name in options.sites:
            for case, outcome in outcomes_at(name, options.folder):
                by_site[name].append(outcome)
                for group in (case.strategy, "all") if name != "held out" else ():
                    by_strategy[group].append(outcome)
    print_accuracy(by_site | dict(sorted(by_strategy.items(), key=lambda item: item[0] == "all")))


if __name__ == "__main__":
    main()
