"""Placement against the benchmarks' peers and reference figures."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from placements import cases, placer_of

from benchmarks.placement.convert import convert
from benchmarks.placement.placement_cases import four_devices, instance_of, papers_cluster, random_graph
from benchmarks.placement.placement_peers import optimum_s, saga_heft
from opweave.planners.placement.placer import Placer
from opweave.planners.placement.search import Effort, search


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(cases(most_ops=7, most_devices=3))
def test_the_solvers_optimum_lies_between_the_bound_and_auto(case):
    placer = placer_of(case[0], replace(case[1], contention=False))
    best_s, proven = optimum_s(placer.instance, limit_s=20)
    assert proven
    assert placer.bound.seconds <= best_s * 1.001 + 1e-3
    assert search(placer, effort=Effort(iterations=20_000)).makespan_s == pytest.approx(best_s, rel=0.02, abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_heft_agrees_with_saga(seed):
    instance = instance_of(random_graph(80, seed, reach=20), papers_cluster(seed, 6))
    assert Placer(instance).place("heft").makespan_s == pytest.approx(saga_heft(instance)[0], rel=0.05)


@pytest.mark.parametrize(
    ("name", "heft_ms", "bound_ms", "annealed_ms"), [("gnmt", 89, 61, 69), ("resnet50", 412, 285, 388)]
)
def test_pipedream_graphs_give_the_reference_figures(data, name, heft_ms, bound_ms, annealed_ms):
    placer = Placer(instance_of(convert(data / f"pipedream/{name}.graph.txt"), four_devices()))
    assert round(placer.place("heft").makespan_s * 1e3) == heft_ms
    assert round(placer.bound.seconds * 1e3) == bound_ms
    assert search(placer, effort=Effort(iterations=100_000)).makespan_s * 1e3 <= annealed_ms * 1.02
