"""Five networks, each written in PyTorch and in JAX. The JAX loss takes the PyTorch model's weights, by name."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.workloads.models import Workload, classify, square_mlp
from benchmarks.workloads.training_steps import Pinn

Weights = dict[str, jax.Array]
_HEADS, _BLOCKS, _CHANNELS = 4, 2, (3, 32, 64, 128)


class Twins(NamedTuple):
    workload: Workload
    jax_loss: Callable[..., jax.Array]


def as_jax_weight(name: str, weight: Tensor) -> jax.Array:
    """In the layouts that Flax uses."""
    order = {2: (1, 0), 4: (2, 3, 1, 0)}.get(weight.dim()) if "embedding" not in name else None
    return jnp.array(np.transpose(weight.detach().numpy(), order or range(weight.dim())))


def as_jax_batch(batch: tuple[Tensor, ...]) -> list[jax.Array]:
    """Images get their channels last."""
    parts = [part.permute(0, 2, 3, 1) if part.dim() == 4 else part for part in batch]
    return jax.block_until_ready([jnp.array(part.detach().numpy()) for part in parts])


def _linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _layers(weights: Weights, activation: Callable[..., Any], x: jax.Array) -> jax.Array:
    """Of an `nn.Sequential` with an activation after every layer but the last."""
    *hidden, last = range(0, len(weights), 2)
    for number in hidden:
        x = activation(_linear(weights, str(number), x))
    return _linear(weights, str(last), x)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def mlp(width: int) -> Twins:
    return Twins(square_mlp(width), lambda weights, x, labels: _cross_entropy(_layers(weights, jax.nn.relu, x), labels))


def pinn() -> Twins:
    trainer = Pinn()

    def jax_loss(weights: Weights, points: jax.Array, boundary: jax.Array) -> jax.Array:
        def u(point: jax.Array) -> jax.Array:
            return _layers(weights, jnp.tanh, point)[0]

        def residual(point: jax.Array) -> jax.Array:
            # Forward over reverse, as JAX's manual advises.
            (value, slopes), (_, curvatures) = jax.jvp(jax.value_and_grad(u), (point,), (jnp.array([1.0, 0.0]),))
            return slopes[1] + value * slopes[0] - 0.01 * curvatures[0]

        misses = jax.vmap(u)(boundary) - jnp.sin(boundary[:, 0])
        return jnp.mean(jax.vmap(residual)(points) ** 2) + jnp.mean(misses**2)

    return Twins(Workload(trainer.net, Pinn.loss_of, lambda: trainer.batch(0)), jax_loss)


class _ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pairs = pairwise(_CHANNELS)
        self.convolutions = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairs)
        self.head = nn.Linear(_CHANNELS[-1], 10)

    def forward(self, x: Tensor) -> Tensor:
        for convolution in self.convolutions:
            x = F.avg_pool2d(convolution(x).relu(), 2)
        return self.head(x.mean((2, 3)))


def convnet() -> Twins:
    def jax_loss(weights: Weights, x: jax.Array, labels: jax.Array) -> jax.Array:
        for number in range(len(_CHANNELS) - 1):
            filters, bias = (weights[f"convolutions.{number}.{part}"] for part in ("weight", "bias"))
            x = jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            batch, height, width, channels = x.shape
            x = jax.nn.relu(x + bias).reshape(batch, height // 2, 2, width // 2, 2, channels).mean((2, 4))
        return _cross_entropy(_linear(weights, "head", x.mean((1, 2))), labels)

    return Twins(
        Workload(_ConvNet(), classify, lambda: (torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))), jax_loss
    )


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.heads, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.heads(self.first_norm(x)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class _Transformer(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(_BLOCKS)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens))).flatten(0, 1)


def _block(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    def norm(which: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * weights[f"{name}.{which}.weight"] + weights[f"{name}.{which}.bias"]

    heads = _linear(weights, f"{name}.heads", norm("first_norm", x)).reshape(*x.shape[:2], 3, _HEADS, -1)
    query, key, value = jnp.transpose(heads, (2, 0, 3, 1, 4))
    scores = query @ key.mT / math.sqrt(key.shape[-1])
    attended = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf)) @ value
    x = x + _linear(weights, f"{name}.mix", attended.swapaxes(1, 2).reshape(x.shape))
    hidden = jax.nn.gelu(_linear(weights, f"{name}.up", norm("second_norm", x)), approximate=False)
    return x + _linear(weights, f"{name}.down", hidden)


def transformer() -> Twins:
    vocabulary, batch, length = 1000, 16, 64

    def jax_loss(weights: Weights, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        x = weights["embedding.weight"][tokens]
        for number in range(_BLOCKS):
            x = _block(weights, f"blocks.{number}", x)
        return _cross_entropy(_linear(weights, "head", x).reshape(-1, vocabulary), labels)

    def make_batch() -> tuple[Tensor, Tensor]:
        return torch.randint(vocabulary, (batch, length)), torch.randint(vocabulary, (batch * length,))

    return Twins(Workload(_Transformer(vocabulary, 128), classify, make_batch), jax_loss)


TWINS: dict[str, Callable[[], Twins]] = {
    "mlp-64": partial(mlp, 64),
    "mlp-256": partial(mlp, 256),
    "pinn": pinn,
    "convnet": convnet,
    "transformer": transformer,
}
