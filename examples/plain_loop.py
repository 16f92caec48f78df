"""A small convolutional network learns which way stripes run. Usage: plain_loop.py [steps]"""

import sys

import torch
from torch import Tensor, nn

import opweave

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100


def striped_images(count: int) -> tuple[Tensor, Tensor]:
    labels, stripes = torch.randint(2, (count,)), torch.randn(count, 1, 1, 32).expand(-1, -1, 32, -1)
    return torch.where(labels.view(-1, 1, 1, 1) == 1, stripes, stripes.mT) + torch.randn(count, 1, 32, 32), labels


def loss_fn(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(images), labels)


model = nn.Sequential(
    *(nn.Conv2d(1, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Conv2d(32, 64, 3, 2), nn.BatchNorm2d(64), nn.ReLU()),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)),
)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)

with opweave.TrainStep(model, optimizer, loss_fn, clip_grad_norm=1.0) as step:
    for number in range(steps):
        loss = step(*striped_images(32))
        scheduler.step()
        if number % 10 == 0:
            print(f"step {number}: loss {loss:.3f}")
print(step.report())
