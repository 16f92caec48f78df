"""The benchmark's architectures, shrunk, against eager PyTorch."""

import pytest
import torch
from twins import Twins

ARCHITECTURES = ["mlp", "ncf", "lstm", "bert", "inception", "mobilenet", "resnet50", "dcgan", "densenet", "gpt2"]
_PROMISED, _FLOOR = 0.005, 0.01


def gentle_adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3)


def assert_gradients_are_as_promised(model, reference):
    """A gradient that is zero in theory, as before a batch norm, is all rounding; hence the floor."""
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    floor = _FLOOR * max(gradient.norm() for gradient in expected.values() if gradient is not None)
    for name, parameter in model.named_parameters():
        if expected[name] is None:
            assert parameter.grad is None, name
        else:
            assert (parameter.grad - expected[name]).norm() <= _PROMISED * max(expected[name].norm(), floor), name


@pytest.mark.parametrize(
    ("name", "threads", "schedule"),
    [
        ("mlp", 1, "auto"),
        ("mlp", 3, "auto"),
        ("ncf", 8, "width"),
        ("lstm", 8, "hill-climb"),
        ("bert", 2, "serial"),
        ("inception", 4, "auto"),
        ("mobilenet", 2, "width"),
        ("resnet50", 2, "hill-climb"),
        ("dcgan", 2, "auto"),
        ("densenet", 2, "serial"),
        ("gpt2", 4, "auto"),
    ],
)
def test_float64_steps_are_eagers_under_any_schedule_and_thread_count(name, threads, schedule, small_workload):
    workload = small_workload(name)
    twins = Twins(workload.model.double(), workload.loss_fn, gentle_adam, threads=threads, schedule=schedule)

    def make_batch():
        return [part.double() if part.is_floating_point() else part for part in workload.make_batch()]

    assert twins.train(40, make_batch).step.settled
    facts = twins.train(4, make_batch).report().to_dict()
    assert (facts["scheduled_fraction"], facts["threads"]) == (1, threads)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_float32_gradients_are_eagers_in_every_layout_and_kernel(name, small_workload):
    """Each step starts from the same weights, so the profiled trials are checked as well as the settled plan."""
    workload = small_workload(name)
    twins = Twins(workload.model, workload.loss_fn, gentle_adam, tolerance={"rtol": 1e-3, "atol": 1e-4})
    for _ in range(43):
        twins.models[0].load_state_dict(twins.models[1].state_dict())
        twins(*workload.make_batch())
        assert_gradients_are_as_promised(twins.models[1], twins.models[0])
    assert twins.step.settled
    assert twins.report().to_dict()["self_check"]["mismatches"] == []
    assert twins.scheduled_fraction == 1
