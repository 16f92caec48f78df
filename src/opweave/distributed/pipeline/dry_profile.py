"""Chooses variants and kernels for programs that never run whole in training, by dry runs of one micro-batch."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from opweave.capture.dependencies import graph_of, with_gate
from opweave.capture.draws import private_draws
from opweave.capture.record.hollow import VALUE_ERRORS, HollowMemory
from opweave.core.costs import Costs
from opweave.core.timeline import Timeline
from opweave.ir.program import Program
from opweave.machine.heap import release_malloc_memory
from opweave.machine.reproducibility import is_reproducible
from opweave.planners.serial import plan_serial
from opweave.reports.run import Run
from opweave.rewrites.selfcheck.dry_run import DryRunError
from opweave.rewrites.variants import REWRITES
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.speeds import measure_speeds
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.executor import in_recycled_memory, release_recycled_memory
from opweave.runtime.cpu.pieces import ProfiledProgram
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.errors import InputsRefusedError
from opweave.search.profile import profile
from opweave.search.samples import Samples
from opweave.search.trial import OWN_KERNEL, Observation, Trial


class _Choices(NamedTuple):
    variant: int = 0
    kernels: tuple[int, ...] = ()
    costs: Costs | None = None
    fallback_kernel: int = 0


class DryProfiles:
    """Every rank measures, so that the machine is as busy as in training; all then use rank 0's figures.

    Drawn values stand in for the weights that a rank lacks, and a gradient is dropped as soon as it is made.
    """

    def __init__(self, context: StepContext, peers: Peers, absent_weights: HollowMemory) -> None:
        self._context, self._peers, self._absent_weights = context, peers, absent_weights
        self._unlimited = StepContext(replace(context.settings, memory_limit_bytes=None))  # No rank trains the whole.
        self._unlimited.self_check = context.self_check
        self._choices: dict[Hashable, _Choices] = {}
        self.run: Run | None = None  # Of the first program that trains, as is the next.
        self.speeds: tuple[float, ...] = ()  # By rank, if they differ.

    def profiled(self, program: Program, scratch: Sequence[torch.Tensor] | None, trains: bool) -> ProfiledProgram:
        structure = tuple(instruction.type for instruction in program.instructions)
        if scratch is not None and not torch.are_deterministic_algorithms_enabled():
            seeds = [torch.ones(ref.sizes, dtype=ref.dtype, device="cpu") for ref in program.inputs[len(scratch) :]]
            with self._absent_weights.with_drawn_values():
                if not self._passes_check(program, inputs := [*scratch, *seeds]):
                    return _with_choices(program, _Choices(), self._context)
                if is_reproducible():
                    self._choices[structure] = _Choices(variant=1, fallback_kernel=OWN_KERNEL)
                elif structure not in self._choices:
                    self._choices[structure] = self._measure(program, inputs, is_first=trains and self.run is None)
        return _with_choices(program, self._choices.get(structure, _Choices()), self._context)

    def _passes_check(self, program: Program, inputs: Sequence[torch.Tensor]) -> bool:
        """All ranks must run one program, so none uses what any has rejected. False if any could not run it."""
        check, has_run = self._context.self_check, False
        with in_recycled_memory(), suppress(DryRunError):  # Unless drawn weights are the cause, the call will raise.
            check.verify(program, REWRITES, inputs)
            has_run = True
        release_malloc_memory()
        verdicts = self._peers.gathered((has_run, check.findings.rejected))
        for _, rejected in verdicts:
            check.findings.rejected = check.findings.rejected | rejected
        return all(has_run for has_run, _ in verdicts)

    def _measure(self, program: Program, inputs: Sequence[torch.Tensor], is_first: bool) -> _Choices:
        choices, repeat, run = _Choices(), None, None
        with private_draws():
            with suppress(InputsRefusedError, *VALUE_ERRORS):
                runner = _DryRunner(program, self._unlimited, inputs)
                trial, run = _profile_dry(runner, inputs)
                choices = _Choices(trial.variant, trial.kernels, run.costs)
                repeat = partial(runner.load(trial)[0].run, inputs, interruptible=False)
            choices = self._peers.shared(choices)
            if is_first and all(self._peers.gathered(repeat is not None)):
                assert repeat is not None
                self.run, self.speeds = run, measure_speeds(self._peers, repeat, self._peers.shared(_work_s(run)))
        self._unlimited.close()
        release_recycled_memory()
        return choices


class _DryRunner(CpuRunner):
    def parts(self, trial: Trial) -> Sequence[Program]:
        return [replace(part, outputs=[]) for part in super().parts(trial)]


def _work_s(run: Run | None) -> float:
    return sum(run.costs.at(len(run.topology.cores))) if run and run.costs else 0.0


def _profile_dry(runner: CpuRunner, inputs: Sequence[torch.Tensor]) -> tuple[Trial, Run]:
    """Returns the best variant and kernels, and a run of them."""
    request = runner.request
    steps = profile(request.graphs, request.topology, climb=request.schedule != "serial")

    def run(trial: Trial) -> Timeline:
        (plan,) = runner.load(trial)
        plan.run(inputs, interruptible=False)
        return plan.timeline()

    try:
        trial = next(steps)
        while True:
            trial = steps.send(Observation(0.0, partial(run, trial)))
    except StopIteration as finished:
        samples: Samples = finished.value
    plan = plan_serial(request.problem(samples.variant, samples.costs()))
    trial = samples.trial(plan)
    rewrites = runner.variants.rewrites[trial.variant]
    return trial, Run(samples.graph, plan, run(trial), request.topology, samples.costs(), rewrites)


def _with_choices(program: Program, choices: _Choices, context: StepContext) -> ProfiledProgram:
    """They were made for a program like it. If they do not fit: one kernel number for all, and estimated costs."""
    (variant, kernels, costs, fallback_kernel), check = choices, context.self_check
    program = with_gate(check.variant_of(program, REWRITES).program if variant else program)
    graph = graph_of(program, [1] * len(program.instructions), gate_backward=False)
    if costs is None or len(kernels) != len(graph.ops):
        kernels, costs = (fallback_kernel,) * len(graph.ops), Costs(tuple({1: op.estimate_s} for op in graph.ops))
    offered = map(check.kernels_for, program.instructions)
    chosen = [own[min(kernel, len(own) - 1)] for own, kernel in zip(offered, kernels, strict=True)]
    schedule, limit_bytes = context.settings.schedule, context.settings.memory_limit_bytes
    return ProfiledProgram(program, graph, chosen, costs, context.topology, schedule, limit_bytes)
