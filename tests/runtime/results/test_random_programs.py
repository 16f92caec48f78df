"""Random programs, each under random valid plans, against eager."""

import random

import pytest
import torch
from random_programs import SHAPE, RandomProgram, RandomTrainer, random_plan
from steps import CompiledTwins
from twins import Twins

from opweave.search.trial import Trial


def plan_at_random(generator, monkeypatch):
    def random_search(request):
        while True:
            variant = generator.randrange(len(request.graphs))
            graph = request.graphs[variant]
            yield Trial(random_plan(graph, request.topology, generator), variant, (0,) * len(graph.ops))

    monkeypatch.setattr("opweave.search.tuner.search", random_search)
    monkeypatch.setattr("opweave.search.request._DEFAULT_MEMORY_FACTOR", 100)


@pytest.mark.parametrize("route", ["step", "backend"])
@pytest.mark.parametrize("seed", range(12))
def test_random_plans_give_eagers_results(seed, route, monkeypatch):
    plan_at_random(generator := random.Random(f"{seed} {route}"), monkeypatch)
    options = {"threads": generator.choice([2, 4, 8])} if route == "step" else {}
    twins = Twins(RandomProgram(generator).double(), lambda model, x: model(x), route=route, **options)
    twins.train(12, lambda: [torch.randn(SHAPE, dtype=torch.float64)])
    assert twins.report().to_dict()["planner"] == "random"
    assert twins.scheduled_fraction == 1


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("seed", range(12))
def test_several_backward_passes_and_updates_under_random_plans(seed, monkeypatch):
    plan_at_random(generator := random.Random(seed), monkeypatch)
    facts = CompiledTwins(RandomTrainer(generator), threads=generator.choice([2, 4, 8])).train(12).facts
    assert facts["planner"] == "random"
    assert facts["scheduled_fraction"] == 1
