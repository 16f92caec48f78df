"""The benchmark's architectures, shrunk, against eager PyTorch."""

import pytest
import torch
from gradients import differing_gradients
from models import MODELS
from twins import Twins

from opweave.planners.auto import SCHEDULES


def gentle_adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3)


def float64_twins(name, **options):
    workload = MODELS[name](small=True)
    twins = Twins(workload.model.double(), workload.loss_fn, gentle_adam, **options)
    return twins, lambda: [part.double() if part.is_floating_point() else part for part in workload.make_batch()]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", MODELS)
def test_fifty_float64_steps_are_eagers(name, schedule):
    twins, make_batch = float64_twins(name, schedule=schedule)
    twins.train(40, make_batch)
    assert twins.step.settled
    twins.train(10, make_batch)
    assert twins.scheduled_fraction == 1


@pytest.mark.parametrize(
    ("name", "threads", "schedule"),
    [
        ("inception", 4, "auto"),
        ("ncf", 8, "width"),
        ("lstm", 8, "hill-climb"),
        ("gpt2", 8, "auto"),
        ("mlp", 1, "auto"),
        ("mlp", 3, "auto"),
    ],
)
def test_any_thread_count_is_correct_and_settles(name, threads, schedule):
    twins, make_batch = float64_twins(name, threads=threads, schedule=schedule)
    twins.train(40, make_batch)
    assert twins.step.settled
    assert twins.train(2, make_batch).report().to_dict()["threads"] == threads


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", MODELS)
def test_float32_gradients_are_eagers_in_every_layout_and_kernel(name, schedule):
    """Each step starts from the same weights, so the profiled trials are checked as well as the settled plan."""
    workload = MODELS[name](small=True)
    twins = Twins(
        workload.model, workload.loss_fn, gentle_adam, tolerance={"rtol": 1e-3, "atol": 1e-4}, schedule=schedule
    )
    for _ in range(43):
        twins.models[0].load_state_dict(twins.models[1].state_dict())
        twins(*workload.make_batch())
        assert differing_gradients(twins.models[1], twins.models[0]) == []
    assert twins.step.settled
    assert twins.report().to_dict()["self_check"]["mismatches"] == []
    assert twins.scheduled_fraction == 1
