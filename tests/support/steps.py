"""Training steps as people write them, each with the state that it changes; and a twin that runs one compiled."""

import copy

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F
from twins import FLOAT64

import opweave


def mlp(*widths, activation=nn.ReLU):
    layers = [part for pair in zip(widths, widths[1:], strict=False) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Trainer(nn.Module):
    """`step` is compiled. Attributes that are not modules are its Python state."""

    def __init__(self):
        super().__init__()
        self.log, self.calls = [], 0


class Sac(Trainer):
    def __init__(self):
        super().__init__()
        self.actor = mlp(3, 8, 2)
        self.critics = nn.ModuleList([mlp(4, 8, 1), mlp(4, 8, 1)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(1))
        groups = self.actor.parameters(), self.critics.parameters(), [self.log_alpha]
        self.optimizers = [torch.optim.Adam(group, 3e-3) for group in groups]

    def batch(self, _):
        return torch.randn(6, 3), torch.rand(6, 1), torch.randn(6, 1), torch.randn(6, 3)

    def act(self, seen):
        mean, log_deviation = self.actor(seen).chunk(2, 1)
        policy = Normal(mean, log_deviation.clamp(-5, 2).exp())
        raw = policy.rsample()
        action = raw.tanh()
        return action, policy.log_prob(raw) - torch.log(1 - action**2 + 1e-6)

    def step(self, seen, action, reward, following):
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
        (-self.log_alpha * (log_probability.detach() - 1)).mean().backward()
        for_alpha.step()
        for new, old in zip(self.critics.parameters(), self.targets.parameters(), strict=True):
            old.data.copy_(0.005 * new.data + 0.995 * old.data)
        self.calls += 1
        return actor_loss, norm


class Gan(Trainer):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(3, 8, 4), mlp(4, 8, 8, 1, activation=nn.LeakyReLU)
        self.optimizers = [
            torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.9)) for net in (self.generator, self.critic)
        ]

    def batch(self, _):
        return (torch.randn(6, 4),)

    def step(self, real):
        for_generator, for_critic = self.optimizers
        fake = self.generator(torch.randn(len(real), 3))
        between = torch.lerp(real, fake.detach(), torch.rand(len(real), 1)).requires_grad_(True)
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = ((slope.norm(2, dim=1) - 1) ** 2).mean()
        critic_loss = self.critic(fake.detach()).mean() - self.critic(real).mean() + 10 * penalty
        self.critic.zero_grad()
        critic_loss.backward()
        for_critic.step()
        self.critic.requires_grad_(False)
        generator_loss = -self.critic(fake).mean()
        for_generator.zero_grad(set_to_none=False)
        generator_loss.backward()
        for_generator.step()
        self.critic.requires_grad_(True)
        return {"critic": critic_loss.item(), "generator": generator_loss.detach()}


def burgers_residual(net, points):
    u = net(points)
    (slopes,) = torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)
    (curvature,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
    return slopes[:, 1] + u[:, 0] * slopes[:, 0] - 0.01 * curvature[:, 0]


class Pinn(Trainer):
    def __init__(self):
        super().__init__()
        self.net = mlp(2, 8, 8, 1, activation=nn.Tanh)
        self.optimizers = [torch.optim.Adam(self.net.parameters(), 1e-2)]

    def batch(self, _):
        return torch.rand(7, 2), torch.rand(3, 2)

    def step(self, points, boundary):
        self.optimizers[0].zero_grad()
        points.requires_grad_()
        loss = burgers_residual(self.net, points).square().mean() + (self.net(boundary) - 1).square().mean()
        loss.backward()
        self.optimizers[0].step()
        return loss


class Vae(Trainer):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(5, 8, 4), mlp(2, 8, 5)
        self.optimizers = [torch.optim.AdamW(self.parameters(), 1e-2)]

    def batch(self, call):
        return torch.rand(6, 5), min(1.0, call / 80)

    def step(self, x, weight):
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
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 3)).eval()
        self.optimizers = []

    def batch(self, _):
        return torch.randn(6, 5), torch.randint(3, (6,))

    @torch.no_grad()
    def step(self, x, y):
        logits = self.net(x)
        return F.cross_entropy(logits, y).item(), (logits.argmax(1) == y).sum().item(), logits


class Gin(Trainer):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(mlp(width, 6, 6), nn.BatchNorm1d(6), nn.ReLU()) for width in (4, 6))
        self.head = nn.Linear(6, 2)
        self.optimizers = [torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)]

    def batch(self, _):
        nodes, edges = (int(torch.randint(low, 3 * low, ())) for low in (30, 80))
        owners = torch.randint(5, (nodes,)).sort().values
        return torch.randn(nodes, 4), torch.randint(nodes, (2, edges)), owners, torch.randint(2, (5,))

    def loss(self, x, edges, owners, labels):
        for layer in self.layers:
            x = layer(x + torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]]))
        pooled = x.new_zeros(len(labels), 6).scatter_add_(0, owners[:, None].expand_as(x), x)
        return F.cross_entropy(self.head(pooled), labels) + x.square().mean()

    def step(self, *batch):
        self.optimizers[0].zero_grad()
        loss = self.loss(*batch)
        loss.backward()
        self.optimizers[0].step()
        return loss.item()


class CompiledTwins:
    """Runs `step` eagerly on a copy, and compiled on the trainer itself."""

    def __init__(self, trainer, tolerance=FLOAT64, **options):
        self.trainers, self.tolerance = [copy.deepcopy(trainer), trainer], tolerance
        self.step = opweave.compile(trainer.step, **({"strict": True} | options))
        self.calls = 0

    def __call__(self, *args, **kwargs):
        before, own_args = torch.get_rng_state(), copy.deepcopy(args)
        expected = self.trainers[0].step(*own_args, **kwargs)
        after = torch.get_rng_state()
        torch.set_rng_state(before)
        result = self.step(*args, **kwargs)
        assert torch.equal(torch.get_rng_state(), after), "the random state differs"
        torch.testing.assert_close(described((result, args)), described((expected, own_args)), **self.tolerance)
        return result

    def train(self, calls):
        for _ in range(calls):
            self(*self.trainers[0].batch(self.calls))
            self.calls += 1
        self.assert_alike()
        return self

    def assert_alike(self):
        expected, actual = (
            {
                "weights and buffers": trainer.state_dict(),
                "parameters": described(list(trainer.parameters())),
                "optimizers": [item.state_dict()["state"] for item in trainer.optimizers],
                "rates": [group["lr"] for item in trainer.optimizers for group in item.param_groups],
                "Python": (list(trainer.log), trainer.calls),
            }
            for trainer in self.trainers
        )
        torch.testing.assert_close(actual, expected, **self.tolerance)

    @property
    def facts(self):
        return self.step.report().to_dict()


def described(value):
    """With what `assert_close` does not look at."""
    if isinstance(value, torch.Tensor):
        return value.detach(), value.requires_grad, value.is_leaf, value.grad if value.is_leaf else None
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return [described(item) for item in value] if isinstance(value, tuple | list) else value
