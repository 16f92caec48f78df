"""A settled call's time outside the executor, against an empty Dynamo call and an earlier commit.

The executor's time is that of the one native call. The empty call has the same guards, and a graph that does nothing.
It is timed in a loop of its own, and also after a real step, which leaves the processor's caches cold.
"""

import argparse
import contextlib
import json
import sys
import time
from collections import defaultdict
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.measuring.arms import Arm, finish_close_races, scheduled, settle
from benchmarks.measuring.harness import print_table
from benchmarks.measuring.versions import ROOT, child_in, sources_of
from benchmarks.workloads.models import MODELS, Workload, square_mlp
from opweave.machine.cores import processor
from opweave.runtime.cpu import executor

WORKLOADS = {"mlp 64": lambda: square_mlp(64), "mlp 256": lambda: square_mlp(256), "mobilenet": MODELS["mobilenet"]}
_VISIT_S = 0.1


class TimedExecutor:
    """Takes the place of the executor's operators, and times those that run a plan."""

    def __init__(self) -> None:
        self.seconds = 0.0
        for name in ("run", "run_bound"):
            if hasattr(torch.ops.opweave, name):  # The release that is compared with has only the first.
                timed = partial(self._timed_run, getattr(torch.ops.opweave, name).default)
                setattr(self, name, SimpleNamespace(default=timed))

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.ops.opweave, name)

    def _timed_run(self, run: Any, *args: Any) -> Any:
        began = time.perf_counter()
        results = run(*args)
        self.seconds = time.perf_counter() - began
        return results


def empty_call(workload: Workload) -> Arm:
    from opweave.capture.dynamo.guards import guarded_graph

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        guarded_graph(module)
        outputs = [torch.zeros(()) for _ in module.graph.output_node().args[0]]
        return lambda *_: outputs

    compiled = torch.compile(workload.loss_fn, backend=backend, fullgraph=True)
    return Arm(partial(compiled, workload.model), workload.make_batch)


def after_each_step(first: Arm, then: Arm) -> Arm:
    def make_batch() -> tuple[torch.Tensor, ...]:
        first.timed_step_s()
        return then.make_batch()

    return Arm(then.step, make_batch)


def serve(name: str, kind: str) -> None:
    """For each line of input, make calls for a while, and answer with their times: in all, and outside the executor."""
    workload, timed = WORKLOADS[name](), SimpleNamespace(seconds=0.0)
    is_empty = kind in ("empty", "cold empty")
    if kind != "empty":
        settle(arm := scheduled(workload, "auto"))
        finish_close_races(arm)
    if is_empty:
        arm = after_each_step(arm, empty_call(workload)) if kind == "cold empty" else empty_call(workload)
        arm.timed_step_s()
    else:
        executor.native = timed = TimedExecutor()
    print("[]", flush=True)
    for _ in sys.stdin:
        calls, began = [], time.perf_counter()
        while len(calls) < 4 or time.perf_counter() - began < _VISIT_S:
            timed.seconds = 0.0
            call_s = arm.timed_step_s()
            if timed.seconds or is_empty:  # Not an eager yardstick.
                calls.append((call_s, call_s - timed.seconds))
        print(json.dumps(calls[1:]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="ebf69e9")
    parser.add_argument("--rounds", type=int, default=40)
    options, rows = parser.parse_args(), {}
    with sources_of(options.commit) as earlier, sources_of(ROOT) as now:
        for name in WORKLOADS:
            calls = defaultdict(list)
            with contextlib.ExitStack() as stack:
                children = {}
                for kind, version in {"earlier": earlier, "now": now, "empty": now, "cold empty": now}.items():
                    children[kind] = stack.enter_context(child_in(version, __file__, name, kind))
                    children[kind].answer()
                for _ in range(options.rounds):
                    for kind, child in children.items():
                        calls[kind] += child.ask()
            whole_s = {kind: median(call_s for call_s, _ in own) for kind, own in calls.items()}
            outside_s = {kind: median(outside for _, outside in own) for kind, own in calls.items()}
            rows[name] = {
                "call µs": whole_s["now"] * 1e6,
                "outside µs": outside_s["now"] * 1e6,
                "empty call µs": whole_s["empty"] * 1e6,
                "outside / empty": outside_s["now"] / whole_s["empty"],
                "outside / cold empty": outside_s["now"] / whole_s["cold empty"],
                "outside / earlier": outside_s["now"] / outside_s["earlier"],
                "call / earlier": whole_s["now"] / whole_s["earlier"],
            }
    print(f"{processor()[0]}; earlier is {options.commit}.")
    print_table(rows, means=[])


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
