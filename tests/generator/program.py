"""A training program as a list of independent pieces, and its source for each front end."""

import enum
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace

FRONT_ENDS = ("TrainStep", "compile", "backend", "enable")


class Place(enum.Enum):
    """Where a piece can put code. The skeleton below shows each."""

    SETTINGS = enum.auto()  # Before the model. It may set `dtype`.
    LAYERS = enum.auto()
    FORWARD = enum.auto()
    OPTIMIZER = enum.auto()
    SETUP = enum.auto()
    INPUT = enum.auto()
    CRITERION = enum.auto()
    LOSS = enum.auto()
    ZERO = enum.auto()
    BACKWARD = enum.auto()
    GRADIENTS = enum.auto()  # A TrainStep has no such place, so there it follows the update.
    UPDATE = enum.auto()
    AFTER_UPDATE = enum.auto()
    ROWS = enum.auto()
    BATCH = enum.auto()  # It changes the values of `x` and `y`. Afterwards they may be anything.
    BEFORE_CALL = enum.auto()
    AFTER_CALL = enum.auto()
    ARGUMENTS = enum.auto()  # Names, one on each line, that the loop passes to `step` and `loss_fn`.
    STEP_OPTIONS = enum.auto()  # Keywords of TrainStep, one on each line.
    OPTIONS = enum.auto()  # Keywords of both TrainStep and opweave.compile.
    BACKEND_TARGET = enum.auto()  # "loss_fn" or "model".


# These places have one statement, which the last piece that has code for it replaces.
DEFAULTS = {
    Place.OPTIMIZER: "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)",
    Place.CRITERION: "loss = F.mse_loss(out, y)",
    Place.ZERO: "optimizer.zero_grad()",
    Place.BACKWARD: "loss.backward()",
    Place.UPDATE: "optimizer.step()",
    Place.ROWS: "rows = 6",
    Place.BACKEND_TARGET: "loss_fn",
}
LISTS = (Place.ARGUMENTS, Place.STEP_OPTIONS, Place.OPTIONS)

_IMPORTS = {
    "collections": "import collections",
    "contextlib": "import contextlib",
    "copy": "import copy",
    "dataclasses": "import dataclasses",
    "fractions": "import fractions",
    "functools": "import functools",
    "math": "import math",
    "os": "import os",
    "random": "import random",
    "types": "import types",
    "np": "import numpy as np",
    "torch": "import torch",
    "nn": "from torch import nn",
    "F": "from torch.nn import functional as F",
    "checkpoint": "from torch.utils import checkpoint",
}
# The model is small because tracing takes most of a program's time, and grows with each module.
# Whoever runs it supplies `front`, which is opweave or its plain twin, and `observe`.
_SKELETON = """\
torch.manual_seed({seed})
data = torch.Generator().manual_seed({seed} + int(os.environ.get("RANK", 0)))
dtype = torch.float64
<SETTINGS>

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.normal(0, 0.5, (4, 4)))
        self.head = nn.Linear(4, 3)
        <LAYERS>

    def forward(self, x):
        hidden = (x @ self.mix).tanh()
        <FORWARD>
        return self.head(hidden)

model = Net().to(dtype)
<OPTIMIZER>
<SETUP>

def loss_fn(model, {arguments}):
    seen = dict()
    <INPUT>
    out = model(x)
    <CRITERION>
    <LOSS>
    return loss, seen

{step}

for call in range({calls}):
    <ROWS>
    x = torch.randn(rows, 4, generator=data, dtype=dtype)
    y = torch.randn(rows, 3, generator=data, dtype=dtype)
    <BATCH>
    <BEFORE_CALL>
    try:
        result = {called}({arguments})
    except Exception as error:
        result = error
    <AFTER_CALL>
    observe(locals())
"""
_WHOLE_STEP = """\
def step({arguments}):
    <ZERO>
    loss, seen = {forward}, {arguments})
    <BACKWARD>
    <GRADIENTS>
    <UPDATE>
    <AFTER_UPDATE>
    return loss.detach(), seen
"""
_AROUND_TRAIN_STEP = """\
def step({arguments}):
    loss, seen = compiled({arguments})
    seen.update(updated=compiled.updated, grad_norm=compiled.grad_norm)
    <GRADIENTS>
    <AFTER_UPDATE>
    return loss, seen
"""


@dataclass(frozen=True)
class Piece:
    """What one rule wrote. It needs no other piece, so any of a program's pieces make a program."""

    rule: str
    code: Mapping[Place, str]


@dataclass(frozen=True)
class Program:
    seed: int
    pieces: tuple[Piece, ...] = ()
    calls: int = 10
    in_function: bool = False  # Its variables are then cells of closures, and otherwise globals.

    def without(self, *rules):
        return replace(self, pieces=tuple(piece for piece in self.pieces if piece.rule not in rules))

    def code_at(self, place):
        written = [piece.code[place] for piece in self.pieces if piece.code.get(place)]
        if place in DEFAULTS:
            return written[-1] if written else DEFAULTS[place]
        return "\n".join(written)

    def source(self, front_end):
        arguments = ", ".join(["x", "y", *self.code_at(Place.ARGUMENTS).splitlines()])
        skeleton = _SKELETON.format(
            seed=self.seed,
            calls=self.calls,
            arguments=arguments,
            step=self._step(front_end, arguments),
            called="compiled" if front_end == "compile" else "step",
        )
        body = re.sub(r"^( *)<([A-Z_]+)>\n", self._filled, skeleton, flags=re.MULTILINE)
        if self.in_function:
            body = "def main():\n" + textwrap.indent(body.replace("global ", "nonlocal "), "    ") + "\nmain()\n"
        imports = [line for name, line in _IMPORTS.items() if re.search(rf"(?<![\w.]){name}\.", body)]
        return "\n".join(imports) + "\n\n" + body

    def _filled(self, marker):
        code = self.code_at(Place[marker[2]])
        return textwrap.indent(code, marker[1]) + "\n" if code else ""

    def _step(self, front_end, arguments):
        options = self.code_at(Place.OPTIONS).splitlines()
        if front_end == "TrainStep":
            given = ", ".join(["model, optimizer, loss_fn", *self.code_at(Place.STEP_OPTIONS).splitlines(), *options])
            return _AROUND_TRAIN_STEP.format(arguments=arguments) + f"\ncompiled = front.TrainStep({given})"
        if front_end == "compile":
            step = _WHOLE_STEP.format(arguments=arguments, forward="loss_fn(model")
            return step + f"\ncompiled = front.compile({', '.join(['step', *options])})"
        if front_end == "enable":
            return _WHOLE_STEP.format(arguments=arguments, forward="loss_fn(model") + "\ncompiled = front.enable()"
        target = self.code_at(Place.BACKEND_TARGET)
        forward = "compiled(model" if target == "loss_fn" else "loss_fn(compiled"
        return _WHOLE_STEP.format(arguments=arguments, forward=forward) + f"\ncompiled = front.backend({target})"
