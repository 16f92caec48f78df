"""Runs a program on the native executor, under whichever plan its search asks for."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from opweave.core.costs import Costs
from opweave.core.errors import InvalidPlanError
from opweave.core.plan import Plan
from opweave.core.tiles import TiledGraph
from opweave.core.timeline import Sample, Timeline
from opweave.ir.pieces import cut_at_gate
from opweave.ir.program import Program
from opweave.ir.sizes import Size, evaluator_of
from opweave.machine.collector import collector_paused
from opweave.machine.heap import release_malloc_memory
from opweave.planners.serial import plan_serial
from opweave.reports.run import Run
from opweave.rewrites.variants import rewritten
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.executor import LoadedPlan, LoadedProgram, release_recycled_memory
from opweave.runtime.cpu.pieces import ProfiledProgram
from opweave.runtime.cpu.variants import TrustedVariants
from opweave.runtime.debug import DebugFolder
from opweave.runtime.errors import preparing
from opweave.runtime.runner import Runner
from opweave.search.request import Request
from opweave.search.trial import Observation, Trial

_MOST_LOADED_PLANS = 5
_MOST_SAMPLES, _SAMPLE_EVERY = 32, 17  # A prime, so that it falls in step with no period of the loop.
_MOST_GROWTH, _ELEMENTS_PER_OPERATOR = 3, 10_000  # An operator's fixed cost is about that of so many elements.
_SMALL_POOL_BYTES = 16 * 2**20  # Beside torch itself, a second one of this size goes unnoticed.
_LARGE_ACTIVATION_BYTES = 2**17  # Handing a smaller one over would cost a noticeable share of its time.


@dataclass
class _LoadedTrial:
    trial: Trial
    tiled: TiledGraph
    plan: Plan  # The trial's, unless that does not suit this shape.
    plans: list[LoadedPlan]  # One for each part.
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=_MOST_SAMPLES))
    calls: int = 0

    def count_call(self, step_s: float) -> None:
        self.calls += 1
        is_due = len(self.samples) < _MOST_SAMPLES or self.calls % _SAMPLE_EVERY == 0
        if is_due and self.calls > 1:  # The first call loaded the plan.
            self.samples.append(Sample(step_s, np.concatenate([plan.durations_s() for plan in self.plans])))


class CpuRunner(Runner):
    has_program, own_race = True, None

    @preparing()
    @collector_paused()
    def __init__(
        self,
        program: Program,
        context: StepContext,
        operands: Sequence[torch.Tensor] | None,
        gate: tuple[int, int] | None = None,
    ) -> None:
        """`operands` are the inputs for the self-check, which may raise `DryRunError`; None puts the check off.

        With `gate`, the counts of the graph's inputs and outputs, forward and backward are separate parts.
        """
        self.variants = TrustedVariants(program, context, operands, gate_backward=gate is not None)
        self._debug = DebugFolder()
        self._written_trial: Trial | None = None
        self._has_tidied_up = False
        if self._debug:
            self._write_programs(program)
        graphs, settings = self.variants.graphs, context.settings
        family = repr([ref.sizes for ref in program.inputs]) if program.lengths else ""
        self.request = Request(
            graphs, context.topology, settings.schedule, settings.memory_limit_bytes, family, self.variants.row_ops
        )
        self.tuner = context.tuner_for(self.request)
        self.size = len(graphs[0].ops)
        self.may_draw = any(instruction.ordered for instruction in program.instructions)
        self._gate = gate
        self._process = os.getpid()  # A forked child has none of the loaded plans.
        self._is_tuned_shape = self.tuner.request is self.request  # Otherwise it shares a nearby shape's search.
        self._lengths = program.lengths
        self._growth = _growth_of(program)
        self._first_lengths = self._largest_lengths = self.lengths
        self._largest_growth = 0.0
        self._work_ratio = 1.0 if self._is_tuned_shape else self.tuner.request.estimate_s / self.request.estimate_s
        peak_bytes = graphs[0].ordinary_peak_bytes
        self._pools_fit_together = peak_bytes <= min(_SMALL_POOL_BYTES, (settings.memory_limit_bytes or np.inf) / 2)
        self._parts: dict[int, Sequence[Program]] = {}
        self._large_activations: dict[int, list[int]] = {}  # By variant, as are its neighbours.
        self._loaded_programs: dict[int, list[LoadedProgram]] = {}
        self._loaded: dict[Trial, _LoadedTrial] = {}
        self._latest: _LoadedTrial | None = None  # Of the latest scheduled call.
        self._reported: _LoadedTrial | None = None  # The same, but only the winner's once it has run.
        if self._is_tuned_shape:
            release_malloc_memory()

    @property
    def trial(self) -> Trial:
        return self.tuner.trial

    @property
    def winner(self) -> Trial | None:
        return self.tuner.winner

    @property
    def lengths(self) -> tuple[int, ...]:
        """Of the current call, if the program takes many."""
        return self._lengths.values if self._lengths else ()

    @property
    def is_searching(self) -> bool:
        return self.tuner.is_searching

    @property
    def remembered_s(self) -> tuple[float, float] | None:
        return self.tuner.verdict.raced_s if self.tuner.verdict else None

    def remember(self, captured_s: float, eager_s: float) -> None:
        self.tuner.remember(captured_s, eager_s)

    def search_again(self) -> None:
        self.tuner.search_again()

    def run(self, trial: Trial, inputs: Sequence[torch.Tensor], interruptible: bool) -> list[torch.Tensor]:
        return self.load(trial)[0].run(inputs, interruptible)

    def parts(self, trial: Trial) -> Sequence[Program]:
        if trial.variant not in self._parts:
            program = self.variants.programs[trial.variant]
            self._parts[trial.variant] = cut_at_gate(program, *self._gate) if self._gate else [program]
        return self._parts[trial.variant]

    def large_activations(self, trial: Trial) -> list[int]:
        """Their positions among the inputs of the backward part."""
        if trial.variant not in self._large_activations:
            given = {ref.buffer for ref in self.variants.programs[trial.variant].inputs}
            self._large_activations[trial.variant] = [
                position
                for position, ref in enumerate(self.parts(trial)[1].as_now().inputs)
                if ref.buffer not in given and ref.extent_bytes >= _LARGE_ACTIVATION_BYTES
            ]
        return self._large_activations[trial.variant]

    def load(self, trial: Trial) -> list[LoadedPlan]:
        """One for each part."""
        if (loaded := self._loaded.get(trial)) is None:
            if not self.tuner.is_racing:
                self._loaded.clear()
            elif len(self._loaded) == _MOST_LOADED_PLANS:
                del self._loaded[next(other for other in self._loaded if other is not self.winner)]
            loaded = self._loaded[trial] = self._load(trial)
        if self._lengths:
            loaded.plans[0].resize(self._lengths.values)
        return loaded.plans

    def finished(self, trial: Trial, step_s: float) -> None:
        tuner = self.tuner
        if (growth := self._growth_now) > self._largest_growth:
            self._largest_growth, self._largest_lengths = growth, self.lengths
        if loaded := self._loaded.get(trial):
            self._latest = loaded
            if tuner.winner is not None:
                loaded.count_call(step_s)
            if trial is tuner.winner or self._reported is None or self._reported.trial is not tuner.winner:
                self._reported = loaded
        else:  # A later plan has displaced it between a region's two passes.
            return
        if trial is tuner.winner and trial is not self._written_trial and self._debug:
            self._write_plan(loaded)
        tuner.observe(trial, Observation(self.as_tuned_s(step_s), self._timeline_as_tuned))
        if not self._has_tidied_up and tuner.watch:
            self._has_tidied_up = True
            self._forget_losers()

    def _forget_losers(self) -> None:
        """The races are over. Their plans, and what eager's turns left in the heap, would stay for the whole job."""
        finalists = self.tuner.verdict.finalists if self.tuner.verdict else ()
        self._loaded = {trial: loaded for trial, loaded in self._loaded.items() if trial in finalists}
        if self._is_tuned_shape:
            release_malloc_memory()

    def _write_programs(self, program: Program) -> None:
        self._debug.write_program("captured", program)
        applied = self.variants.rewrites[-1]
        for number, name in enumerate(applied, 1):
            self._debug.write_program(name, rewritten(program, applied[:number]).program)

    def _write_plan(self, loaded: _LoadedTrial) -> None:
        trial = loaded.trial
        choices = zip(self.variants.kernels[trial.variant], trial.kernels, strict=True)
        kernels = [str(own[number]) for own, number in choices]
        self._debug.write_plan(self.variants.programs[trial.variant], loaded.plan, kernels, loaded.tiled.tasks)
        self._written_trial = trial

    def as_tuned_s(self, step_s: float) -> float:
        """The current call's time, scaled to the shape that the search was started on."""
        return step_s * self._work_ratio / self._growth_now

    @property
    def _growth_now(self) -> float:
        return self._growth(*self._lengths.values) if self._lengths else 1.0

    def activation_growth(self) -> float:
        """From the shape of its graphs to the largest call so far."""
        forward = (item for item in self.variants.programs[0].instructions if item.phase == "forward")
        counts: list[Any] = [ref.numel for item in forward for ref in item.results if ref]
        if not (sizes := [count for count in counts if type(count) is Size]):
            return 1.0
        elements_at = evaluator_of(sizes)
        return float(sum(elements_at(*self._largest_lengths)) / (sum(elements_at(*self._first_lengths)) or 1))

    def make_room(self, for_eager: bool) -> None:
        """Eager steps and the executor keep separate pools of memory."""
        if not self._pools_fit_together:
            (release_recycled_memory if for_eager else release_malloc_memory)()

    def profiled(self) -> ProfiledProgram:
        """Once settled."""
        verdict, request, variants = self.tuner.verdict, self.request, self.variants
        assert verdict is not None
        variant, chosen = verdict.trial.variant, verdict.trial.kernels
        kernels = [choices[number] for choices, number in zip(variants.kernels[variant], chosen, strict=True)]
        settings = request.topology, request.schedule, request.memory_limit_bytes
        return ProfiledProgram(variants.programs[variant], request.graphs[variant], kernels, verdict.costs, *settings)

    def latest_run(self) -> Run | None:
        if (loaded := self._reported) is None or self._process != os.getpid():
            return None
        if (winner := self.winner) in self._loaded and self._loaded[winner].calls:  # It has just won a race.
            loaded = self._loaded[winner]
        trial, tiled, verdict = loaded.trial, loaded.tiled, self.tuner.verdict
        costs = verdict.costs if verdict and self._is_tuned_shape and trial in verdict.finalists else None
        timeline, rewrites = _joined_timeline(loaded.plans), self.variants.rewrites[trial.variant]
        run = Run(tiled.graph, loaded.plan, timeline, self.request.topology, costs, rewrites, tuple(loaded.samples))
        return run.in_tiles(tiled) if tiled.tiling else run

    @preparing()
    def _load(self, trial: Trial) -> _LoadedTrial:
        if trial.variant not in self._loaded_programs:
            parts, kernels = self.parts(trial), self.variants.kernels[trial.variant]
            firsts = accumulate((len(part.instructions) for part in parts), initial=0)
            loaded = [LoadedProgram(part, kernels, first) for part, first in zip(parts, firsts, strict=False)]
            self._loaded_programs[trial.variant] = loaded
        (tiled, plan), programs = self._checked(trial), self._loaded_programs[trial.variant]
        plans = [LoadedPlan(program, tiled, plan, trial.kernels, self.request.topology) for program in programs]
        return _LoadedTrial(trial, tiled, plan, plans)

    def _checked(self, trial: Trial) -> tuple[TiledGraph, Plan]:
        assert trial.plan is not None
        try:
            return self.request.checked_graph(trial), trial.plan
        except InvalidPlanError:
            if self._is_tuned_shape:
                raise
        # The plan was made for a nearby shape. This one needs more memory under it, or has other rows.
        plan = plan_serial(self.request.problem(trial.variant, Costs(())))
        return self.request.checked_graph(replace(trial, plan=plan, tiling=())), plan

    def _timeline_as_tuned(self) -> Timeline:
        """Of the latest scheduled call, scaled to the shape that the search was started on."""
        assert self._latest is not None
        trial, timeline = self._latest.trial, _joined_timeline(self._latest.plans)
        if self._lengths:
            growth = self._growth_now
            timeline = replace(
                timeline, start_s=[s / growth for s in timeline.start_s], end_s=[s / growth for s in timeline.end_s]
            )
        if self._is_tuned_shape:
            return timeline
        pairs = zip(self.tuner.request.graphs[trial.variant].ops, self.request.graphs[trial.variant].ops, strict=True)
        start_s = [start * self._work_ratio for start in timeline.start_s]
        end_s = [
            start + seconds * tuned.estimate_s / own.estimate_s
            for start, seconds, (tuned, own) in zip(start_s, timeline.durations_s, pairs, strict=True)
        ]
        return replace(timeline, start_s=start_s, end_s=end_s)


