"""A plan across ranks: for each, one list of actions. The same lists are checked, simulated and run.

A transfer is started by one action and finished by a later `WAIT`; the rank goes on in between. Values are names for
whatever the strategy passes about. They serve the checker alone.
"""

import enum
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Kind(enum.Enum):
    RUN = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()
    REDUCE = enum.auto()
    GATHER = enum.auto()
    WAIT = enum.auto()


class RankAction(NamedTuple):
    kind: Kind
    name: str  # What the strategy is to do, such as "forward" or "all-reduce".
    subject: Any = None  # To which piece, bucket or message.
    ranks: tuple[int, ...] = ()  # The sender and the receiver, or a collective's group. Empty for all ranks.
    reads: tuple[Hashable, ...] = ()
    writes: tuple[Hashable, ...] = ()
    frees: tuple[Hashable, ...] = ()  # Gone, or out of date, afterwards.
    size_bytes: int = 0  # Of a transfer; or what a run needs beside its values.
    ops: Sequence[int] = ()
    seconds: float = 0.0  # Of the rank's own time, beyond the operators.

    @property
    def transfer(self) -> Hashable:
        """Alike in the action that starts it, in those of the other ranks, and in the waits."""
        return self.name, self.subject

    @property
    def starts_transfer(self) -> bool:
        return self.kind not in (Kind.RUN, Kind.WAIT)

    def wait(self, frees: tuple[Hashable, ...] = ()) -> "RankAction":
        return RankAction(Kind.WAIT, self.name, self.subject, frees=frees)

    def __str__(self) -> str:
        return f"{self.kind.name.lower()} {self.name}" + ("" if self.subject is None else f" {self.subject}")


@dataclass(frozen=True)
class RankPlan:
    actions: Sequence[Sequence[RankAction]]  # By rank. A single list stands for ranks that all do the same.
    given: frozenset[Hashable] = frozenset()  # Values that every rank starts with.
    value_bytes: Mapping[Hashable, int] = field(default_factory=dict)
    resident_bytes: Sequence[int] = ()  # By rank: what it holds throughout.

    def members_of(self, action: RankAction) -> Sequence[int]:
        return action.ranks or range(len(self.actions))
