"""Compare predictions with real runs on the testbed, as root. Run nothing else meanwhile.

Predictions come from the commands, given a one-process profile and a calibration. Profiles, calibrations and
measurements are kept in FOLDER, and are not made again while they are there.
"""

import argparse
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

from cluster_runs import Run, command, measure, save_calibration, save_profile
from two_ranks import shared_cache
from waiting_models import BATCH, WAITING_MODELS

LINKS_MBIT = (100, 300)
STRATEGIES = ("async-ps", "sync-ps", "all-reduce")
ADVICE_CASES = (("resnet", 300, 6), ("transformer", 20, 6), ("vgg", 20, 1))  # Model, Mbit/s, global batch.
_ADVICE_HOSTS = 3
_STEP = "step = opweave.TrainStep(model, optimizer, loss_fn, parallel=opweave.{})"


class Bench:
    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._seconds = folder, seconds
        self.predicted = cache(self._predicted)

    def profile(self, model: str) -> Path:
        if not (path := self._folder / f"{model}.json").exists():
            save_profile(model, path)
        return path

    def calibration(self, mbit: float) -> Path:
        if not (path := self._folder / f"{mbit:g}mbit.json").exists():
            save_calibration(mbit * 1e6 / 8, path)
        return path

    def measured(self, name: str, runs: list[Run]) -> Iterator[tuple[Run, float, int, float]]:
        """Each turn's run, Mbit/s, workers and calls a second."""
        if not (path := self._folder / f"{name}-measured.json").exists():
            for run in runs:
                self.profile(run.model)
            path.write_text(json.dumps(measure(runs)))
        for run, rates in zip(runs, json.loads(path.read_text()), strict=True):
            for (bytes_per_s, workers), rate in zip(run.turns, rates, strict=True):
                yield run, round(bytes_per_s * 8 / 1e6), workers, rate

    def _predicted(self, model: str, mbit: float, *flags: object) -> list[dict[str, Any]]:
        return command("predict", self.profile(model), "--calibration", self.calibration(mbit), *flags)["points"]

    def runs(self, strategy: str) -> Iterator[Run]:
        rates = [mbit * 1e6 / 8 for mbit in LINKS_MBIT]
        for model in WAITING_MODELS:
            for servers in (1, 2) if strategy != "all-reduce" else ():
                code = _STEP.format(f"ParameterServer({servers}, {strategy == 'async-ps'})")
                if strategy == "async-ps":
                    turns = [(rate, workers) for rate in rates for workers in (1, 2, 4, 6)]
                    yield Run(model, servers + 6, code, turns, asynchronous_s=self._seconds)
                for workers in [6 // servers] * (strategy == "sync-ps"):
                    yield Run(model, servers + workers, code, [(rate, workers) for rate in rates])
            for rate, workers in zip(rates * 2, (2, 6, 5), strict=False) if strategy == "all-reduce" else ():
                yield Run(model, workers, _STEP.format("DataParallel()"), [(rate, workers)])

    def scaling(self, strategies: list[str]) -> None:
        errors: dict[str, list[list[float]]] = {}
        print("| strategy | model | Mbit/s | servers | workers | measured | predicted | linear | queueing |")
        for strategy in strategies:
            for run, mbit, workers, rate in self.measured(strategy, list(self.runs(strategy))):
                servers = run.hosts - max(count for _, count in run.turns)
                flags = ("--strategy", strategy, "--workers", "1-6", "--servers", servers or 1)
                point = self.predicted(run.model, mbit, *flags)[workers - 1]
                own = [point[f"{kind}steps_per_s"] / rate - 1 for kind in ("", "linear_", "queueing_")]
                for name in (strategy, "all"):
                    errors.setdefault(name, []).append(list(map(abs, own)))
                cells = " | ".join(f"{error:+.1%}" for error in own)
                print(f"| {strategy} | {run.model} | {mbit} | {servers} | {workers} | {rate:.2f} | {cells} |")
        print("\n| mean (worst) error | runs | predicted | linear | queueing |")
        for name in (*strategies, "all"):
            cells = " | ".join(f"{mean(column):.1%} ({max(column):.1%})" for column in zip(*errors[name], strict=True))
            print(f"| {name} | {len(errors[name])} | {cells} |")

    def order(self) -> None:
        orders, mbit = ("auto", "reverse"), LINKS_MBIT[0]
        runs = [
            Run(model, 2, _STEP.format(f"ParameterServer(order={order!r})"), [(mbit * 1e6 / 8, 1)])
            for model in WAITING_MODELS
            for order in orders
        ]
        rates = [rate for *_, rate in self.measured("order", runs)]
        print("\n| auto / reverse | measured | predicted |")
        for number, model in enumerate(WAITING_MODELS):
            flags = ("--strategy", "async-ps", "--workers", 1, "--order")
            auto, reverse = (self.predicted(model, mbit, *flags, order)[0]["steps_per_s"] for order in orders)
            print(f"| {model} | {rates[2 * number] / rates[2 * number + 1]:.3f} | {auto / reverse:.3f} |")

    def advice(self) -> None:
        """Runs the printed code of each strategy's best option."""
        (cluster := self._folder / "cluster.toml").write_text(f'[[device]]\nname = "cpu"\ncount = {_ADVICE_HOSTS}\n')
        for model, mbit, global_batch in ADVICE_CASES:
            flags = ("--cluster", cluster, "--calibration", self.calibration(mbit), "--global-batch", global_batch)
            firsts: dict[object, dict[str, Any]] = {}
            for option in command("advise", self.profile(model), *flags)["options"]:
                firsts.setdefault((option["strategy"], option["defer_updates"]), option)
            runs = [
                Run(
                    model,
                    option["workers"] + option["servers"],
                    option["code"],
                    [(mbit * 1e6 / 8, option["workers"])],
                    option["batch_per_call"],
                    self._seconds * (option["strategy"] == "async-ps"),
                )
                for option in firsts.values()
            ]
            print(f"\n| {model}, {mbit} Mbit/s, global batch {global_batch} | workers | predicted | measured |")
            for option, (run, _, workers, rate) in zip(
                firsts.values(), self.measured(f"advice-{model}", runs), strict=True
            ):
                sharing = workers if option["strategy"] in ("pipeline", "model-parallel") else 1
                name = option["strategy"] + ", deferred" * option["defer_updates"]
                print(f"| {name} | {workers} | {option['samples_per_s']:.1f} | {rate * run.batch / sharing:.1f} |")


def main() -> None:
    parts = (*STRATEGIES, "order", "advice")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seconds", type=float, default=5, help="how long asynchronous workers are timed")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    bench = Bench(options.folder, options.seconds)
    print(f"Rates are calls a second, of {BATCH} samples each; advice is in samples a second.")
    with shared_cache():
        if strategies := [part for part in options.parts if part in STRATEGIES]:
            bench.scaling(strategies)
        for part in {"order", "advice"}.intersection(options.parts):
            getattr(bench, part)()


if __name__ == "__main__":
    main()
