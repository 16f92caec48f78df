"""Groups that merge transitively."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Member = TypeVar("Member", bound=Hashable)


class Groups(Generic[Member]):
    def __init__(self) -> None:
        self._parents: dict[Member, Member] = {}

    def leader(self, member: Member) -> Member:
        parents = self._parents
        while (parent := parents.get(member, member)) != member:
            parents[member] = parents.get(parent, parent)
            member = parents[member]
        return member

    def join(self, one: Member, other: Member) -> None:
        """The group keeps the leader of `one`."""
        self._parents[self.leader(other)] = self.leader(one)
