"""The benchmark's models, written from their papers' descriptions, with random batches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss_fn: Callable[..., Tensor]
    make_batch: Callable[[], tuple[Tensor, ...]]


def classify(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs), labels)


def image_classifier(model: nn.Module, batch: int, pixels: int) -> Workload:
    return Workload(model, classify, lambda: (torch.randn(batch, 3, pixels, pixels), torch.randint(10, (batch,))))


def conv_bn(
    inputs: int,
    outputs: int,
    size: int,
    stride: int = 1,
    groups: int = 1,
    activation: Callable[..., nn.Module] | None = nn.ReLU,
) -> nn.Sequential:
    layers: list[nn.Module] = [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]
    if activation is not None:
        layers.append(activation(inplace=True))
    return nn.Sequential(*layers)


def pooled_head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


def mlp(small: bool = False) -> Workload:
    a, b, c, d, batch = (20, 16, 16, 8, 4) if small else (784, 512, 512, 256, 64)
    model = nn.Sequential(
        nn.Linear(a, b), nn.ReLU(), nn.Linear(b, c), nn.ReLU(), nn.Linear(c, d), nn.ReLU(), nn.Linear(d, 10)
    )
    return Workload(model, classify, lambda: (torch.randn(batch, a), torch.randint(10, (batch,))))


def square_mlp(width: int) -> Workload:
    """Its batch is as large as its layers are wide."""
    layers = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    return Workload(model, classify, lambda: (torch.randn(width, width), torch.randint(10, (width,))))


class NeuralCollaborativeFiltering(nn.Module):
    def __init__(self, users: int, items: int, factors: int) -> None:
        super().__init__()
        self.user_factors = nn.Embedding(users, factors)
        self.item_factors = nn.Embedding(items, factors)
        self.user_features = nn.Embedding(users, 2 * factors)
        self.item_features = nn.Embedding(items, 2 * factors)
        self.tower = nn.Sequential(
            nn.Linear(4 * factors, 4 * factors),
            nn.ReLU(),
            nn.Linear(4 * factors, 2 * factors),
            nn.ReLU(),
            nn.Linear(2 * factors, factors),
            nn.ReLU(),
        )
        self.score = nn.Linear(2 * factors, 1)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        product = self.user_factors(user) * self.item_factors(item)
        deep = self.tower(torch.cat([self.user_features(user), self.item_features(item)], 1))
        return self.score(torch.cat([product, deep], 1)).squeeze(1)


def ncf(small: bool = False) -> Workload:
    users, items, factors, batch = (30, 20, 4, 16) if small else (6040, 3706, 64, 1024)
    return Workload(
        NeuralCollaborativeFiltering(users, items, factors),
        lambda model, user, item, liked: F.binary_cross_entropy_with_logits(model(user, item), liked),
        lambda: (torch.randint(users, (batch,)), torch.randint(items, (batch,)), torch.rand(batch).round()),
    )


class StackedCells(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.lower = nn.LSTMCell(width, width)
        self.upper = nn.LSTMCell(width, width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        lower = upper = None
        outputs = []
        for embedded in self.embed(tokens).unbind(1):
            lower = self.lower(embedded, lower)
            upper = self.upper(lower[0], upper)
            outputs.append(upper[0])
        return self.head(torch.stack(outputs, 1)).flatten(0, 1)


def lstm(small: bool = False) -> Workload:
    vocabulary, width, steps, batch = (20, 8, 4, 3) if small else (2000, 200, 20, 20)
    return Workload(
        StackedCells(vocabulary, width),
        classify,
        lambda: (torch.randint(vocabulary, (batch, steps)), torch.randint(vocabulary, (batch * steps,))),
    )


def hugging_face_loss(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=labels).loss


def bert(small: bool = False) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    vocabulary, layers, width, length, batch = (50, 2, 16, 6, 2) if small else (8000, 4, 256, 64, 8)
    config = BertConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=4 * width,
    )
    return Workload(
        BertForSequenceClassification(config).train(),
        hugging_face_loss,
        lambda: (torch.randint(vocabulary, (batch, length)), torch.randint(2, (batch,))),
    )


def gpt2(small: bool = False) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    vocabulary, layers, width, length, batch = (50, 2, 16, 6, 2) if small else (8000, 4, 256, 64, 8)
    config = GPT2Config(
        vocab_size=vocabulary,
        n_positions=length,
        n_embd=width,
        n_layer=layers,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"

    def make_batch() -> tuple[Tensor, Tensor]:
        tokens = torch.randint(vocabulary, (batch, length))
        return tokens, tokens.clone()

    return Workload(model, hugging_face_loss, make_batch)


class InceptionModule(nn.Module):
    """The Inception-v3 module with seven convolutions in three levels."""

    def __init__(self, inputs: int, unit: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [
                conv_bn(inputs, 4 * unit, 1),
                nn.Sequential(conv_bn(inputs, 3 * unit, 1), conv_bn(3 * unit, 4 * unit, 5)),
                nn.Sequential(
                    conv_bn(inputs, 4 * unit, 1), conv_bn(4 * unit, 6 * unit, 3), conv_bn(6 * unit, 6 * unit, 3)
                ),
                nn.Sequential(nn.AvgPool2d(3, 1, 1), conv_bn(inputs, 2 * unit, 1)),
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


def inception(small: bool = False) -> Workload:
    unit, count, batch, pixels = (1, 2, 3, 8) if small else (8, 4, 16, 32)
    modules = [InceptionModule(16 * unit, unit) for _ in range(count)]
    model = nn.Sequential(conv_bn(3, 16 * unit, 3, 2), *modules, *pooled_head(16 * unit))
    return image_classifier(model, batch, pixels)


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        expand = [conv_bn(inputs, hidden, 1, activation=nn.ReLU6)] if expansion > 1 else []
        self.body = nn.Sequential(
            *expand,
            conv_bn(hidden, hidden, 3, stride, hidden, nn.ReLU6),
            conv_bn(hidden, outputs, 1, activation=None),
        )
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.residual else self.body(x)


def mobilenet(small: bool = False) -> Workload:
    # Expansion, channels, blocks, stride.
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    channels, last, batch, pixels = 32, 1280, 16, 64
    if small:
        stages, channels, last, batch, pixels = [(1, 4, 1, 1), (2, 6, 2, 2)], 4, 8, 3, 12
    layers: list[nn.Module] = [conv_bn(3, channels, 3, 2, activation=nn.ReLU6)]
    for expansion, outputs, blocks, stride in stages:
        for block in range(blocks):
            layers.append(InvertedResidual(channels, outputs, stride if block == 0 else 1, expansion))
            channels = outputs
    pool, flatten, head = pooled_head(last)
    layers += [conv_bn(channels, last, 1, activation=nn.ReLU6), pool, flatten, nn.Dropout(0.2), head]
    return image_classifier(nn.Sequential(*layers), batch, pixels)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_bn(inputs, width, 1), conv_bn(width, width, 3, stride), conv_bn(width, 4 * width, 1, activation=None)
        )
        reshapes = stride > 1 or inputs != 4 * width
        self.shortcut = conv_bn(inputs, 4 * width, 1, stride, activation=None) if reshapes else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        out = self.body(x)
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


def resnet50(small: bool = False) -> Workload:
    stages, channels, batch, pixels = ((2, 1), 4, 3, 24) if small else ((3, 4, 6, 3), 64, 16, 64)
    layers: list[nn.Module] = [conv_bn(3, channels, 7, 2), nn.MaxPool2d(3, 2, 1)]
    width = channels
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if stage and block == 0 else 1))
            channels = 4 * width
        width *= 2
    return image_classifier(nn.Sequential(*layers, *pooled_head(channels)), batch, pixels)


def dcgan(small: bool = False) -> Workload:
    """The discriminator, judging one real and one generated batch."""
    width, batch = (1, 2) if small else (32, 16)
    layers: list[nn.Module] = [nn.Conv2d(3, width, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, inplace=True)]
    for _ in range(3):
        layers += [
            nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.LeakyReLU(0.2, inplace=True),
        ]
        width *= 2

    def loss_fn(model: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
        return F.softplus(-model(real)).mean() + F.softplus(model(fake)).mean()

    return Workload(
        nn.Sequential(*layers, nn.Conv2d(width, 1, 4, bias=False)),
        loss_fn,
        lambda: (torch.randn(batch, 3, 64, 64), torch.randn(batch, 3, 64, 64)),
    )


def bn_conv(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), nn.Conv2d(inputs, outputs, size, 1, size // 2, bias=False)]


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*bn_conv(inputs, 4 * growth, 1), *bn_conv(4 * growth, growth, 3))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], 1)


def densenet(small: bool = False) -> Workload:
    """DenseNet-BC-40 with growth 12."""
    growth, depth, blocks, batch, pixels = (2, 2, 2, 3, 8) if small else (12, 6, 3, 16, 32)
    channels = 2 * growth
    layers: list[nn.Module] = [nn.Conv2d(3, channels, 3, 1, 1, bias=False)]
    for block in range(blocks):
        for _ in range(depth):
            layers.append(DenseLayer(channels, growth))
            channels += growth
        if block < blocks - 1:
            layers += [*bn_conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
    layers += [nn.BatchNorm2d(channels), nn.ReLU(inplace=True), *pooled_head(channels)]
    return image_classifier(nn.Sequential(*layers), batch, pixels)


# `small=True` keeps each architecture and shrinks it, for the tests.
MODELS: dict[str, Callable[..., Workload]] = {
    build.__name__: build for build in (mlp, ncf, lstm, bert, inception, mobilenet, resnet50, dcgan, densenet, gpt2)
}


def resnet50_224() -> Workload:
    return image_classifier(resnet50().model, batch=8, pixels=224)


def bert_base(batch: int = 8) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    config, length = BertConfig(), 128
    return Workload(
        BertForSequenceClassification(config).train(),
        hugging_face_loss,
        lambda: (torch.randint(config.vocab_size, (batch, length)), torch.randint(2, (batch,))),
    )


FULL_SIZE: dict[str, Callable[..., Workload]] = {build.__name__: build for build in (resnet50_224, bert_base)}
