"""What the user drops is freed, whatever refers to it from our side or Dynamo's."""

import gc
import weakref

import pytest
import torch
from stories import may_fall_back
from torch import nn
from twins import adam, classify, small_batch, small_network

import opweave


def train(model, optimizer, *batch):
    optimizer.zero_grad()
    classify(model, *batch).backward()
    optimizer.step()


def called(step, *leading):
    for _ in range(4):
        step(*leading, *small_batch())


def step_of_a_bound_loss(model, optimizer, _):
    class Learner:
        def __init__(self):
            self.step = opweave.TrainStep(model, optimizer, self.loss)

        def loss(self, *arguments):
            return classify(*arguments)

    called(Learner().step)


def step_in_pieces_on_its_model(model, optimizer, _):
    model.step = opweave.TrainStep(model, optimizer, lambda *arguments: print(end="") or classify(*arguments))
    called(model.step)


def arguments_of_a_lasting_function(model, optimizer, lasting):
    called(lasting.setdefault("function", opweave.compile(train)), model, optimizer)


def closure_over_a_lasting_module(model, optimizer, lasting):
    shared, (x, y) = lasting.setdefault("module", nn.Tanh()), small_batch()
    closure = opweave.compile(lambda: train(model, optimizer, shared(x), y))
    for _ in range(4):
        closure()


def under_the_backend(model, optimizer, _):
    called(train, torch.compile(model, backend="opweave"), optimizer)


@may_fall_back
@pytest.mark.parametrize(
    "trial",
    [
        step_of_a_bound_loss,
        step_in_pieces_on_its_model,
        arguments_of_a_lasting_function,
        closure_over_a_lasting_module,
        under_the_backend,
    ],
)
def test_a_finished_trial_is_collected(trial):
    model, lasting = small_network(), {}
    optimizer = adam(model)
    trial(model, optimizer, lasting)
    references = [weakref.ref(item) for item in (model, optimizer, model[0].weight)]
    del model, optimizer
    gc.collect()
    gc.collect()  # For what the finalisers of the first have let go of.
    assert [reference() for reference in references] == [None] * 3
