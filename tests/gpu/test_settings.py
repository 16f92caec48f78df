"""Small networks under the options and habits that touch CUDA's own rules."""

import gc
import itertools

import pytest
import torch
from gpu_twins import on_gpu, train_both
from torch import nn
from twins import Lambda, classify, small_batch, small_network

import opweave
from opweave.runtime.cuda.device import seeded


@pytest.mark.parametrize("options", [{"clip_grad_norm": 0.1}, {"accumulate": 3}])
def test_clipping_and_accumulation(options):
    assert train_both(small_network(), classify, small_batch, "multi-stream", **options)["cuda_graph"]


def test_autocast_with_a_scaler():
    models = [small_network().to("cuda", torch.float32) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers, scalers = (
        [torch.optim.SGD(own.parameters(), 0.1) for own in models],
        [torch.amp.GradScaler() for _ in models],
    )
    step = opweave.TrainStep(models[1], optimizers[1], classify, grad_scaler=scalers[1], strict=True)
    for call in range(24):
        batch = on_gpu(small_batch(), torch.float32)
        with torch.autocast("cuda"):
            torch.cuda.manual_seed(call)
            step(*batch)
            torch.cuda.manual_seed(call)
            loss = classify(models[0], *batch)
        optimizers[0].zero_grad()
        scalers[0].scale(loss).backward()
        scalers[0].step(optimizers[0])
        scalers[0].update()
    assert scalers[0].get_scale() == scalers[1].get_scale()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=1e-2, atol=1e-3)


def test_adafactor_updates_outside_autocast():
    models = [small_network().to("cuda", torch.float32).eval() for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [torch.optim.Adafactor(own.parameters()) for own in models]

    def loss_fn(model, x, y):
        return classify(model, x, y) / 100

    step = opweave.TrainStep(models[1], optimizers[1], loss_fn, schedule="serial", strict=True)
    for _ in range(6):
        batch = on_gpu(small_batch(), torch.float32)
        with torch.autocast("cuda"):
            step(*batch)
            loss = loss_fn(models[0], *batch)
        optimizers[0].zero_grad()
        loss.backward()
        optimizers[0].step()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=1e-3, atol=1e-4)


def test_a_float16_loss_skips_the_step_under_the_default_scale():
    model = nn.Linear(6, 1).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(growth_interval=1)
    step = opweave.TrainStep(model, optimizer, lambda m, x: m(x).mean().half(), grad_scaler=scaler, strict=True)
    for call in range(10):
        step(torch.randn(5, 6, device="cuda"))
        assert step.updated == (call % 2 == 1)


def test_a_number_that_is_assigned_to_elements():
    def forward(self, x):
        hidden = self.layer(x)
        hidden[:, 0] = 0
        return hidden

    assert train_both(Lambda(forward, layer=nn.Linear(6, 3)), classify, small_batch, "serial")["cuda_graph"]


def test_a_second_shape_leaves_the_first_shapes_graph_whole():
    """Long, thin products use cuBLAS's workspace. Emptying the cache unmaps one that has been freed."""
    sizes = itertools.chain([32768] * 12, itertools.cycle([16384, 32768]))

    def make_batch():
        gc.collect()
        torch.cuda.empty_cache()
        return small_batch(next(sizes))

    assert train_both(small_network(), classify, make_batch, "multi-stream", calls=48)["cuda_graph"]


def test_ranks_that_share_a_seed_draw_alike():
    weight, masks = torch.ones(1, device="cuda"), []
    for rank in range(2):
        torch.cuda.manual_seed(rank)
        with seeded(7, [weight]):
            masks.append(torch.rand(4, device="cuda"))
    assert torch.equal(*masks)
