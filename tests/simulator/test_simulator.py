import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from placements import cases, op, placer_of

from opweave.core.cluster import Cluster, Link
from opweave.core.graph import Buffer, Graph, Op
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.formats.records import FileInput
from opweave.simulator import events
from opweave.simulator.simulate import peak_bytes_by_device, simulate
from opweave.simulator.tasks import NONE, Routes, Tasks


def starts(ops, cluster, devices):
    instance = placer_of(ops, cluster).instance
    plan = Plan.on_devices(np.arange(len(ops)), np.array(devices), "hand")
    return simulate(instance.graph, instance.costs, plan, instance.cluster).start_s


def test_a_transfer_takes_latency_plus_bytes_over_bandwidth_and_speed_divides_time():
    cluster = '[network]\nbandwidth=10\nlatency=0.5\n[[device]]\nname="a"\nspeed=2\n[[device]]\nname="b"'
    assert starts([op("x", 4, output_bytes=30), op("y", 1, "x")], cluster, [0, 1]) == [0, 2 + 0.5 + 3]


def test_an_output_travels_once_but_an_input_with_its_own_bytes_travels_too():
    """x --10--> y, z on one device; then with 10 more bytes for z alone."""
    cluster, first = Cluster.uniform(2, Link(10)), [op("x", 1, output_bytes=10), op("y", 0, "x")]
    assert starts([*first, op("z", 0, "x")], cluster, [0, 1, 1]) == [0, 2, 2]
    assert starts([*first, op("z", 0, FileInput("x", 10))], cluster, [0, 1, 1]) == [0, 3, 3]


@pytest.mark.parametrize(("contention", "expected"), [(True, [2, 4]), (False, [1, 3])])
def test_two_senders_share_a_receiver(contention, expected):
    """10 and 30 bytes at 10 a second: halves until the first is through, then the whole link."""
    ops = [op("a", 0, output_bytes=10), op("b", 0, output_bytes=30), op("c", 0, "a"), op("d", 0, "b")]
    assert starts(ops, Cluster.uniform(3, Link(10), contention), [0, 1, 2, 2])[2:] == pytest.approx(expected)


def test_links_are_full_duplex():
    ops = [op("a", 0, output_bytes=10), op("b", 0, output_bytes=10), op("c", 0, "a"), op("d", 0, "b")]
    assert starts(ops, Cluster.uniform(2, Link(10)), [0, 1, 1, 0])[2:] == [1, 1]


def test_devices_of_a_host_share_its_connection_unless_a_pair_has_its_own():
    cluster = '[network]\nbandwidth=10\n[[device]]\nname="g"\ncount=4\nper_host=2\nhost_bandwidth=100\n'
    ops = [op("a", 0, output_bytes=10), op("b", 0, output_bytes=10), op("c", 0, "a"), op("d", 0, "b")]
    assert starts(ops, cluster, [0, 1, 2, 3])[2:] == pytest.approx([2, 2])
    assert starts(ops, cluster, [0, 2, 1, 3])[2:] == pytest.approx([0.1, 0.1])
    own = '[[link]]\nbetween=["g2", "g0"]\nbandwidth=20'
    assert starts(ops, cluster + own, [0, 1, 2, 3])[2:] == pytest.approx([0.5, 1])


def exact_ends(flows, capacity):
    """Max-min fairness from its definition, in fractions: raise all rates together, and freeze those on a full port."""
    left, ends, now = {number: Fraction(size) for number, (_, size, _) in enumerate(flows)}, {}, Fraction(0)
    while left:
        rate = {number: Fraction(0) for number in left if flows[number][0] <= now}
        rising = set(rate)
        while rising:
            room = {
                port: (capacity[port] - sum(rate[n] for n in rate if port in flows[n][2])) / len(users)
                for port in range(len(capacity))
                if (users := [n for n in rising if port in flows[n][2]])
            }
            step = min(room.values())
            rate |= {number: rate[number] + step for number in rising}
            rising = {number for number in rising if all(room[port] > step for port in flows[number][2])}
        step = min(left[number] / rate[number] if number in rate else flows[number][0] - now for number in left)
        now += step
        for number in rate:
            left[number] -= rate[number] * step
            if not left[number]:
                ends[number] = float(now)
                del left[number]
    return [ends[number] for number in range(len(flows))]


FLOWS = st.tuples(st.integers(0, 6), st.integers(1, 40), st.tuples(st.integers(0, 2), st.integers(3, 5)))


@given(st.lists(FLOWS, min_size=1, max_size=10), st.lists(st.integers(1, 9), min_size=6, max_size=6))
def test_sharing_is_max_min_fair(flows, capacity):
    count, pairs = len(flows), sorted({ports for _, _, ports in flows})
    tasks = Tasks.of(
        np.array([flow[0] for flow in flows] + [flow[1] for flow in flows], float),
        [(np.arange(count), count + np.arange(count), 0.0)],
        np.array([NONE] * count + [pairs.index(flow[2]) for flow in flows]),
    )
    outcome = events.run_tasks(tasks, Routes(np.array(pairs).ravel(), np.array(capacity, float)))
    assert outcome.end_s[count:].tolist() == pytest.approx(exact_ends(flows, capacity))


def test_a_deadlock_shows_as_an_infinite_end():
    outcome = events.run_tasks(Tasks.of(np.ones(3), [(np.array([1, 2]), np.array([2, 1]), 0.0)]))
    assert outcome.end_s.tolist() == [1, math.inf, math.inf]


@given(cases())
def test_compiled_and_interpreted_loops_agree_exactly(case):
    results = []
    for form in ("interpreted", "compiled"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(events.HotLoop, "for_size", lambda loop, _, form=form: getattr(loop, form))
            placer = placer_of(*case)
            pairs = [placer.place("hash", scheduler) for scheduler in ("fifo", "pct", "msr")] + [placer.place("heft")]
            results.append([(one.plan, one.timeline.start_s, one.timeline.end_s) for one in pairs] + [placer.bound])
    assert results[0] == results[1]


def test_memory_is_what_operators_hold_plus_the_peak_of_their_buffers():
    graph = Graph(
        (Op("a", memory_bytes=5), Op("b"), Op("c"), Op("d", memory_bytes=1)), (Buffer(10, 0, (1,)), Buffer(7, 2))
    )
    timeline = Timeline([0, 1, 2, 0], [1, 2, 3, 1], [(0,), (0,), (0,), (1,)])
    assert peak_bytes_by_device(graph, timeline, 3) == [15, 1, 0]
