"""A schedule as a Graph and a Plan, for the one checker and the one simulator.

Each action is an operator. A forward reads the forward of the stage before; I or B reads its own forward and the I or B
of the stage after; W reads its I. Operators are numbered in an order in which all devices can run them. O(n).
"""

from collections.abc import Iterator
from typing import NamedTuple

from opweave.core.costs import Costs
from opweave.core.errors import InvalidPlanError
from opweave.core.graph import Buffer, Graph, Op, Phase
from opweave.core.plan import Plan
from opweave.core.schedule import Action, Schedule
from opweave.planners.pipeline.stages import Stages

_PHASES: dict[str, Phase] = {"F": "forward", "I": "input_grad", "B": "input_grad", "W": "weight_grad"}
_DEVICES_NAMED = 4


class Lowered(NamedTuple):
    graph: Graph
    costs: Costs
    plan: Plan
    actions: list[Action]  # By operator.


def lower(stages: Stages, schedule: Schedule) -> Lowered:
    problem = stages.problem
    work_s = {"F": stages.forward_s, "I": stages.input_grad_s, "W": stages.weight_grad_s}
    work_s["B"] = [sum(pair) for pair in zip(stages.input_grad_s, stages.weight_grad_s, strict=True)]
    names = [problem.layers[first].name for first in schedule.allocation.first_layers]
    sent_bytes = {"F": stages.output_bytes, "W": [0] * stages.count} | dict.fromkeys("IB", (0, *stages.output_bytes))
    lanes = [(device,) for device in schedule.allocation.devices]
    ops: list[Op] = []
    actions: list[Action] = []
    buffers: list[Buffer] = []
    for action, inputs in _in_running_order(stages, schedule):
        kind, stage, microbatch = action
        if kind in "WB":
            backward = inputs[0] if kind == "W" else len(ops)
            forward = ops[backward].inputs[0] if kind == "W" else inputs[0]
            buffers += _saved(stages, stage, forward, backward, len(ops))
        actions.append(action)
        ops.append(
            Op(
                action.name,
                kind,
                _PHASES[kind],
                inputs,
                layer=names[stage],
                output_bytes=sent_bytes[kind][stage],
                memory_bytes=stages.resident_bytes[stage] if kind == "F" and not microbatch else 0,
            )
        )
    costs = Costs(seconds=tuple([work_s[kind][stage] + problem.action_s for kind, stage, _ in actions]))
    plan = Plan(tuple(range(len(ops))), tuple([lanes[action.stage] for action in actions]), schedule.made_by)
    return Lowered(Graph(tuple(ops), tuple(buffers)), costs, plan, actions)


def _saved(stages: Stages, stage: int, forward: int, backward: int, weight: int) -> list[Buffer]:
    """What both gradients need is one buffer, so that it is not counted twice while the input gradient runs."""
    saved, for_weight = stages.saved_bytes[stage], stages.saved_for_weight_bytes[stage]
    buffers = [Buffer(min(saved, for_weight), forward, (weight,))] if saved and for_weight else []
    if saved > for_weight:
        buffers.append(Buffer(saved - for_weight, forward, (backward,)))
    elif for_weight > saved:
        buffers.append(Buffer(for_weight - saved, backward, (weight,)))
    return buffers


def _in_running_order(stages: Stages, schedule: Schedule) -> Iterator[tuple[Action, tuple[int, ...]]]:
    """Each action, with the numbers of those it reads."""
    count, microbatches, devices = stages.count, stages.problem.microbatches, schedule.allocation.devices
    numbers = {kind: [[-1] * microbatches for _ in range(count)] for kind in "FIW"}
    forwards, backwards = numbers["F"], numbers["I"]
    numbers["B"] = backwards
    turn, number, to_try = [0] * len(schedule.actions), 0, list(range(len(schedule.actions)))
    while to_try:
        device = to_try.pop()
        own = schedule.actions[device]
        while turn[device] < len(own):
            kind, stage, microbatch = action = own[turn[device]]
            inputs: tuple[int, ...]
            if not (0 <= stage < count and 0 <= microbatch < microbatches and devices[stage] == device):
                raise InvalidPlanError(f"The {schedule.made_by} schedule has a stray {action.name} on device {device}.")
            if kind == "F":
                inputs = (forwards[stage - 1][microbatch],) if stage else ()
            elif kind == "W":
                inputs = (backwards[stage][microbatch],)
            elif stage + 1 < count:
                inputs = forwards[stage][microbatch], backwards[stage + 1][microbatch]
            else:
                inputs = (forwards[stage][microbatch],)
            if -1 in inputs:
                break
            if numbers[kind][stage][microbatch] >= 0:
                raise InvalidPlanError(f"The {schedule.made_by} schedule repeats the work of {action.name}.")
            numbers[kind][stage][microbatch] = number
            if kind == "B":
                numbers["W"][stage][microbatch] = number
            yield action, inputs
            number, turn[device] = number + 1, turn[device] + 1
            if kind != "W" and 0 <= (following := stage + 1 if kind == "F" else stage - 1) < count:
                to_try.append(devices[following])
    stuck = [(device, own[turn[device]]) for device, own in enumerate(schedule.actions) if turn[device] < len(own)]
    if stuck:
        waits = [
            f"device {device} waits at {action.name} for {_awaited(action, forwards)}"
            for device, action in stuck[:_DEVICES_NAMED]
        ]
        more = f"; {len(stuck) - _DEVICES_NAMED} more wait" * (len(stuck) > _DEVICES_NAMED)
        raise InvalidPlanError(f"The schedule ends in a deadlock: {'; '.join(waits)}{more}. Reorder those actions.")
    if any(-1 in row for row in numbers["W"]):
        raise InvalidPlanError(f"The {schedule.made_by} schedule leaves out some of its actions.")


def _awaited(action: Action, forwards: list[list[int]]) -> str:
    kind, stage, microbatch = action
    if kind == "F":
        return f"{stage - 1}F{microbatch}"
    if forwards[stage][microbatch] < 0:
        return f"{stage}F{microbatch}"
    return f"stage {stage + (kind != 'W')}'s input gradient of micro-batch {microbatch}"
