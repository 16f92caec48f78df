"""Simulated bubbles of `opweave pipeline` on the Zero Bubble paper's profiles, beside the published schedules.

python benchmarks/prediction/pipeline_plans.py FOLDER, where FOLDER holds profiled_times_and_bubble_rates.csv and
zbv_profiled_times.csv. Every figure comes from the whole command in a new process, with an empty Numba cache.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple


class Case(NamedTuple):
    devices: int
    microbatches: int
    times_us: tuple[int, ...]  # Of a layer: forward, input gradient, weight gradient.
    latency_us: int
    saved_bytes: int
    saved_for_weight_bytes: int
    row: dict[str, str]

    def table(self, layers_per_device: int) -> str:
        cells = ",".join(
            map(str, [*(us / 1000 for us in self.times_us), self.saved_bytes, self.saved_for_weight_bytes])
        )
        header = "name,forward_ms,input_grad_ms,weight_grad_ms,saved_bytes,saved_for_weight_bytes\n"
        return header + "".join(f"layer{number},{cells}\n" for number in range(layers_per_device * self.devices))

    def flags(self, forwards_per_device: int) -> list[str]:
        """With room for `forwards_per_device` times `devices` forwards."""
        return [
            f"--devices={self.devices}",
            f"--microbatches={self.microbatches}",
            f"--latency={self.latency_us}us",
            f"--activation-memory={forwards_per_device * self.devices * self.saved_bytes}",
        ]


def read_cases(path: Path) -> list[Case]:
    cases = []
    for row in csv.DictReader(path.read_text().splitlines()):
        devices, microbatches, *times_us, latency_us, hidden, heads = map(int, list(row.values())[:8])
        cases.append(
            Case(devices, microbatches, (*times_us,), latency_us, 34 * hidden + 5120 * heads, 32 * hidden, row)
        )
    return cases


def pytorch_zbv_csv(devices: int, microbatches: int) -> str:
    """The order of ScheduleZBVZeroBubble, which depends on these numbers alone."""
    from torch.distributed.pipelining.schedules import ScheduleZBVZeroBubble

    sizes: Any = SimpleNamespace(pp_group_size=devices, num_stages=2 * devices, _n_microbatches=microbatches)
    rows = (ScheduleZBVZeroBubble._calculate_single_rank_operations(sizes, rank) for rank in range(devices))
    return "".join(",".join(str(action or "") for action in row) + "\n" for row in rows)


def run(table: str, *flags: str, scored: str = "") -> tuple[float, float]:
    """The bubble, and the seconds that the command took."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "layers.csv").write_text(table)
        Path(folder, "order.csv").write_text(scored)
        command = [sys.executable, "-m", "opweave", "pipeline", "layers.csv", "--json", *flags]
        command += ["--score=order.csv"] * bool(scored)
        began = time.perf_counter()
        printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"NUMBA_CACHE_DIR": folder})
        return json.loads(printed)["bubble"], time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print("| devices | micro-batches | 1F1B, published | 1f1b | ZB-1p | auto | ZB-2p | auto | longest command |")
    print("|---" * 9 + "|")
    for case in read_cases(folder / "profiled_times_and_bubble_rates.csv"):
        results = [run(case.table(1), *case.flags(1), "--schedule=1f1b")]
        results += [run(case.table(1), *case.flags(room)) for room in (1, 2)]
        published = (case.row[f"bubble_{name}"] for name in ("1f1b", "zb_1p", "zb_2p"))
        pairs = " | ".join(f"{theirs} | {ours:.4f}" for theirs, (ours, _) in zip(published, results, strict=True))
        print(f"| {case.devices} | {case.microbatches} | {pairs} | {max(took for _, took in results):.1f} s |")
    print("\n| devices | micro-batches | PyTorch's ZBV | auto | command |\n" + "|---" * 5 + "|")
    for case in read_cases(folder / "zbv_profiled_times.csv"):
        theirs, _ = run(case.table(2), *case.flags(2), scored=pytorch_zbv_csv(case.devices, case.microbatches))
        ours, took_s = run(case.table(2), *case.flags(2))
        print(f"| {case.devices} | {case.microbatches} | {theirs:.4f} | {ours:.4f} | {took_s:.1f} s |")


if __name__ == "__main__":
    main()
