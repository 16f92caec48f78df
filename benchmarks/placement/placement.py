"""Placement's figures. Makespans are simulated; the times of `speed` are measured.

python benchmarks/placement/placement.py auto DATA [--contention]   auto against HEFT on real graphs
python benchmarks/placement/placement.py pairs DATA                 the paper's 18 pairs
python benchmarks/placement/placement.py optimum                    auto against CP-SAT on small graphs
python benchmarks/placement/placement.py speed                      HEFT against anrg-saga, and the simulator's growth
"""

import argparse
import gc
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean, median

from benchmarks.placement.placement_cases import instance_of, papers_cluster, random_graph, real_cases
from benchmarks.placement.placement_peers import optimum_s, saga_heft
from opweave.core.check import check_placement
from opweave.core.cluster import Cluster, Link
from opweave.core.graph import Graph
from opweave.planners.names import PARTITIONERS, SCHEDULERS
from opweave.planners.placement.instance import Instance
from opweave.planners.placement.placer import Placer
from opweave.planners.placement.search import Effort, search
from opweave.simulator.simulate import simulate


def auto(options: argparse.Namespace) -> None:
    ratios = []
    print("| graph | operators | HEFT | auto | lower bound | auto / HEFT |")
    for name, instance in real_cases(options.data, options.contention):
        placer = Placer(instance)
        found = search(placer, effort=Effort(options.budget))
        check_placement(instance.graph, instance.costs, found.plan, instance.cluster)
        times = placer.place("heft").makespan_s, found.makespan_s, placer.bound.seconds
        ratios.append(times[1] / times[0])
        cells = " | ".join(f"{seconds:.4g}" for seconds in times)
        print(f"| {name} | {len(instance.graph.ops):,} | {cells} | {ratios[-1]:.3f} |", flush=True)
    print(f"geometric mean {geometric_mean(ratios):.3f}")


def pairs(options: argparse.Namespace) -> None:
    """Speed-up over hash + fifo, as a geometric mean over the TensorFlow graphs and five clusters for each."""
    gains = defaultdict(list)
    for seed in range(5):
        for _, instance in real_cases(options.data, seed=seed):
            if instance.devices == 50:
                placements = Placer(instance).every_pair()
                for one in placements:
                    gains[one.partitioner, one.scheduler].append(placements[0].makespan_s / one.makespan_s)
    print("| partitioner |", " | ".join(SCHEDULERS), "|")
    for partitioner in PARTITIONERS:
        cells = (f"{geometric_mean(gains[partitioner, scheduler]):.2f}" for scheduler in SCHEDULERS)
        print(f"| {partitioner} |", " | ".join(cells), "|")


def optimum(options: argparse.Namespace) -> None:
    gaps, heft_gaps, proofs = [], [], 0
    for seed in range(20):
        count, devices = (10, 15, 20, 25, 30)[seed % 5], 2 + seed % 3
        placer = Placer(instance_of(random_graph(count, seed, reach=10), papers_cluster(seed, devices)))
        found = search(placer, effort=Effort(options.budget))
        best_s, proven = optimum_s(placer.instance, 60, found.plan)
        gaps.append(found.makespan_s / best_s - 1)
        heft_gaps.append(placer.place("heft").makespan_s / best_s - 1)
        proofs += proven
        print(f"{count} operators, {devices} devices: {gaps[-1]:+.2%}", "" if proven else "(not proven)", flush=True)
    print(f"auto {fmean(gaps):+.2%}, worst {max(gaps):+.2%}; HEFT {fmean(heft_gaps):+.2%}; {proofs} of 20 proven")


def seconds_of(work: Callable[[], object]) -> float:
    gc.collect()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def fresh(instance: Instance) -> Instance:
    """With nothing cached, so that building its arrays is timed too."""
    return Instance(Graph(instance.graph.ops), instance.costs, replace(instance.cluster))


def speed(_: argparse.Namespace) -> None:
    for label, cluster in (
        ("50 devices, no contention", papers_cluster(0)),
        ("8 devices, contention", Cluster.uniform(8, Link(10))),
        ("50 devices, contention", Cluster.uniform(50, Link(1))),
    ):
        runs = {}
        for count in (100_000, 10_000, 1_000_000):
            instance = instance_of(random_graph(count, 0), cluster)
            plan = Placer(instance).place("hash", "fifo").plan
            runs[count] = lambda one=instance, plan=plan: simulate(Graph(one.graph.ops), one.costs, plan, one.cluster)
        rounds = [{count: seconds_of(run) for count, run in runs.items()} for _ in range(3)]
        for count, run in sorted(runs.items()):
            tracemalloc.start()
            run()
            peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            print(f"{label}: {count:,} in {median(one[count] for one in rounds):.3f} s, {peak_mib:.0f} MiB", flush=True)
    instance = instance_of(random_graph(5000, 0), papers_cluster(0))
    ours_s = Placer(instance).place("heft").makespan_s
    before = [seconds_of(lambda: Placer(fresh(instance)).place("heft")) for _ in range(3)]
    theirs_s, their_time_s = saga_heft(instance)
    our_time_s = median(before + [seconds_of(lambda: Placer(fresh(instance)).place("heft")) for _ in range(3)])
    print(f"HEFT, 5,000 on 50: {our_time_s:.3f} s against {their_time_s:.0f} s; makespans {ours_s / theirs_s:.3f} to 1")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (auto, pairs, optimum, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of public graphs; see docs/benchmarks.md")
    parser.add_argument("--budget", type=float, default=15.0)
    parser.add_argument("--contention", action="store_true")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
