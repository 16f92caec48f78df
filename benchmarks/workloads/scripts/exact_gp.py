"""GPyTorch's exact Gaussian process, where opweave cannot help. Usage: exact_gp.py steps [--eager]"""

import sys

import gpytorch
import torch

import opweave


class Process(gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.covariance = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.covariance(x))


torch.manual_seed(0)
x = torch.rand(300, 2)
y = (6 * x).sum(1).sin() + 0.2 * torch.randn(300)
model = Process(x, y)
likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)


def train() -> float:
    optimizer.zero_grad()
    loss = -likelihood(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


step = train if "--eager" in sys.argv else opweave.compile(train)
for _ in range(int(sys.argv[1])):
    step()
if step is not train:
    print(step.report())
