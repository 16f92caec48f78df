"""Fine-tune GPT-2 on ranks that each hold a part of it.

Usage: torchrun --nproc-per-node 2 pipeline_gpt2.py [steps] [checkpoint folder]
Run it again, on any number of ranks, and it goes on from the checkpoint.
"""

import sys
from pathlib import Path

import torch
from accelerate import init_empty_weights
from huggingface_hub import hf_hub_download
from manual_text import labelled_paragraphs
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import opweave

NAME = "openai-community/gpt2"
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100
checkpoint = Path(sys.argv[2] if len(sys.argv) > 2 else "gpt2-checkpoint")

tokenizer = AutoTokenizer.from_pretrained(NAME)
text = torch.tensor([token for paragraph, _ in labelled_paragraphs() for token in tokenizer.encode(paragraph[:800])])
held_out, text = text[:512].view(8, 64), text[512:]

with init_empty_weights():
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME))
model.tie_weights()
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)


def loss_fn(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def show(message: object) -> None:
    if torch.distributed.get_rank() == 0:
        print(message, flush=True)


def validate(step: opweave.TrainStep) -> None:
    model.eval()
    show(f"held-out loss {step.evaluate(held_out):.3f}")
    model.train()


torch.manual_seed(0)  # The ranks of a pipeline must draw the same batches.
weights = hf_hub_download(NAME, "model.safetensors")
with opweave.TrainStep(model, optimizer, loss_fn, parallel=opweave.Pipeline(microbatches=4), weights=weights) as step:
    if (checkpoint / ".metadata").exists():
        step.load_checkpoint(checkpoint)
    validate(step)
    for number in range(steps):
        loss = step(text[torch.randint(len(text) - 64, (8, 1)) + torch.arange(64)])
        if number % 10 == 0:
            show(f"step {number}: loss {loss:.3f}")
    validate(step)
    step.save_checkpoint(checkpoint)
show(step.report())
