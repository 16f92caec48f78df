"""Chooses variants and kernels for programs that never run whole in training, by dry runs of one micro-batch."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from opweave.capture.program import Program
from opweave.capture.rewrites.variants import WITHIN_LAYERS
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
        self._engine, self._peers = engine, peers
        self._unlimited = Engine(replace(engine.settings, memory_limit_bytes=None))  # No rank trains the whole.
        self._unlimited.self_check = engine.self_check
        self._choices: dict[Hashable, _Choices] = {}
        self.run: Run | None = None

    def tuned(self, program: Program, scratch: Sequence[torch.Tensor] | None) -> Tuned:
        structure = tuple(instruction.type for instruction in program.instructions)
        if scratch is not None and not torch.are_deterministic_algorithms_enabled():
            seed = program.inputs[-1]
            inputs = [*scratch, torch.ones(seed.sizes, dtype=seed.dtype, device="cpu")]
            self._check(program, inputs)
            if structure not in self._choices:
                self._choices[structure] = self._peers.shared(self._measure(program, inputs))
        return tuned_as(program, *self._choices.get(structure, _Choices()), self._engine)

    def _check(self, program: Program, inputs: Sequence[torch.Tensor]) -> None:
        """All ranks must run one program, so none uses what any has rejected."""
        check = self._engine.self_check
        check.verify(program, WITHIN_LAYERS, inputs)
        for rejected in self._peers.gathered(check.findings.rejected):
            check.findings.rejected = check.findings.rejected | rejected

    def _measure(self, program: Program, inputs: Sequence[torch.Tensor]) -> _Choices:
        try:
            with torch.random.fork_rng(devices=[]):
                trial, self.run = Scheduled(program, self._unlimited, inputs, rewrites=WITHIN_LAYERS).profile_dry(
                    inputs
                )
        except InputsRefusedError:
            return _Choices()
        finally:
            self._unlimited.close()
            release_recycled_memory()
        return _Choices(trial.variant, trial.kernels, self.run.costs)
