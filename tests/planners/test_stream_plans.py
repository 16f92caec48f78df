"""Stream plans, their lowering, the checker and the simulator, on made-up programs."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweave.core.check import check_plan
from opweave.core.errors import InvalidPlanError
from opweave.core.graph import Buffer, Graph, Op
from opweave.core.plan import Plan
from opweave.core.stream_check import check_streams
from opweave.core.streams import MAIN, SIDE, Access, Command
from opweave.core.topology import Topology
from opweave.planners.streams.lowering import lower, peak_bytes
from opweave.planners.streams.regions import StreamProblem, plan_multi_stream, plan_one_stream
from opweave.simulator.streams import GAP_S, run_on_streams


class Made:
    """Operator v makes buffer v. Inputs are negative."""

    def __init__(self):
        self.ops, self.accesses = [], []

    def add(self, phase, reads, writes=()):
        own = Access(frozenset(reads), frozenset({*writes, len(self.ops)}))
        after = [
            at
            for at, other in enumerate(self.accesses)
            if other.writes & (own.reads | own.writes) or other.reads & own.writes
        ]
        self.accesses.append(own)
        self.ops.append(Op(f"{phase}{len(self.ops)}", phase=phase, after=tuple(after)))
        return len(self.ops) - 1

    def graph(self):
        users = [
            [at for at, own in enumerate(self.accesses) if op in own.reads | own.writes] for op in range(len(self.ops))
        ]
        return Graph(tuple(self.ops), tuple(Buffer(10, op, tuple(own)) for op, own in enumerate(users)))


def training(layers, generator=None, next_forward=False):
    made, hidden = Made(), [-100]
    for layer in range(layers):
        hidden.append(made.add("forward", [hidden[-1], -1 - layer, *([generator.choice(hidden)] if generator else [])]))
    gradient = made.add("input_grad", hidden[-1:])
    for layer in reversed(range(layers)):
        weight = made.add("weight_grad", [gradient, hidden[layer]])
        in_place = [gradient] if generator and generator.random() < 0.2 else []
        gradient = made.add("input_grad", [gradient, -1 - layer], in_place)
        made.add("update", [weight], [-1 - layer])
    for layer in range(layers * next_forward):
        gradient = made.add("forward", [gradient, -1 - layer])
    return made


def random_problem(seed):
    generator = random.Random(seed)
    made = training(generator.randint(1, 14), generator, next_forward=generator.random() < 0.3)
    graph, seconds = made.graph(), [generator.lognormvariate(0, 1) for _ in made.ops]
    limit_bytes = graph.ordinary_peak_bytes * generator.choice([1, 1.1, 1.5, 9])
    return made, StreamProblem(
        graph, seconds, lambda op, region: random.Random(seed + op + 99 * region[0]).uniform(0.8, 2), limit_bytes
    )


@given(st.integers(0, 10**6))
def test_every_plan_is_safe_within_memory_and_needs_each_of_its_waits(seed):
    made, problem = random_problem(seed)
    graph, plan = problem.graph, plan_multi_stream(problem)
    check_plan(graph, plan, Topology.flat(2))
    check_streams(commands := lower(graph, plan), made.accesses, ())
    assert peak_bytes(graph, commands) <= problem.memory_limit_bytes
    bare = lower(graph, Plan(plan.order, plan.lanes, "without its holds"))
    check_streams(bare, made.accesses, ())
    for position in [at for at, command in enumerate(bare) if command.kind == "wait"]:
        with pytest.raises(InvalidPlanError):
            check_streams(bare[:position] + bare[position + 1 :], made.accesses, ())


@pytest.mark.parametrize(
    ("moved", "words"),
    [(Command("free", MAIN, 0), "freed while operator 1"), (Command("free", SIDE, 0), "does not own")],
)
def test_memory_may_not_be_freed_under_the_other_stream(moved, words):
    accesses = [Access(frozenset(), frozenset({0})), Access(frozenset({0}), frozenset({1}))]
    steps = [("launch", MAIN, 0), ("record", MAIN, 0), ("wait", SIDE, 0), ("launch", SIDE, 1), moved]
    commands = [Command(*step) for step in (*steps, ("record", SIDE, 1), ("wait", MAIN, 1))]
    with pytest.raises(InvalidPlanError, match=words):
        check_streams(commands, accesses, ())
    check_streams([*commands[:4], *commands[5:], Command("free", MAIN, 0)], accesses, ())


def test_a_weight_gradient_waits_for_the_region_that_suits_it_even_in_the_next_forward_pass():
    graph = training(3, next_forward=True).graph()
    first_use, last = len(graph.ops) - 3, next(at for at, op in enumerate(graph.ops) if op.phase == "weight_grad")
    problem = StreamProblem(graph, [1.0] * len(graph.ops), lambda op, region: 2 if first_use + 1 in region else 1.1)
    plan = plan_multi_stream(problem)
    timeline = run_on_streams(graph, problem.seconds, np.full(len(graph.ops), 0.5), plan)
    assert timeline.start_s[last] == pytest.approx(timeline.start_s[first_use + 1], abs=1e-3)
    assert timeline.end_s[last + 2] <= timeline.start_s[first_use + 2]


def test_short_of_memory_the_first_weight_gradients_run_at_once():
    graph = training(12).graph()
    weights = [at for at, op in enumerate(graph.ops) if op.phase == "weight_grad"]
    on_main = []
    for factor in (9, 1.3):
        plan = plan_multi_stream(
            StreamProblem(graph, [1.0] * len(graph.ops), lambda *_: 1.5, factor * graph.ordinary_peak_bytes)
        )
        on_main.append([plan.lanes[op] == (MAIN,) for op in weights])
    assert not any(on_main[0]) and on_main[1] == sorted(on_main[1], reverse=True) and 0 < sum(on_main[1]) < 12


@pytest.mark.parametrize(("shares", "expected_s"), [((0.5, 0.5), 1), ((1, 1), 2), ((0.25, 1), 1.25)])
def test_kernels_share_the_gpu(shares, expected_s):
    graph, plan = Graph((Op("a"), Op("b"))), Plan((0, 1), ((MAIN,), (SIDE,)), "both")
    assert run_on_streams(graph, [1, 1], np.array(shares), plan).makespan_s == pytest.approx(expected_s)
    assert run_on_streams(graph, [1, 1], np.array(shares), plan_one_stream(graph)).makespan_s == pytest.approx(
        2 + GAP_S
    )


def test_the_estimate_for_a_launch_bound_step(opweave, tmp_path):
    """Three kernels of 100 us that each need half of the GPU, in a step of 1.2 ms. The weight gradient can hide."""
    kernels = [("forward", "conv"), ("weight_grad", "wgrad"), ("input_grad", "dgrad")]
    ops = [
        {"name": name, "type": "kernel", "phase": phase, "seconds": 1e-4, "ran_on": "stream", "gpu_share": 0.5}
        for phase, name in kernels
    ]
    trace = {"format": "opweave-graph", "source": {"has_data_flow": False}, "profile": {"step_s": 1.2e-3}, "ops": ops}
    (path := tmp_path / "trace.json").write_text(json.dumps(trace))
    found = json.loads(opweave("advise", path, "--json"))["one_gpu"]
    assert [found["cuda_graph_speedup"], found["second_stream_speedup"]] == pytest.approx([4, 1.5], rel=0.02)
    assert "Estimate" in opweave("advise", path)


@pytest.mark.parametrize(
    "name", ["hta/alexnet", "hta/amd_mi250_train", "hta/nccl_data", "kineto/resnet50_num_workers_0.pt.trace"]
)
def test_the_estimate_on_real_traces(opweave, data, name):
    found = json.loads(opweave("advise", data / f"{name}.json.gz", "--json"))["one_gpu"]
    assert found["estimate"] and 0 < found["two_streams_s"] <= found["cuda_graph_s"] <= found["step_s"]
    assert found["cuda_graph_s"] - found["two_streams_s"] <= found["weight_gradient_s"] + found["kernels"] * GAP_S
    assert "--cluster" in opweave("advise", data / "hta/cpu_only.json.gz", status=2)
