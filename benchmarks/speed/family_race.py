"""Race other libraries' models and two whole steps against eager and Inductor. Run nothing else meanwhile.

Inductor runs with its Python wrapper and with `cpp_wrapper`, each with fused Adam and the best layout. --peers FOLDER
keeps its compiled code for the next run, which then takes minutes instead of half an hour.
"""

import copy
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring.arms import (
    Arm,
    Tuning,
    best_tuning,
    finish_close_races,
    interleave,
    plain_loop,
    scheduled,
    settle,
)
from benchmarks.measuring.harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from benchmarks.speed.functions import arm_of
from benchmarks.workloads.families import FAMILIES
from benchmarks.workloads.training_steps import STEPS, Trainer
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import load_executor

_WRAPPERS = {"Inductor": False, "cpp_wrapper": True}
_SCHEDULES = ("serial", "auto")


def _inductor_step(trainer: Trainer) -> Arm:
    trainer, calls = copy.deepcopy(trainer), count()

    def make_batch() -> tuple[Any, ...]:
        trainer.log.clear()  # Or Dynamo would compile anew for each length of it.
        return trainer.batch(next(calls))

    return Arm(torch.compile(trainer.step), make_batch)


def _inductor_arms(make: Callable[[], Arm]) -> dict[str, Arm]:
    """Those that run."""
    arms = {}
    for name, is_cpp in _WRAPPERS.items():
        with torch._inductor.config.patch(cpp_wrapper=is_cpp):
            try:
                arm = make()
                for _ in range(3):  # Optimizers are traced anew once they have state.
                    arm.timed_step_s()
                arms[name] = arm
            except RuntimeError as error:
                print(f"{name} fails: {str(error).splitlines()[0]}", file=sys.stderr)
    return arms


def race(name: str, rounds: int) -> dict[str, Any]:
    torch._dynamo.config.recompile_limit = 64
    if name in FAMILIES:
        workload = FAMILIES[name]()
        ours = {schedule: scheduled(workload, schedule) for schedule in _SCHEDULES}
        for arm in ours.values():
            settle(arm)
        finish_close_races(ours["auto"])
        eager = plain_loop(workload, Tuning())
        peers = _inductor_arms(partial(plain_loop, workload, best_tuning(workload), compile_loss=True))
    else:
        trainer = STEPS[name]()
        ours = {schedule: arm_of(trainer, is_compiled=True, schedule=schedule) for schedule in _SCHEDULES}
        eager, peers = arm_of(trainer, is_compiled=False), _inductor_arms(partial(_inductor_step, trainer))
    seconds = interleave({"eager": eager} | peers | ours, rounds, visit_s=0.2)
    assert not any(arm.step.report().to_dict()["self_check"]["mismatches"] for arm in ours.values())
    return seconds


def main() -> None:
    options = parse_arguments(__doc__, [*FAMILIES, "pinn", "sac"], rounds=12, peers="")
    rows = {}
    with empty_cache("OPWEAVE_CACHE"), tempfile.TemporaryDirectory() as scratch:
        load_executor()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(options.peers or scratch).resolve())
        for name in options.models:
            seconds = in_child("race", name, options.rounds)
            eager_s, auto_s = seconds["eager"], seconds["auto"]
            peers_s = [seconds[peer] for peer in _WRAPPERS if peer in seconds]
            rows[name] = {
                "eager ms": eager_s * 1e3,
                **{arm: eager_s / seconds[arm] if arm in seconds else None for arm in (*_WRAPPERS, *_SCHEDULES)},
                "auto / the better Inductor": min(peers_s) / auto_s if peers_s else None,
                "auto / serial": seconds["serial"] / auto_s,
            }
            print(name, rows[name], file=sys.stderr, flush=True)
    print(processor()[0])
    print_table(rows, means=[*_SCHEDULES, "auto / serial"])


if __name__ == "__main__":
    serve_if_child({"race": race})
    main()
