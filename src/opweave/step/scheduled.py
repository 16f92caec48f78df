"""A captured program, ready to run under whichever plan its search asks for."""

import contextlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch

from opweave.capture.dependencies import graph_of, with_gate
from opweave.capture.program import Program
from opweave.capture.rewrites.variants import REWRITES, WITHIN_LAYERS, Variant
from opweave.capture.segments import Segment, cut_at_gate
from opweave.capture.selfcheck.dry_run import DryRunError
from opweave.core.check import check_plan
from opweave.core.costs import Costs
from opweave.core.errors import InvalidPlanError, OpweaveError
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.timeline import Sample, Timeline
from opweave.core.units import format_bytes
from opweave.machine.heap import release_malloc_memory
from opweave.planners.serial import plan_serial
from opweave.reports.run import Run
from opweave.runtime.cpu.executor import LoadedPlan, LoadedProgram, release_recycled_memory
from opweave.runtime.cpu.pieces import Tuned
from opweave.search.profile import profile
from opweave.search.race import Request
from opweave.search.samples import Samples
from opweave.search.trial import EAGER, Observation, Trial
from opweave.step.engine import Engine, estimate_s

_MOST_LOADED_PLANS = 4
_MOST_SAMPLES, _SAMPLE_EVERY = 32, 17  # A prime, so that it falls in step with no period of the loop.
_CALLS_BEFORE_LATE_CHECK = 16
MEMORY_FACTOR = 1.25


class UnschedulableError(Exception):
    """Preparing a program failed. Nothing of it has run."""


@contextmanager
def preparing() -> Iterator[None]:
    """An operator or a torch release that we did not foresee must not end the user's training."""
    try:
        yield
    except Exception as error:
        if type(error) is OpweaveError or isinstance(error, Warning | DryRunError):
            raise
        raise UnschedulableError(
            f"its program could not be prepared on torch {torch.__version__} ({error!r})"
        ) from error


