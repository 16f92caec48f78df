"""A GAN in Lightning, with two optimizers, learns to draw points on a ring. Usage: lightning_gan.py [steps]"""

import sys

import lightning
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus
from torch.utils.data import DataLoader

import opweave

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500


def network(inputs: int, outputs: int) -> nn.Module:
    layers = [
        nn.Linear(inputs, 256),
        nn.LeakyReLU(0.2),
        nn.Linear(256, 256),
        nn.LeakyReLU(0.2),
        nn.Linear(256, outputs),
    ]
    return torch.compile(nn.Sequential(*layers), backend="opweave")


class Gan(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = network(8, 2), network(2, 1)
        self.automatic_optimization = False

    def training_step(self, real: Tensor) -> None:
        generator_optimizer, critic_optimizer = self.optimizers()
        fake = self.generator(torch.randn(len(real), 8))

        critic_optimizer.zero_grad()
        self.manual_backward(softplus(-self.critic(real)).mean() + softplus(self.critic(fake.detach())).mean())
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        self.manual_backward(softplus(-self.critic(fake)).mean())
        generator_optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.999)) for part in (self.generator, self.critic)]


gan = Gan()
trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(gan, DataLoader(normalize(torch.randn(steps * 256, 2)), batch_size=256))
print(opweave.report(gan.generator))
with torch.no_grad():
    print(f"mean radius: {gan.generator(torch.randn(256, 8)).norm(dim=1).mean():.2f} (the ring's is 1)")
