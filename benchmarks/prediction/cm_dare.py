"""Predicted against measured throughput of parameter servers on CM-DARE's data, leaving one model out.

python benchmarks/prediction/cm_dare.py DATA [--gpu k80], where DATA holds cm-dare/. Costs are fitted to three models'
runs and predict the fourth, of which only the sizes and the 1-worker run are known: that run stands for its profile.
The runs have one server, so no tensor is split; tensors go in arrival order, as in TensorFlow 1.10.
"""

import argparse
import csv
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from opweave.core.arrays import Floats
from opweave.formats.past_runs import PastRun, read_past_runs
from opweave.predict.baselines import mean_value_analysis
from opweave.predict.fit import fit_calibration
from opweave.predict.replay import PastRunPredictor

Method = Callable[[list[PastRun], list[PastRun]], Floats]  # From the runs to fit and the runs to predict.


def converted(folder: Path, gpu: str) -> list[PastRun]:
    models = {row["model"]: row for row in csv.DictReader((folder / "models.csv").read_text().splitlines())}
    lines = ["model,parameter_bytes,tensors,servers,workers,steps_per_s"]
    for row in csv.DictReader((folder / "steps_per_second.csv").read_text().splitlines()):
        if row["gpu"] == gpu:
            sizes = f"{4 * int(models[row['model']]['parameters'])},{models[row['model']]['tensors']}"
            lines.append(
                f"{row['model']},{sizes},{row['parameter_servers']},{row['workers']},{row['steps_per_s_median']}"
            )
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "runs.csv")).write_text("\n".join(lines) + "\n")
        return read_past_runs(path)[0]


def alone(runs: list[PastRun]) -> dict[str, float]:
    return {run.model: run.steps_per_s for run in runs if run.workers == 1}


def opweave(known: list[PastRun], wanted: list[PastRun]) -> Floats:
    return PastRunPredictor(wanted).simulated(fit_calibration(known).calibration)[0]


def linear(known: list[PastRun], wanted: list[PastRun]) -> Floats:
    return np.array([run.workers * alone(wanted)[run.model] for run in wanted])


def queueing(known: list[PastRun], wanted: list[PastRun]) -> Floats:
    """Downlink, server and uplink, with no overlap."""

    def rates(costs: Floats, runs: list[PastRun]) -> Floats:
        result = []
        for run in runs:
            link_s = costs[0] * 1e-9 * run.parameter_bytes
            server_s = costs[1] * 1e-9 * run.parameter_bytes + costs[2] * 1e-4 * run.tensors
            own_s = max(1 / alone(runs)[run.model] - 2 * link_s - server_s, 0.0)
            result.append(mean_value_analysis(run.workers, own_s, [link_s, server_s, link_s]))
        return np.array(result)

    measured = np.array([run.steps_per_s for run in known])
    fits = [
        least_squares(lambda costs: np.log(rates(costs, known) / measured), start, bounds=(0, np.inf))
        for start in ([1, 0.1, 1], [0.1, 1, 1], [1, 1, 0.1])
    ]
    return rates(min(fits, key=lambda fit: fit.cost).x, wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--gpu", choices=["p100", "k80"], default="p100")
    parser.add_argument("--model", action="append", help="Score only this model. May be repeated.")
    arguments = parser.parse_args()
    runs = converted(arguments.data / "cm-dare", arguments.gpu)
    methods: list[Method] = [opweave, queueing, linear]
    models, measured = np.array([run.model for run in runs]), np.array([run.steps_per_s for run in runs])
    errors = np.zeros((len(runs), len(methods)))

    def show(title: str, values: Floats) -> None:
        print(f"| {title} | {' | '.join(f'{value:.1%}' for value in values)} |", flush=True)

    print(f"Mean error on {arguments.gpu}. A model's own 1-worker run stands for its profile, so its error is near 0.")
    print(f"| left out | {' | '.join(method.__name__ for method in methods)} |\n|---|---|---|---|")
    for model in (scored := arguments.model or list(alone(runs))):
        known, wanted = [run for run in runs if run.model != model], [run for run in runs if run.model == model]
        for column, method in enumerate(methods):
            errors[models == model, column] = np.abs(method(known, wanted) / measured[models == model] - 1)
        show(model, errors[models == model].mean(axis=0))
    rows = np.isin(models, scored)
    show("all rows", errors[rows].mean(axis=0))
    show("2 or more workers", errors[rows & [run.workers > 1 for run in runs]].mean(axis=0))
    show("worst row", errors.max(axis=0))


if __name__ == "__main__":
    main()
