"""Predicted against measured peak memory, for each strategy, on ranks of this machine.

The measured figure is the fullest rank's peak resident size while it trains, above what it had after a tiny step.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
from cluster_models import dense
from cluster_runs import command
from models import Workload
from testbed import Testbed
from two_ranks import shared_cache

import opweave

_WIDTH, _BATCH, _MICROBATCHES, _MOST_CALLS = 1536, 256, 4, 70
_MIB = 2**20
CASES = {  # Ranks, the strategy, and the flags that predict it.
    "single": (1, None, "all-reduce --workers 1"),
    "all-reduce": (2, opweave.DataParallel(), "all-reduce --workers 2"),
    "deferred": (2, opweave.DataParallel(defer_updates=True), "all-reduce --workers 2 --defer-updates"),
    "sharded": (2, opweave.DataParallel(shard_optimizer=True), "all-reduce --workers 2 --shard-optimizer"),
    "pipeline": (2, opweave.Pipeline(_MICROBATCHES), f"pipeline --workers 2 --microbatches {_MICROBATCHES}"),
    "sync-ps": (3, opweave.ParameterServer(asynchronous=False), "sync-ps --workers 2"),
    "async-ps": (3, opweave.ParameterServer(), "async-ps --workers 2"),
}


def _status_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _step_of(workload: Workload, strategy: object = None) -> opweave.TrainStep:
    optimizer = torch.optim.Adam(workload.model.parameters())
    return opweave.TrainStep(workload.model, optimizer, workload.loss_fn, parallel=strategy, strict=True)


def train(name: str, folder: Path) -> None:
    with _step_of(tiny := dense(8, 16)) as step:
        while not step.settled:
            step(*tiny.make_batch())
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before_bytes = _status_bytes("VmRSS")
    workload = dense(_BATCH * (_MICROBATCHES if name == "pipeline" else 1), _WIDTH)
    with _step_of(workload, CASES[name][1]) as step:
        if step.is_server:
            step.serve()
        else:
            torch.manual_seed(0)
            for _ in range(_MOST_CALLS):
                step(*workload.make_batch())
                if step.settled:
                    break
        (folder / f"{name}-{os.environ['RANK']}.txt").write_text(str(_status_bytes("VmHWM") - before_bytes))
        if name == "single":
            step.save_profile(folder / "profile.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = dict.fromkeys(["single", *parser.parse_args().cases])
    print("| strategy | measured MiB, by rank | predicted | error |\n|---|---:|---:|---:|")
    with shared_cache(), tempfile.TemporaryDirectory() as folder:
        for name in names:
            ranks, _, flags = CASES[name]
            with Testbed(ranks) as testbed:
                testbed.run([sys.executable, __file__, "--as-rank", name, folder])
            peaks = [json.loads(Path(folder, f"{name}-{rank}.txt").read_text()) / _MIB for rank in range(ranks)]
            (point,) = command("predict", Path(folder, "profile.json"), "--strategy", *flags.split())["points"]
            predicted, listed = point["peak_bytes"] / _MIB, ", ".join(f"{peak:.0f}" for peak in peaks)
            print(f"| {name} | {listed} | {predicted:.0f} | {predicted / max(peaks) - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    train(sys.argv[2], Path(sys.argv[3])) if sys.argv[1:2] == ["--as-rank"] else main()
