"""Pyro: a variational autoencoder, trained by SVI."""

import pyro
import torch
from common import finish, scaled
from pyro import distributions
from sklearn.datasets import load_digits
from torch import nn

pyro.set_rng_seed(0)
images = torch.tensor(load_digits().images.repeat(3, 1).repeat(3, 2) > 7, dtype=torch.float32).flatten(1)
encoder = nn.Sequential(nn.Linear(576, 400), nn.Softplus(), nn.Linear(400, 100))
decoder = nn.Sequential(nn.Linear(50, 400), nn.Softplus(), nn.Linear(400, 576), nn.Sigmoid())


def model(x: torch.Tensor) -> None:
    pyro.module("decoder", decoder)
    with pyro.plate("data", len(x)):
        latent = pyro.sample("latent", distributions.Normal(x.new_zeros(len(x), 50), 1).to_event(1))
        pyro.sample("seen", distributions.Bernoulli(decoder(latent)).to_event(1), obs=x)


def guide(x: torch.Tensor) -> None:
    pyro.module("encoder", encoder)
    with pyro.plate("data", len(x)):
        mean, log_scale = encoder(x).chunk(2, 1)
        pyro.sample("latent", distributions.Normal(mean, log_scale.exp()).to_event(1))


svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
for _ in range(scaled(430)):
    loss = sum(map(svi.step, images[torch.randperm(len(images))].split(256)))
pyro.get_param_store().save("saved.pt")
finish(loss / len(images))
