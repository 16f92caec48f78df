"""The race and the watch, on made-up times."""

import random
from collections import Counter

import pytest

from opweave.search.race import Pace, Race
from opweave.search.watch import Watch


def finish(race, seconds):
    """`seconds(arm, call)` is the machine. Returns the number of calls."""
    calls = 0
    while not race.is_over:
        race.observe(seconds(race.arm, calls))
        calls += 1
    return calls


def run(watch, times_s, calls):
    """Returns how often each arm ran."""
    counts = Counter()
    for _ in range(calls):
        counts[watch.arm] += 1
        watch.observe(times_s[watch.arm])
    return counts


@pytest.mark.parametrize("busy_from", range(12))
@pytest.mark.parametrize("order", [["fast", "slow"], ["slow", "fast"]])
def test_load_that_arrives_during_the_race_does_not_decide_it(order, busy_from):
    race = Race(order, Pace())
    finish(race, lambda arm, call: {"fast": 1e-3, "slow": 1.6e-3}[arm] * (3 if call >= busy_from else 1))
    assert race.leader == "fast"


def test_a_clear_difference_ends_it_after_two_rounds():
    assert finish(Race(["a", "b"], Pace()), lambda arm, _: {"a": 0.2, "b": 0.1}[arm]) == 2 * 2 * Pace().calls


@pytest.mark.parametrize(("slower_s", "rounds"), [(2.0, 1), (1.3, 2)])
def test_one_round_decides_between_long_calls_that_are_far_apart(slower_s, rounds):
    race = Race(["a", "b"], Pace())
    assert finish(race, lambda arm, _: {"a": slower_s, "b": 1.0}[arm]) == rounds * 2 * Pace().calls
    assert race.leader == "b"


def test_noise_makes_it_go_on_and_the_faster_arm_nearly_always_wins():
    generator, wins, calls = random.Random(0), 0, 0
    for _ in range(100):
        race = Race(["a", "b"], Pace.for_calls_of(2e-3))
        calls += finish(race, lambda arm, _: {"a": 2.1e-3, "b": 2e-3}[arm] * generator.lognormvariate(0, 0.1))
        wins += race.leader == "b"
    assert wins >= 90
    assert calls / 100 > 2 * 2 * Pace.for_calls_of(2e-3).calls


def test_ties_go_to_the_first_arm_and_a_yardstick_cannot_win():
    race = Race(["a", "b", "eager"], Pace(), yardsticks=["eager"])
    finish(race, lambda arm, _: {"a": 1.0, "b": 0.995, "eager": 0.5}[arm])
    assert (race.leader, race.seconds()["eager"]) == ("a", pytest.approx(0.5))


def test_a_visits_first_call_only_warms_up():
    race = Race(["a", "b"], Pace())
    finish(race, lambda arm, call: 1.0 if arm == "a" else 9.0 if call % 3 == 0 else 0.8)
    assert race.leader == "b"


def test_ranks_decide_on_their_pooled_times():
    race = Race(["a", "b"], Pace(), pool=lambda own: [own[0] + 5.0, own[1] + 1.0, own[2]])
    finish(race, lambda arm, _: {"a": 1.0, "b": 2.0}[arm])
    assert race.leader == "b"


@pytest.mark.parametrize(("step_s", "eager_s"), [(3e-4, 1.5e-3), (0.01, 0.02), (1.0, 1.5), (0.01, 0.2)])
def test_watching_costs_under_one_percent(step_s, eager_s):
    times_s = {"ours": step_s, "eager": eager_s}
    counts = run(Watch(times_s, "ours"), times_s, 100_000)
    assert 0 < counts["eager"] * (eager_s - step_s) < 0.01 * 100_000 * step_s


@pytest.mark.parametrize("scale_s", [1e-3, 0.1])
@pytest.mark.parametrize("eager_now", [1.6, 3.0], ids=["eager recovers too", "eager stays as it was"])
def test_a_verdict_from_a_busy_machine_is_overturned(scale_s, eager_now):
    watch = Watch({"ours": 4 * scale_s, "eager": 3 * scale_s}, "eager")
    run(watch, {"ours": scale_s, "eager": eager_now * scale_s}, 400)
    assert watch.winner == "ours"


def test_eager_takes_over_when_load_slows_only_the_winner():
    watch = Watch({"ours": 0.01, "eager": 0.016}, "ours")
    run(watch, {"ours": 0.05, "eager": 0.03}, 200)
    assert watch.winner == "eager"


def test_a_profile_from_a_busy_machine_is_outdated_once_calls_are_much_faster():
    busy_s = {"ours": 0.03, "eager": 0.06}
    watch = Watch(busy_s, "ours")
    run(watch, busy_s, 200)
    assert not watch.is_outdated
    run(watch, {"ours": 0.01, "eager": 0.02}, 100)
    assert watch.is_outdated
