"""Arranges a program by a placement of its operators."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opweave.core.check import check_placement
from opweave.core.cluster import Cluster, Device, Link
from opweave.core.costs import Costs
from opweave.core.errors import OpweaveError
from opweave.core.estimates import MESSAGE_S
from opweave.core.graph import Graph
from opweave.core.groups import Groups
from opweave.core.picture import Picture
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.distributed.pipeline.beside_weights import in_pieces, ranks_beside_weights, turns_in_waves
from opweave.distributed.pipeline.staging import Arrangement, Homes, Machines, Staged, Turn, on_one_rank
from opweave.distributed.strategies import ModelParallel
from opweave.ir.program import Program
from opweave.planners.names import AUTO
from opweave.planners.placement.instance import Instance
from opweave.planners.placement.placer import Placer
from opweave.planners.placement.search import Effort, search
from opweave.runtime.cpu.pieces import ProfiledProgram

_SEARCH_WORK, _MOST_ITERATIONS = 10**8, 100_000  # Operators estimated: a few seconds.


class Placing:
    """The first program is placed. Those with its operators and edges share that, and others follow its weights."""

    def __init__(self, strategy: ModelParallel, machines: Machines) -> None:
        self._strategy, self._machines, self._peers = strategy, machines, machines.peers
        self._first: tuple[Graph, Plan] | None = None
        self.planned: Picture | None = None
        self._facts: dict[str, object] = {"strategy": "ModelParallel", "schedule": strategy.partitioner}

    def fitted(self, program: Program, microbatches: int) -> Program:
        return program  # Fused operators are placed like any others.

    def arrange(self, profiled: ProfiledProgram, microbatches: int, homes: Homes) -> Arrangement:
        graph, together = profiled.graph, _together(profiled.program)
        if self._first is None:
            link, speeds = self._machines.measure()
            found = self._place(profiled, together, link, speeds) if self._peers.rank == 0 else ""
            if isinstance(found := self._peers.shared(found), str):
                raise OpweaveError(found)
            self._first, self._facts["simulated_step_s"] = (graph, found[0]), found[1].makespan_s
            self.planned = Picture(graph, found[1], [f"rank {rank}" for rank in range(self._peers.size)])
            self._facts["ops_by_rank"] = [found[0].lanes.count((rank,)) for rank in range(self._peers.size)]
            self._facts["speeds"] = list(speeds or [1.0] * self._peers.size)
        placed, plan = self._first
        if _structure_of(graph) == _structure_of(placed):
            return in_pieces(graph, plan.devices.tolist(), plan.order)
        by_name = {op.name: rank for op, (rank,) in zip(placed.ops, plan.lanes, strict=True)}
        wishes = {number: by_name[op.name] for number, op in enumerate(graph.ops) if op.name in by_name}
        ranks = ranks_beside_weights(profiled.program, homes, together, wishes)
        return in_pieces(graph, ranks, range(len(ranks)))

    def _place(
        self, profiled: ProfiledProgram, together: Sequence[Sequence[int]], link: Link, speeds: Sequence[float]
    ) -> tuple[Plan, Timeline] | str:
        """A refusal is returned, so that every rank can raise it."""
        graph, speeds = _colocated(profiled.graph, together), speeds or [1.0] * self._peers.size
        limit_bytes = self._machines.limit_bytes or math.inf
        if self._machines.limit_bytes is None and self._machines.saves_memory:
            limit_bytes = _share_bytes(graph, self._peers.size)
        devices = (Device(f"rank {rank}", rank, "cpu", speed, limit_bytes) for rank, speed in enumerate(speeds))
        cluster = Cluster(tuple(devices), replace(link, latency_s=link.latency_s + MESSAGE_S))
        instance = Instance(graph, Costs(seconds=tuple(profiled.seconds)), cluster)
        partitioner, scheduler = self._strategy.partitioner, self._strategy.scheduler
        effort = Effort(iterations=min(_SEARCH_WORK // len(profiled.graph.ops), _MOST_ITERATIONS))
        try:
            placer = Placer(instance)
            placement = (
                search(placer, scheduler, effort) if partitioner == AUTO else placer.place(partitioner, scheduler)
            )
        except OpweaveError as error:
            return f"{error} Raise memory_limit, or use more ranks or a smaller batch."
        check_placement(instance.graph, instance.costs, placement.plan, cluster)
        return placement.plan, placement.timeline

    def turns(self, staged: Sequence[Staged], spare_bytes: float) -> list[list[Turn]]:
        return turns_in_waves(staged, self._peers.size)

    def basis(self) -> dict[str, Any]:
        return {}

    def resume(self, basis: Mapping[str, Any]) -> None:
        """A placement is of operators, which a new profile may fuse differently."""

    def facts(self) -> dict[str, object]:
        return self._facts


def _structure_of(graph: Graph) -> list[object]:
    return [(op.type, op.inputs, op.after) for op in graph.ops]


def _together(program: Program) -> list[list[int]]:
    """A checkpoint's draws need the generator that it saved."""
    sets, instructions = on_one_rank(program), program.instructions
    if any(instruction.type == "set_random_state" for instruction in instructions):
        sets.append([op for op, instruction in enumerate(instructions) if instruction.ordered])
    return sets


def _share_bytes(graph: Graph, ranks: int) -> float:
    """With room for the largest group beside an even share, any greedy placement fits."""
    group_bytes: Counter[str] = Counter()
    for op in graph.ops:
        group_bytes[op.colocate] += op.memory_bytes
    return group_bytes.total() / ranks + max(group_bytes.values())


def _colocated(graph: Graph, together: Sequence[Sequence[int]]) -> Graph:
    """A weight's gradient is made where the weight is."""
    groups: Groups[str | int] = Groups()
    for ops in together:
        for number in ops:
            groups.join(ops[0], number)
    owner = {op.origin: op.colocate for op in graph.ops if op.phase == "forward" and op.colocate}
    for number, op in enumerate(graph.ops):
        if name := op.colocate or (op.phase == "weight_grad" and owner.get(op.origin)):
            groups.join(name, number)
    leaders = [groups.leader(number) for number in range(len(graph.ops))]
    names = [leader if isinstance(leader, str) else graph.ops[leader].name for leader in leaders]
    state_bytes = 2  # For each byte of a parameter; updates are outside this graph.
    return Graph(
        tuple(
            replace(op, colocate=name, memory_bytes=op.memory_bytes + state_bytes * op.parameter_bytes)
            for op, name in zip(graph.ops, names, strict=True)
        )
    )
