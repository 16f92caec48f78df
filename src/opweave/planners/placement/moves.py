"""The changes that the search tries. These are hot loops that allocate nothing.

One unit rarely gains by moving alone, as it then pays for transfers on both sides. So a move also takes a patch of
neighbours or a stretch of the critical path, or exchanges two devices' units in a patch or in a span of the order.
"""

import math
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.planners.placement.draft import PlacementDraft, move_unit
from opweave.planners.placement.instance import Tables

_PATCH, _PATH, _EXCHANGE, _SPAN = range(4)
_STAYED = -1
_MOST_OPS_TO_SCREEN = 128
MODULUS = 2**31 - 1


class Move(NamedTuple):
    chance: Ints  # The random generator's one number.
    fastest_first: Ints
    units: Ints  # Those that have moved.
    came_from: Ints  # By unit.
    ops: Ints  # The rest is scratch space.
    end_s: Floats

    @classmethod
    def of(cls, tables: Tables, seed: int) -> "Move":
        count = len(tables.unit_of)
        units, ops = np.zeros((2, count), np.int64)
        fastest_first = np.argsort(-tables.times.speed, kind="stable")
        return cls(np.array([seed], np.int64), fastest_first, units, np.full(count, _STAYED), ops, np.zeros(count))


def draw(move: Move) -> float:
    """Between 0 and 1. Lehmer's generator, so that a seed means the same everywhere."""
    move.chance[0] = move.chance[0] * 48271 % MODULUS
    return move.chance[0] / MODULUS  # type: ignore[no-any-return]


def neighbour(tables: Tables, move: Move, op: int) -> int:
    inward, outward = tables.inward, tables.outward
    inputs, readers = inward.first[op + 1] - inward.first[op], outward.first[op + 1] - outward.first[op]
    pick = int(draw(move) * (inputs + readers))
    if pick < inputs:
        return int(inward.source[inward.first[op] + pick])
    return int(outward.source[outward.first[op] + pick - inputs]) if readers else op


def free_position(tables: Tables, draft: PlacementDraft, move: Move, op: int) -> int:
    """Anywhere after its inputs and before its readers."""
    low, high = 0, len(draft.order) - 1
    for edge in range(tables.inward.first[op], tables.inward.first[op + 1]):
        low = max(low, draft.position[tables.inward.source[edge]] + 1)
    for edge in range(tables.outward.first[op], tables.outward.first[op + 1]):
        high = min(high, draft.position[tables.outward.source[edge]] - 1)
    return low + int(draw(move) * (high - low + 1))


def move_some(tables: Tables, draft: PlacementDraft, move: Move, op: int, path: Ints) -> tuple[int, float]:
    """Moves units, beginning with `op`; `path` is the critical path from it back, or empty.

    Returns how many moved, and the time that they took where they were: -1 if some device is now too full.
    """
    count, devices = len(draft.order), len(draft.free_bytes)
    here, there = draft.device[op], draft.device[neighbour(tables, move, op)]
    if there == here or draw(move) < 0.5:
        there = draft.device[neighbour(tables, move, neighbour(tables, move, op))]
        if there == here or draw(move) < 0.7:
            there = move.fastest_first[int(draw(move) * (draw(move) if devices > 8 else 1.0) * devices)]
    if there == here:
        return 0, 0.0
    pick = draw(move)
    shape = _PATCH
    tries = int(2 + 10 * draw(move) ** 2)
    if pick < 0.3:
        tries = 1
    elif pick < 0.45 and len(path):
        shape, tries = _PATH, min(tries, len(path))
    elif pick < 0.57:
        shape, tries = _EXCHANGE, 2 * tries - 2
    elif pick < 0.67:
        shape, tries = _SPAN, min(int(2 * math.exp(math.log(count) * draw(move) ** 2)), count - draft.position[op])
    else:
        tries *= 2
    moved = 0
    freed_s = 0.0
    first_position = draft.position[op]
    for turn in range(tries):
        if turn and shape == _PATH:
            op = path[turn]
        elif turn and shape == _SPAN:
            op = draft.order[first_position + turn]
        elif turn == 1 and shape == _EXCHANGE:
            op = draft.order[min(max(first_position + int((draw(move) - 0.5) * min(count, 30)), 0), count - 1)]
        elif turn:
            unit = move.units[int(draw(move) * moved)]
            members = tables.first_member[unit + 1] - tables.first_member[unit]
            op = neighbour(tables, move, tables.members[tables.first_member[unit] + int(draw(move) * members)])
        unit, device = tables.unit_of[op], draft.device[op]
        to = here if device == there and shape >= _EXCHANGE else there
        takes_part = device != to and (device == here or to == here or shape == _PATH)
        if takes_part and move.came_from[unit] == _STAYED and tables.unit_s[unit, tables.times.kind[to]] < math.inf:
            move.units[moved], move.came_from[unit] = unit, device
            moved += 1
            freed_s += tables.unit_s[unit, tables.times.kind[device]] / tables.times.speed[device]
            move_unit(tables, draft, unit, to)
        if moved == 0:
            break
    fits = draft.free_bytes[here] >= 0 and draft.free_bytes[there] >= 0
    return moved, freed_s if fits else -1.0


def settle(tables: Tables, draft: PlacementDraft, move: Move, moved: int, undo: bool) -> None:
    for unit in move.units[:moved]:
        if undo:
            move_unit(tables, draft, unit, move.came_from[unit])
        move.came_from[unit] = _STAYED


def longest_through_s(
    tables: Tables, draft: PlacementDraft, move: Move, moved: int, head_s: Floats, tail_s: Floats
) -> float:
    """The longest path through what moved, if all else kept its times. It screens out most bad moves cheaply."""
    inward = tables.inward
    outward = tables.outward
    count = 0
    for unit in move.units[:moved]:
        for op in tables.members[tables.first_member[unit] : tables.first_member[unit + 1]]:
            if count == _MOST_OPS_TO_SCREEN:
                return 0.0
            slot, count = count, count + 1
            while slot and move.ops[slot - 1] > op:
                move.ops[slot] = move.ops[slot - 1]
                slot -= 1
            move.ops[slot] = op
    longest = 0.0
    for op in move.ops[:count]:
        start = rest = 0.0
        for edge in range(inward.first[op], inward.first[op + 1]):
            source = inward.source[edge]
            stayed = move.came_from[tables.unit_of[source]] == _STAYED
            start = max(start, (head_s[source] if stayed else move.end_s[source]) + draft.edge_s[edge])
        move.end_s[op] = start + draft.seconds[op]
        for edge in range(outward.first[op], outward.first[op + 1]):
            if move.came_from[tables.unit_of[outward.source[edge]]] == _STAYED:
                rest = max(rest, draft.edge_s[draft.inward_edge[edge]] + tail_s[outward.source[edge]])
        longest = max(longest, move.end_s[op] + rest)
    return longest
