"""A stream program: what the host tells a GPU's streams, in order."""

from typing import Literal, NamedTuple

MAIN, SIDE = 0, 1  # In a plan, stream s is the lane (s,).
# The event that main records before anything else. Any other event has the number of the operator before it.
START = -1


class Command(NamedTuple):
    """A stream works through its commands in order. Memory that it frees may at once be reused by its later ones."""

    kind: Literal["launch", "record", "wait", "free"]
    stream: int
    target: int  # An operator, an event, or one of the graph's buffers.


class Access(NamedTuple):
    """The buffers that an operator touches. The first to write one allocates it, unless it is an input."""

    reads: frozenset[int]
    writes: frozenset[int]
