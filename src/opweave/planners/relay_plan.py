"""The actions of ranks that each run a part of one program: their turns, and the messages between those.

A receive starts before the last turn that its rank begins ahead of the sender's, so it is waiting in time, and its
buffer is not held for the whole call. A send is waited for once its reader should have begun. The times for this come
from the turns' costs alone. They decide no result, and the checker proves that they lead to no deadlock.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from opweave.core.errors import InvalidPlanError
from opweave.core.rank_plan import Kind, RankAction, RankPlan
from opweave.planners.replica_plan import Overheads

MESSAGE = "message"
_LEAST_TURN_S = 1e-6


class Message(NamedTuple):
    value: Any
    sender: int
    receiver: int


def with_messages(
    turns: Sequence[Sequence[RankAction]], value_bytes: Mapping[Hashable, int], resident_bytes: Sequence[int]
) -> tuple[RankPlan, list[Message]]:
    """`turns` are each rank's runs. A message's action has its position in the list for its subject."""
    makers = {
        value: (rank, at) for rank, own in enumerate(turns) for at, turn in enumerate(own) for value in turn.writes
    }
    starts_s = _starts_s(turns, makers)
    first_reads: dict[Message, int] = {}
    for rank, own in enumerate(turns):
        for at, turn in enumerate(own):
            for value in turn.reads:
                if makers[value][0] != rank:
                    first_reads.setdefault(Message(value, makers[value][0], rank), at)
    messages = sorted(first_reads, key=lambda message: makers[message.value])
    receives, waits, sends = ([[list[RankAction]() for _ in range(len(own) + 1)] for own in turns] for _ in range(3))
    for number, message in enumerate(messages):
        value, sender, receiver = message
        made_at, read_at = makers[value][1], first_reads[message]
        action = RankAction(
            Kind.SEND, MESSAGE, number, (sender, receiver), size_bytes=value_bytes[value], seconds=Overheads().message_s
        )
        sends[sender][made_at].append(action._replace(reads=(value,)))
        posted_at = max(bisect_right(starts_s[receiver], starts_s[sender][made_at]) - 1, 0)
        receives[receiver][posted_at].append(action._replace(kind=Kind.RECEIVE, writes=(value,)))
        waits[receiver][read_at].append(action.wait())
        done_at = bisect_left(starts_s[sender], starts_s[receiver][read_at])
        waits[sender][done_at].append(action.wait()._replace(reads=(value,)))
    lists = []
    for rank, own in enumerate(turns):
        actions: list[RankAction] = []
        for at, turn in enumerate(own):
            actions += (*receives[rank][at], *waits[rank][at], turn, *sends[rank][at])
        lists.append(_with_frees([*actions, *waits[rank][-1]]))
    return RankPlan(lists, frozenset(), value_bytes, resident_bytes), messages


def _starts_s(turns: Sequence[Sequence[RankAction]], makers: Mapping[Hashable, tuple[int, int]]) -> list[list[float]]:
    starts_s: list[list[float]] = [[] for _ in turns]
    ends_s: list[list[float]] = [[] for _ in turns]
    left = sum(map(len, turns))
    while left:
        before = left
        for rank, own in enumerate(turns):
            while len(ends_s[rank]) < len(own):
                turn = own[len(ends_s[rank])]
                sources = [makers[value] for value in turn.reads]
                if any(at >= len(ends_s[maker]) for maker, at in sources):
                    break
                start_s = max([*ends_s[rank][-1:], *(ends_s[maker][at] for maker, at in sources)], default=0.0)
                starts_s[rank].append(start_s)
                ends_s[rank].append(start_s + max(turn.seconds, _LEAST_TURN_S))
                left -= 1
        if left == before:
            raise InvalidPlanError("The ranks' turns wait for each other.")
    return starts_s


def _with_frees(actions: list[RankAction]) -> list[RankAction]:
    last_uses = {value: at for at, action in enumerate(actions) for value in (*action.writes, *action.reads)}
    frees: list[list[Hashable]] = [[] for _ in actions]
    for value, at in last_uses.items():
        frees[at].append(value)
    return [action._replace(frees=tuple(own)) for action, own in zip(actions, frees, strict=True)]
