"""The race against a release: its statistics on made-up times, and its processes on a tiny model."""

import argparse
import math
import random

import pytest
from scipy import stats

from benchmarks.measuring.intervals import interval_of, ratio_of_turns
from benchmarks.measuring.versions import ROOT, sources_of
from benchmarks.speed import releases


def made_up_pair(generator, ratio, spread_of_plans):
    """Each process has its own plan, the load changes from round to round, and now and then a turn is disturbed."""
    loads = [generator.uniform(1, 2) for _ in range(8)]

    def turns_s(step_s):
        step_s *= generator.lognormvariate(0, spread_of_plans)
        disturbances = generator.choices([1, 3], [19, 1], k=len(loads))
        noise = [generator.lognormvariate(0, 0.01) for _ in loads]
        return [step_s * math.prod(factors) for factors in zip(loads, disturbances, noise, strict=True)]

    return ratio_of_turns(turns_s(ratio), turns_s(1))


def test_one_models_interval_is_students():
    ratios = [0.92, 1.03, 0.99, 1.01]
    expected = stats.ttest_1samp(list(map(math.log, ratios)), 0).confidence_interval(0.95)
    assert interval_of(ratios) == pytest.approx((stats.gmean(ratios), *map(math.exp, expected)))
    assert interval_of([2, 2]) == (2, 2, 2)


@pytest.mark.parametrize("pairs_by_model", [[3], [6], [3, 3, 3, 3, 4, 4, 5, 6, 8, 8]])
def test_the_interval_holds_the_true_ratio_19_times_in_20(pairs_by_model):
    generator, held = random.Random(0), 0
    for _ in range(400):
        models = [
            [made_up_pair(generator, 1.1, 0.02 + 0.003 * number) for _ in range(pairs)]
            for number, pairs in enumerate(pairs_by_model)
        ]
        interval = interval_of(*models)
        held += interval.low <= 1.1 <= interval.high
    assert 0.92 <= held / 400 <= 0.98


def test_ten_models_in_four_pairs_mostly_show_three_percent():
    generator = random.Random(0)
    lows = [
        interval_of(*([made_up_pair(generator, 1.03, 0.03) for _ in range(4)] for _ in range(10))).low
        for _ in range(100)
    ]
    assert sum(low > 1 for low in lows) >= 90


def test_a_model_with_more_pairs_counts_no_more():
    assert interval_of([4] * 10, [1, 1]).ratio == pytest.approx(2)


def test_each_version_goes_first_and_keeps_its_own_times(monkeypatch):
    firsts = []

    def race_once(model, versions, *_):
        firsts.append(versions[0])
        return [releases.Side(version**2, [version], []) for version in versions]

    monkeypatch.setattr(releases, "race_once", race_once)
    options = argparse.Namespace(pairs=3, seconds=0, rounds=1, warm_up=0, deterministic=False)
    columns = releases.ratios_in(releases.race("tiny", [1, 2, 5], options))
    assert firsts == [1, 2, 5]
    assert columns == [pytest.approx([ratio] * 3) for ratio in (1 / 2, 1 / 4, 1 / 5, 1 / 25)]


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"scheduled_fraction": 0.5}, "50.0%"),
        ({"ran_eagerly": ["a graph break"]}, "a graph break"),
        ({"self_check": {"mismatches": [{"name": "matmul kernel"}]}}, "matmul kernel"),
    ],
)
def test_any_fallback_is_named(facts, cause):
    (found,) = releases.fallbacks_in({"scheduled_fraction": 1, "ran_eagerly": []} | facts)
    assert cause in found


def test_what_is_no_version_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="neither a folder"), sources_of(tmp_path):
        pass


def test_a_process_that_imports_another_version_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="imported"):
        releases.race_once("tiny", [tmp_path], rounds=1, warm_up=0, compares_losses=False)


def test_this_checkout_races_itself():
    own, other = releases.race_once("tiny", [ROOT / "src"] * 2, rounds=2, warm_up=0, compares_losses=True)
    assert len(own.turns_s) == len(other.turns_s) == 2
    assert own.losses == other.losses and len(set(own.losses)) == 6
