"""A forked child has only the thread that forked, so a lock that another thread held would stay locked for ever."""

import os
import threading
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakSet


class Interruptible(Protocol):
    def _recover_in_child(self) -> None:
        """Forget a call that another thread of the parent was making."""


CAN_FORK = hasattr(os, "fork")  # Windows cannot.
_interruptible: WeakSet[Interruptible] = WeakSet()
# Held during work that a child could not take over half done: building the executor, imports, and Dynamo's tracing.
forks_wait = threading.RLock()


def recover_after_forks(owner: Interruptible) -> None:
    _interruptible.add(owner)


def call_in_children(function: Callable[[], object]) -> None:
    if CAN_FORK:
        os.register_at_fork(after_in_child=function)


def was_abandoned(lock: Any) -> bool:
    """In a child, of a reentrant lock: whether one of the parent's other threads held it. Afterwards none does."""
    if lock.acquire(blocking=False):
        lock.release()
        return False
    lock._at_fork_reinit()
    return True


def _recover() -> None:
    forks_wait.release()
    for owner in list(_interruptible):
        owner._recover_in_child()


if CAN_FORK:
    os.register_at_fork(before=forks_wait.acquire, after_in_parent=forks_wait.release, after_in_child=_recover)
