"""Lowers a plan on two streams to commands.

A stream waits only for the latest operator that it needs from the other, and only if no earlier wait covers that one.
A buffer is freed by the stream that made it, as soon as that stream knows its users to have ended; no wait is added
for it. What no wait ever covers lives to the end of the step. O(E + V log V).
"""

from collections.abc import Sequence
from heapq import heappop, heappush

from opweave.core.graph import Graph
from opweave.core.memory import peak_live_bytes
from opweave.core.plan import Plan
from opweave.core.streams import MAIN, SIDE, START, Command

_NOTHING = START - 1


def lower(graph: Graph, plan: Plan) -> list[Command]:
    stream_of, place = plan.devices.tolist(), {op: number for number, op in enumerate(plan.order)}
    needs = [list(earlier) for earlier in graph.predecessors]
    for earlier, later in plan.holds:
        needs[later].append(earlier)
    ending: list[list[tuple[int, int]]] = [[] for _ in plan.order]  # By its owner's last use: (the other's, buffer).
    for number, buffer in enumerate(graph.buffers):
        if not buffer.kept:
            owner, users = stream_of[buffer.producer], (buffer.producer, *buffer.users)
            own, other = (
                max((place[op] for op in users if stream_of[op] == stream), default=_NOTHING)
                for stream in (owner, 1 - owner)
            )
            ending[own].append((other, number))
    commands: list[Command] = []
    awaited = [_NOTHING, _NOTHING]  # By stream: the latest place on the other that it has waited for.
    to_free: list[list[tuple[int, int]]] = [[], []]

    def catch_up(stream: int, needed: int) -> None:
        if needed > awaited[stream]:
            awaited[stream] = needed
            commands.append(Command("wait", stream, START if needed == START else plan.order[needed]))
        while to_free[stream] and to_free[stream][0][0] <= awaited[stream]:
            commands.append(Command("free", stream, heappop(to_free[stream])[1]))

    for number, op in enumerate(plan.order):
        stream = stream_of[op]
        needed = [place[earlier] for earlier in needs[op] if stream_of[earlier] != stream]
        catch_up(stream, max(needed, default=START if stream == SIDE else _NOTHING))
        commands.append(Command("launch", stream, op))
        for entry in ending[number]:
            heappush(to_free[stream], entry)
        catch_up(stream, _NOTHING)
    catch_up(MAIN, max((place[op] for op in plan.order if stream_of[op] == SIDE), default=_NOTHING))
    return _with_records(commands)


def _with_records(commands: list[Command]) -> list[Command]:
    events = {target for kind, _, target in commands if kind == "wait"}
    result = []
    if START in events:
        result.append(Command("record", MAIN, START))
    for command in commands:
        result.append(command)
        if command.kind == "launch" and command.target in events:
            result.append(command._replace(kind="record"))
    return result


def peak_bytes(graph: Graph, commands: Sequence[Command]) -> int:
    """Memory is taken and freed as the host goes through the commands. Streams do not reuse each other's."""
    made = [0] * len(graph.ops)
    for buffer in graph.buffers:
        made[buffer.producer] += buffer.size_bytes
    changes: list[list[int]] = [[], []]  # By stream.
    for kind, stream, target in commands:
        if kind == "launch":
            changes[stream].append(made[target])
        elif kind == "free":
            changes[stream].append(-graph.buffers[target].size_bytes)
    return graph.resident_bytes + sum(peak_live_bytes(own) for own in changes)
