"""How set-up grows with a model's depth, and what a second run costs where nothing can be gained.

Each figure is the median of fresh processes, with the import. Run nothing else meanwhile.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.measuring.harness import empty_cache, in_child, print_table, serve_if_child
from benchmarks.speed.whole_jobs import JOB, forget_jobs, prepare_as_installed
from opweave.machine.cores import processor

_CALLS, _LAYERS = 12, (4, 16)
_HOPELESS = {"exact_gp.py": "2000", "adaptive_ode.py": "2000"}


def set_up_s(layers: int) -> float:
    """What a decoder's first calls on changing lengths take beyond as many of eager's."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 6, "vocab_size": 2000}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    batches = [torch.randint(2000, (4, 40 + 3 * number)) for number in range(_CALLS)]
    began = time.perf_counter()
    for tokens in batches:
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    eager_s, began = time.perf_counter() - began, time.perf_counter()
    import opweave

    step = opweave.TrainStep(model, optimizer, lambda model, tokens: model(tokens, labels=tokens).loss)
    for tokens in batches:
        step(tokens)
    seconds = time.perf_counter() - began
    if step.report().to_dict()["scheduled_fraction"] != 1:
        raise SystemExit(f"It was not scheduled:\n{step.report()}")
    return seconds - eager_s


def script_s(name: str, *arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, JOB.with_name(name), *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def by_depth(cache: Path, rounds: int) -> dict[str, dict[str, float]]:
    runs: dict[int, list[list[float]]] = {layers: [] for layers in _LAYERS}
    for layers in _LAYERS * rounds:
        forget_jobs(cache)
        runs[layers].append([in_child("set_up_s", layers) for _ in range(2)])
    columns = "first run, s", "second run, s"
    return {
        f"{layers} layers": dict(zip(columns, map(median, zip(*own, strict=True)), strict=True))
        for layers, own in runs.items()
    }


def hopeless(name: str, steps: str, rounds: int) -> dict[str, float]:
    first_s = script_s(name, steps)
    pairs = [(script_s(name, steps, "--eager"), script_s(name, steps)) for _ in range(rounds)]
    eager_s, later_s = map(median, zip(*pairs, strict=True))
    return {"eager s": eager_s, "first run / eager": first_s / eager_s, "later runs / eager": later_s / eager_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(processor()[0])
    with empty_cache("OPWEAVE_CACHE") as cache:
        prepare_as_installed()
        print_table(by_depth(Path(cache), rounds), means=[])
        print_table({name: hopeless(name, steps, rounds) for name, steps in _HOPELESS.items()}, means=[])


if __name__ == "__main__":
    serve_if_child({"set_up_s": set_up_s})
    main()
