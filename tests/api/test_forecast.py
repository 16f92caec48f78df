"""Under `enable()`, no bet is placed that the job is known to be too short for. The clock is the tests' own."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, ExponentialLR, LinearLR

import opweave
from opweave.api.auto import bet, budget, candidate, forecast, memory
from opweave.api.auto.summary import summary_lines
from opweave.api.auto.switch import switch
from opweave.jit.track_record import TrackRecord


class Jobs:
    """Each step takes 1.5 s, and scheduling saves a fifth of it."""

    def __init__(self, name):
        self.now, self.name = 0.0, name

    def first_bet(self, steps, schedule, phases=1, rate=0.01):
        """The step in which it is placed, or None."""
        switch.job, self.placed_in, self.step = None, None, 0
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(100)))
        model.register_forward_hook(lambda *_: self.wait(0.5))
        with opweave.enable():
            for _ in range(phases):
                optimizer = torch.optim.SGD(model.parameters(), rate)
                scheduler = schedule(optimizer, steps)
                for _ in range(steps):
                    model(torch.ones(2)).sum().backward()
                    self.wait(1.0)
                    optimizer.step()
                    scheduler.step()
                    self.step += 1
        return self.placed_in

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    jobs = Jobs(tmp_path.name)
    for module in (bet, budget, candidate, forecast):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: jobs.now))
    monkeypatch.setattr(forecast, "_product_speedup", lambda: 1.0)
    monkeypatch.setattr(TrackRecord, "of_job", lambda *_: TrackRecord(jobs.name))
    monkeypatch.setattr(bet.Bet, "place", lambda _: setattr(jobs, "placed_in", jobs.step))
    monkeypatch.setattr(bet.Bet, "call", lambda _, module, args, kwargs: module._call_impl(*args, **kwargs))
    return jobs


def to_zero(optimizer, steps):
    return LinearLR(optimizer, 1.0, 0.0, steps)


def constant(optimizer, _):
    return ConstantLR(optimizer, 1.0)


@pytest.mark.parametrize("kind", [float, np.float64, np.float32, torch.tensor])
def test_a_rate_that_will_soon_be_zero_keeps_the_bet_back(jobs, kind):
    assert jobs.first_bet(30, to_zero, rate=kind(0.01)) is None
    assert "too short to repay" in summary_lines(switch.job)[-1]


def test_faster_products_make_that_job_worth_a_bet(jobs, monkeypatch):
    monkeypatch.setattr(forecast, "_product_speedup", lambda: 2.0)
    assert jobs.first_bet(30, to_zero) == 3


def test_a_long_decay_delays_the_bet_by_one_step(jobs):
    assert jobs.first_bet(100, to_zero) == 3


@pytest.mark.parametrize("schedule", [constant, CosineAnnealingLR, lambda optimizer, _: ExponentialLR(optimizer, 0.9)])
def test_other_schedules_say_nothing(jobs, schedule):
    assert jobs.first_bet(30, schedule) in (2, 3)


def test_many_short_trials_get_their_bet(jobs):
    assert 20 < jobs.first_bet(20, to_zero, phases=12) < 180


def test_an_earlier_run_says_how_long_the_job_is(jobs):
    assert jobs.first_bet(12, constant) == 2
    assert jobs.first_bet(12, constant) is None
    assert 12 < jobs.first_bet(300, constant) < 250  # As after a run that was stopped early.
    assert jobs.first_bet(300, constant) == 2


def test_a_falling_rate_outweighs_a_run_that_was_stopped_early(jobs):
    jobs.first_bet(12, constant)
    assert jobs.first_bet(200, to_zero) == 3


def test_the_race_of_products_leaves_the_generator_alone():
    before = torch.get_rng_state()
    with torch.autocast("cpu"):
        assert forecast._product_speedup.__wrapped__() >= 1
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("new_pages", "is_worth_it"), [(0, True), (40_000, False)])
def test_the_faults_of_a_growing_process_are_no_reason_to_reuse_memory(new_pages, is_worth_it, monkeypatch):
    windows = (memory._Usage(second, 0.2 * second, 50_000 * second, new_pages * second) for second in range(9))
    monkeypatch.setattr(memory, "_usage", lambda: next(windows))
    monkeypatch.setattr(memory.MemoryReuse, "_turn_on", lambda reuse: setattr(reuse, "is_on", True))
    reuse = memory.MemoryReuse()
    for _ in range(6):
        reuse._end_window(reuse._latest)
    assert reuse.is_on == is_worth_it
