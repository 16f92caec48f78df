"""Predicted against measured step times of language models on 2 to 512 GPUs, leaving one model out.

python benchmarks/prediction/language_models.py DATA, where DATA holds vtrain/ and llm-foundry/. A model is a width and
a depth. Costs are fitted to some runs of the other models, drawn at random, and several draws are scored together.
"""

import argparse
import csv
import json
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from benchmarks.measuring.accuracy import Outcome, print_accuracy
from opweave.formats.cluster_file import parse_cluster
from opweave.formats.past_runs import PastRun, read_past_runs
from opweave.predict.decoder.fit import fit_gpu_costs, model_of_run
from opweave.predict.point import Point
from opweave.predict.site import Site

Row = dict[str, Any]
_NEAR_THE_BEST = 1.05


def vtrain_run(row: Row) -> tuple[Row, Row]:
    """Its config, and its columns as a past run."""
    config = {"model_type": "gpt2", "n_embd": row["hidden"], "n_layer": row["layers"], "n_head": row["heads"]}
    batches = row["global_batch"] // row["microbatch"]
    return config | {"n_positions": row["sequence_length"]}, {
        "strategy": "pipeline",
        "steps_per_s": batches / row["step_ms"] * 1e3,
        "microbatches": batches // row["data_parallel"],
        "replicas": row["data_parallel"],
        "tensor_parallel": row["tensor_parallel"],
        "recompute": True,
        "plain_attention": True,
    }


def foundry_run(row: Row) -> tuple[Row, Row]:
    return {"model_type": "mpt", "d_model": row["hidden"], "n_layers": row["layers"], "n_heads": row["heads"]}, {
        "strategy": "all-reduce",
        "steps_per_s": row["tokens_per_s"] / row["microbatch"] / row["sequence_length"],
        "accumulate": row["accumulate"],
        "shard_gradients": True,
        "shard_weights": row["sharding"] == "FULL_SHARD",
        "recompute": row["recompute"],
    }


class Table(NamedTuple):
    converted: Callable[[Row], tuple[Row, Row]]
    cluster: str


_A100S = '[network]\nbandwidth = "800Gbit/s"\n[[device]]\nkind = "a100-80gb"\ncount = 512\nper_host = 8'
TABLES = {
    "vtrain/one_host.csv": Table(vtrain_run, _A100S),
    "vtrain/many_hosts.csv": Table(vtrain_run, _A100S),
    "llm-foundry/h100.csv": Table(foundry_run, '[[device]]\nkind = "h100"\ncount = 512\nper_host = 8'),
}


def write_past_runs(data: Path, name: str, folder: Path) -> Path:
    """The table as `calibrate --from` reads it, with a config beside it for each model."""
    lines = []
    for texts in csv.DictReader((data / name).read_text().splitlines()):
        row = {key: text if key in ("model", "sharding") else json.loads(text) for key, text in texts.items()}
        config, columns = TABLES[name].converted(row)
        (folder / (file := f"{row['hidden']}x{row['layers']}.json")).write_text(json.dumps(config))
        sizes = {"workers": row["gpus"], "batch_size": row["microbatch"], "sequence_length": row["sequence_length"]}
        lines.append({"profile": file} | sizes | columns)
    with (path := folder / "runs.csv").open("w", newline="") as sheet:
        writer = csv.DictWriter(sheet, list(lines[0]))
        writer.writeheader()
        writer.writerows(lines)
    return path


def left_out(runs: Sequence[PastRun], name: str, known: int, seed: int) -> dict[PastRun, Point]:
    points, cluster = {}, parse_cluster(TABLES[name].cluster)
    for model in dict.fromkeys(run.model for run in runs):
        others, site = [run for run in runs if run.model != model], Site(cluster)
        if known:
            drawn = random.Random(f"{model} {seed}").sample(others, min(known, len(others)))
            calibration = fit_gpu_costs(drawn, cluster).calibration
            site = Site(replace(cluster, network=calibration.network), calibration)
        points |= {run: model_of_run(run, site).predict() for run in runs if run.model == model}
    return points


def outcome_of(run: PastRun, point: Point) -> Outcome:
    """In seconds for a micro-batch, which err as a step's do."""
    return Outcome(1 / run.steps_per_s, 1 / point.steps_per_s, [1 / rate for rate in reversed(point.interval)])


def losses_of_first_choices(points: dict[PastRun, Point]) -> list[float]:
    """For each job that was measured in several splits: the predicted best one's real time over the best real time."""
    jobs = defaultdict(list)
    for run, point in points.items():
        size = run.training.batch_size
        job = run.model, run.workers, run.training.sequence_length, point.batches_per_update * size
        jobs[job].append((point.steps_per_s * size, run.steps_per_s * size))
    return [max(real for _, real in splits) / max(splits)[1] for splits in jobs.values() if len(splits) > 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--runs", nargs="+", type=int, default=[0, 6, 24], help="how many are in the fit")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    options, groups = parser.parse_args(), defaultdict(list)
    for name in options.tables:
        with tempfile.TemporaryDirectory() as folder:
            runs, _ = read_past_runs(write_past_runs(options.data, name, Path(folder)))
        for known in options.runs:
            title, losses, fitting = f"{name}, {known} runs", [], []
            for seed in range(options.first_seed, options.first_seed + (options.draws if known else 1)):
                points = left_out(runs, name, known, seed)
                groups[title] += [outcome_of(run, point) for run, point in points.items()]
                losses += losses_of_first_choices(points)
                fitting += [point.fits for point in points.values()]
            near = f"{mean(loss <= _NEAR_THE_BEST for loss in losses):.0%} of {len(losses)}" if losses else "none of 0"
            print(f"{title}: {mean(fitting):.1%} fit; the first choice is within 5% in {near} jobs.", flush=True)
    print_accuracy(groups)


if __name__ == "__main__":
    main()