class Scheduled:
    @preparing()
    def __init__(
        self,
        program: Program,
        engine: Engine,
        operands: Sequence[torch.Tensor] | None,
        cut: tuple[int, int] | None = None,
        rewrites: Collection[str] = REWRITES,
    ) -> None:
        """`operands` are the inputs for the self-check, which may raise `DryRunError`; None puts the check off.

        With `cut`, the counts of the graph's inputs and outputs, forward and backward are separate segments.
        """
        self._program, self._cut, self._check = program, cut, engine.self_check
        self._calls = 0
        self._allowed = () if torch.are_deterministic_algorithms_enabled() else rewrites
        self._is_checked = False
        graphs = self._prepare_variants(operands)
        if not _fits_in_memory(graphs, engine):
            self._allowed = ()
            graphs = self._prepare_variants(operands)
        settings = engine.settings
        self._request = Request(graphs, engine.topology, settings.schedule, settings.memory_limit_bytes)
        self.tuner = engine.tuner_for(self._request)
        self.size = len(graphs[0].ops)
        self._segments: dict[int, list[Segment]] = {}
        self._loaded_programs: dict[int, list[LoadedProgram]] = {}
        self._loaded_plans: dict[Trial, list[LoadedPlan]] = {}
        self._latest: tuple[Trial, list[LoadedPlan]] | None = None  # Whose every segment has run.
        self._samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._settled_steps = 0
        if self.tuner.request is self._request:
            release_malloc_memory()

    def _prepare_variants(self, operands: Sequence[torch.Tensor] | None) -> list[Graph]:
        own, other = Variant(self._program, (), {}), self._trusted_variant(operands)
        variants = [own, other] if other.rewrites else [own]
        self._rejections = len(self._check.findings.rejected)
        self._rewrites = [variant.rewrites for variant in variants]
        self._programs = [with_gate(variant.program) for variant in variants]
        self._kernels = [list(map(self._check.kernels_for, variant.instructions)) for variant in self._programs]
        return [
            graph_of(variant, [len(choices) for choices in kernels], gate_backward=self._cut is not None)
            for variant, kernels in zip(self._programs, self._kernels, strict=True)
        ]

    def _trusted_variant(self, operands: Sequence[torch.Tensor] | None) -> Variant:
        if operands is None or torch.are_deterministic_algorithms_enabled():  # That mode runs eager's own kernels.
            return self._check.variant_of(self._program, self._allowed)
        variant, self._is_checked = self._check.verify(self._program, self._allowed, operands)
        release_malloc_memory()
        return variant

    def check_is_due(self) -> bool:
        """Ask once for each call. A check that was put off, or met only zeros or NaN, is made if the program recurs."""
        self._calls += 1
        return self._calls == _CALLS_BEFORE_LATE_CHECK and not self._is_checked

    @preparing()
    def check_again(self, operands: Sequence[torch.Tensor]) -> None:
        with contextlib.suppress(DryRunError):  # The step itself is about to raise that error.
            self._trusted_variant(operands)

    @property
    def is_trusted(self) -> bool:
        """False once the self-check has rejected something more, which this may be using."""
        return self._rejections == len(self._check.findings.rejected)

    @property
    def settled(self) -> bool:
        return self.tuner.verdict is not None

    def segments(self, trial: Trial) -> list[Segment]:
        if trial.variant not in self._segments:
            program = self._programs[trial.variant]
            self._segments[trial.variant] = [*cut_at_gate(program, *self._cut)] if self._cut else [Segment(program, 0)]
        return self._segments[trial.variant]

    def load(self, trial: Trial) -> list[LoadedPlan]:
        """One per segment."""
        if trial not in self._loaded_plans:
            if self.settled:
                self._loaded_plans.clear()
            elif len(self._loaded_plans) == _MOST_LOADED_PLANS:
                del self._loaded_plans[next(iter(self._loaded_plans))]
            self._loaded_plans[trial] = self._load(trial)
        return self._loaded_plans[trial]

    @preparing()
    def _load(self, trial: Trial) -> list[LoadedPlan]:
        if trial.variant not in self._loaded_programs:
            kernels = self._kernels[trial.variant]
            self._loaded_programs[trial.variant] = [LoadedProgram(part, kernels) for part in self.segments(trial)]
        graph, plan = self._request.graphs[trial.variant], self._checked_plan(trial)
        programs = self._loaded_programs[trial.variant]
        return [LoadedPlan(program, graph, plan, trial.kernels, self._request.topology) for program in programs]

    def _checked_plan(self, trial: Trial) -> Plan:
        assert trial.plan is not None
        problem, plan = self._request.problem(trial.variant, Costs(())), trial.plan
        try:
            check_plan(problem.graph, plan, problem.topology, problem.memory_limit_bytes)
        except InvalidPlanError:
            if self.tuner.request is self._request:
                raise
            # The plan was made for a nearby shape, and this one needs more memory under it.
            plan = Plan(tuple(range(len(plan.order))), (problem.topology.whole,) * len(plan.order), "serial")
            check_plan(problem.graph, plan, problem.topology, problem.memory_limit_bytes)
        return plan

    def finished(self, trial: Trial, plans: list[LoadedPlan], step_s: float) -> None:
        """Report a successful step; `plans` is empty for an eager one."""
        if plans:
            self._latest = (trial, plans)
        if self.settled:
            self._settled_steps += 1
            due = len(self._samples) < _MOST_SAMPLES or self._settled_steps % _SAMPLE_EVERY == 0
            if plans and due and self._settled_steps > 1:  # The first loads the plan.
                self._samples.append(Sample(step_s, np.concatenate([plan.durations_s() for plan in plans])))
            return
        timeline = self._as_tuned(trial, _joined([plan.timeline() for plan in plans])) if plans else None
        self.tuner.observe(trial, Observation(step_s * self._work_ratio(), timeline))
        # Eager steps and the executor keep separate pools, which must not be resident together.
        if (self.tuner.trial is EAGER) != (trial is EAGER):
            (release_malloc_memory if trial is EAGER else release_recycled_memory)()

    def _work_ratio(self) -> float:
        return (
            1.0 if self.tuner.request is self._request else estimate_s(self.tuner.request) / estimate_s(self._request)
        )

    def _as_tuned(self, trial: Trial, timeline: Timeline) -> Timeline:
        """Scale the times to the shape that the search was started on."""
        if self.tuner.request is self._request:
            return timeline
        ratio = self._work_ratio()
        pairs = zip(self.tuner.request.graphs[trial.variant].ops, self._request.graphs[trial.variant].ops, strict=True)
        start_s = [start * ratio for start in timeline.start_s]
        end_s = [
            start + seconds * tuned.estimate_s / own.estimate_s
            for start, seconds, (tuned, own) in zip(start_s, timeline.durations_s, pairs, strict=True)
        ]
        return replace(timeline, start_s=start_s, end_s=end_s)

    def tuned(self) -> Tuned:
        """Once settled."""
        verdict, request = self.tuner.verdict, self._request
        assert verdict is not None
        variant = verdict.trial.variant
        kernels = [
            choices[chosen] for choices, chosen in zip(self._kernels[variant], verdict.trial.kernels, strict=True)
        ]
        settings = request.topology, request.schedule, request.memory_limit_bytes
        return Tuned(self._programs[variant], request.graphs[variant], kernels, verdict.costs, *settings)

    def profile_dry(self, inputs: Sequence[torch.Tensor]) -> tuple[Trial, Run]:
        """Profile on inputs whose results nobody wants. Returns the best variant and kernels, and a run of them."""
        request = self._request
        steps = profile(request.graphs, request.topology, climb=request.schedule != "serial")

        def run(trial: Trial) -> Timeline:
            (plan,) = self._load(trial)
            plan.run(inputs, interruptible=False)
            return plan.timeline()

        try:
            trial = next(steps)
            while True:
                trial = steps.send(Observation(0.0, run(trial)))
        except StopIteration as finished:
            samples: Samples = finished.value
        plan = plan_serial(request.problem(samples.variant, samples.costs()))
        trial = samples.trial(plan)
        return trial, Run(
            samples.graph, plan, run(trial), request.topology, samples.costs(), self._rewrites[trial.variant]
        )

    def latest_run(self) -> Run | None:
        if self._latest is None:
            return None
        trial, plans = self._latest
        assert trial.plan is not None
        verdict, same_shape = self.tuner.verdict, self.tuner.request is self._request
        return Run(
            graph=self._request.graphs[trial.variant],
            plan=trial.plan,
            timeline=_joined([plan.timeline() for plan in plans]),
            topology=self._request.topology,
            costs=verdict.costs if verdict and same_shape and verdict.trial is trial else None,
            rewrites=self._rewrites[trial.variant],
            samples=tuple(self._samples),
        )


