import json
import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from placements import assert_possible, cases, op, placer_of

from opweave import OpweaveError
from opweave.core.check import check_placement
from opweave.core.cluster import Cluster, Device, Link
from opweave.formats.records import FileInput
from opweave.planners.names import PARTITIONERS
from opweave.planners.placement.search import Effort, search
from opweave.simulator.simulate import simulate


def cluster_of(*speeds, bandwidth=np.inf, memory=None):
    sizes = memory or [np.inf] * len(speeds)
    devices = tuple(Device(f"d{n}", n, "cpu", speed, sizes[n]) for n, speed in enumerate(speeds))
    return Cluster(devices, Link(bandwidth), False)


def devices_of(placement):
    return placement.plan.devices.tolist()


@given(cases())
def test_every_planner_gives_a_valid_plan_whose_replay_is_its_timeline(case):
    placer = placer_of(*case)
    instance, pairs = placer.instance, placer.every_pair()
    auto = search(placer, effort=Effort(iterations=300))
    assert auto.makespan_s <= min(pair.makespan_s for pair in pairs)
    for placement in (*pairs, auto, search(placer, "msr", Effort(iterations=100))):
        check_placement(instance.graph, instance.costs, placement.plan, instance.cluster)
        assert_possible(*case, instance.graph, placement.timeline)
        replay = simulate(instance.graph, instance.costs, placement.plan, instance.cluster)
        assert replay.end_s == pytest.approx(placement.timeline.end_s)
        assert placer.bound.seconds <= placement.makespan_s + 1e-9


def test_heft_gives_the_published_schedule(data):
    example = json.loads((data / "heft/topcuoglu2002.json").read_text())
    ops = [
        op(
            name,
            dict(zip(("p1", "p2", "p3"), map(float, costs), strict=True)),
            *(FileInput(str(one), size) for one, other, size in example["edges_src_dst_comm"] if str(other) == name),
        )
        for name, costs in example["cost_on_p1_p2_p3"].items()
    ]
    cluster = Cluster(tuple(Device(f"p{n}", n, f"p{n}") for n in (1, 2, 3)), Link(1), False)
    timeline = placer_of(ops, cluster).place("heft").timeline
    rows = [[lane[0] + 1, *span] for lane, *span in zip(timeline.lanes, timeline.start_s, timeline.end_s, strict=True)]
    assert rows == list(example["heft"]["proc_start_end"].values())
    assert timeline.makespan_s == 80


def test_hash_deals_groups_first_and_skips_what_is_infeasible():
    ops = [op("a"), op("b", colocate="g"), op("c", memory_bytes=5), op("d", colocate="g"), op("e")]
    assert devices_of(placer_of(ops, cluster_of(1, 1, 1, memory=[9, 9, 1])).place("hash")) == [1, 0, 0, 0, 1]


def test_batch_split_gives_the_highest_ranks_to_the_fastest():
    ops = [op(name, seconds) for name, seconds in zip("abcdef", (1, 6, 2, 5, 3, 4), strict=True)]
    assert devices_of(placer_of(ops, cluster_of(1, 3, 2)).place("batch-split")) == [0, 1, 0, 1, 2, 2]


def test_critical_path_takes_the_fastest_device_and_the_rest_go_to_the_least_loaded():
    """a --> b is critical; c and d stand alone."""
    ops = [op("a", 9), op("b", 9, "a"), op("c", 5), op("d", 4)]
    assert devices_of(placer_of(ops, cluster_of(1, 3, 2)).place("critical-path")) == [1, 1, 2, 0]


@pytest.mark.parametrize("partitioner", ["mite", "dfs"])
def test_two_chains_stay_whole_on_a_device_each(partitioner):
    ops = [op(f"{chain}{n}", 1, *[f"{chain}{n - 1}"] * (n > 0), output_bytes=5) for chain in "ab" for n in range(3)]
    ops.append(op("longer", 9))
    assert devices_of(placer_of(ops, cluster_of(1, 1, 1, bandwidth=1)).place(partitioner))[:6] in (
        [0, 0, 0, 1, 1, 1],
        [1, 1, 1, 2, 2, 2],
    )


@pytest.mark.parametrize(("scheduler", "first"), [("fifo", "early"), ("pct", "long"), ("msr", "wanted")])
def test_each_scheduler_takes_its_own_favourite(scheduler, first):
    """Device 0 is busy while three become ready: one soonest, one with a long path, one that two others await."""
    ops = [op("busy", 100), op("tick", 1), op("tock", 1, "tick"), op("early", 1, "tick")]
    ops += [op("long", 50, "tock"), op("wanted", 1, "tock"), op("x", 1, "wanted"), op("y", 1, "wanted")]
    placement = placer_of(ops, cluster_of(1, 1)).scheduled("hand", np.array([0, 1, 1, 0, 0, 0, 1, 1]), scheduler)
    assert ops[placement.timeline.start_s.index(100)].name == first


def test_a_seed_and_an_iteration_count_repeat_a_search():
    chance = random.Random(0)
    ops = []
    for number in range(60):
        inputs = [f"op{earlier}" for earlier in chance.sample(range(number), min(number, 2))]
        ops.append(op(f"op{number}", chance.uniform(1, 100), *inputs, output_bytes=chance.randint(1, 100)))
    cluster = replace(cluster_of(10, 30, 50, 70, 90, bandwidth=35), contention=True)

    def run(seed):
        return search(placer_of(ops, cluster), effort=Effort(0, 3000, seed)).plan

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize(("count", "partitioner"), list(product((9, 60), PARTITIONERS)))
def test_memory_with_not_a_byte_to_spare_is_packed(count, partitioner):
    chance = random.Random(count)
    sizes = [chance.randint(10, 200) for _ in range(count)]
    placer = placer_of(
        [op(f"op{n}", memory_bytes=size) for n, size in enumerate(sizes)],
        cluster_of(1, 2, 3, memory=[sum(sizes[first::3]) for first in range(3)]),
    )
    instance = placer.instance
    check_placement(instance.graph, instance.costs, placer.place(partitioner).plan, instance.cluster)


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([op("a", {"tpu": 1}, colocate="g")], "group 'g'.*kind tpu, but the cluster has only cpu"),
        ([op("a", {"cpu": 1}, colocate="g"), op("b", {"gpu": 1}, colocate="g")], "'g'.*'b' needs gpu.*'a' needs cpu"),
        ([op(name, memory_bytes=6, colocate="g") for name in "ab"], "group 'g'.*needs 12 B of memory.*has 10 B"),
        ([op(name, memory_bytes=7) for name in "abc"], "21 B of memory on the cpu devices, which have 20 B"),
        ([op(name, memory_bytes=6) for name in "abc"], "'c': there is no way.*6 B of memory"),
    ],
)
def test_an_impossible_placement_names_what_is_lacking(ops, message):
    with pytest.raises(OpweaveError, match=message):
        placer_of(ops, cluster_of(1, 1, memory=[10, 10])).place("heft")
