"""Tunes and compiles the peers of one model. That takes minutes, so the outcome is kept in a folder."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring.arms import Tuning, best_tuning, plain_loop
from benchmarks.measuring.harness import Measurements, in_child
from benchmarks.measuring.strong_peer import PeerProcess, best_allocator
from benchmarks.workloads.models import MODELS


@dataclass(frozen=True)
class Peers:
    tuning: dict[str, Any]
    allocator: str
    compile_s: float  # torch.compile's first step, with empty caches.

    def strong(self, model: str) -> PeerProcess:
        return PeerProcess(model, replace(Tuning(**self.tuning), threads=torch.get_num_threads()), self.allocator)


def tune(model: str) -> dict[str, Any]:
    return asdict(best_tuning(MODELS[model]()))


def compile_start(model: str, tuning: dict[str, Any]) -> dict[str, Any]:
    return {"seconds": plain_loop(MODELS[model](), Tuning(**tuning), compile_loss=True).timed_step_s()}


MEASUREMENTS: Measurements = {"tune": tune, "compile_start": compile_start}


def prepared(model: str, folder: Path) -> Peers:
    """Also points Inductor at this model's cache."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / model)
    record = folder / f"{model}.json"
    if not record.exists():
        folder.mkdir(exist_ok=True)
        tuning = in_child("tune", model)
        compile_s = in_child("compile_start", model, tuning)["seconds"]
        record.write_text(json.dumps(asdict(Peers(tuning, best_allocator(model, Tuning(**tuning)), compile_s))))
    return Peers(**json.loads(record.read_text()))
