"""Train, evaluate, save and resume a Llama that no rank holds, and measure each process's peak memory."""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import accelerate
import psutil
import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import opweave
from benchmarks.measuring.testbed import Testbed, TestbedError
from benchmarks.measuring.two_ranks import shared_cache

SIZES = {  # Vocabulary, width, the feed-forward width, and blocks.
    "155M": (32000, 768, 2048, 15),
    "74M": (32000, 512, 1376, 13),
    "tiny": (100, 16, 32, 4),
}
LENGTHS = (64, 48, 80, 56, 72, 64, 48, 80, 64, 64, 64, 64, 64, 64)
SAVED_AFTER, TIMED_FROM = 8, 10
ROWS, MICROBATCHES, LEARNING_RATE = 8, 4, 1e-4
_MIB = 2**20


def config_of(size: str) -> LlamaConfig:
    vocabulary, width, inner, blocks = SIZES[size]
    heads = max(width // 64, 1)
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
    )


def loss_fn(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def batch_for(call: int) -> torch.Tensor:
    return torch.randint(100, (ROWS, LENGTHS[call]), generator=torch.Generator().manual_seed(call))


def on_meta(size: str) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    with accelerate.init_empty_weights():
        model = LlamaForCausalLM(config_of(size))
    return model, torch.optim.AdamW(model.parameters(), LEARNING_RATE)


def in_one_piece(folder: Path) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    model = LlamaForCausalLM.from_pretrained(folder / "weights").train()
    return model, torch.optim.AdamW(model.parameters(), LEARNING_RATE)


def train(step: Callable[[torch.Tensor], torch.Tensor], calls: range) -> dict[int, tuple[float, float]]:
    """By call: its loss and its seconds."""
    figures = {}
    for call in calls:
        began = time.perf_counter()
        figures[call] = step(batch_for(call)).item(), time.perf_counter() - began
    return figures


def plain_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[torch.Tensor], torch.Tensor]:
    def step(tokens: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := loss_fn(model, tokens)).backward()
        optimizer.step()
        return loss.detach()

    return step


def plain(size: str, folder: Path) -> dict[str, Any]:
    model, optimizer = in_one_piece(folder)
    calls = train(step := plain_step(model, optimizer), range(SAVED_AFTER))
    with torch.no_grad():
        evaluation = loss_fn(model, batch_for(0)).item()
    return {"calls": calls | train(step, range(SAVED_AFTER, len(LENGTHS))), "evaluation": evaluation}


def pipeline(size: str, folder: Path) -> dict[str, Any]:
    parallel = opweave.Pipeline(MICROBATCHES)
    with opweave.TrainStep(*on_meta(size), loss_fn, parallel=parallel, weights=folder / "weights", strict=True) as step:
        calls = train(step, range(SAVED_AFTER))
        evaluation = step.evaluate(batch_for(0)).item()
        step.save_checkpoint(folder / "checkpoint")
        return {"calls": calls | train(step, range(SAVED_AFTER, len(LENGTHS))), "evaluation": evaluation}


def resumed_pipeline(size: str, folder: Path) -> dict[str, Any]:
    parallel = opweave.Pipeline(MICROBATCHES)
    with opweave.TrainStep(*on_meta(size), loss_fn, parallel=parallel, weights=folder / "weights", strict=True) as step:
        step.load_checkpoint(folder / "checkpoint")
        return {"calls": train(step, range(SAVED_AFTER, len(LENGTHS)))}


def resumed_plain(size: str, folder: Path) -> dict[str, Any]:
    model, optimizer = in_one_piece(folder)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    del weights, state
    return {"calls": train(plain_step(model, optimizer), range(SAVED_AFTER, len(LENGTHS)))}


def synchronized(size: str, folder: Path) -> dict[str, Any]:
    """Every rank starts with the whole model, and is given it back half-way."""
    with opweave.TrainStep(
        *in_one_piece(folder), loss_fn, parallel=opweave.Pipeline(MICROBATCHES), strict=True
    ) as step:
        calls = train(step, range(SAVED_AFTER))
        step.synchronize()
        return {"calls": calls | train(step, range(SAVED_AFTER, len(LENGTHS)))}


