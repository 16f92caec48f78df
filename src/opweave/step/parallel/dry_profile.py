"""Chooses variants and kernels for programs that never run whole in training, by dry runs of one micro-batch."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from opweave.capture.program import Program
from opweave.core.costs import Costs
from opweave.reports.run import Run
from opweave.runtime.cpu.executor import InputsRefusedError, release_recycled_memory
from opweave.runtime.cpu.pieces import Tuned
from opweave.runtime.distributed.peers import Peers
from opweave.step.engine import Engine
from opweave.step.scheduled import Scheduled, tuned_as


class _Choices(NamedTuple):
    variant: int = 0
    kernels: tuple[int, ...] = ()
    costs: Costs | None = None


class DryProfiles:
    """Every rank measures, so that the machine is as busy as in training; all then use rank 0's figures."""

    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine, self._peers = Engine(replace(engine.settings, memory_limit_bytes=None)), peers
        self._choices: dict[Hashable, _Choices] = {}
        self.run: Run | None = None

    def tuned(self, program: Program, scratch: Sequence[torch.Tensor] | None) -> Tuned:
        structure = tuple(instruction.type for instruction in program.instructions)
        if scratch is not None and structure not in self._choices:
            timed = not torch.are_deterministic_algorithms_enabled()
            self._choices[structure] = self._peers.shared(self._measure(program, scratch) if timed else _Choices())
        return tuned_as(program, *self._choices.get(structure, _Choices()), self._engine)

    def _measure(self, program: Program, scratch: Sequence[torch.Tensor]) -> _Choices:
        seed = program.inputs[-1]
        try:
            with torch.random.fork_rng(devices=[]):
                inputs = [*scratch, torch.ones(seed.sizes, dtype=seed.dtype, device="cpu")]
                trial, self.run = Scheduled(program, self._engine, spread=True).profile_dry(inputs)
        except InputsRefusedError:
            return _Choices()
        finally:
            self._engine.close()
            release_recycled_memory()
        return _Choices(trial.variant, trial.kernels, self.run.costs)
