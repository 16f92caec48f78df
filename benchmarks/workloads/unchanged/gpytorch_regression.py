"""GPyTorch: exact regression."""

import gpytorch
import torch
from common import finish, scaled


class Process(gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.covariance = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.covariance(x))


torch.manual_seed(0)
x = torch.rand(600, 2)
y = (6 * x).sum(1).sin() + 0.2 * torch.randn(600)
model = Process(x, y)
likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(scaled(2100)):
    optimizer.zero_grad()
    loss = -likelihood(model(x), y)
    loss.backward()
    optimizer.step()
torch.save(model.state_dict(), "saved.pt")
finish(loss.item())
