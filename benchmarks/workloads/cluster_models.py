"""The models that predictions are checked on. These three really compute; those that only wait stand for more hosts."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.workloads.models import Workload, classify
from benchmarks.workloads.waiting_models import BATCH, WAITING_MODELS

BATCHES = {"dense": 512, "convolutional": 32, "small": 32} | dict.fromkeys(WAITING_MODELS, BATCH)


def dense(batch: int = BATCHES["dense"], width: int = 384) -> Workload:
    """Bytes and time are spread evenly."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(6)), nn.Linear(width, 10))
    return Workload(model, classify, lambda: (torch.randn(batch, width), torch.randint(10, (batch,))))


def convolutional(batch: int = BATCHES["convolutional"]) -> Workload:
    """Most time is in the first layers, and most bytes in one tensor near the end."""
    layers = [nn.Sequential(nn.Conv2d(48 if layer else 3, 48, 3, padding=1), nn.ReLU()) for layer in range(4)]
    head = nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48 * 36, 384), nn.ReLU(), nn.Linear(384, 10)
    model = nn.Sequential(*layers, *head)
    return Workload(model, classify, lambda: (torch.randn(batch, 3, 24, 24), torch.randint(10, (batch,))))


def small(batch: int = BATCHES["small"]) -> Workload:
    """Under a megabyte, so that even a slow link sends it in a tenth of a second."""
    layers = [nn.Sequential(nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU()) for width in (16, 32)]
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), *layers, nn.Flatten(), nn.Linear(4096, 32), nn.Linear(32, 10))
    return Workload(model, classify, lambda: (torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))))


_COMPUTING_MODELS = {"dense": dense, "convolutional": convolutional, "small": small}
CLUSTER_MODELS: dict[str, Callable[..., Workload]] = _COMPUTING_MODELS | WAITING_MODELS
