"""What a `memory_limit` that leaves half of a transformer's activations costs, beside checkpointing every block."""

import argparse
import copy
import random
import time
from collections.abc import Callable
from statistics import median

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import opweave
from benchmarks.measuring.two_ranks import shared_cache

VOCABULARY, WIDTH, BLOCKS, ROWS, LENGTH = 512, 256, 6, 8, 128
_CALLS_BEFORE_TIMING = 50
MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "gpt2": lambda: GPT2LMHeadModel(
        GPT2Config(vocab_size=VOCABULARY, n_embd=WIDTH, n_layer=BLOCKS, n_head=4, n_positions=LENGTH)
    ),
    "llama": lambda: LlamaForCausalLM(
        LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=688,
            num_hidden_layers=BLOCKS,
            num_attention_heads=4,
        )
    ),
}


def loss_fn(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def activation_bytes(model: torch.nn.Module, tokens: torch.Tensor) -> int:
    """What eager's forward pass saves, without the weights."""
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_fn(model, tokens)
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    return sum(size_bytes for address, size_bytes in saved.items() if address not in weights)


def race(name: str, rounds: int) -> None:
    model, tokens = MODELS[name](), torch.randint(VOCABULARY, (ROWS, LENGTH))
    with_state_bytes = 3 * sum(parameter.nbytes for parameter in model.parameters())
    limits = {"no limit": None, "half": with_state_bytes + activation_bytes(model, tokens) // 2, "checkpoints": None}
    steps = {}
    for arm, limit_bytes in limits.items():
        own = copy.deepcopy(model)
        if arm == "checkpoints":
            own.gradient_checkpointing_enable({"use_reentrant": False})
            own.disable_input_require_grads()
        optimizer = torch.optim.AdamW(own.parameters(), 1e-4)
        is_strict = (name, arm) != ("llama", "checkpoints")  # Dynamo cannot trace that as one graph.
        steps[arm] = opweave.TrainStep(own, optimizer, loss_fn, memory_limit=limit_bytes, strict=is_strict)
        for _ in range(_CALLS_BEFORE_TIMING):
            steps[arm](tokens)
    times_s: dict[str, list[float]] = {arm: [] for arm in steps}
    for _ in range(rounds):
        for arm in random.sample(list(steps), len(steps)):
            began = time.perf_counter()
            steps[arm](tokens)
            times_s[arm].append(time.perf_counter() - began)
    for arm, step in steps.items():
        seconds, peak_bytes = median(times_s[arm]), step.report().to_dict()["peak_bytes"] or 0
        speed = median(times_s["no limit"]) / seconds
        limit = f"{limits[arm] / 2**20:.0f}" if limits[arm] else ""
        print(
            f"| {name} | {arm} | {limit} | {peak_bytes / 2**20:.0f} | {seconds * 1e3:.0f} | {speed:.2f} |", flush=True
        )
        step.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    print("| model | | limit, MiB | planned peak, MiB | ms a step | speed |\n|---|---|---:|---:|---:|---:|")
    with shared_cache():
        for name in options.models:
            race(name, options.rounds)


if __name__ == "__main__":
    main()
