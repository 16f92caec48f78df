"""BERT with dropout, under each of CUDA's attention kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gpu_twins import on_gpu
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import BertConfig, BertForSequenceClassification
from twins import PlainLoop

import opweave


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("EFFICIENT_ATTENTION", torch.float32),
        ("FLASH_ATTENTION", torch.bfloat16),
        ("EFFICIENT_ATTENTION", torch.bfloat16),
        ("CUDNN_ATTENTION", torch.bfloat16),
    ],
)
def test_two_lengths_give_eagers_losses_and_draws(kernel, dtype):
    def loss_fn(model, tokens, labels):
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.bfloat16):
            return model(tokens, labels=labels).loss

    config = BertConfig(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256)
    twin = copy.deepcopy(model := BertForSequenceClassification(config).cuda())
    reference = PlainLoop(twin, torch.optim.SGD(twin.parameters(), 0.01), loss_fn)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step = opweave.TrainStep(model, optimizer, loss_fn, schedule="multi-stream", strict=True)
    for call in range(30):
        batch, results = on_gpu([torch.randint(500, (4, 64 if call % 3 else 128)), torch.randint(2, (4,))]), []
        for own in (step, reference):
            torch.cuda.manual_seed(call)
            with sdpa_kernel(getattr(SDPBackend, kernel)):
                results.append((own(*batch).detach(), torch.cuda.get_rng_state()))
        torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-3 if dtype is torch.float32 else 3e-2, atol=0)
        assert torch.equal(results[0][1], results[1][1])
    facts = step.report().to_dict()
    assert facts["gpu"]["cuda_graph"] and not facts["ran_eagerly"], facts


def test_a_change_of_kernel_between_calls_is_followed():
    """Each kernel draws other dropout masks."""

    def loss_fn(model, x):
        heads = model(x).unflatten(-1, (2, 64)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5).float().square().mean()

    twin = copy.deepcopy(model := nn.Linear(128, 128).to("cuda", torch.bfloat16))
    reference = PlainLoop(twin, torch.optim.SGD(twin.parameters(), 0.0), loss_fn)
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 0.0), loss_fn, schedule="serial", strict=True)
    x = torch.randn(2, 64, 128, device="cuda", dtype=torch.bfloat16)
    for kernel in [SDPBackend.EFFICIENT_ATTENTION] * 8 + [SDPBackend.CUDNN_ATTENTION] * 8:
        losses = []
        for own in (step, reference):
            torch.cuda.manual_seed(0)
            with sdpa_kernel(kernel):
                losses.append(own(x).detach())
        torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
