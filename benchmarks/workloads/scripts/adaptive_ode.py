"""A neural ODE whose solver branches on its error, where opweave cannot help. Usage: adaptive_ode.py steps [--eager]"""

import sys

import torch
from torch import nn

import opweave

torch.manual_seed(0)
field = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(field.parameters(), 1e-3)


def train(start: torch.Tensor) -> float:
    state, now, stride = start, 0.0, 0.1
    while now < 1:
        stride = min(stride, 1 - now + 1e-9)
        euler = state + stride * field(state)
        heun = (state + euler + stride * field(euler)) / 2
        error = float((heun - euler).detach().abs().max())
        if error < 0.01:
            state, now = heun, now + stride
        stride *= min(0.9 * (0.01 / (error + 1e-9)) ** 0.5, 2.0)
    loss = (state - start.flip(1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


step = train if "--eager" in sys.argv else opweave.compile(train)
for _ in range(int(sys.argv[1])):
    step(torch.randn(64, 2))
if step is not train:
    print(step.report())
