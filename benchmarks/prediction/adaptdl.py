"""Predicted against measured DDP step times on AdaptDL's data, leaving one model out.

python benchmarks/prediction/adaptdl.py DATA, where DATA holds adaptdl/. Costs are fitted to two models' runs and
predict the third. Of that, only its size and its step on one GPU are known, and that step is not scored.
"""

import argparse
import csv
from pathlib import Path

from benchmarks.measuring.accuracy import Outcome, print_accuracy
from opweave.core.cluster import Cluster, Device
from opweave.core.units import format_bytes_per_s
from opweave.formats.calibration import Calibration
from opweave.formats.past_runs import PastRun
from opweave.predict.all_reduce import AllReduceModel
from opweave.predict.fit import fit_calibration
from opweave.predict.point import Job
from opweave.predict.replay import step_of_run
from opweave.predict.site import Site
from opweave.predict.uncertainty import with_errors

_TENSORS = {"bert-base": 199, "resnet18": 62, "resnet50": 161}


def read_runs(path: Path) -> list[PastRun]:
    rows = list(csv.DictReader(path.read_text().splitlines()))
    alone_s = {(row["model"], row["batch"]): float(row["step_s"]) for row in rows if row["hosts"] == "1"}
    runs = []
    for line, row in enumerate(rows, 2):
        hosts = tuple(map(int, row["hosts"].split("+")))
        if (workers := sum(hosts)) > 1:
            sizes = {"parameter_bytes": 4 * int(row["parameters"]), "tensors": _TENSORS[row["model"]]}
            own = {"model": row["model"], "compute_s": alone_s[row["model"], row["batch"]], "per_host": hosts}
            runs.append(PastRun(line, workers, workers / float(row["step_s"]), "all-reduce", **sizes, **own))
    return runs


def outcomes_of(runs: list[PastRun], costs: Calibration) -> list[Outcome]:
    """In seconds a step."""
    site, inside = Site(Cluster.uniform(1, costs.network), costs), costs.host_bandwidth_bytes_per_s
    steps = {run.subject: step_of_run(run, run.compute_s) for run in runs}
    models = {subject: AllReduceModel(step, site, Job("all-reduce")) for subject, step in steps.items()}
    outcomes = []
    for run in runs:
        hosts = [host for host, count in enumerate(run.hosts) for _ in range(count)]
        cluster = Cluster(tuple(Device("t4", host, "gpu", host_bytes_per_s=inside) for host in hosts), costs.network)
        point = with_errors(models[run.subject].predict(run.workers, cluster), steps[run.subject], site)
        interval = [run.workers / rate for rate in reversed(point.interval)]
        outcomes.append(Outcome(run.workers / run.steps_per_s, run.workers / point.steps_per_s, interval))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    runs, groups = read_runs(parser.parse_args().data / "adaptdl" / "steps.csv"), {}
    for model in _TENSORS:
        costs = fit_calibration([run for run in runs if run.model != model]).calibration
        print(
            f"Without {model}, the link is {format_bytes_per_s(costs.bandwidth_bytes_per_s)}. {costs.notes[0]}",
            flush=True,
        )
        groups[model] = outcomes_of([run for run in runs if run.model == model], costs)
    print_accuracy(groups | {"all": [outcome for outcomes in groups.values() for outcome in outcomes]})


if __name__ == "__main__":
    main()
