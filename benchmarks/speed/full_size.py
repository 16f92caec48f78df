"""ResNet-50 at 224 pixels and BERT-base at 128 tokens, in batches of 8, against eager. Run nothing else meanwhile."""

from typing import Any

import torch

from benchmarks.measuring.arms import Tuning, interleave, plain_loop, scheduled, settle
from benchmarks.measuring.harness import empty_cache, in_child, print_table, serve_if_child
from benchmarks.measuring.limits import ArithmeticLimit
from benchmarks.workloads.models import FULL_SIZE

_ROUNDS = 7


def race(model: str) -> dict[str, Any]:
    workload = FULL_SIZE[model]()
    auto = scheduled(workload, "auto")
    steps, settling_s = settle(auto)
    has_images = any(parameter.dim() == 4 for parameter in workload.model.parameters())
    arms = {
        "eager": plain_loop(workload, Tuning()),
        "tuned": plain_loop(workload, Tuning(True, has_images, torch.get_num_threads())),
        "auto": auto,
        "limit": ArithmeticLimit(workload),
    }
    seconds = interleave(arms, _ROUNDS)
    assert auto.step.report().to_dict()["scheduled_fraction"] == 1
    return {
        "eager ms": seconds["eager"] * 1e3,
        "tuned": seconds["eager"] / seconds["tuned"],
        "auto": seconds["eager"] / seconds["auto"],
        "auto / arithmetic limit": seconds["limit"] / seconds["auto"],
        "steps to settle": steps,
        "settling s": settling_s,
    }


if __name__ == "__main__":
    serve_if_child({"race": race})
    with empty_cache("OPWEAVE_CACHE"):
        print_table({model: in_child("race", model) for model in FULL_SIZE}, means=["tuned", "auto"])
