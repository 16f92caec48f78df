"""The classes that `optimizer.state` has between calls, while it is behind or partly on other ranks."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from opweave.core.errors import OpweaveError

_USES = (
    "__contains__ __delitem__ __eq__ __getitem__ __iter__ __len__ __reduce__ __repr__ __setitem__ "  # noqa: SIM905
    "clear copy get items keys pop popitem setdefault update values".split()
)


class WatchableState(defaultdict[Any, Any]):
    """As quick as the optimizer's own, which cannot change its class."""

    on_use: Callable[[], None]

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    def rest(self) -> None:
        self.__class__ = WatchableState


def watchable_state_of(optimizer: Optimizer) -> WatchableState | None:
    """None for an optimizer that wraps another, with which it may share the dictionary."""
    state = vars(optimizer).get("state")
    if type(state) is defaultdict and not any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        optimizer.state = state = WatchableState(dict, state)
    return state if isinstance(state, WatchableState) else None


class StaleState(WatchableState):
    """Any use first calls `on_use`, which brings it up to date and lets it `rest`."""


def _after_update(name: str) -> Callable[..., Any]:
    def method(self: StaleState, *args: Any, **kwargs: Any) -> Any:
        self.on_use()
        return getattr(WatchableState, name)(self, *args, **kwargs)

    return method


for _name in _USES:
    setattr(StaleState, _name, _after_update(_name))


class PartialState(WatchableState):
    """It has this rank's share. Every rank may remove any parameter's state, since the rank that has it does too."""

    def __missing__(self, key: Any) -> Any:
        vars(self).setdefault("asked_for", []).append(key)
        return self.setdefault(key, _Elsewhere() if isinstance(key, torch.Tensor) else {})

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(key, *(default or [{}]))

    def rest(self) -> None:
        for key in vars(self).pop("asked_for", ()):
            if type(self.get(key)) is _Elsewhere and (given := self.pop(key)):
                self[key] = dict(given)
        super().rest()


class _Elsewhere(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise OpweaveError(
            f"This rank holds only a share of the optimizer's state, without this parameter's {key!r}: "
            "call synchronize() on every rank."
        )
