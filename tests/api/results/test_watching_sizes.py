"""A job is traced once, whichever of its sizes change."""

import uuid

import pytest
import torch
from three_ways import all_routes, assert_same_run, stepper
from torch import nn


def training(shapes):
    def program(route):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4)) for _ in range(16))).double()
        step = stepper(route, model, torch.optim.SGD(model.parameters(), 0.01), loss_fn)
        for shape in shapes:
            yield step(torch.randn(*shape, 4).double()), model
        return step

    def loss_fn(model, x):
        return model(x).sin().mean()

    loss_fn.__code__ = loss_fn.__code__.replace(co_name=f"loss_{uuid.uuid4().hex}")  # Dynamo remembers sizes by code.
    return program


@all_routes
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 5), (3, 5), (3, 7), (3, 9), (3, 6), (3, 8), (3, 5)],
        [(3, 5), (4, 5), (4, 7), (2, 9), (5, 6), (3, 8), (4, 5)],
        ([(6, 5)] * 12 + [(2, 5)]) * 3 + [(6, 5)],
    ],
    ids=["a length", "two sizes in turn", "each epoch's last batch"],
)
def test_one_trace_serves_the_job(route, shapes):
    facts = assert_same_run(training(shapes), route, tolerance=1e-8)
    assert facts["captures"]["traced"] == facts["audit"]["passed"] == 1


@all_routes
def test_a_new_shape_that_stays_is_traced(route):
    facts = assert_same_run(training([(6, 5)] * 5 + [(6, 8)] * 5), route, tolerance=1e-8)
    assert facts["captures"]["traced"] == 2
