"""Models whose computing is mostly timed waits, so that two cores can stand for eight hosts.

Their weights, gradients and updates are real. A wait is an operator like any other, so profiles see it as such. It is
in proportion to the batch, varies by a tenth either way, and takes twice as long in the backward pass.
"""

import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workloads.models import Workload, classify, conv_bn, pooled_head

BATCH = 2
_FORWARD_S = 0.12  # Of that batch.


@torch.library.custom_op("opweave_benchmarks::wait", mutates_args=())
def wait(tensor: Tensor, seconds_per_sample: float) -> Tensor:
    time.sleep(seconds_per_sample * len(tensor) * random.uniform(0.9, 1.1))
    return tensor.clone()


def _remember(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.seconds_per_sample = inputs[1]


wait.register_fake(lambda tensor, _: torch.empty_like(tensor))
wait.register_autograd(
    lambda ctx, gradient: (wait(gradient, 2 * ctx.seconds_per_sample), None), setup_context=_remember
)


class Slow(nn.Module):
    def __init__(self, share: float, *layers: nn.Module) -> None:
        super().__init__()
        self.layers, self.seconds_per_sample = nn.Sequential(*layers), share * _FORWARD_S / BATCH

    def forward(self, x: Tensor) -> Tensor:
        return wait(self.layers(x), self.seconds_per_sample)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _images(model: nn.Module, batch: int) -> Workload:
    return Workload(model, classify, lambda: (torch.randn(batch, 3, 8, 8), torch.randint(10, (batch,))))


def vgg(batch: int = BATCH) -> Workload:
    """Nearly all time is in the first layers, and nearly all bytes in two tensors at the end."""
    convolutions = [Slow(0.22, nn.Conv2d(16 if layer else 3, 16, 3, padding=1), nn.ReLU()) for layer in range(4)]
    dense = [Slow(0.06, nn.Linear(*sizes), nn.ReLU()) for sizes in ((1024, 768), (768, 384))]
    return _images(nn.Sequential(*convolutions, nn.Flatten(), *dense, nn.Linear(384, 10)), batch)


def resnet(batch: int = BATCH) -> Workload:
    """Many small tensors, which grow with depth; time is spread evenly."""
    layers: list[nn.Module] = []
    for inputs, width in ((3, 16), (16, 32), (32, 64), (64, 160)):
        layers.append(Slow(1 / 8, conv_bn(inputs, width, 3, 1 if inputs in (3, 64) else 2)))
        layers.append(Slow(1 / 8, Residual(conv_bn(width, width, 3), conv_bn(width, width, 3))))
    return _images(nn.Sequential(*layers, *pooled_head(160)), batch)


def transformer(batch: int = BATCH) -> Workload:
    """A large embedding, which is needed first and whose gradient comes last; then equal blocks."""
    blocks = [Slow(1 / 6, nn.TransformerEncoderLayer(96, 2, 384, 0.0, batch_first=True)) for _ in range(6)]
    model = nn.Sequential(nn.Embedding(4000, 96), *blocks, nn.Flatten(), nn.Linear(4 * 96, 10))
    return Workload(model, classify, lambda: (torch.randint(4000, (batch, 4)), torch.randint(10, (batch,))))


WAITING_MODELS: dict[str, Callable[..., Workload]] = {build.__name__: build for build in (vgg, resnet, transformer)}
