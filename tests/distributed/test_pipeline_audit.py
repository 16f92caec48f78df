"""A pipeline's graph is compared with the user's function while the ranks still hold the model."""

import warnings

import pytest
import torch
from job import succeed
from networks import NETWORKS, Reference, Training, classify
from twins import FLOAT64

import opweave
from opweave import ModelParallel, Pipeline


def doubled_gradient(x):
    """The same value. Only in a trace is its gradient twice as large."""
    return 2 * x - x.detach() if torch.compiler.is_compiling() else x


def train(rank, strategy, fault):
    warnings.simplefilter("ignore", opweave.OpweaveWarning)
    log, state = [], {"calls": 0}

    def loss_fn(model, x, y):
        loss = classify(model, x, y)
        log.append(loss.detach())
        state["calls"] += 1
        if fault == "value":
            return loss + torch.compiler.is_compiling()
        return doubled_gradient(loss) if fault == "gradient" else loss

    networks = []
    for _ in range(2):
        torch.manual_seed(0)
        networks.append(NETWORKS["cnn"]().double())
    microbatches = getattr(strategy, "microbatches", 1)
    ours, reference, generator = Training(networks[0]), Reference(networks[1], microbatches), torch.Generator()
    with opweave.TrainStep(ours.model, ours.optimizer, loss_fn, parallel=strategy) as step:
        for _ in range(3):
            batch = ours.model.batch(4, generator)
            torch.testing.assert_close(step(*batch), reference(*batch), **FLOAT64)
            ours.scheduler.step()
        step.synchronize()
        ours.assert_equals(reference)
    assert len(log) == state["calls"] == 3 * microbatches
    return step.report().to_dict()["audit"]


@pytest.mark.parametrize("strategy", [Pipeline(microbatches=2), ModelParallel()], ids=["pipeline", "placement"])
def test_a_faithful_graph_passes_and_its_effects_happen_once(strategy):
    for audit in succeed(2, train, strategy, None):
        assert audit["passed"] and not audit["mismatches"]


@pytest.mark.parametrize(("fault", "words"), [("value", "the result"), ("gradient", "the gradient of")])
def test_a_graph_that_differs_is_not_used(fault, words):
    for audit in succeed(2, train, Pipeline(microbatches=2), fault):
        (mismatch,) = audit["mismatches"]
        assert words in mismatch
