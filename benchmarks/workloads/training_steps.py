"""Steps of other shapes than one loss and one optimizer. Each takes the width of its layers, and its batch's rows."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Trainer(nn.Module):
    """`step(*batch(call))` is what gets compiled."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.calls = rows, 0
        self.log: list[Any] = []
        self.optimizers: list[torch.optim.Optimizer] = []


class Sac(Trainer):
    """Soft actor-critic at its paper's sizes, with HalfCheetah's 17 observations and 6 actions."""

    def __init__(self, width: int = 256, rows: int = 256) -> None:
        super().__init__(rows)
        self.actor = mlp(17, width, width, 12)
        self.critics = nn.ModuleList(mlp(23, width, width, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(1))
        groups = self.actor.parameters(), self.critics.parameters(), [self.log_alpha]
        self.optimizers = [torch.optim.Adam(group, 3e-4) for group in groups]

    def batch(self, _: int) -> tuple[Tensor, ...]:
        return tuple(torch.randn(self.rows, width) for width in (17, 6, 1, 17))

    def act(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_deviation = self.actor(seen).chunk(2, 1)
        policy = Normal(mean, log_deviation.clamp(-5, 2).exp())
        raw = policy.rsample()
        action = raw.tanh()
        return action, (policy.log_prob(raw) - torch.log(1 - action**2 + 1e-6)).sum(1, keepdim=True)

    def step(self, seen: Tensor, action: Tensor, reward: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        for_actor, for_critics, for_alpha = self.optimizers
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            next_action, log_probability = self.act(following)
            values = [target(torch.cat([following, next_action], 1)) for target in self.targets]
            wanted = reward + 0.99 * (torch.min(*values) - alpha * log_probability)
        critic_loss = sum(F.mse_loss(critic(torch.cat([seen, action], 1)), wanted) for critic in self.critics)
        for_critics.zero_grad()
        critic_loss.backward()
        norm = nn.utils.clip_grad_norm_(self.critics.parameters(), 1.0)
        for_critics.step()
        self.log.append(critic_loss.item())

        own_action, log_probability = self.act(seen)
        value = torch.min(*[critic(torch.cat([seen, own_action], 1)) for critic in self.critics])
        actor_loss = (alpha * log_probability - value).mean()
        for_actor.zero_grad()
        actor_loss.backward()
        for_actor.step()
        for_alpha.zero_grad()
        (-self.log_alpha * (log_probability.detach() - 6)).mean().backward()
        for_alpha.step()
        for new, old in zip(self.critics.parameters(), self.targets.parameters(), strict=True):
            old.data.copy_(0.005 * new.data + 0.995 * old.data)
        self.calls += 1
        return actor_loss, norm


class Gan(Trainer):
    """A Wasserstein GAN for table rows, with a penalty on the critic's input gradients."""

    def __init__(self, width: int = 256, rows: int = 128) -> None:
        super().__init__(rows)
        self.generator, self.critic = mlp(32, width, width, 64), mlp(64, width, width, 1, activation=nn.LeakyReLU)
        self.optimizers = [torch.optim.Adam(net.parameters(), 1e-4, (0.5, 0.9)) for net in self.children()]

    def batch(self, _: int) -> tuple[Tensor]:
        return (torch.randn(self.rows, 64),)

    def step(self, real: Tensor) -> dict[str, Any]:
        for_generator, for_critic = self.optimizers
        fake = self.generator(torch.randn(len(real), 32))
        between = torch.lerp(real, fake.detach(), torch.rand(len(real), 1)).requires_grad_(True)
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = ((slope.norm(2, dim=1) - 1) ** 2).mean()
        critic_loss = self.critic(fake.detach()).mean() - self.critic(real).mean() + 10 * penalty
        self.critic.zero_grad()
        critic_loss.backward()
        for_critic.step()
        self.critic.requires_grad_(False)
        generator_loss = -self.critic(fake).mean()
        for_generator.zero_grad()
        generator_loss.backward()
        for_generator.step()
        self.critic.requires_grad_(True)
        return {"critic": critic_loss.item(), "generator": generator_loss.detach()}


class Pinn(Trainer):
    """Burgers' equation."""

    def __init__(self, width: int = 32, rows: int = 2048) -> None:
        super().__init__(rows)
        self.net = mlp(2, *[width] * 4, 1, activation=nn.Tanh)
        self.optimizers = [torch.optim.Adam(self.net.parameters(), 1e-3)]

    def batch(self, _: int) -> tuple[Tensor, Tensor]:
        return torch.rand(self.rows, 2), torch.rand(self.rows // 4, 2)

    @staticmethod
    def loss_of(net: nn.Module, points: Tensor, boundary: Tensor) -> Tensor:
        u = net(points.requires_grad_())
        (slopes,) = torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)
        (curvature,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
        residual = slopes[:, 1] + u[:, 0] * slopes[:, 0] - 0.01 * curvature[:, 0]
        return residual.square().mean() + F.mse_loss(net(boundary), boundary[:, :1].sin())

    def step(self, points: Tensor, boundary: Tensor) -> Tensor:
        self.optimizers[0].zero_grad()
        loss = self.loss_of(self.net, points, boundary)
        loss.backward()
        self.optimizers[0].step()
        return loss


class Vae(Trainer):
    """At the usual sizes for MNIST. The divergence's weight grows with every call."""

    def __init__(self, width: int = 400, rows: int = 128) -> None:
        super().__init__(rows)
        self.encoder, self.decoder = mlp(784, width, 40), mlp(20, width, 784)
        self.optimizers = [torch.optim.AdamW(self.parameters(), 1e-3)]

    def batch(self, call: int) -> tuple[Tensor, float]:
        return torch.rand(self.rows, 784), call / (call + 80)

    def step(self, x: Tensor, weight: float) -> None:
        self.calls += 1
        mean, spread = self.encoder(x).chunk(2, 1)
        posterior = Normal(mean, F.softplus(spread))
        error = F.binary_cross_entropy_with_logits(self.decoder(posterior.rsample()), x)
        divergence = kl_divergence(posterior, Normal(0.0, 1.0)).mean()
        (error + weight * divergence + mean.square().mean() / self.calls).backward()
        self.optimizers[0].step()
        self.optimizers[0].zero_grad()
        self.log.append((self.calls, error.item()))


class Evaluation(Trainer):
    """A small convolutional classifier's loss and accuracy."""

    def __init__(self, width: int = 32, rows: int = 64) -> None:
        super().__init__(rows)
        blocks = [
            (nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))
            for before, after in pairwise((3, width, 2 * width, 2 * width))
        ]
        head = nn.Linear(2 * width * 4 * 4, 10)
        self.net = nn.Sequential(*(part for block in blocks for part in block), nn.Flatten(), nn.Dropout(), head).eval()

    def batch(self, _: int) -> tuple[Tensor, Tensor]:
        return torch.randn(self.rows, 3, 32, 32), torch.randint(10, (self.rows,))

    @torch.no_grad()
    def step(self, x: Tensor, y: Tensor) -> tuple[float, float, Tensor]:
        logits = self.net(x)
        return F.cross_entropy(logits, y).item(), (logits.argmax(1) == y).sum().item(), logits


class Gin(Trainer):
    """A graph isomorphism network on mini-batches of 64 random graphs. Nodes and edges vary by a third either way."""

    def __init__(self, width: int = 64, rows: int = 1800) -> None:
        super().__init__(rows)
        self.width = width
        self.layers = nn.ModuleList(
            nn.Sequential(mlp(before, width, width), nn.BatchNorm1d(width), nn.ReLU()) for before in (16, width, width)
        )
        self.head = nn.Linear(width, 2)
        self.optimizers = [torch.optim.SGD(self.parameters(), 1e-4, momentum=0.9)]

    def batch(self, _: int) -> tuple[Tensor, ...]:
        return self.graphs(
            *(int(torch.randint(2 * mean // 3, 4 * mean // 3, ())) for mean in (self.rows, 2 * self.rows))
        )

    def graphs(self, nodes: int, edges: int) -> tuple[Tensor, ...]:
        owners = torch.randint(64, (nodes,)).sort().values
        return torch.randn(nodes, 16), torch.randint(nodes, (2, edges)), owners, torch.randint(2, (64,))

    def loss(self, x: Tensor, edges: Tensor, owners: Tensor, labels: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x + torch.zeros_like(x).index_add_(0, edges[1], x.index_select(0, edges[0])))
        pooled = x.new_zeros(len(labels), self.width).scatter_add_(0, owners[:, None].expand_as(x), x)
        return F.cross_entropy(self.head(pooled), labels) + x.square().mean()

    def step(self, *batch: Tensor) -> float:
        self.optimizers[0].zero_grad()
        loss = self.loss(*batch)
        loss.backward()
        self.optimizers[0].step()
        return loss.item()


STEPS = {"sac": Sac, "gan": Gan, "pinn": Pinn, "vae": Vae, "evaluation": Evaluation, "gin": Gin}
