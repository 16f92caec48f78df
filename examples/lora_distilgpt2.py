"""Train LoRA adapters on DistilGPT-2, with gradient accumulation. Usage: lora_distilgpt2.py [steps]"""

import sys

import torch
from manual_text import labelled_paragraphs
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import opweave

NAME = "distilbert/distilgpt2"
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100

tokenizer = AutoTokenizer.from_pretrained(NAME)
text = torch.tensor([token for paragraph, _ in labelled_paragraphs() for token in tokenizer.encode(paragraph)[:200]])
adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), adapters).train()
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3)

step = opweave.TrainStep(
    model, optimizer, lambda model, tokens: model(tokens, labels=tokens, use_cache=False).loss, accumulate=2
)
for number in range(steps):
    loss = step(text[torch.randint(len(text) - 64, (2, 1)) + torch.arange(64)])
    if number % 10 == 0:
        print(f"step {number}: loss {loss:.3f}")
print(step.report())
