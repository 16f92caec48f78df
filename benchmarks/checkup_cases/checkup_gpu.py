"""The cases of `checkup.py --gpu`. A rehearsal runs them on the CPU, with small models, to try the script itself."""

import copy
import os
import platform
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import opweave
from benchmarks.checkup_cases.cases import SkippedError
from benchmarks.speed.gpu import ARMS, WORKLOADS, make_arm, race
from benchmarks.workloads.models import MODELS, Workload

_BATCH, _ROUNDS = 32, 5


def machine(is_rehearsal: bool) -> dict[str, Any]:
    if not is_rehearsal and not torch.cuda.is_available():
        lacking = "finds no CUDA device" if torch.version.cuda else "is not built for CUDA"
        raise SkippedError(f"torch {torch.__version__} {lacking}")
    name = "none: this is a rehearsal" if is_rehearsal else torch.cuda.get_device_name()
    return {"GPU": name, "CUDA": torch.version.cuda, "torch": torch.__version__, "python": platform.python_version()}


def _setting(model: str, is_rehearsal: bool) -> tuple[Workload, str]:
    if is_rehearsal:
        return MODELS[model.removesuffix("121")](small=True), "cpu"
    return WORKLOADS[model](_BATCH), "cuda"


def _compiled_mark(model: str) -> Path:
    return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], f"{model}.compiled")


def compiled(model: str, is_rehearsal: bool) -> dict[str, Any]:
    workload, device = _setting(model, is_rehearsal)
    make_arm("compile", workload, device)(*(part.to(device) for part in workload.make_batch()))
    _compiled_mark(model).touch()
    return {"cached": True}


def raced(model: str, is_rehearsal: bool) -> dict[str, Any]:
    """Without torch.compile if that failed or ran out of time, so that it cannot cost our own figures."""
    arms = [arm for arm in ARMS if arm != "compile" or _compiled_mark(model).exists()]
    return race(*_setting(model, is_rehearsal), _ROUNDS, arms)


def one_rank(is_rehearsal: bool) -> dict[str, Any]:
    """In a group for GPUs only, as a bare `init_process_group()` makes there."""
    device, backend = ("cpu", "gloo") if is_rehearsal else ("cuda", "nccl")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    workload = MODELS["mlp"](small=True)
    for options in ({}, {"defer_updates": True}, {"shard_optimizer": True}):
        print("DataParallel with", options)
        model, twin = (copy.deepcopy(workload.model).to(device, torch.float64) for _ in range(2))
        optimizer, twins_optimizer = (torch.optim.Adam(own.parameters()) for own in (model, twin))
        with opweave.TrainStep(model, optimizer, workload.loss_fn, parallel=opweave.DataParallel(**options)) as step:
            for _ in range(6):
                inputs, labels = workload.make_batch()
                batch = inputs.to(device, torch.float64), labels.to(device)
                step(*batch)
                twins_optimizer.zero_grad()
                workload.loss_fn(twin, *batch).backward()
                twins_optimizer.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    dist.destroy_process_group()
    return {"backend": backend, "equal to a plain loop": "plain, deferred and sharded"}
