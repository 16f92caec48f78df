"""A pipeline on two ranks, one of which shares its core with a busy process. Run nothing else meanwhile."""

import argparse
import subprocess
import sys
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from benchmarks.measuring.two_ranks import interleave_blocks, on_two_ranks, serve_if_rank, shared_cache
from benchmarks.ranks.pipelines import opweave_arm, transformer_blocks


def measure(microbatches: int, rows: int, rounds: int) -> dict[str, Any]:
    workload = transformer_blocks(small=False, rows=rows)
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if dist.get_rank() == 1 else None
    try:
        arms = {name: opweave_arm(workload, microbatches, "auto") for name in ("by speed", "even")}
        with patch("opweave.distributed.pipeline.dry_profile.measure_speeds", return_value=()):
            arms["even"].step(*workload.make_batch())
        seconds = interleave_blocks(arms, rounds, steps=3)
    finally:
        if rival:
            rival.kill()
            rival.wait()
    return {name: {"seconds": seconds[name], **arm.step.report().to_dict()["parallel"]} for name, arm in arms.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    with shared_cache():
        arms = on_two_ranks(None, **vars(parser.parse_args()))
    for name, facts in arms.items():
        stages = list(zip(facts["stages"], facts["stage_ranks"], strict=True))
        layers = [sum(len(stage) for stage, owner in stages if owner == rank) for rank in range(2)]
        speeds = [round(speed / facts["speeds"][0], 2) for speed in facts["speeds"]]
        print(f"{name}: {facts['seconds'] * 1e3:.0f} ms a step, with layers {layers} for speeds {speeds}")
    print(f"speed-up: {arms['even']['seconds'] / arms['by speed']['seconds']:.2f}")


if __name__ == "__main__":
    serve_if_rank(measure)
    main()
