"""Between calls, a model's weights may be behind or elsewhere. This notices any use of it that could show that."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter

from opweave.distributed.guards.watched_state import PartialState, StaleState, WatchableState, watchable_state_of
from opweave.distributed.guards.watched_tensors import AbsentParameter, stale_parameter_class
from opweave.runtime.updates import parameters_of

_OF_OPTIMIZERS = ("state_dict", "load_state_dict", "__reduce_ex__")  # The last is copying and pickling.
_OF_MODULES = (*_OF_OPTIMIZERS, "_call_impl", "forward", "_apply")


class UseGuard:
    """It shadows methods on the instances. Hooks could not remove themselves, and Dynamo would trace them."""

    _parameter_class: type[Parameter]
    _state_class: type[WatchableState]

    def __init__(
        self,
        model: torch.nn.Module | None,
        optimizers: Sequence[Any],
        on_use: Callable[[], None],
        parameters_to_watch: Callable[[], Iterable[torch.Tensor]] = tuple,
    ) -> None:
        self._on_use, self._optimizers, self._parameters_to_watch = on_use, optimizers, parameters_to_watch
        modules = [
            module
            for module in (() if model is None else model.modules())
            if any(True for _ in (*module.parameters(), *module.buffers()))
        ]
        owners = [(module, _OF_MODULES) for module in modules] + [(item, _OF_OPTIMIZERS) for item in optimizers]
        use = torch.compiler.disable(self._use)
        self._shadows = [(owner, {name: partial(use, owner, name) for name in names}) for owner, names in owners]
        self._hidden: list[tuple[dict[str, Any], str, Any]] | None = None  # What the instances had under those names.
        self._parameters: list[torch.Tensor] = []  # These and the states have another class while it is armed.
        self._states: list[WatchableState] = []

    def arm(self) -> None:
        if self._hidden is not None:
            return
        self._hidden = []
        for owner, shadows in self._shadows:
            attributes = vars(owner)
            self._hidden += [(attributes, name, attributes[name]) for name in shadows if name in attributes]
            attributes.update(shadows)
        self._parameters = [item for item in self._parameters_to_watch() if type(item) is Parameter]
        for parameter in self._parameters:
            parameter.__class__ = self._parameter_class
        self._states = [state for state in map(watchable_state_of, self._optimizers) if state is not None]
        for state in self._states:
            state.__class__, state.on_use = self._state_class, self._notice_use

    def disarm(self) -> None:
        if self._hidden is None:
            return
        for owner, shadows in self._shadows:
            attributes = vars(owner)
            for name, shadow in shadows.items():
                if attributes.get(name) is shadow:
                    del attributes[name]
        for attributes, name, value in self._hidden:
            attributes.setdefault(name, value)
        for parameter in self._parameters:
            parameter.__class__ = Parameter
        for state in self._states:
            state.rest()
            del state.on_use
        self._hidden = None

    def _notice_use(self) -> None:
        self._on_use()

    def _use(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._hidden is not None:
            self._notice_use()
        return getattr(owner, name)(*args, **kwargs)


class StaleWeightsGuard(UseGuard):
    """For weights and state that are behind. `on_use` brings them up to date."""

    _state_class = StaleState

    def __init__(
        self, model: torch.nn.Module, optimizers: Sequence[Any], on_use: Callable[[], None], with_gradients: bool = True
    ) -> None:
        stale = list({id(item): item for item in (*model.parameters(), *parameters_of(optimizers))}.values())
        super().__init__(model, optimizers, on_use, lambda: stale)
        self._parameter_class = stale_parameter_class(self._notice_use, with_gradients)

    def _notice_use(self) -> None:
        self.disarm()
        try:
            self._on_use()
        except BaseException:
            self.arm()
            raise


class PartialWeightsGuard(UseGuard):
    """For weights and state that are partly on other ranks. `on_use` raises."""

    _parameter_class, _state_class = AbsentParameter, PartialState
