"""What the tests of the compile backend share with the processes that they start."""

from torch import nn
from twins import small_batch

import opweave


class Network(nn.Module):
    def __init__(self, heads=1):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(6, 6) for _ in range(heads))
        self.double()

    def forward(self, x):
        hidden = self.body(x)
        outputs = [head(hidden).sigmoid() for head in self.heads]
        return outputs if len(outputs) > 1 else outputs[0]


def noise():
    return small_batch()[0]


def fraction(model):
    return opweave.report(model).to_dict()["scheduled_fraction"]
