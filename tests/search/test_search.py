"""The search, on made-up machines whose steps the simulator plays."""

import itertools
from functools import partial
from statistics import median

import pytest

from opweave.core.costs import Costs
from opweave.core.graph import Graph, Op
from opweave.core.plan import Plan
from opweave.core.topology import Topology
from opweave.search.profile import profile
from opweave.search.referee import CAPTURED, Referee
from opweave.search.request import Request
from opweave.search.samples import Samples
from opweave.search.trial import EAGER, Observation, Trial
from opweave.search.tuner import Tuner
from opweave.simulator.simulate import simulate

# Two chains of four operators.
GRAPH, REWRITTEN = (
    Graph(tuple(Op(f"op{i}", inputs=(i - 2,) if i > 1 else (), signature=f"{kind}{i}", kernels=3) for i in range(8)))
    for kind in ("plain", "fused")
)


class Machine:
    """A tuner and its referee, driven as a compiled function drives them."""

    has_program, own_race = True, None

    def __init__(self, cores, strict=False, build="test"):
        request = Request([GRAPH, REWRITTEN], Topology.flat(cores), "auto", None)
        self.tuner, self.referee = Tuner(request, build, is_final=False), Referee(not strict)
        self.remember, self.search_again = self.tuner.remember, self.tuner.search_again

    is_searching = property(lambda self: self.tuner.is_searching)
    remembered_s = property(lambda self: self.tuner.verdict.raced_s)
    verdict = property(lambda self: self.tuner.verdict)
    trial = property(lambda self: EAGER if self.referee.arm is EAGER else self.tuner.trial)
    winner = property(lambda self: EAGER if self.referee.winner is EAGER else self.tuner.winner)

    def make_room(self, for_eager):
        pass


def step(machine, seconds, eager_s, interference=0.0):
    """`seconds(op, threads, variant, kernel)` is the machine's speed. Returns the step's time."""
    if (trial := machine.trial) is EAGER:
        machine.referee.observe(EAGER, eager_s, [machine])
        return eager_s
    threads = list(map(len, trial.plan.lanes))
    curves = tuple({threads[op]: seconds(op, threads[op], trial.variant, trial.kernels[op])} for op in range(8))
    timeline = simulate(GRAPH, Costs(curves, interference), trial.plan, machine.tuner.request.topology)
    machine.tuner.observe(trial, Observation(timeline.makespan_s, lambda: timeline))
    machine.referee.observe(CAPTURED, timeline.makespan_s, [machine])
    return timeline.makespan_s


def play(cores, seconds, eager_s=100.0, strict=False, interference=0.0, build="test"):
    """Until it has settled. Returns the machine and the trials it ran."""
    machine, trials = Machine(cores, strict, build), []
    while not machine.referee.settled:
        trials.append(machine.trial)
        step(machine, seconds, eager_s, interference)
    return machine, trials


def scaling(op, threads, variant, kernel):
    return 0.3 + 1 / threads


@pytest.mark.parametrize("cores", [1, 2, 4, 6, 8, 24, 128])
def test_it_settles_within_forty_steps_on_any_machine(cores):
    assert 1 + len(play(cores, scaling)[1]) <= 40  # One more step records the graph.


def test_it_finds_the_faster_variant_and_kernels():
    tuner, _ = play(2, lambda op, threads, variant, kernel: (2 - variant) * (1 if kernel == op % 3 else 1.5) / threads)
    assert (tuner.winner.variant, tuner.winner.kernels) == (1, (0, 1, 2, 0, 1, 2, 0, 1))


def test_climbing_stops_where_an_operator_gets_slower():
    _, trials = play(64, lambda op, threads, *_: threads if op == 0 else 1 / threads)
    tried = [
        {len(trial.plan.lanes[op]) for trial in trials if trial.plan and trial.plan.made_by == "profile"}
        for op in (0, 1)
    ]
    assert tried == [{8, 16, 64}, {8, 16, 32, 64}]


@pytest.mark.parametrize("cores", [4, 16])
def test_lanes_that_are_slow_only_side_by_side_never_become_the_first_winner(cores):
    machine = Machine(cores)
    while machine.is_searching:
        step(machine, scaling, 100.0, interference=30.0)
    assert machine.winner.plan.made_by == "serial"


def test_it_measures_interference():
    assert play(2, scaling, interference=0.15)[0].verdict.costs.interference == pytest.approx(0.15)


@pytest.mark.parametrize(("eager_s", "strict", "wins"), [(0.1, False, True), (0.1, True, False), (100, False, False)])
def test_eager_wins_when_it_is_faster_unless_strict(eager_s, strict, wins):
    assert (play(2, scaling, eager_s, strict)[0].winner is EAGER) == wins


def test_the_verdict_is_cached_by_machine():
    first, _ = play(2, scaling)
    again, trials = play(2, scaling)
    assert len(trials) == 1
    assert again.winner.plan == first.winner.plan
    assert len(play(4, scaling)[1]) > 1
    assert len(play(2, scaling, build="another release")[1]) > 1


@pytest.mark.parametrize("from_cache", [False, True])
@pytest.mark.parametrize("busy_eager_s", [5.0, 100.0], ids=["eager won", "a poor plan won"])
def test_a_search_on_a_busy_machine_is_made_again_when_it_is_quiet(busy_eager_s, from_cache):
    def quiet(op, threads, variant, kernel):
        return 0.4 / threads**2 * (1.5 if kernel else 1)

    def busy(op, threads, variant, kernel):
        return threads * (1.5 if kernel != 2 else 1)

    tuner, _ = play(2, busy, busy_eager_s)
    for _ in range(100):
        step(tuner, busy, busy_eager_s)
    if from_cache:
        tuner = Machine(2)
        assert tuner.tuner.from_cache
    times_s = [step(tuner, quiet, 1.3) for _ in range(300)]
    assert median(times_s[-50:]) == pytest.approx(8 * 0.1, rel=0.01)


def test_a_kernel_that_was_unlucky_in_the_profile_wins_afterwards():
    tuner, _ = play(2, lambda op, threads, variant, kernel: (2 - variant) * (1.0, 1.1, 3.0)[kernel] / threads)
    assert set(tuner.winner.kernels) == {0}
    for _ in range(100):
        step(tuner, lambda op, threads, _, kernel: (1.0, 0.9 if op < 4 else 1.1, 3.0)[kernel] / threads, 100.0)
    assert tuner.winner.kernels == (1, 1, 1, 1, 0, 0, 0, 0)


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
    assert len(play(2, scaling)[1]) > 1
    assert len(play(2, scaling)[1]) == 1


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
            trial = steps.send(Observation(0.0, partial(simulate, graph, costs, trial.plan, Topology.flat(1))))
    assert end.value.value.best("alike", 1)[1] == 1
