"""Arranges a program as a pipeline: three pieces for each stage, for its forward, input and weight gradients."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap
from typing import ClassVar

from opweave.capture.dependencies import graph_of
from opweave.capture.program import Program
from opweave.core.cluster import Link
from opweave.core.graph import Graph, Phase
from opweave.core.picture import Picture
from opweave.core.schedule import Schedule
from opweave.distributed.staging import COPIES_OF_A_WEIGHT, Arrangement, Staged, Turn, on_one_rank
from opweave.planners.pipeline.layers import assign_layers, measure_layers
from opweave.planners.pipeline.planner import evaluate, plan_pipeline
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.runtime.cpu.pieces import ProfiledProgram
from opweave.runtime.cpu.variants import MEMORY_FACTOR

_ACTION_S = 2e-4  # The host's time for one piece and its messages.


class StageArranger:
    """The first program decides the stages. Later ones follow it by their layers' names, so weights stay put."""

    _ACTIONS: ClassVar[dict[str, tuple[tuple[int, ...], Phase]]] = {
        "F": ((0,), "forward"),
        "I": ((1,), "input_grad"),
        "W": ((2,), "weight_grad"),
        "B": ((1, 2), "input_grad"),
    }

    def __init__(self, schedule: str, size: int, link: Callable[[], Link], limit_bytes: int | None) -> None:
        self._name, self._size, self._link, self._limit_bytes = schedule, size, link, limit_bytes
        self._problem: PipelineProblem | None = None
        self._schedules: dict[int, Schedule] = {}  # By the number of micro-batches; the first decided the stages.
        self._stage_of: dict[str, int] = {}
        self.planned: Picture | None = None
        self._facts: dict[str, object] = {"strategy": "Pipeline", "schedule": schedule}

    def with_units(self, program: Program) -> Program:
        graph = graph_of(program, [1] * len(program.instructions), gate_backward=False)
        in_forward = [[op for op in ops if graph.ops[op].phase == "forward"] for ops in on_one_rank(program)]
        names, layer_of = assign_layers(graph, [(ops[0], ops[-1]) for ops in in_forward if ops])
        pairs = zip(program.instructions, layer_of, strict=True)
        return replace(
            program, instructions=[replace(item, place=item.place._replace(unit=names[layer])) for item, layer in pairs]
        )

    def arrange(self, profiled: ProfiledProgram, microbatches: int) -> Arrangement:
        graph, units = profiled.graph, [instruction.place.unit for instruction in profiled.program.instructions]
        names = list(dict.fromkeys(filter(None, units)))
        numbers = {name: number for number, name in enumerate(names)}
        layer_of = [numbers.get(unit, len(names) - 1) for unit in units]  # The gate has none.
        if self._problem is None:
            layers = measure_layers(graph, profiled.seconds, names, layer_of, COPIES_OF_A_WEIGHT)
            self._plan(PipelineProblem(layers, self._size, microbatches, self._link(), action_s=_ACTION_S))
        stages, stage = [], 0
        for name in names:
            stages.append(stage := max(stage, self._stage_of.get(name, stage)))
        devices = next(iter(self._schedules.values())).allocation.devices
        ordered = [instruction.ordered for instruction in profiled.program.instructions]
        groups = _groups(graph, [stages[layer] for layer in layer_of], ordered, len(devices))
        return Arrangement(groups, [device for device in devices for _ in range(3)])

    def _plan(self, problem: PipelineProblem) -> None:
        limit_bytes: float = self._limit_bytes or math.inf
        if self._limit_bytes is None and self._name == "auto":
            limit_bytes = MEMORY_FACTOR * max(evaluate(problem, plan_pipeline(problem, "1f1b")).peak_bytes)
        problem = replace(problem, memory_limit_bytes=limit_bytes)
        schedule = self._schedules[problem.microbatches] = plan_pipeline(problem, self._name)
        self._problem, allocation, figures = problem, schedule.allocation, evaluate(problem, schedule)
        stages: list[list[str]] = [[] for _ in allocation.devices]
        for number, layer in enumerate(problem.layers):
            self._stage_of[layer.name] = bisect_right(allocation.first_layers, number) - 1
            stages[self._stage_of[layer.name]].append(layer.name)
        self.planned = Picture(figures.graph, figures.timeline, [f"rank {rank}" for rank in range(self._size)])
        self._facts |= {"stages": stages, "stage_ranks": list(allocation.devices)}
        self._facts |= {"simulated_step_s": figures.step_s, "simulated_bubble": figures.bubble}

    def turns(self, staged: Sequence[Staged]) -> list[list[Turn]]:
        assert self._problem is not None
        if len(staged) not in self._schedules:
            allocation = next(iter(self._schedules.values())).allocation
            problem = replace(self._problem, microbatches=len(staged))
            if self._limit_bytes is None and len(staged) > self._problem.microbatches:
                problem = replace(problem, memory_limit_bytes=math.inf)
            self._schedules[len(staged)] = plan_pipeline(problem, self._name, allocation)
        return [list(starmap(self._turn, own)) for own in self._schedules[len(staged)].actions]

    def _turn(self, kind: str, stage: int, microbatch: int) -> Turn:
        offsets, phase = self._ACTIONS[kind]
        return Turn(tuple(3 * stage + offset for offset in offsets), microbatch, f"stage {stage}", phase)

    def facts(self) -> dict[str, object]:
        return self._facts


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
