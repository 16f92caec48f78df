"""Chooses variants and kernels for programs that never run whole in training, by dry runs of one micro-batch."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from opweave.capture.dependencies import graph_of, with_gate
from opweave.capture.program import Program
from opweave.core.costs import Costs
from opweave.core.timeline import Timeline
from opweave.planners.serial import plan_serial
from opweave.reports.run import Run
from opweave.rewrites.variants import REWRITES
from opweave.runtime.comm.peers import Peers
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.executor import release_recycled_memory
from opweave.runtime.cpu.pieces import ProfiledProgram
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.errors import InputsRefusedError
from opweave.search.profile import profile
from opweave.search.samples import Samples
from opweave.search.trial import Observation, Trial


class _Choices(NamedTuple):
    variant: int = 0
    kernels: tuple[int, ...] = ()
    costs: Costs | None = None


class DryProfiles:
    """Every rank measures, so that the machine is as busy as in training; all then use rank 0's figures."""

    def __init__(self, context: StepContext, peers: Peers) -> None:
        self._context, self._peers = context, peers
        self._unlimited = StepContext(replace(context.settings, memory_limit_bytes=None))  # No rank trains the whole.
        self._unlimited.self_check = context.self_check
        self._choices: dict[Hashable, _Choices] = {}
        self.run: Run | None = None

    def profiled(self, program: Program, scratch: Sequence[torch.Tensor] | None) -> ProfiledProgram:
        structure = tuple(instruction.type for instruction in program.instructions)
        if scratch is not None and not torch.are_deterministic_algorithms_enabled():
            seed = program.inputs[-1]
            inputs = [*scratch, torch.ones(seed.sizes, dtype=seed.dtype, device="cpu")]
            self._check(program, inputs)
            if structure not in self._choices:
                self._choices[structure] = self._peers.shared(self._measure(program, inputs))
        return _with_choices(program, self._choices.get(structure, _Choices()), self._context)

    def _check(self, program: Program, inputs: Sequence[torch.Tensor]) -> None:
        """All ranks must run one program, so none uses what any has rejected."""
        check = self._context.self_check
        check.verify(program, REWRITES, inputs)
        for rejected in self._peers.gathered(check.findings.rejected):
            check.findings.rejected = check.findings.rejected | rejected

    def _measure(self, program: Program, inputs: Sequence[torch.Tensor]) -> _Choices:
        try:
            with torch.random.fork_rng(devices=[]):
                runner = CpuRunner(program, self._unlimited, inputs)
                trial, self.run = _profile_dry(runner, inputs)
        except InputsRefusedError:
            return _Choices()
        finally:
            self._unlimited.close()
            release_recycled_memory()
        return _Choices(trial.variant, trial.kernels, self.run.costs)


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
    """They were made for a program like it. If they do not fit: eager's kernels, and estimated costs."""
    (variant, kernels, costs), check = choices, context.self_check
    program = with_gate(check.variant_of(program, REWRITES).program if variant else program)
    graph = graph_of(program, [1] * len(program.instructions), gate_backward=False)
    if costs is None or len(kernels) != len(graph.ops):
        kernels, costs = (0,) * len(graph.ops), Costs(tuple({1: op.estimate_s} for op in graph.ops))
    offered = map(check.kernels_for, program.instructions)
    chosen = [own[min(kernel, len(own) - 1)] for own, kernel in zip(offered, kernels, strict=True)]
    schedule, limit_bytes = context.settings.schedule, context.settings.memory_limit_bytes
    return ProfiledProgram(program, graph, chosen, costs, context.topology, schedule, limit_bytes)
