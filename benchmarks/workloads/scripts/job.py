"""A user's training script: `job.py MODEL ROUTE LENGTH`. The length is a count of steps, or seconds such as `10s`.

It prints when each step ended, counted from just before opweave's import, and the report.
"""

import json
import sys
import time

import torch

from benchmarks.workloads.families import FAMILIES
from benchmarks.workloads.models import MODELS

name, route, length = sys.argv[1:]
torch.manual_seed(0)
workload = (FAMILIES | MODELS)[name]()
model = workload.model
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
began = time.perf_counter()
if route not in ("eager", "dynamo"):
    import opweave
backends = {"backend": "opweave", "dynamo": "eager"}
called = torch.compile(model, backend=backends[route]) if route in backends else model


def plain_step(*batch: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = workload.loss_fn(called, *batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


step = opweave.compile(plain_step) if route == "compile" else plain_step
if route == "TrainStep":
    step = opweave.TrainStep(model, optimizer, workload.loss_fn)

ends_s: list[float] = []
most_s, most_steps = (float(length[:-1]), sys.maxsize) if length.endswith("s") else (float("inf"), int(length))
while len(ends_s) < most_steps and time.perf_counter() - began < most_s:
    step(*workload.make_batch())
    ends_s.append(time.perf_counter() - began)

report = None
if route not in ("eager", "dynamo"):
    report = (opweave.report(called) if route == "backend" else step.report()).to_dict()
print(json.dumps({"ends_s": ends_s, "report": report}))
