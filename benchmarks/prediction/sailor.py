"""Predicts Sailor's 15 measured plans (OPT-350M on 1 to 32 nodes of four GH200s) from its layer profiles.

python benchmarks/prediction/sailor.py DATA, where DATA holds sailor/. A node's four GPUs work as one through tensor
parallelism, which the profiles include, so a device here is one GPU with its quarter of the weights and of the node's
links. A fitted cost is fitted anew for each plan, on the other 14.
"""

import argparse
import gzip
import json
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from opweave.core.cluster import Cluster, Link
from opweave.core.schedule import Allocation
from opweave.formats.read import read_graph
from opweave.predict.pipeline import PipelineModel
from opweave.predict.point import Job
from opweave.predict.site import Site
from opweave.predict.step import WorkerStep, step_of

MODEL, GPU, GPUS_PER_NODE, ZONE = "OPT-350", "GH-96", "4", "us-central1-a"
FLOAT_BYTES = 4
GRID = np.linspace(0, 1, 21)
MOST_ACTION_S, MOST_TRANSFERS = 0.008, 4


@dataclass(frozen=True)
class Plan:
    """Holds nothing that was measured on the plan itself."""

    step: WorkerStep
    first_layers: tuple[int, ...]
    replicas: int
    microbatches: int
    microbatch_size: int
    crossing_bytes: int  # Between stages, for one micro-batch.

    def predicted_s(self, link: Link, action_s: float = 0.0) -> float:
        stages, site = len(self.first_layers), Site(Cluster.uniform(1, link), action_s=action_s)
        job = Job("pipeline", microbatches=self.microbatches, schedule="1f1b", replicas=self.replicas)
        allocation = Allocation(self.first_layers, tuple(range(stages)))
        point = PipelineModel(self.step, site, job).predict(stages * self.replicas, allocation)
        return point.batches_per_update / point.steps_per_s

    def transfer_s(self, link: Link) -> float:
        return link.transfer_s(self.crossing_bytes) if len(self.first_layers) > 1 else 0.0


def load(path: Path) -> Any:
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def link_of(folder: Path) -> Link:
    """The latency and bandwidth nearest to Sailor's curve, for messages of 4 to 256 MB."""
    curve, _ = load(folder / "multizone_bandwidths_het.json.gz")[ZONE][GPU][GPUS_PER_NODE][ZONE][GPU][GPUS_PER_NODE]
    powers = np.arange(2, 9)
    sizes_bytes = 1e6 * 2.0**powers
    times_s = sizes_bytes / (np.polyval(curve, powers) * 1e9 / int(GPUS_PER_NODE))
    per_byte, latency_s = np.polyfit(sizes_bytes, times_s, 1, w=1 / times_s)
    return Link(1 / per_byte, latency_s)


def plan_of(entry: dict[str, Any], profiles: dict[str, Any], sizes: dict[str, Any]) -> Plan:
    (pipeline,), size = entry["pipeline_list"], entry["mbs"]
    times_s, rows = profiles[str(size)][GPUS_PER_NODE], ["name,forward_ms,backward_ms,parameter_bytes,output_bytes"]
    output_bytes = [sizes[layer]["act_output_floats"] * FLOAT_BYTES * size for layer in map(str, range(len(times_s)))]
    for layer, sent_bytes in enumerate(output_bytes):
        (forward_s, backward_s, _), weights = times_s[str(layer)], sizes[str(layer)]["params_floats"]
        rows.append(f"layer{layer},{forward_s * 1e3:.6f},{backward_s * 1e3:.6f},{weights * FLOAT_BYTES},{sent_bytes}")
    with tempfile.TemporaryDirectory() as folder:
        (table := Path(folder) / "layers.csv").write_text("\n".join(rows))
        # Every layer lists the same update time, whatever its size, so that is one figure for the step.
        step = replace(step_of(read_graph(table)), update_s=times_s["0"][2])
    first_layers, replicas = tuple(stage[0] for stage in pipeline["layers_per_stage"]), pipeline["dp"][0]
    crossing_bytes = max((output_bytes[first - 1] for first in first_layers[1:]), default=0)
    return Plan(step, first_layers, replicas, math.ceil(entry["gbs"] / size / replicas), size, crossing_bytes)


def left_out(errors: np.ndarray) -> np.ndarray:
    """`errors` are by plan and candidate. For each plan, the candidate that is best on all the others."""
    return np.array([np.abs(np.delete(errors, plan, axis=0)).mean(axis=0).argmin() for plan in range(len(errors))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data / "sailor"
    profiles = load(folder / "profiles_tmp.json.gz")[MODEL][GPU]
    sizes, link = load(folder / "llm_info.json")[MODEL][GPUS_PER_NODE], link_of(folder)
    entries = sorted(map(load, sorted(folder.glob("plans/*/*.json"))), key=lambda entry: entry["N"])
    plans, real_s = [plan_of(entry, profiles, sizes) for entry in entries], np.array([each["real"] for each in entries])
    print(f"Each GPU's link: {link.bytes_per_s / 1e9:.1f} GB/s, {link.latency_s * 1e6:.0f} us.")

    # The host's cost for each action: a fixed time, or so many transfers of an activation, as when sends block.
    fits = {
        "seconds": (GRID * MOST_ACTION_S, [1.0] * len(plans)),
        "transfers": (GRID * MOST_TRANSFERS, [plan.transfer_s(link) for plan in plans]),
    }
    columns = {"unfitted": np.array([plan.predicted_s(link) for plan in plans]) / real_s - 1}
    for name, (values, units_s) in fits.items():
        predicted_s = [
            [plan.predicted_s(link, value * unit_s) for value in values]
            for plan, unit_s in zip(plans, units_s, strict=True)
        ]
        errors = np.array(predicted_s) / real_s[:, None] - 1
        chosen = left_out(errors)
        columns[f"fitted {name}"] = errors[np.arange(len(plans)), chosen]
        print(f"Fitted {name} per action: {values[chosen].min():g} to {values[chosen].max():g}.")

    print(f"\n| stages | replicas | micro-batches | measured, s | {' | '.join(columns)} |")
    print("|---" * (4 + len(columns)) + "|")
    for number, plan in enumerate(plans):
        shape = f"{len(plan.first_layers)} | {plan.replicas} | {plan.microbatches} of {plan.microbatch_size}"
        print(f"| {shape} | {real_s[number]:.3f} | {' | '.join(f'{each[number]:+.1%}' for each in columns.values())} |")
    for name, summary in (("mean", np.mean), ("worst", np.max)):
        print(f"| {name} | | | | {' | '.join(f'{summary(np.abs(each)):.2%}' for each in columns.values())} |")


if __name__ == "__main__":
    main()