def fsdp2(size: str, folder: Path) -> dict[str, Any]:
    """Each block is a unit, and each rank takes its rows of the batch."""
    dist.init_process_group("gloo")
    model, _ = on_meta(size)
    for unit in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
        fully_shard(unit)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.to_empty(device="cpu")
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder / "weights")))
    own_step = plain_step(model, torch.optim.AdamW(model.parameters(), LEARNING_RATE))

    def step(tokens: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(loss := own_step(tokens.chunk(dist.get_world_size())[dist.get_rank()]))
        return loss / dist.get_world_size()

    return {"calls": train(step, range(len(LENGTHS)))}


ARMS = {  # With their ranks.
    "plain": (plain, 1),
    "pipeline": (pipeline, 4),
    "resumed-pipeline": (resumed_pipeline, 2),
    "resumed-plain": (resumed_plain, 1),
    "fsdp2": (fsdp2, 4),
    "fsdp2-mmap": (fsdp2, 4),  # With a malloc that gives every freed tensor back.
    "synchronized": (synchronized, 2),
}


def run_rank(arm: str, size: str, folder: Path, limit_bytes: int) -> None:
    """The limit is on private memory, beyond what the imports have taken."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    work, ranks = ARMS[arm]
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
    imported = psutil.Process().memory_info()
    if limit_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (imported.data + limit_bytes,) * 2)
    result = work(size, folder)
    result["peak_bytes"] = high_water_mark_bytes() - imported.rss
    (folder / f"{arm}-{os.environ['RANK']}.json").write_text(json.dumps(result))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def high_water_mark_bytes() -> int:
    """Unlike `ru_maxrss`, it does not start from the parent's."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def run_arm(arm: str, size: str, folder: Path, limit_bytes: int = 0) -> list[dict[str, Any]] | None:
    """By rank; None if it failed."""
    try:
        with Testbed(ARMS[arm][1], None) as testbed:
            setting = ["MALLOC_MMAP_THRESHOLD_=65536"] if arm.endswith("mmap") else []
            testbed.run(
                ["env", *setting, sys.executable, __file__, "--as-rank", arm, size, str(folder), str(limit_bytes)]
            )
    except TestbedError:
        return None
    return [json.loads((folder / f"{arm}-{rank}.json").read_text()) for rank in range(ARMS[arm][1])]


def row_of(name: str, ranks: list[dict[str, Any]] | None, reference: dict[str, Any]) -> str:
    if ranks is None:
        return f"| {name} | fails | | | |"
    calls, peaks_bytes = ranks[0]["calls"], [rank["peak_bytes"] for rank in ranks]
    ratios = [loss / reference["calls"][call][0] for call, (loss, _) in calls.items()]
    ratios.append(ranks[0].get("evaluation", reference["evaluation"]) / reference["evaluation"])
    step_s = median(seconds for call, (_, seconds) in calls.items() if int(call) >= TIMED_FROM)
    peaks = ", ".join(f"{peak_bytes / _MIB:,.0f}" for peak_bytes in peaks_bytes)
    share, difference = max(peaks_bytes) / reference["peak_bytes"], max(abs(ratio - 1) for ratio in ratios)
    return f"| {name} | {peaks} | {share:.2f} | {step_s:.2f} | {difference:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="155M")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="plain always runs")
    parser.add_argument("--limit", type=float, default=0.5, help="of plain's peak, for a second run; 0 for none")
    options = parser.parse_args()
    with shared_cache(), tempfile.TemporaryDirectory() as name:
        torch.manual_seed(0)
        LlamaForCausalLM(config_of(options.size)).save_pretrained((folder := Path(name)) / "weights")
        (reference,) = run_arm("plain", options.size, folder) or sys.exit("The plain run failed.")
        print(
            "| | peak MiB above the imports, by rank | of plain's | s a step | largest relative difference in a loss |"
        )
        print(f"|---|---:|---:|---:|---:|\n{row_of('plain', [reference], reference)}", flush=True)
        for arm in [arm for arm in options.arms if arm != "plain"]:
            print(row_of(arm, run_arm(arm, options.size, folder), reference), flush=True)
        limit_bytes = int(options.limit * reference["peak_bytes"])
        for arm in ("plain", "pipeline") if limit_bytes else ():
            ranks = run_arm(arm, options.size, folder, limit_bytes)
            print(row_of(f"{arm}, within {limit_bytes / _MIB:,.0f} MiB", ranks, reference), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as-rank"]:
        run_rank(sys.argv[2], sys.argv[3], Path(sys.argv[4]), int(sys.argv[5]))
    else:
        main()