@preparing()
def tuned_as(program: Program, variant: int, kernels: Sequence[int], costs: Costs | None, engine: Engine) -> Tuned:
    """With the choices made for a program like it. If they do not fit: eager's kernels, and estimated costs."""
    program = with_gate(engine.self_check.variant_of(program, WITHIN_LAYERS).program if variant else program)
    graph = graph_of(program, [1] * len(program.instructions), gate_backward=False)
    if costs is None or len(kernels) != len(graph.ops):
        kernels, costs = [0] * len(graph.ops), Costs(tuple({1: op.estimate_s} for op in graph.ops))
    choices = list(map(engine.self_check.kernels_for, program.instructions))
    chosen = [own[min(kernel, len(own) - 1)] for own, kernel in zip(choices, kernels, strict=True)]
    settings = engine.settings
    return Tuned(program, graph, chosen, costs, engine.topology, settings.schedule, settings.memory_limit_bytes)


def _fits_in_memory(graphs: list[Graph], engine: Engine) -> bool:
    """Whether the rewritten variant does. If even eager's own does not, the user is told."""
    limit_bytes, needed_bytes = engine.settings.memory_limit_bytes, graphs[0].ordinary_peak_bytes
    if limit_bytes is not None and needed_bytes > limit_bytes:
        engine.exceed_memory(
            f"memory_limit is {format_bytes(limit_bytes)}, "
            f"but even in eager's order the step needs {format_bytes(needed_bytes)}"
        )
    room_bytes = limit_bytes or MEMORY_FACTOR * needed_bytes
    return all(graph.ordinary_peak_bytes <= room_bytes for graph in graphs[1:])


def _joined(timelines: Sequence[Timeline]) -> Timeline:
    """Segments one after the other."""
    if len(timelines) == 1:
        return timelines[0]
    offsets_s = accumulate((timeline.makespan_s for timeline in timelines), initial=0.0)
    shifted = list(zip(timelines, offsets_s, strict=False))
    return Timeline(
        [start + offset for timeline, offset in shifted for start in timeline.start_s],
        [end + offset for timeline, offset in shifted for end in timeline.end_s],
        [lane for timeline in timelines for lane in timeline.lanes],
    )
