"""Give a plan's intermediate buffers offsets in one block, so that a step allocates them all at once.

Along the plan's order, each buffer takes the smallest gap that holds it, and ties go to the lowest. Its bytes are free
again a few operators after its last user, so that the hold which protects them seldom makes a lane wait.
O(buffers x gaps). Weakness: gradients cannot use the block, so where it would raise the step's peak, the buffers that
live longest and then the largest stay outside.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from opweave.core.block import Block
from opweave.core.graph import Buffer
from opweave.core.ordering import positions_in
from opweave.core.plan import Plan
from opweave.core.topology import Topology

_ALIGNMENT = 64  # As PyTorch's. The rounding of some of its kernels depends on that.
_PAGE_BYTES, _STAGGER_BYTES = 4096, 320  # Buffers of whole pages would otherwise meet in the same cache sets.
_SLACK_OPS = 3
_ALLOWED_SHARE, _ALLOWED_BYTES = 1 / 64, 1 << 19  # What the block may add to the peak.
_SMALL_BYTES, _SHORT_LIFE_OPS = 1 << 14, 16

Lives = dict[int, tuple[int, int]]  # By buffer: places in the order, where it is made and where it is free again.


def plan_block(plan: Plan, topology: Topology, buffers: Mapping[int, Buffer], placeable: set[int]) -> Block:
    position, free_at = positions_in(plan.order), _free_at(plan, topology)
    sizes = {number: _padded(buffer.size_bytes) for number, buffer in buffers.items()}
    lives: Lives = {}
    for number, buffer in buffers.items():
        end = len(position) if buffer.kept else max([free_at[op] for op in (buffer.producer, *buffer.users)])
        lives[number] = position[buffer.producer], end
    peak_bytes = _peak_bytes(set(buffers), lives, sizes)
    allowed_bytes = peak_bytes * (1 + _ALLOWED_SHARE) + _ALLOWED_BYTES
    for inside in _choices({number for number in placeable if buffers[number].size_bytes}, lives, sizes):
        room_bytes = allowed_bytes - _peak_bytes(buffers.keys() - inside, lives, sizes)
        if _peak_bytes(inside, lives, sizes) > room_bytes:
            continue
        offsets = _offsets(inside, lives, sizes)
        if (size_bytes := max((offsets[number] + sizes[number] for number in inside), default=0)) <= room_bytes:
            is_serial = set(plan.lanes) == {plan.barrier_in(topology)}
            return Block(size_bytes, offsets, () if is_serial else _holds(offsets, sizes, buffers))
    return Block(0, {}, ())


def _padded(size_bytes: int) -> int:
    aligned = -(-size_bytes // _ALIGNMENT) * _ALIGNMENT
    return aligned + _STAGGER_BYTES if aligned % _PAGE_BYTES == 0 else aligned


def _free_at(plan: Plan, topology: Topology) -> list[int]:
    """By operator: the place from which what it uses may be given to another."""
    barrier, free_at = plan.barrier_in(topology), [0] * len(plan.order)
    next_barrier = len(plan.order)
    later_on: dict[int, list[int]] = defaultdict(list)  # By core: places, the nearest last.
    for place, op in reversed(list(enumerate(plan.order))):
        lane = plan.lanes[op]
        if lane == barrier:
            free_at[op], next_barrier = place + 1, place
            continue
        later = later_on[lane[0]]
        free_at[op] = min(next_barrier, later[-_SLACK_OPS]) if len(later) >= _SLACK_OPS else next_barrier
        for core in lane:
            later_on[core].append(place)
    return free_at


def _peak_bytes(numbers: set[int], lives: Lives, sizes: Mapping[int, int]) -> int:
    if not numbers:
        return 0
    starts, ends, weights = np.array([(*lives[number], sizes[number]) for number in numbers]).T
    changes = np.bincount(starts, weights, ends.max() + 1) - np.bincount(ends, weights)
    return int(changes.cumsum().max())


def _choices(placeable: set[int], lives: Lives, sizes: Mapping[int, int]) -> Iterator[set[int]]:
    """Ever fewer buffers."""
    yield placeable
    brief = {number for number in placeable if lives[number][1] - lives[number][0] <= _SHORT_LIFE_OPS}
    small = {number for number in placeable if sizes[number] <= _SMALL_BYTES}
    while brief := brief - small:
        yield brief | small
        largest = max(sizes[number] for number in brief)
        brief = {number for number in brief if 2 * sizes[number] <= largest}
    yield small


def _offsets(numbers: set[int], lives: Lives, sizes: Mapping[int, int]) -> dict[int, int]:
    """In the order in which the buffers are made."""
    events = sorted(
        [(lives[number][1], False, number) for number in numbers]
        + [(lives[number][0], True, number) for number in numbers]
    )
    offsets: dict[int, int] = {}
    gaps: dict[int, int] = {}  # Their sizes by their starts. All from `top` on is free too.
    gaps_by_end: dict[int, int] = {}
    top = 0
    for _, is_made, number in events:
        size = sizes[number]
        if is_made:
            room, start = min([(room, start) for start, room in gaps.items() if room >= size], default=(0, top))
            offsets[number] = start
            if not room:
                top += size
                continue
            del gaps[start], gaps_by_end[start + room]
            start, end = start + size, start + room
        else:
            start, end = offsets[number], offsets[number] + size
            if end in gaps:
                end += gaps.pop(end)
                del gaps_by_end[end]
            if start in gaps_by_end:
                start = gaps_by_end.pop(start)
                del gaps[start]
        if end == top:
            top = start
        elif start < end:
            gaps[start], gaps_by_end[end] = end - start, start
    return offsets


def _holds(
    offsets: dict[int, int], sizes: Mapping[int, int], buffers: Mapping[int, Buffer]
) -> tuple[tuple[int, int], ...]:
    """Each buffer's producer waits for the users of those that had its bytes last."""
    starts, tenants = [0], [-1]  # Each stretch reaches to the next one's start.
    holds: dict[tuple[int, int], None] = {}
    for number, start in offsets.items():
        end = start + sizes[number]
        first, last = bisect_right(starts, start) - 1, bisect_left(starts, end) - 1
        for earlier in set(tenants[first : last + 1]) - {-1}:
            for user in buffers[earlier].users or (buffers[earlier].producer,):
                holds[user, buffers[number].producer] = None
        stretches = [(starts[first], tenants[first])] if starts[first] < start else []
        stretches.append((start, number))
        if last + 1 == len(starts) or starts[last + 1] > end:
            stretches.append((end, tenants[last]))
        starts[first : last + 1], tenants[first : last + 1] = zip(*stretches, strict=True)
    return tuple(holds)
