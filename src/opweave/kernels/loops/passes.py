"""Decides when a loop computes each step: once, once for each row, or in a pass along the row.

A reduction ends a pass, so softmax makes three. A later pass computes its cheap operands again, and reads costly ones
from a scratch row. Every element is stored in the last pass, so a target may be the same memory as a source.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from opweave.ir.loops import ROW_REDUCTIONS, Step, Walk
from opweave.kernels.loops.functions import LIBRARY_FUNCTIONS, OWN_FUNCTIONS

_COSTLY = frozenset({"divide", "sqrt", *OWN_FUNCTIONS, *LIBRARY_FUNCTIONS})
_COSTLY_WEIGHT, _STEPS_PER_WEIGHT = 8, 8


class Level(enum.IntEnum):
    ONCE = 0
    ROW = 1
    ELEMENT = 2


class Pass(NamedTuple):
    before: list[int]  # The row's steps that are ready by now.
    steps: list[int]  # For each element: reductions, totals and stores among them.
    recalled: list[int]  # From scratch rows.


class Schedule(NamedTuple):
    levels: list[Level]
    once: list[int]
    passes: list[Pass]
    after: list[int]  # For each row, after its passes.
    kept: list[int]  # By scratch row.


def schedule_of(steps: Sequence[Step]) -> Schedule:
    levels: list[Level] = []
    ready: list[int] = []  # How many passes must have ended.
    for step in steps:
        levels.append(_level_of(step, levels))
        ready.append(max((ready[operand] for operand in step.operands), default=0) + (step.operation in ROW_REDUCTIONS))
    reductions = {number: ready[number] - 1 for number, step in enumerate(steps) if step.operation in ROW_REDUCTIONS}
    writes = [number for number, step in enumerate(steps) if step.writes and levels[number] is Level.ELEMENT]
    last = max([*reductions.values(), *(ready[number] for number in writes)], default=-1)
    of_rows = [number for number, level in enumerate(levels) if level is Level.ROW and number not in reductions]
    row_writes = [number for number in of_rows if steps[number].writes]
    of_rows = [number for number in of_rows if not steps[number].writes]
    passes: list[Pass] = []
    computed: set[int] = set()
    for count in range(last + 1):
        roots = [number for number, own in reductions.items() if own == count] + (writes if count == last else [])
        needed, recalled = _needed_for(roots, steps, levels, computed)
        computed.update(needed)
        passes.append(Pass([number for number in of_rows if ready[number] == count], needed + roots, recalled))
    once = [number for number, level in enumerate(levels) if level is Level.ONCE]
    after = [number for number in of_rows if ready[number] > last] + row_writes
    return Schedule(levels, once, passes, after, sorted({number for own in passes for number in own.recalled}))


def weight_of(steps: Sequence[Step]) -> int:
    """About how many plain additions of tensors it costs."""
    return 1 + sum(_COSTLY_WEIGHT if step.operation in _COSTLY else 1 for step in steps) // _STEPS_PER_WEIGHT


def _level_of(step: Step, levels: list[Level]) -> Level:
    if step.operation in (*ROW_REDUCTIONS, "row_total"):
        return Level.ROW
    if step.operation in ("column", "total"):
        return Level.ELEMENT
    if step.operation == "store":
        return Level.ROW if step.walk in (Walk.ONCE, Walk.ROW) else Level.ELEMENT
    own = {Walk.ONCE: Level.ONCE, Walk.ROW: Level.ROW}.get(step.walk, Level.ELEMENT) if step.operation == "load" else 0
    return Level(max([own, *(levels[operand] for operand in step.operands)]))


def _needed_for(
    roots: list[int], steps: Sequence[Step], levels: list[Level], computed: set[int]
) -> tuple[list[int], list[int]]:
    needed: set[int] = set()
    recalled: set[int] = set()
    waiting = [operand for root in roots for operand in steps[root].operands]
    while waiting:
        number = waiting.pop()
        if levels[number] is not Level.ELEMENT or number in needed:
            continue
        if number in computed and steps[number].operation in _COSTLY:
            recalled.add(number)
        else:
            needed.add(number)
            waiting += steps[number].operands
    return sorted(needed), sorted(recalled)
