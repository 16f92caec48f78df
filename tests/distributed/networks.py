"""Small float64 models, their batches, and the plain PyTorch that each strategy must equal."""

import copy
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from twins import FLOAT64


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
            for _ in range(2)
        )
        self.head = nn.Linear(4, 7)

    def forward(self, images):
        hidden = stem = self.stem(images)
        for block in self.blocks:
            hidden = block(hidden).clone()
            hidden += stem  # A skip connection over every stage, added in place.
        return self.head(hidden.mean((2, 3)))

    def batch(self, size, generator, length=5):
        return torch.randn(size, 3, length, 5, dtype=torch.float64, generator=generator), labels(size, generator)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens))).mean(1)

    def batch(self, size, generator, length=5):
        return torch.randint(7, (size, length), generator=generator), labels(size, generator)


class PartlyUsed(nn.Module):
    """`spare` is never used, and `extra` only while `uses_extra`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(5))
        self.spare, self.extra, self.uses_extra = nn.Linear(3, 3), nn.Linear(7, 7), False
        self.layers[0].bias.requires_grad_(False)

    def forward(self, features):
        for number, layer in enumerate(self.layers):
            features = torch.tanh(layer(features))
            if number == 2 and self.uses_extra:
                features = self.extra(features)
        return features

    def batch(self, size, generator, length=None):
        return torch.randn(size, 7, dtype=torch.float64, generator=generator), labels(size, generator)


NETWORKS = {"cnn": Convolutional, "tied": Tied, "unused": PartlyUsed}


def labels(size, generator):
    return torch.randint(7, (size,), generator=generator)


def classify(model, inputs, targets):
    return F.cross_entropy(model(inputs), targets)


class Training:
    """A model with its optimizer and a scheduler that changes both the rate and Adam's first beta."""

    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 2e-2, total_steps=200)

    def state(self):
        parts = self.model, self.optimizer, self.scheduler
        return [part.state_dict() for part in parts]

    def load(self, state):
        for part, own in zip((self.model, self.optimizer, self.scheduler), state, strict=True):
            part.load_state_dict(own)
        return self

    def assert_equals(self, other):
        own, expected = ([weights, state["state"]] for weights, state, _ in (self.state(), other.state()))
        torch.testing.assert_close(own, expected, **FLOAT64)


class Reference(Training):
    """DDP if `microbatches` is None; otherwise it runs the micro-batches in turn, alone or under DDP over a `group`."""

    def __init__(self, model, microbatches=None, clip_grad_norm=None, accumulate=1, loss_fn=classify, group=None):
        super().__init__(copy.deepcopy(model))
        self.wrapped = self.model
        if group or not microbatches:
            self.wrapped = DistributedDataParallel(self.model, process_group=group, find_unused_parameters=True)
        self.microbatches, self.max_norm, self.accumulate = microbatches, clip_grad_norm, accumulate
        self.loss_fn, self.calls, self.grad_norm = loss_fn, 0, None

    def __call__(self, *batch):
        if self.calls % self.accumulate == 0:
            self.optimizer.zero_grad()
        self.calls += 1
        updating, total = self.calls % self.accumulate == 0, 0.0
        parts = zip(*(tensor.tensor_split(self.microbatches or 1) for tensor in batch), strict=True)
        parts = [part for part in parts if len(part[0])]
        for part in parts:
            averages = updating and part is parts[-1]
            with nullcontext() if averages or self.wrapped is self.model else self.wrapped.no_sync():
                loss = self.loss_fn(self.wrapped, *part) * len(part[0]) / len(batch[0])
                (loss / self.accumulate).backward()
            total += loss.detach()
        if updating:
            if self.max_norm:
                self.grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
            self.optimizer.step()
            self.scheduler.step()
        return total
