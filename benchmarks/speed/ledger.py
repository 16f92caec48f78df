"""Divides each model's settled step into products, other kernels, dispatch, waiting and Python.

Products include convolutions, attention and recurrences. An operator's time counts by its share of the cores, and what
is left of the executor's run is waiting. Of each operator's time, dispatch is as much as a tiny one takes. Python is
all that lies outside that run. Versions take turns, each in a process of its own. Run nothing else meanwhile.
"""

import argparse
import contextlib
import json
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

from benchmarks.measuring.arms import Arm, scheduled, settle
from benchmarks.measuring.harness import print_table
from benchmarks.measuring.versions import ROOT, child_in, sources_of
from benchmarks.speed.releases import WORKLOADS, calls_s, fallbacks_in
from benchmarks.workloads.models import Workload
from opweave.machine.cores import processor

ENTRIES = ("products", "other kernels", "dispatch", "waiting", "Python")
_PRODUCT_WORDS = ("mm", "matmul", "convolution", "attention", "lstm", "gru", "rnn_layer")
_WARM_UP_CALLS, _WARM_UP_S, _HANDOVER_S = 40, 1.0, 0.03
_TINY_LAYERS, _MOST_ATTEMPTS = 32, 50


def is_product(kind: str) -> bool:
    return "+" not in kind and any(word in kind for word in _PRODUCT_WORDS)


def warmed_up(workload: Workload, schedule: str) -> Arm:
    arm = scheduled(workload, schedule)
    settle(arm)
    calls_s(arm, _WARM_UP_CALLS, _WARM_UP_S)
    if fallbacks := fallbacks_in(arm.step.report().to_dict()):
        raise SystemExit(f"It fell back: {'; '.join(fallbacks)}")
    return arm


@cache
def tiny_operator_s() -> float:
    """The mean in a deep network of width 4: products, activations, sums and updates."""
    layers = [layer for _ in range(_TINY_LAYERS) for layer in (torch.nn.Linear(4, 4), torch.nn.Tanh())]
    workload = Workload(torch.nn.Sequential(*layers), lambda model, x: model(x).sum(), lambda: (torch.randn(4, 4),))
    arm, means_s = warmed_up(workload, "serial"), []
    for _ in range(9):
        calls_s(arm, 1, _HANDOVER_S)
        facts = arm.step.report().to_dict()
        means_s.append(facts["makespan_s"] / facts["ops"])
    return median(means_s)


def timed_run(arm: Arm) -> tuple[float, Any]:
    """A call's time, and its run. While plans race, the report keeps the leader's latest run, so others are skipped."""

    def latest_run() -> Any:
        (run,) = arm.step.report().runs
        return run

    for attempt in range(_MOST_ATTEMPTS):
        calls_s(arm, attempt % 3, 0)  # So that the attempts do not fall in step with the race.
        before = latest_run()
        step_s, run = calls_s(arm, 2, _HANDOVER_S)[-1], latest_run()
        arm.timed_step_s()
        if before.timeline.makespan_s != run.timeline.makespan_s != latest_run().timeline.makespan_s:
            return step_s, run
    raise SystemExit("The winning plan never ran twice in a row.")


def one_step(arm: Arm) -> dict[str, dict[str, float]]:
    """Seconds, by entry and by kind of operator."""
    floor_s, (step_s, run) = tiny_operator_s(), timed_run(arm)
    entries, kinds = Counter(dict.fromkeys(ENTRIES, 0.0)), Counter()
    for op, seconds, lane in zip(run.graph.ops, run.timeline.durations_s, run.timeline.lanes, strict=True):
        share, dispatch_s = len(lane) / len(run.topology.cores), min(seconds, floor_s)
        entries["dispatch"] += dispatch_s * share
        entries["products" if is_product(op.type) else "other kernels"] += (seconds - dispatch_s) * share
        kinds[op.type] += seconds * share
    entries["waiting"] = run.timeline.makespan_s - entries.total()
    entries["Python"] = step_s - run.timeline.makespan_s
    return {"entries": entries, "kinds": kinds}


def serve(model: str, schedule: str) -> None:
    torch.manual_seed(0)
    arms: list[Arm] = []

    def prepare() -> float:
        arms.append(warmed_up(WORKLOADS[model](), schedule))
        return tiny_operator_s()

    answers = {"prepare": prepare, "step": lambda: one_step(arms[0])}
    for line in sys.stdin:
        print(json.dumps(answers[line.strip()]()), flush=True)


def medians(steps: Sequence[dict[str, dict[str, float]]], part: str) -> dict[str, float]:
    return {name: median(step[part].get(name, 0.0) for step in steps) for name in steps[-1][part]}


def measure(model: str, versions: Sequence[Path], options: argparse.Namespace) -> list[dict[str, float]]:
    """A row for each version."""
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(child_in(sources, __file__, model, options.schedule)) for sources in versions]
        tiny_s = [child.ask("prepare") for child in children]
        rounds = [[child.ask("step") for child in children] for _ in range(options.rounds)]
    rows = []
    for steps, floor_s in zip(zip(*rounds, strict=True), tiny_s, strict=True):
        entries, kinds = medians(steps, "entries"), Counter(medians(steps, "kinds"))
        for kind, seconds in kinds.most_common(options.kinds):
            print(f"{model}: {seconds * 1e3:8.3f} ms in {kind}", file=sys.stderr)
        in_ms = {f"{name} ms": seconds * 1e3 for name, seconds in entries.items()}
        outside_ms = sum(in_ms.values()) - in_ms["products ms"]
        rows.append(in_ms | {"outside products ms": outside_ms, "a tiny operator us": floor_s * 1e6})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", nargs="+", default=[str(ROOT)], help="commits, or the folders of checkouts")
    parser.add_argument("--models", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--schedule", default="auto")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kinds", type=int, default=0, help="also list this many of the costliest kinds of operator")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        versions = [stack.enter_context(sources_of(name)) for name in options.versions]
        rows = {model: measure(model, versions, options) for model in options.models}
    print(processor()[0])
    for number, name in enumerate(options.versions):
        print(f"\n{name}")
        print_table({model: own[number] for model, own in rows.items()}, means=[])
        if number:
            ratio = geometric_mean(
                own[0]["outside products ms"] / own[number]["outside products ms"] for own in rows.values()
            )
            print(f"\nOutside products, {options.versions[0]} takes {ratio:.2f} of this time.")


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
