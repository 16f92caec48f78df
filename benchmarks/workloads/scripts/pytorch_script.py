"""An ordinary PyTorch script that runs for ever, for the tuner to work on."""

import itertools
import sys
from pathlib import Path

import torch
from timing import Stopwatch

sys.path.insert(0, str(Path(__file__).parents[1]))
from models import MODELS

stopwatch = Stopwatch(__doc__, ["inception-training", "mlp-training", "mobilenet-inference"])
name, _, task = stopwatch.options.workload.partition("-")
workload = MODELS[name]()
optimizer = torch.optim.Adam(workload.model.parameters()) if task == "training" else None
workload.model.train(task == "training")
for number in itertools.count():
    with torch.inference_mode(optimizer is None):
        loss = workload.loss_fn(workload.model, *workload.make_batch())
    if optimizer:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    else:
        print(f"batch {number}")
    stopwatch.step_ended()
