"""Arranges a program by a placement of its operators. A piece ends wherever a tensor leaves or enters its rank."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from opweave.capture.program import Program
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
from opweave.distributed.staging import Arrangement, Staged, Turn, on_one_rank
from opweave.distributed.strategies import ModelParallel
from opweave.planners.names import AUTO
from opweave.planners.placement.instance import Instance
from opweave.planners.placement.placer import Placer
from opweave.planners.placement.search import Effort, search
from opweave.runtime.comm.peers import Peers
from opweave.runtime.cpu.pieces import ProfiledProgram

_SEARCH_WORK, _MOST_ITERATIONS = 10**8, 100_000  # Operators estimated: a few seconds.


class Placing:
    """Programs with the same operators and edges share a placement, so weights stay put when only shapes change."""

    def __init__(
        self, strategy: ModelParallel, peers: Peers, link: Callable[[], Link], limit_bytes: int | None
    ) -> None:
        self._strategy, self._peers, self._link, self._limit_bytes = strategy, peers, link, limit_bytes
        self._plans: dict[Hashable, Plan] = {}
        self.planned: Picture | None = None
        self._facts: dict[str, object] = {"strategy": "ModelParallel", "schedule": strategy.partitioner}

    def with_units(self, program: Program) -> Program:
        return program  # Fused operators are placed like any others.

    def arrange(self, profiled: ProfiledProgram, microbatches: int) -> Arrangement:
        graph, together = profiled.graph, on_one_rank(profiled.program)
        structure = tuple((op.type, op.inputs, op.after) for op in graph.ops)
        if structure not in self._plans:
            link = self._link()
            found = self._place(profiled, together, link) if self._peers.rank == 0 else ""
            if isinstance(found := self._peers.shared(found), str):
                raise OpweaveError(found)
            self._plans[structure], self._facts["simulated_step_s"] = found[0], found[1].makespan_s
            self.planned = Picture(graph, found[1], [f"rank {rank}" for rank in range(self._peers.size)])
            self._facts["ops_by_rank"] = [found[0].lanes.count((rank,)) for rank in range(self._peers.size)]
        return _pieces(graph, self._plans[structure])

    def _place(
        self, profiled: ProfiledProgram, together: Sequence[Sequence[int]], link: Link
    ) -> tuple[Plan, Timeline] | str:
        """A refusal is returned, so that every rank can raise it."""
        devices = (
            Device(f"rank {rank}", rank, "cpu", memory_bytes=self._limit_bytes or math.inf)
            for rank in range(self._peers.size)
        )
        cluster = Cluster(tuple(devices), replace(link, latency_s=link.latency_s + MESSAGE_S))
        instance = Instance(_colocated(profiled, together), Costs(seconds=tuple(profiled.seconds)), cluster)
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

    def turns(self, staged: Sequence[Staged]) -> list[list[Turn]]:
        (only,) = staged
        turns: list[list[Turn]] = [[] for _ in range(self._peers.size)]
        for number, (piece, rank) in enumerate(zip(only.cut.pieces, only.ranks, strict=True)):
            turns[rank].append(Turn((number,), 0, "operators", only.profiled.graph.ops[piece.instructions[0]].phase))
        return turns

    def facts(self) -> dict[str, object]:
        return self._facts


def _colocated(profiled: ProfiledProgram, together: Sequence[Sequence[int]]) -> Graph:
    """A weight's gradient is made where the weight is. A checkpoint's draws need the generator that it saved."""
    graph, instructions = profiled.graph, profiled.program.instructions
    groups: Groups[str | int] = Groups()
    restores = any(instruction.type == "set_random_state" for instruction in instructions)
    for ops in (*together, [op for op, instruction in enumerate(instructions) if restores and instruction.ordered]):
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


def _pieces(graph: Graph, plan: Plan) -> Arrangement:
    rank_of = plan.devices.tolist()
    sends = {
        source for op, rank in zip(graph.ops, rank_of, strict=True) for source in op.inputs if rank_of[source] != rank
    }
    arrangement = Arrangement([], [])
    growing: dict[int, list[int]] = {}
    for op in plan.order:
        rank = rank_of[op]
        if rank not in growing or any(rank_of[source] != rank for source in graph.ops[op].inputs):
            growing[rank] = []
            arrangement.groups.append(growing[rank])
            arrangement.ranks.append(rank)
        growing[rank].append(op)
        if op in sends:
            del growing[rank]
    return arrangement
