"""Burgers' equation in DeepXDE: Adam, then L-BFGS. Usage: deepxde_burgers.py [steps] [--eager] [--only-adam]"""

import os
import sys
from collections.abc import Callable

import numpy as np
import torch

import opweave

os.environ["DDE_BACKEND"] = "pytorch"
import deepxde as dde

steps, is_eager = int(sys.argv[1]) if len(sys.argv) > 1 else 3000, "--eager" in sys.argv


def residual(points: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
    along_x, along_t = (dde.grad.jacobian(u, points, i=0, j=axis) for axis in range(2))
    return along_t + u * along_x - 0.01 / np.pi * dde.grad.hessian(u, points, i=0, j=0)


dde.config.set_random_seed(0)
region = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 0.99))
conditions = [
    dde.icbc.DirichletBC(region, lambda _: 0, lambda _, is_on_it: is_on_it),
    dde.icbc.IC(region, lambda points: -np.sin(np.pi * points[:, :1]), lambda _, is_on_it: is_on_it),
]
data = dde.data.TimePDE(region, residual, conditions, num_domain=2540, num_boundary=80, num_initial=160)
model = dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))

model.compile("adam", lr=1e-3)
if not is_eager:
    model.train_step = opweave.compile(model.train_step)
model.train(iterations=steps)
if not is_eager:
    print(model.train_step.report())


def step_with_compiled(closure: Callable[[], torch.Tensor]) -> torch.Tensor:
    """L-BFGS itself stays in Python. Each new closure finds the programs of the earlier ones."""
    model.closure = opweave.compile(closure)
    return torch.optim.LBFGS.step(model.opt, model.closure)


if "--only-adam" not in sys.argv:
    dde.optimizers.set_LBFGS_options(maxiter=steps)
    model.compile("L-BFGS")
    if not is_eager:
        model.opt.step = step_with_compiled
    model.train()
    if not is_eager:
        print(model.closure.report())
