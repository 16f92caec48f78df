"""Plans across ranks: every strategy's passes the checker, and none does once it is damaged."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweave.core.cluster import Link
from opweave.core.errors import InvalidPlanError
from opweave.core.graph import Graph, Op, Weight
from opweave.core.rank_check import check_rank_plan
from opweave.core.rank_plan import Kind, RankAction, RankPlan
from opweave.planners.pipeline.planner import evaluate, plan_pipeline
from opweave.planners.pipeline.problem import Layer, PipelineProblem
from opweave.planners.relay_plan import with_messages
from opweave.planners.replica_plan import Overheads, ReplicaActions
from opweave.planners.worker_plan import plan_worker
from opweave.simulator.ranks import rows_of, simulate_rows


def replicas(deferred, shards):
    forward, backward = [(0, [0]), (1, [1]), (3, [2])] if deferred else [(3, [0, 1, 2])], [[3], [4], [5], []]
    return ReplicaActions([[8], [8, 4], [4]], deferred, shards, Overheads()).calls(2, forward, (1, 0, 2), backward)


def pipeline(schedule, devices=3, microbatches=4):
    """Each action takes a second, and each result is 10 bytes. Also returns the planner's own figures."""
    layers = tuple(Layer(f"layer {number}", 1.0, 1.0, 1.0, 10, 0, 0, 0) for number in range(2 * devices))
    problem = PipelineProblem(layers, devices, microbatches, Link())
    figures = evaluate(problem, plan_pipeline(problem, schedule))
    turns, timeline = [[] for _ in range(devices)], figures.timeline
    for number, (op, (device,)) in enumerate(zip(figures.graph.ops, timeline.lanes, strict=True)):
        run = RankAction(Kind.RUN, op.name, reads=op.inputs, writes=(number,), seconds=timeline.durations_s[number])
        turns[device].append(run)
    return with_messages(turns, dict.fromkeys(range(len(figures.graph.ops)), 10), [0] * devices)[0], figures


def worker():
    ops = [Op("F0"), Op("F1", inputs=(0,)), *(Op(f"W{layer}", phase="weight_grad", inputs=(1,)) for layer in (1, 0))]
    return plan_worker(Graph(tuple(ops)), [1.0] * 4, [Weight(8, None, 0, 3), Weight(8, None, 1, 2)], [0, 1])


PLANS = {
    "replicas": lambda: replicas(False, 0),
    "deferred": lambda: replicas(True, 0),
    "sharded": lambda: replicas(False, 2),
    "sharded and deferred": lambda: replicas(True, 2),
    "1f1b": lambda: pipeline("1f1b")[0],
    "modulo": lambda: pipeline("modulo")[0],
    "worker": worker,
}


def with_list(plan, rank, actions):
    return replace(plan, actions=[*plan.actions[:rank], actions, *plan.actions[rank + 1 :]])


@pytest.mark.parametrize("name", PLANS)
def test_every_wait_is_needed(name):
    check_rank_plan(plan := PLANS[name]())
    waits = [
        (rank, at) for rank, own in enumerate(plan.actions) for at, item in enumerate(own) if item.kind is Kind.WAIT
    ]
    assert waits
    for rank, at in waits:
        with pytest.raises(InvalidPlanError):
            check_rank_plan(with_list(plan, rank, [*plan.actions[rank][:at], *plan.actions[rank][at + 1 :]]))


@pytest.mark.parametrize("name", ["1f1b", "modulo", "worker"])
def test_no_two_sends_to_one_rank_can_be_swapped(name):
    plan = PLANS[name]()
    for rank, own in enumerate(plan.actions):
        sends = [at for at, action in enumerate(own) if action.kind is Kind.SEND]
        pairs = [(one, other) for one in sends for other in sends if one < other and own[one].ranks == own[other].ranks]
        assert pairs
        for one, other in pairs:
            swapped = list(own)
            swapped[one], swapped[other] = own[other], own[one]
            with pytest.raises(InvalidPlanError):
                check_rank_plan(with_list(plan, rank, swapped))


def test_an_update_that_comes_after_the_next_read_of_its_weights_is_refused():
    (actions,) = (plan := replicas(True, 0)).actions
    at = next(at for at, action in enumerate(actions) if action.name == "update")
    assert actions[at + 1].name == "forward"
    with pytest.raises(InvalidPlanError, match="has not arrived"):
        check_rank_plan(with_list(plan, 0, [*actions[:at], actions[at + 1], actions[at], *actions[at + 2 :]]))


def test_two_ranks_that_both_send_first_are_in_a_deadlock():
    def exchange(rank):
        send = RankAction(Kind.SEND, "message", rank, (rank, 1 - rank))
        receive = RankAction(Kind.RECEIVE, "message", 1 - rank, (1 - rank, rank))
        return [send, receive, send.wait(), receive.wait()]

    with pytest.raises(InvalidPlanError, match="deadlock"):
        check_rank_plan(RankPlan([exchange(0), exchange(1)]))


def test_buffers_in_flight_count_and_under_1f1b_do_not_grow_with_the_micro_batches():
    few, many = (pipeline("1f1b", microbatches=count)[0] for count in (8, 32))
    assert check_rank_plan(few) == check_rank_plan(many)
    with pytest.raises(InvalidPlanError, match="the limit"):
        check_rank_plan(few, limit_bytes=max(check_rank_plan(few)) - 1)


@given(st.sampled_from(["gpipe", "1f1b", "fast-forward", "modulo"]), st.integers(2, 4), st.integers(1, 6))
def test_a_pipelines_actions_take_as_long_as_its_planner_says(schedule, devices, microbatches):
    plan, figures = pipeline(schedule, devices, microbatches)
    check_rank_plan(plan)
    makespan_s = simulate_rows(rows_of(plan, Link(), Link()), ()).timeline.makespan_s
    assert makespan_s == pytest.approx(figures.makespan_s, rel=0.01)
