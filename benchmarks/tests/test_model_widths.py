import pytest
import torch
from torch import nn
from twins import adam

import opweave
from benchmarks.workloads.models import MODELS, InceptionModule
from opweave.planners.width import average_width


@pytest.mark.parametrize(("name", "width"), [("inception module", 7 / 3), ("ncf", 4), ("bert", 3), ("densenet", 1)])
def test_average_width_of_known_networks(name, width):
    if name in MODELS:
        workload = MODELS[name](small=True)
        model, loss_fn, batch = workload.model, workload.loss_fn, workload.make_batch()
    else:
        model, loss_fn, batch = (
            nn.Sequential(InceptionModule(3, 1)),
            lambda m, x: m(x).mean(),
            [torch.randn(2, 3, 5, 5)],
        )
    step = opweave.TrainStep(model, adam(model), loss_fn, strict=True)
    step(*batch), step(*batch), step(*batch)
    assert average_width(step.report().runs[0].graph) == pytest.approx(width)
