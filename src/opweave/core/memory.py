"""Peak memory, for every planner. The checker works it out by itself, to stay independent."""

from collections.abc import Iterable
from itertools import accumulate


def peak_live_bytes(changes_bytes: Iterable[int], held_bytes: int = 0) -> int:
    """The most in use at once, starting from `held_bytes`. Allocations are positive changes, and frees negative."""
    return max(accumulate(changes_bytes, initial=held_bytes))
