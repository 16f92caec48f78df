"""The search, on made-up machines whose steps the simulator plays."""

import itertools

import pytest

from opweave.core.costs import Costs
from opweave.core.graph import Graph, Op
from opweave.core.plan import Plan
from opweave.core.topology import Topology
from opweave.search.profile import profile
from opweave.search.race import Request
from opweave.search.samples import Samples
from opweave.search.trial import EAGER, Observation, Trial
from opweave.search.tuner import Tuner
from opweave.simulator.simulate import simulate

# Two chains of four operators.
GRAPH, REWRITTEN = (
    Graph(tuple(Op(f"op{i}", inputs=(i - 2,) if i > 1 else (), signature=f"{kind}{i}", kernels=3) for i in range(8)))
    for kind in ("plain", "fused")
)


def play(cores, seconds, eager_s=100.0, strict=False, interference=0.0):
    """`seconds(op, threads, variant, kernel)` is the machine. Returns the tuner and the trials it ran."""
    request = Request([GRAPH, REWRITTEN], Topology.flat(cores), "auto", None)
    tuner, trials = Tuner(request, "test", eager_may_win=not strict, deterministic=False), []
    while not tuner.verdict:
        trials.append(trial := tuner.trial)
        if trial is EAGER:
            tuner.observe(trial, Observation(eager_s, None))
            continue
        lanes = trial.plan.lanes
        curves = tuple(
            {len(lanes[op]): seconds(op, len(lanes[op]), trial.variant, trial.kernels[op])} for op in range(8)
        )
        timeline = simulate(GRAPH, Costs(curves, interference), trial.plan, request.topology)
        tuner.observe(trial, Observation(timeline.makespan_s, timeline))
    return tuner, trials


def scaling(op, threads, variant, kernel):
    return 0.3 + 1 / threads


@pytest.mark.parametrize("cores", [1, 2, 4, 6, 8, 24, 128])
def test_it_settles_within_forty_steps_on_any_machine(cores):
    assert 1 + len(play(cores, scaling)[1]) <= 40  # One more step records the graph.


def test_it_finds_the_faster_variant_and_kernels():
    tuner, _ = play(2, lambda op, threads, variant, kernel: (2 - variant) * (1 if kernel == op % 3 else 1.5) / threads)
    assert (tuner.trial.variant, tuner.trial.kernels) == (1, (0, 1, 2, 0, 1, 2, 0, 1))


def test_climbing_stops_where_an_operator_gets_slower():
    _, trials = play(64, lambda op, threads, *_: threads if op == 0 else 1 / threads)
    tried = [
        {len(trial.plan.lanes[op]) for trial in trials if trial.plan and trial.plan.made_by == "profile"}
        for op in (0, 1)
    ]
    assert tried == [{8, 16, 64}, {8, 16, 32, 64}]


def test_it_measures_interference():
    assert play(2, scaling, interference=0.15)[0].verdict.costs.interference == pytest.approx(0.15)


@pytest.mark.parametrize(("eager_s", "strict", "wins"), [(0.1, False, True), (0.1, True, False), (100, False, False)])
def test_eager_wins_when_it_is_faster_unless_strict(eager_s, strict, wins):
    assert (play(2, scaling, eager_s, strict)[0].trial is EAGER) == wins


def test_the_verdict_is_cached_by_machine():
    first, _ = play(2, scaling)
    again, trials = play(2, scaling)
    assert not trials
    assert again.trial.plan == first.trial.plan
    assert play(4, scaling)[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace('"order":[', '"order":[3,'),
        lambda text: text.replace('"kernels":[0', '"kernels":[7'),
        lambda text: text.replace('"variant":0', '"variant":5'),
    ],
)
def test_a_damaged_verdict_is_searched_again(cache, damage):
    play(2, scaling)
    (path,) = (cache / "plans").iterdir()
    path.write_text(damage(path.read_text()))
    assert play(2, scaling)[1]
    assert not play(2, scaling)[1]


def test_a_slow_spell_is_not_taken_for_interference():
    samples, lanes = Samples(GRAPH, 0, Topology.flat(2)), ((0, 1),) * 4 + ((0,), (1,)) * 2
    plan = Plan(tuple(range(8)), lanes, "test")

    def step(factor, interference):
        return simulate(GRAPH, Costs(({1: 2 * factor, 2: factor},) * 8, interference), plan, samples.topology)

    samples.add(Trial(plan, 0, (0,) * 8), step(1, 0))
    samples.measure_crowding([(plan, step(1.6, 0.1))])
    assert samples.interference == pytest.approx(0.1)


def test_a_slow_step_does_not_condemn_the_kernel_that_it_tries():
    graph = Graph(tuple(Op(f"op{i}", signature="alike", kernels=3) for i in range(6)))
    steps, factors = profile([graph], Topology.flat(1), climb=False), itertools.cycle([1, 2, 1])
    with pytest.raises(StopIteration) as end:
        trial = next(steps)
        while True:
            factor = next(factors)
            costs = Costs(tuple({1: factor * (0.8 if kernel == 1 else 1)} for kernel in trial.kernels))
            trial = steps.send(Observation(0.0, simulate(graph, costs, trial.plan, Topology.flat(1))))
    assert end.value.value.best("alike", 1)[1] == 1
