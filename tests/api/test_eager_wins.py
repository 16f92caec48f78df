"""A step that eager has beaten gives eager's results, costs little, and keeps few programs."""

import gc

import pytest
import torch
from torch import nn
from twins import Twins, small_network

import opweave
from opweave.capture.dynamo.shortcut import Shortcut
from opweave.runtime.cpu.runner import CpuRunner
from opweave.search.referee import Referee
from opweave.search.trial import EAGER


@pytest.fixture(autouse=True)
def eager_is_faster(monkeypatch):
    observe = Referee.observe

    def observe_unfairly(referee, arm, _, *rest):
        observe(referee, arm, 1e-4 if arm is EAGER else 1e-3, *rest)

    monkeypatch.setattr(Referee, "observe", observe_unfairly)
    monkeypatch.setattr("opweave.jit.function_step._TOO_SHORT_TO_WATCH_S", 10.0)


def test_most_calls_skip_the_guards(monkeypatch):
    twins = Twins(small_network(), strict=False).train(80)
    find, looks = Shortcut.find, []
    monkeypatch.setattr(Shortcut, "find", lambda *args: looks.append(1) or find(*args))
    facts = twins.train(64).report().to_dict()
    assert len(looks) == 2 and facts["calls"] == 144
    assert facts["ran_eagerly"] == ["plain eager won the race"]


def test_its_programs_are_dropped_with_their_shapes(monkeypatch):
    def programs():
        gc.collect()
        return sum(type(item) is CpuRunner for item in gc.get_objects())

    monkeypatch.setattr("opweave.jit.shapes.MOST_SHAPES", 5)
    monkeypatch.setattr("opweave.jit.shapes._FREE_RECORDINGS", 1000)
    monkeypatch.setattr("opweave.jit.program_cache.generalised", lambda *_: None)
    before, model = programs(), nn.Linear(2, 1)
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x).mean())
    for size in range(2, 30):
        for _ in range(3):
            step(torch.ones(size, 2 * size + 1, 2))
    assert 0 < programs() - before <= 5 + 1  # The first shape has a graph of its own.
