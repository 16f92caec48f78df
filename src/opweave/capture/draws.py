"""Random draws that leave torch's global generator alone.

Saving and restoring it would repeat whatever another thread, such as a data loader's, has drawn in between. So a dry
run draws from a private generator, and a rerun repeats the draws that the executor's library has noted (`draws.h`).
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opweave.capture.private_api import unseen_by_modes
from opweave.machine.forks import call_in_children

native = torch.ops.opweave


def mark_draws() -> torch.Tensor:
    """The generator's state. While it is held, this thread's draws are noted, until `stop_noting_draws`."""
    with unseen_by_modes():
        return native.get_random_state.default()  # type: ignore[no-any-return]


def stop_noting_draws() -> None:
    with unseen_by_modes():
        native.cut_draws.default()


@contextmanager
def private_draws(mark: torch.Tensor | None = None) -> Iterator[None]:
    """In this thread, operators repeat the draws since the mark. Without one they draw from a fixed seed."""
    with unseen_by_modes():
        native.begin_private_draws.default(torch.Generator().get_state() if mark is None else mark)
    try:
        with standing_in_for_the_generator(_PrivateGenerator()):
            yield
    finally:
        with unseen_by_modes():
            native.end_private_draws.default()


class _PrivateGenerator:
    """The state of the private draws, for code that saves and restores it, as a checkpoint does."""

    def get_state(self) -> torch.Tensor:
        return mark_draws()

    def set_state(self, state: torch.Tensor) -> None:
        with unseen_by_modes():
            native.set_random_state.default(state)

    def manual_seed(self, seed: int) -> "_PrivateGenerator":
        self.set_state(torch.Generator().manual_seed(seed).get_state())
        return self

    def seed(self) -> int:
        return self.manual_seed(torch.Generator().seed()).initial_seed()

    def initial_seed(self) -> int:
        return torch.Generator().set_state(self.get_state()).initial_seed()


_stand_ins: dict[int, list[Any]] = {}  # By thread, the innermost last.


class _GeneratorOfThread:
    def __getattr__(self, name: str) -> Any:
        own = _stand_ins.get(threading.get_ident())
        return getattr(own[-1] if own else torch.default_generator, name)


_by_thread = _GeneratorOfThread()


def _forget_other_threads() -> None:
    """A forked child's new threads may get their numbers."""
    for thread in _stand_ins.keys() - {threading.get_ident()}:
        del _stand_ins[thread]


call_in_children(_forget_other_threads)


@contextmanager
def standing_in_for_the_generator(stand_in: Any) -> Iterator[None]:
    """In this thread, `torch.set_rng_state`, `torch.manual_seed` and their like work on the stand-in."""
    module: Any = torch.random
    thread = threading.get_ident()
    _stand_ins.setdefault(thread, []).append(stand_in)
    module.default_generator = _by_thread
    try:
        yield
    finally:
        _stand_ins[thread].pop()
        if not _stand_ins[thread]:
            del _stand_ins[thread]
        module.default_generator = _by_thread if _stand_ins else torch.default_generator
