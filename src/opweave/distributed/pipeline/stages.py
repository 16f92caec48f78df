"""Arranges a program as a pipeline: pieces for each stage's forward pass, input gradients and weight gradients."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from itertools import accumulate
from typing import Any, ClassVar

from opweave.capture.dependencies import graph_of
from opweave.core.cluster import Link
from opweave.core.graph import Graph, Phase
from opweave.core.picture import Picture
from opweave.core.schedule import Schedule
from opweave.distributed.pipeline.stage_memory import PIECE_BYTES, added_bytes, fitting, layers_of, least_limit_bytes
from opweave.distributed.pipeline.staging import Arrangement, Homes, Machines, Staged, Turn, on_one_rank
from opweave.ir.program import Program
from opweave.planners.pipeline.layers import assign_layers
from opweave.planners.pipeline.planner import evaluate, plan_pipeline
from opweave.planners.pipeline.problem import Layer, PipelineProblem
from opweave.runtime.cpu.pieces import ProfiledProgram
from opweave.runtime.cpu.variants import MEMORY_FACTOR

_ACTION_S = 2e-4  # The host's time for one piece and its messages.
_SPARING_FACTOR = 1.05


class StageArranger:
    """The first program decides the stages. Later ones follow it by their layers' names, so weights stay put."""

    _ACTIONS: ClassVar[dict[str, tuple[tuple[int, ...], Phase]]] = {
        "F": ((0,), "forward"),
        "I": ((1,), "input_grad"),
        "W": ((2,), "weight_grad"),
        "B": ((1, 2), "input_grad"),
    }

    def __init__(self, schedule: str, machines: Machines) -> None:
        self._name, self._machines, self._size = schedule, machines, machines.peers.size
        self._problem: PipelineProblem | None = None
        self._resumed: PipelineProblem | None = None
        self._draws = False
        self._schedules: dict[int, Schedule] = {}  # By the number of micro-batches; the first decided the stages.
        self._stage_of: dict[str, int] = {}
        self.planned: Picture | None = None
        self._facts: dict[str, object] = {"strategy": "Pipeline", "schedule": schedule}

    def fitted(self, program: Program, microbatches: int) -> Program:
        if self._machines.limit_bytes is None or not program.gradient_buffers:
            return _with_units(program)
        bare = PipelineProblem((), self._size, microbatches, memory_limit_bytes=self._machines.limit_bytes)
        return fitting(program, _with_units, bare, self._name, self._problem, self._schedules.get(microbatches))

    def arrange(self, profiled: ProfiledProgram, microbatches: int, homes: Homes) -> Arrangement:
        layers, layer_of = layers_of(profiled.program, profiled.graph, profiled.seconds)
        ordered = [instruction.ordered for instruction in profiled.program.instructions]
        self._draws |= any(ordered)
        if self._problem is None:
            self._plan(self._first_problem(layers, microbatches))
        stages, stage = [], 0
        for layer in layers:
            stages.append(stage := max(stage, self._stage_of.get(layer.name, stage)))
        devices = next(iter(self._schedules.values())).allocation.devices
        groups = _groups(profiled.graph, [stages[layer] for layer in layer_of], ordered, len(devices))
        parts = [_in_short_runs(profiled.graph, ops) if at % 3 == 2 else [ops] for at, ops in enumerate(groups)]
        ends = list(accumulate(map(len, parts)))
        return Arrangement(
            [ops for part in parts for ops in part],
            [devices[at // 3] for at, part in enumerate(parts) for _ in part],
            [range(end - len(part), end) for part, end in zip(parts, ends, strict=True)],
        )

    def _first_problem(self, layers: tuple[Layer, ...], microbatches: int) -> PipelineProblem:
        link, speeds = self._machines.measure()
        problem = PipelineProblem(layers, self._size, microbatches, link, action_s=_ACTION_S, speeds=speeds)
        if self._resumed and _outline_of(self._resumed) == _outline_of(problem):
            problem = self._resumed
        if replicas := self._machines.replicas:  # All must cut alike, and each place is as fast as its slowest rank.
            problems = replicas.gathered(problem)
            speeds = tuple(min(each.speed_of(device) for each in problems) for device in range(self._size))
            problem = replace(problems[0], speeds=speeds)
        return problem

    def _limit_bytes_for(self, problem: PipelineProblem) -> float:
        if limit_bytes := self._machines.limit_bytes:
            least_bytes = (
                min(least_limit_bytes(problem, self._name), limit_bytes) if self._name != "modulo" else limit_bytes
            )
            return max(limit_bytes - problem.unplanned_bytes - added_bytes(limit_bytes), least_bytes)
        if self._machines.saves_memory and self._name != "modulo":
            return _SPARING_FACTOR * least_limit_bytes(problem, self._name)
        if self._name == "auto":
            return MEMORY_FACTOR * max(evaluate(problem, plan_pipeline(problem, "1f1b")).peak_bytes)
        return math.inf

    def _plan(self, problem: PipelineProblem) -> None:
        problem = replace(problem, memory_limit_bytes=self._limit_bytes_for(problem))
        schedule = self._schedules[problem.microbatches] = plan_pipeline(problem, self._name)
        self._problem, allocation, figures = problem, schedule.allocation, evaluate(problem, schedule)
        stages: list[list[str]] = [[] for _ in allocation.devices]
        for number, layer in enumerate(problem.layers):
            self._stage_of[layer.name] = bisect_right(allocation.first_layers, number) - 1
            stages[self._stage_of[layer.name]].append(layer.name)
        self.planned = Picture(figures.graph, figures.timeline, [f"rank {rank}" for rank in range(self._size)])
        self._facts |= {"stages": stages, "stage_ranks": list(allocation.devices)}
        self._facts |= {"speeds": list(map(problem.speed_of, range(self._size)))}
        self._facts |= {"simulated_step_s": figures.step_s, "simulated_bubble": figures.bubble}

    def turns(self, staged: Sequence[Staged], spare_bytes: float) -> list[list[Turn]]:
        assert self._problem is not None
        if spare_bytes or (schedule := self._schedules.get(len(staged))) is None:
            limit_bytes = self._problem.memory_limit_bytes - spare_bytes
            if self._machines.limit_bytes is None and len(staged) > self._problem.microbatches:
                limit_bytes = math.inf
            problem = replace(self._problem, microbatches=len(staged), memory_limit_bytes=limit_bytes)
            schedule = plan_pipeline(problem, self._name, next(iter(self._schedules.values())).allocation)
            self._schedules.setdefault(len(staged), schedule)
        return [
            [self._turn(kind, stage, microbatch, staged[microbatch]) for kind, stage, microbatch in own]
            for own in schedule.actions
        ]

    def _turn(self, kind: str, stage: int, microbatch: int, staged: Staged) -> Turn:
        offsets, phase = self._ACTIONS[kind]
        pieces = tuple(piece for offset in offsets for piece in staged.parts[3 * stage + offset])
        return Turn(pieces, microbatch, f"stage {stage}", phase)

    def basis(self) -> dict[str, Any]:
        """Masks follow from the schedule, which follows from these measurements."""
        if (problem := self._problem or self._resumed) is None or (self._problem and not self._draws):
            return {}
        measured = {"layers": list(map(astuple, problem.layers)), "link": astuple(problem.link)}
        return measured | {"ranks": problem.devices, "microbatches": problem.microbatches, "speeds": problem.speeds}

    def resume(self, basis: Mapping[str, Any]) -> None:
        if "layers" in basis:
            layers, link = tuple(Layer(*figures) for figures in basis["layers"]), Link(*basis["link"])
            self._resumed = PipelineProblem(
                layers, basis["ranks"], basis["microbatches"], link, action_s=_ACTION_S, speeds=basis["speeds"]
            )

    def facts(self) -> dict[str, object]:
        return self._facts


def _outline_of(problem: PipelineProblem) -> tuple[object, ...]:
    return problem.devices, problem.microbatches, [(layer.name, layer.resident_bytes) for layer in problem.layers]


def _with_units(program: Program) -> Program:
    """Marks where it may be cut, before it is rewritten."""
    graph = graph_of(program, [1] * len(program.instructions), gate_backward=False)
    in_forward = [[op for op in ops if graph.ops[op].phase == "forward"] for ops in on_one_rank(program)]
    names, layer_of = assign_layers(graph, [(ops[0], ops[-1]) for ops in in_forward if ops])
    pairs = zip(program.instructions, layer_of, strict=True)
    return replace(
        program, instructions=[replace(item, place=item.place._replace(unit=names[layer])) for item, layer in pairs]
    )


def _in_short_runs(graph: Graph, ops: Sequence[int]) -> list[list[int]]:
    """Gradients are accumulated after each piece, so only a few of them are ever in memory twice."""
    runs: list[list[int]] = [[]]
    made_bytes = 0
    for op in sorted(ops):
        if made_bytes >= PIECE_BYTES:
            runs.append([])
            made_bytes = 0
        runs[-1].append(op)
        made_bytes += graph.ops[op].output_bytes
    return runs


def _groups(graph: Graph, stage_of: Sequence[int], ordered: Sequence[bool], stages: int) -> list[list[int]]:
    """A weight gradient may wait only if nothing but its own stage's weight gradients comes after it."""
    groups: list[list[int]] = [[] for _ in range(3 * stages)]
    waits = [False] * len(graph.ops)
    for op in reversed(range(len(graph.ops))):
        phase = graph.ops[op].phase
        followers_wait = all(waits[later] and stage_of[later] == stage_of[op] for later in graph.successors[op])
        waits[op] = phase == "weight_grad" and followers_wait and not ordered[op]
        groups[3 * stage_of[op] + (phase != "forward") + waits[op]].append(op)
    return groups