def _growth_of(program: Program) -> Callable[..., float]:
    """From lengths to how many times today's work they make. The program is kept to those near today's."""
    refs = (ref for item in program.instructions for ref in (*item.operands(), *item.results) if ref)
    work: Any = program.lengths and sum((ref.numel for ref in refs), _ELEMENTS_PER_OPERATOR * len(program.instructions))
    if type(work) is not Size:
        return lambda *_: 1.0
    now, work_at = work.value, evaluator_of([work])
    work.lengths.decide(f"{now // _MOST_GROWTH} <= {work!r} <= {now * _MOST_GROWTH}")
    return lambda *lengths: work_at(*lengths)[0] / now


def _joined_timeline(plans: Sequence[LoadedPlan]) -> Timeline:
    """The parts' latest runs, one after the other."""
    timelines = [plan.timeline() for plan in plans]
    if len(timelines) == 1:
        return timelines[0]
    offsets_s = accumulate((timeline.makespan_s for timeline in timelines), initial=0.0)
    shifted = list(zip(timelines, offsets_s, strict=False))
    return Timeline(
        [start + offset for timeline, offset in shifted for start in timeline.start_s],
        [end + offset for timeline, offset in shifted for end in timeline.end_s],
        [lane for timeline in timelines for lane in timeline.lanes],
    )
