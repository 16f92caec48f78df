"""Spreads a model over devices by a map from `opweave place`.

    python device_map.py
    opweave place profile.json --cluster cluster.toml --device-map map.json
    python device_map.py map.json

The first line saves the profile. Without GPUs, the CPU stands in for each of the map's.
"""

import json
import sys
from pathlib import Path

import torch
from accelerate import dispatch_model
from transformers import GPT2Config, GPT2LMHeadModel

import opweave

STEPS = 3


def loss_fn(model: GPT2LMHeadModel, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens).loss


torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_embd=64, n_layer=4, n_head=2, vocab_size=256, use_cache=False))
tokens = torch.randint(256, (4, 16))

if len(sys.argv) == 1:
    step = opweave.TrainStep(model, torch.optim.Adam(model.parameters()), loss_fn)
    while not step.settled:
        step(tokens)
    step.save_profile("profile.json")
else:
    device_map = json.loads(Path(sys.argv[1]).read_text())["device_map"]
    if not torch.cuda.is_available():
        device_map = dict.fromkeys(device_map, "cpu")
    dispatch_model(model, device_map, force_hooks=True)  # Its hooks move each block's inputs to that block's device.
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_fn(model, tokens)
        loss.backward()
        optimizer.step()
        print(f"loss {loss:.6f}")
