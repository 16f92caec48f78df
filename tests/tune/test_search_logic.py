"""The search on made-up machines, whose trials take no real time."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest

from opweave.machine.cores import Allowance
from opweave.tune import search
from opweave.tune.events import steady_step_s
from opweave.tune.runner import TrialResult
from opweave.tune.settings import DEFAULT, Setting, Space

MACHINE = Allowance(cores=16, cpus=32, threads=32, sockets=2)
TENSORFLOW = {"framework": "TensorFlow", "has_openmp": False, "width": 2.3, "steps": "Keras fit"}


def searched(monkeypatch, cost, noise, seed, facts=TENSORFLOW, budget_s=300):
    clock, generator = SimpleNamespace(now=0.0), random.Random(seed)
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Space, "_libraries", {"jemalloc": "libjemalloc.so.2"})

    def run(variables, limit_s, task=""):
        clock.now += 5
        return TrialResult(cost(variables) * math.exp(generator.gauss(0, noise)), 5, facts=facts)

    runner = SimpleNamespace(run=run, interrupts=0, pattern=None, whole_process=False, has_yardstick=noise < 0.1)
    result = search.Search(runner, MACHINE, budget_s, lambda _: None).run()
    assert clock.now <= budget_s
    return result


def bowl(variables):
    pools, threads = (int(variables.get(f"TF_NUM_{kind}OP_THREADS", 32)) for kind in ("INTER", "INTRA"))
    return (1 + 0.15 * abs(math.log2(pools / 4)) + 0.15 * abs(math.log2(threads / 4))) * (
        1 - 0.2 * ("LD_PRELOAD" in variables)
    )


@pytest.mark.parametrize("seed", range(5))
def test_it_climbs_from_the_guideline_to_the_best(monkeypatch, seed):
    result = searched(monkeypatch, bowl, 0.02, seed)
    assert result.best == Setting(4, 4, "jemalloc")
    assert len(result.log) < 6 * 6 * 3 / 3
    assert result.names == {
        "width guideline": Setting(2, 8),
        "Intel's advice": Setting(2, 8),
        "TensorFlow's advice": Setting(2, 16),
    }


def test_a_clear_gain_is_taken_even_after_few_trials(monkeypatch):
    def cost(variables):
        return 0.75 if variables.get("TF_NUM_INTRAOP_THREADS") == "8" else 1.0

    assert all(searched(monkeypatch, cost, 0.03, seed, budget_s=43).best.threads == 8 for seed in range(20))


@pytest.mark.parametrize("budget_s", [12, 60, 300])
def test_noise_alone_seldom_displaces_the_default(monkeypatch, budget_s):
    results = [searched(monkeypatch, lambda _: 1.0, 0.1, seed, budget_s=budget_s) for seed in range(60)]
    assert sum(result.best != DEFAULT for result in results) <= 5


def test_threads_are_left_alone_if_the_script_sets_them(monkeypatch):
    result = searched(monkeypatch, bowl, 0.0, 0, TENSORFLOW | {"overridden": "set_num_threads()"})
    assert result.best == Setting(allocator="jemalloc")


def test_ranks_and_loaders_get_their_cores_and_nothing_is_bound():
    space = Space({"framework": "PyTorch", "threads": 1, "ranks": 2, "loaders": 3}, MACHINE, {})
    moves = list(itertools.chain(*space.moves(Setting(threads=8))))
    assert space.starts()["TensorFlow's advice"] == Setting(threads=8)
    assert Setting(threads=5) in moves and not any(move.binding for move in moves)


def test_the_winner_overrides_what_the_environment_has(monkeypatch):
    monkeypatch.setattr(Space, "_libraries", {"jemalloc": "libjemalloc.so.2"})
    given = {"LD_PRELOAD": "/a/libtcmalloc.so /b/libother.so", "KMP_BLOCKTIME": "1", "OPENBLAS_NUM_THREADS": "9"}
    space = Space({"framework": "PyTorch"}, MACHINE, given)
    assert space.variables(DEFAULT) == {}
    assert space.variables(Setting(threads=2, allocator="glibc", waiting="passive")) == {
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "2"),
        **{"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0", "LD_PRELOAD": "/b/libother.so"},
    }
    assert space.variables(Setting(allocator="jemalloc"))["LD_PRELOAD"] == "libjemalloc.so.2:/b/libother.so"


def test_warm_up_and_an_odd_pause_are_not_timed():
    steps_s = [9.0, 2.0, 0.3, *[0.1] * 10, 0.5, *[0.1] * 10]
    ends = list(itertools.accumulate(steps_s))
    assert steady_step_s(ends[:8], 1.0, final=False) is None
    assert steady_step_s(ends, 1.0, final=False) == pytest.approx(0.1)
