"""Proves a plan across ranks, for a network that is as strict as NCCL. O(actions).

Transfers have no tags: between a sender and a receiver, and within a group, they are matched in the order in which
they start. A send blocks its rank until the receive has started.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from opweave.core.errors import InvalidPlanError
from opweave.core.rank_plan import Kind, RankAction, RankPlan
from opweave.core.units import format_bytes

_RANKS_NAMED = 4
_COUNTERPARTS = {Kind.SEND: Kind.RECEIVE, Kind.RECEIVE: Kind.SEND}


def check_rank_plan(plan: RankPlan, limit_bytes: float = math.inf) -> list[int]:
    """Returns each rank's peak memory, with the buffers in flight. Raises `InvalidPlanError`."""
    peaks_bytes = [_check_values(plan, rank) for rank in range(len(plan.actions))]
    _check_matching(plan)
    for _ in in_running_order(plan):
        pass
    for rank, peak_bytes in enumerate(peaks_bytes):
        if peak_bytes > limit_bytes:
            raise InvalidPlanError(
                f"Rank {rank} needs {format_bytes(peak_bytes)}, but the limit is {format_bytes(int(limit_bytes))}."
            )
    return peaks_bytes


def _check_values(plan: RankPlan, rank: int) -> int:
    there, held = set(plan.given), set(plan.given)
    in_flight: dict[Hashable, RankAction] = {}
    in_use: dict[Hashable, int] = defaultdict(int)  # By value: the transfers in flight that read or write it.
    held_bytes = peak_bytes = sum(plan.value_bytes.get(value, 0) for value in held)

    def refuse(action: RankAction, fault: str) -> InvalidPlanError:
        return InvalidPlanError(f"On rank {rank}, '{action}' {fault}.")

    for action in plan.actions[rank]:
        if missing := [value for value in action.reads if value not in there]:
            raise refuse(action, f"reads {missing[0]}, which has not arrived")
        if action.kind is Kind.WAIT:
            if (started := in_flight.pop(action.transfer, None)) is None:
                raise refuse(action, "waits for nothing")
            there.update(started.writes)
            for value in (*started.reads, *started.writes):
                in_use[value] -= 1
        if busy := [value for value in (*action.writes, *action.frees) if in_use[value]]:
            raise refuse(action, f"changes {busy[0]} while a transfer uses it")
        held_bytes += sum(plan.value_bytes.get(value, 0) for value in set(action.writes) - held)
        held.update(action.writes)
        if action.starts_transfer:
            if in_flight.setdefault(action.transfer, action) is not action:
                raise refuse(action, "starts again before it has been waited for")
            there.difference_update(action.writes)
            for value in (*action.reads, *action.writes):
                in_use[value] += 1
        else:
            there.update(action.writes)
        peak_bytes = max(peak_bytes, held_bytes + (action.size_bytes if action.kind is Kind.RUN else 0))
        held_bytes -= sum(plan.value_bytes.get(value, 0) for value in held.intersection(action.frees))
        held.difference_update(action.frees)
        there.difference_update(action.frees)
    if in_flight:
        raise refuse(next(iter(in_flight.values())), "is never waited for")
    return peak_bytes + (plan.resident_bytes[rank] if plan.resident_bytes else 0)


def _channel_of(action: RankAction) -> Hashable:
    return action.kind in _COUNTERPARTS, action.ranks


def _check_matching(plan: RankPlan) -> None:
    started: dict[Hashable, dict[int, list[RankAction]]] = {}
    for rank, actions in enumerate(plan.actions):
        for action in filter(lambda action: action.starts_transfer, actions):
            members = plan.members_of(action)
            is_wrong_end = action.kind in _COUNTERPARTS and members[action.kind is Kind.RECEIVE] != rank
            if rank not in members or is_wrong_end:
                raise InvalidPlanError(f"On rank {rank}, '{action}' belongs to other ranks.")
            started.setdefault(_channel_of(action), {member: [] for member in members})[rank].append(action)
    for by_rank in started.values():
        (first, own), *others = by_rank.items()
        for other, theirs in others:
            _require_pairs(first, own, other, theirs)


def _require_pairs(first: int, own: Sequence[RankAction], other: int, theirs: Sequence[RankAction]) -> None:
    for one, another in zip(own, theirs, strict=False):
        wanted = one.transfer, one.size_bytes, _COUNTERPARTS.get(one.kind, one.kind)
        if (another.transfer, another.size_bytes, another.kind) != wanted:
            raise InvalidPlanError(f"Without tags, rank {first}'s '{one}' would meet rank {other}'s '{another}'.")
    if len(own) != len(theirs):
        raise InvalidPlanError(
            f"Rank {first} starts {len(own)} transfers with rank {other}, which starts {len(theirs)}."
        )


def in_running_order(plan: RankPlan) -> Iterator[tuple[int, RankAction]]:
    """An order in which all ranks can make their actions. Raises `InvalidPlanError` at a deadlock."""
    positions = [0] * len(plan.actions)
    counts: dict[tuple[Hashable, int], int] = defaultdict(int)  # How many transfers a rank has started on a channel.
    turns: list[dict[Hashable, tuple[RankAction, int]]] = [{} for _ in plan.actions]  # By transfer in flight.

    def is_met(action: RankAction, turn: int, members: Sequence[int]) -> bool:
        return all(counts[_channel_of(action), member] > turn for member in members)

    def may_make(rank: int, action: RankAction) -> bool:
        if action.kind is Kind.SEND:
            return is_met(action, counts[_channel_of(action), rank], action.ranks[1:])
        if action.kind is Kind.WAIT:
            started, turn = turns[rank][action.transfer]
            return is_met(started, turn, plan.members_of(started))
        return True

    to_try = dict.fromkeys(range(len(plan.actions)))
    while to_try:
        rank, _ = to_try.popitem()
        own = plan.actions[rank]
        while positions[rank] < len(own) and may_make(rank, action := own[positions[rank]]):
            positions[rank] += 1
            if action.starts_transfer:
                turns[rank][action.transfer] = action, counts[_channel_of(action), rank]
                counts[_channel_of(action), rank] += 1
                to_try |= dict.fromkeys(plan.members_of(action))
            yield rank, action
    stuck = [
        f"rank {rank} at '{own[position]}'"
        for rank, (own, position) in enumerate(zip(plan.actions, positions, strict=True))
        if position < len(own)
    ]
    if stuck:
        raise InvalidPlanError(f"The plan ends in a deadlock: {'; '.join(stuck[:_RANKS_NAMED])}.")
