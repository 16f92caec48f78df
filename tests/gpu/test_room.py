"""Jobs that nearly fill the memory that the process may use."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn
from twins import PlainLoop

import opweave


@pytest.fixture(autouse=True)
def whole_memory():
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def loss_fn(model, x):
    return model(x).square().mean()


def losses_of(make_step, model, batches):
    own = copy.deepcopy(model).cuda()
    step = make_step(own, torch.optim.Adam(own.parameters(), 1e-5), loss_fn)
    return [step(batch.cuda()).item() for batch in batches]


@pytest.mark.parametrize("room", [1.3, 1.8, 2.6])
@pytest.mark.parametrize(("width", "rows"), [(256, 65536), (2048, 64)], ids=["activations", "weights"])
def test_a_job_that_fits_in_eager_fits_with_a_last_smaller_batch(width, rows, room):
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(width, width), nn.Tanh())))
    batch = torch.randn(rows, width)
    batches = [*[batch] * 30, batch[:-8], batch, batch[:-8], batch]
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
    expected = losses_of(PlainLoop, model, batches)
    allowed_bytes = before_bytes + room * (torch.cuda.max_memory_reserved() - before_bytes)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not enough GPU memory", opweave.OpweaveWarning)
        assert losses_of(opweave.TrainStep, model, batches) == pytest.approx(expected, rel=1e-3)
