"""Families of models from other people's libraries, at sizes that people train on a CPU, with random batches."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.workloads.models import Workload, classify, conv_bn, hugging_face_loss, image_classifier, pooled_head


def llama(small: bool = False) -> Workload:
    """With grouped heads."""
    from transformers import LlamaConfig, LlamaForCausalLM

    vocabulary, layers, width, length, batch = (50, 2, 32, 6, 2) if small else (8000, 4, 256, 128, 4)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=11 * width // 4,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )

    def make_batch() -> tuple[Tensor, Tensor]:
        tokens = torch.randint(vocabulary, (batch, length))
        return tokens, tokens.clone()

    return Workload(LlamaForCausalLM(config).train(), hugging_face_loss, make_batch)


class LowRankAdapter(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + 2 * self.up(self.down(x))


def lora(small: bool = False) -> Workload:
    """`llama`, frozen, with adapters of rank 8 on all products of its layers."""
    workload = llama(small)
    for part in list(workload.model.requires_grad_(False).model.layers.modules()):
        for name, child in list(part.named_children()):
            if isinstance(child, nn.Linear):
                setattr(part, name, LowRankAdapter(child, 8))
    return workload


def vit(small: bool = False) -> Workload:
    """ViT-Tiny's width and heads, on 197 patches, with dropout in its attention."""
    from transformers import ViTConfig, ViTForImageClassification

    layers, width, pixels, batch = (2, 12, 16, 2) if small else (4, 192, 112, 8)
    config = ViTConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=3,
        intermediate_size=4 * width,
        image_size=pixels,
        patch_size=8,
        attention_probs_dropout_prob=0.1,
        num_labels=10,
    )
    return Workload(
        ViTForImageClassification(config).train(),
        lambda model, images, labels: model(pixel_values=images, labels=labels).loss,
        lambda: (torch.randn(batch, 3, pixels, pixels), torch.randint(10, (batch,))),
    )


def _classify_nodes(model: nn.Module, labels: Tensor, *graph: Tensor) -> Tensor:
    return F.cross_entropy(model(*graph), labels)


def _random_graph(nodes: int, features: int) -> tuple[Tensor, Tensor, Tensor]:
    """Labels, features, and ten edges for each node."""
    return torch.randint(10, (nodes,)), torch.randn(nodes, features), torch.randint(nodes, (2, 10 * nodes))


def gcn(small: bool = False) -> Workload:
    """A whole graph. Its self-loops and edge weights come with the data, for every arm, as `GCNNorm` leaves them."""
    from torch_geometric.nn import GCN
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    nodes, width = (30, 8) if small else (10_000, 64)

    def make_batch() -> tuple[Tensor, ...]:
        labels, x, (sources, steps) = _random_graph(nodes, 2 * width)
        targets = (sources + 1 + steps % (nodes - 1)) % nodes  # No self-loops yet, so the count of edges is fixed.
        return labels, x, *gcn_norm(torch.stack([sources, targets]), num_nodes=nodes)

    return Workload(GCN(2 * width, width, 3, 10, dropout=0.5, normalize=False), _classify_nodes, make_batch)


def gin(small: bool = False) -> Workload:
    from torch_geometric.nn import GIN

    nodes, width = (30, 8) if small else (10_000, 64)
    return Workload(GIN(width, width, 3, 10, norm="batch_norm"), _classify_nodes, lambda: _random_graph(nodes, width))


def gat(small: bool = False) -> Workload:
    """Graph attention. Its layers drop the graph's self-loops and add their own, so sizes depend on the data."""
    from torch_geometric.nn import GAT

    nodes, width = (30, 8) if small else (5000, 64)
    return Workload(GAT(width, width, 2, 10, heads=4), _classify_nodes, lambda: _random_graph(nodes, width))


class TemporalNetwork(nn.Module):
    def __init__(self, series: int, width: int, levels: int) -> None:
        from pytorch_tcn import TCN

        super().__init__()
        self.convolutions = TCN(series, [width] * levels, kernel_size=3)
        self.recurrence = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.recurrence(self.convolutions(x).transpose(1, 2))
        return self.head(states[:, -1])


def tcn(small: bool = False) -> Workload:
    """Causal, dilated convolutions with weight norm and dropout, and then `nn.LSTM`."""
    series, width, levels, length, batch = (3, 8, 2, 10, 2) if small else (16, 64, 4, 128, 32)
    return Workload(
        TemporalNetwork(series, width, levels),
        classify,
        lambda: (torch.randn(batch, series, length), torch.randint(10, (batch,))),
    )


class SpeechNetwork(nn.Module):
    def __init__(self, bands: int, width: int) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            *(nn.Conv1d(bands, width, 5, 2, 2), nn.GroupNorm(8, width), nn.GELU()),
            *(nn.Conv1d(width, width, 3, 1, 1), nn.GroupNorm(8, width), nn.GELU()),
        )
        self.recurrence = nn.GRU(width, width, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, 10)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.recurrence(self.convolutions(x).transpose(1, 2))
        return self.head(states.mean(1))


def speech(small: bool = False) -> Workload:
    """`Conv1d`, GroupNorm and a bidirectional GRU. The length changes with every batch."""
    bands, width, length, batch = (3, 8, 10, 2) if small else (40, 128, 96, 16)
    return Workload(
        SpeechNetwork(bands, width),
        classify,
        lambda: (torch.randn(batch, bands, length + random.randrange(8)), torch.randint(10, (batch,))),
    )


def resnext(small: bool = False) -> Workload:
    """Its 3 x 3 convolutions have 32 groups, of 4 or 8 channels."""
    width, groups, batch, pixels = (4, 2, 3, 8) if small else (64, 32, 16, 32)
    layers: list[nn.Module] = [conv_bn(3, width, 3, 2)]
    for inputs, outputs in ((width, 2 * width), (2 * width, 2 * width), (2 * width, 4 * width)):
        layers += [conv_bn(inputs, outputs, 1), conv_bn(outputs, outputs, 3, 1, groups), conv_bn(outputs, outputs, 1)]
    return image_classifier(nn.Sequential(*layers, *pooled_head(4 * width)), batch, pixels)


def unet(small: bool = False) -> Workload:
    """A diffusion model's denoiser, with GroupNorm and attention at its coarsest level."""
    from diffusers import UNet2DModel

    width, pixels, batch = (8, 8, 2) if small else (32, 32, 8)
    model = UNet2DModel(
        sample_size=pixels,
        layers_per_block=1,
        block_out_channels=(width, 2 * width, 4 * width),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
    )

    def loss_fn(model: Any, noisy: Tensor, times: Tensor, noise: Tensor) -> Tensor:
        return F.mse_loss(model(noisy, times).sample, noise)

    def make_batch() -> tuple[Tensor, ...]:
        noisy, noise = (torch.randn(batch, 3, pixels, pixels) for _ in range(2))
        return noisy, torch.randint(1000, (batch,)), noise

    return Workload(model.train(), loss_fn, make_batch)


# `small=True` keeps each architecture and shrinks it, for the tests.
FAMILIES: dict[str, Callable[..., Workload]] = {
    build.__name__: build for build in (llama, lora, vit, gcn, gin, gat, tcn, speech, resnext, unet)
}
