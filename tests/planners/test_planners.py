import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweave.core.check import check_plan
from opweave.core.costs import Costs, curve_s
from opweave.core.graph import Buffer, Graph, Op
from opweave.core.plan import Plan
from opweave.core.topology import Core, Topology
from opweave.planners.auto import ranked_plans
from opweave.planners.critical_path import Style, plan_critical_path
from opweave.planners.hill_climb import co_run_threads, plan_hill_climb, shared_threads
from opweave.planners.problem import Problem
from opweave.planners.serial import plan_serial
from opweave.planners.width import average_width, plan_width
from opweave.simulator.simulate import peak_bytes, simulate

TWO_SOCKETS = Topology(tuple(Core((cpu, cpu + 64), node=cpu // 32) for cpu in range(64)), pinned=True)
HYBRID = Topology((*[Core((2 * i, 2 * i + 1)) for i in range(6)], *[Core((12 + i,), speed=0.5) for i in range(8)]))
TOPOLOGIES = [*map(Topology.flat, (1, 2, 3, 8)), TWO_SOCKETS, HYBRID]


def graph_of(*inputs, op_type="convolution"):
    return Graph(tuple(Op(f"op{number}", op_type, inputs=sources) for number, sources in enumerate(inputs)))


def amdahl(alone_s, serial_share, cores):
    return {cores: alone_s * (serial_share + (1 - serial_share) / cores), 1: alone_s}


def problem_of(graph, curves, topology, limit_bytes=2**60, **overheads):
    return Problem(graph, Costs(tuple(curves), **overheads), topology, limit_bytes)


def timeline_of(problem, plan):
    return simulate(problem.graph, problem.costs, plan, problem.topology)


@given(st.integers(0, 10**6), st.integers(1, 60), st.sampled_from(TOPOLOGIES), st.sampled_from([1.0, 1.2, 10]))
def test_every_plan_is_valid_and_within_the_bounds(seed, size, topology, memory_factor):
    rng = random.Random(seed)
    graph = graph_of(*[tuple(rng.sample(range(op), min(op, rng.randrange(3)))) for op in range(size)])
    buffers = [
        Buffer(rng.randrange(100), op, tuple(users), rng.random() < 0.1) for op, users in enumerate(graph.successors)
    ]
    graph, cores = replace(graph, buffers=tuple(buffers)), len(topology.cores)
    curves = [amdahl(rng.uniform(0.1, 5), rng.uniform(0, 1.2), cores) for _ in range(size)]
    problem = problem_of(graph, curves, topology, int(memory_factor * graph.ordinary_peak_bytes), interference=0.2)
    fastest_s = [min(curve.values()) for curve in curves]
    ranked = ranked_plans(problem)
    assert ranked[0][0] <= sum(curve[cores] for curve in curves) + 1e-9
    for makespan_s, plan in ranked:
        check_plan(graph, plan, topology, problem.memory_limit_bytes)
        assert makespan_s >= max(graph.remaining_path_s(fastest_s)) - 1e-9
        timeline = timeline_of(problem, plan)
        for a in range(size):
            for b in range(a):
                apart = timeline.end_s[a] <= timeline.start_s[b] or timeline.end_s[b] <= timeline.start_s[a]
                assert apart or not set(plan.lanes[a]) & set(plan.lanes[b])
            assert all(timeline.end_s[source] <= timeline.start_s[a] for source in graph.ops[a].inputs)


def test_the_simulator_against_a_hand_calculation():
    """0 --> 1 --> 3     1 takes 2 s and 2 takes 4 s alone; together both are 1.5 times slower:
    \\--> 2 ---/      1 s + (2 * 1.5 + 2) s + 1 s"""
    graph = replace(graph_of((), (0,), (0,), (1, 2)), buffers=(Buffer(5, 1, (3,)), Buffer(7, 2)), resident_bytes=100)
    problem = problem_of(graph, [{2: 1}, {1: 2}, {1: 4}, {2: 1}], Topology.flat(2), interference=0.5)
    plan = Plan((0, 1, 2, 3), ((0, 1), (0,), (1,), (0, 1)), "by hand")
    assert timeline_of(problem, plan).end_s == [1, 4, 6, 7]
    assert peak_bytes(graph, timeline_of(problem, plan)) == 112
    assert timeline_of(replace(problem, costs=replace(problem.costs, switch_s=0.25)), plan).makespan_s == 7.5


def test_interpolation_is_exact_under_amdahls_law():
    assert curve_s(amdahl(8, 0.25, 16), 4) == pytest.approx(8 * (0.25 + 0.75 / 4))


def test_weight_gradients_fill_the_idle_core():
    """F --> I3 --> I2 --> I1      The forward has both cores; then W runs beside I.
    \\-> W3  \\-> W2 \\-> W1"""
    graph = graph_of((), (0,), (0,), (1,), (1,), (3,), (3,))
    problem = problem_of(graph, [amdahl(1, 0.4, 2)] * 7, Topology.flat(2))
    makespan_s, plan = ranked_plans(problem)[0]
    assert plan.lanes[0] == (0, 1)
    assert makespan_s == pytest.approx(0.7 + 3)


def test_strong_interference_keeps_operators_apart():
    problem = problem_of(graph_of((), (), (), ()), [amdahl(1, 0.2, 2)] * 4, Topology.flat(2), interference=0.5)
    assert ranked_plans(problem)[0][1].lanes == plan_serial(problem).lanes


def test_branches_get_lanes_of_several_cores_within_a_socket():
    graph = graph_of(*[(op - 4,) if op >= 4 else () for op in range(24)])
    problem = problem_of(graph, [amdahl(1, 0.05, 64)] * 24, TWO_SOCKETS)
    makespan_s, plan = ranked_plans(problem)[0]
    assert makespan_s == pytest.approx(6 * (0.05 + 0.95 / 16))
    assert all(len({TWO_SOCKETS.cores[core].node for core in lane}) == 1 for lane in plan.lanes)
    assert sorted(cpu for lane in set(plan.lanes) for cpu in TWO_SOCKETS.cpus(lane)) == list(range(64))


def test_a_chain_that_does_not_scale_stays_on_performance_cores():
    problem = problem_of(graph_of((), (0,), (1,)), [{1: 1, 14: 2}] * 3, HYBRID)
    assert all(HYBRID.speed(lane) == 1 and len(lane) < 14 for lane in ranked_plans(problem)[0][1].lanes)


def test_a_memory_limit_holds_back_work_that_could_run_ahead():
    """Eight masks could all be drawn at once; each is used by one link of a slow chain."""
    inputs = [sources for link in range(8) for sources in ((), (2 * link, 2 * link - 1) if link else (0,))]
    graph = replace(graph_of(*inputs), buffers=tuple(Buffer(10, 2 * link, (2 * link + 1,)) for link in range(8)))
    peaks = []
    for limit_bytes in (1000, 20):
        problem = problem_of(graph, [{1: 0.1}, {1: 1}] * 8, Topology.flat(2), limit_bytes)
        peaks.append(peak_bytes(graph, timeline_of(problem, plan_critical_path(problem, Style()))))
    assert peaks == [80, 20]


def test_s3_on_the_published_example():
    seconds = {16: 2.1, 18: 1.5, 20: 1.3, 8: 4.0}
    assert co_run_threads(seconds, shared=20, idle_cores=20, left_s=1.9) == 18
    assert co_run_threads(seconds, shared=8, idle_cores=20, left_s=1.9) == 8
    assert co_run_threads(seconds, shared=20, idle_cores=20, left_s=1.0) is None


def test_s2_shares_the_count_of_the_largest_instance():
    problem = problem_of(graph_of((), ()), [{1: 1, 4: 2}, {1: 9, 2: 5, 4: 6}], Topology.flat(4))
    assert shared_threads(problem) == [2, 2]


def test_s4_runs_a_short_operator_on_a_spare_hyper_thread():
    problem = problem_of(graph_of((), ()), [amdahl(64, 0, 64), amdahl(0.1, 0, 64)], TWO_SOCKETS)
    plan = plan_hill_climb(problem)
    assert plan.lanes == (TWO_SOCKETS.whole, (64,))
    assert timeline_of(problem, plan).makespan_s == 1


def test_width_pools_split_the_cores():
    plan = plan_width(problem_of(graph_of((), (), ()), [{1: 1}] * 3, Topology.flat(8)))
    assert plan.lanes == ((0, 1), (2, 3), (4, 5))


def test_average_width_is_heavy_operators_over_their_levels():
    """0    1 --> 2    3 --> 4 --> 5    6      An Inception module: seven convolutions in three levels."""
    assert average_width(graph_of((), (), (1,), (), (3,), (4,), ())) == pytest.approx(7 / 3)
