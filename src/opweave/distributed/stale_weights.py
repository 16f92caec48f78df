"""Between calls, a model's weights may be behind or elsewhere. This notices any use of it that could show that."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

_OF_OPTIMIZERS = ("state_dict", "load_state_dict", "__reduce_ex__")  # The last is copying and pickling.
_OF_MODULES = (*_OF_OPTIMIZERS, "_call_impl", "forward", "_apply")


class StaleWeightsGuard:
    """It shadows methods on the instances. Hooks could not remove themselves, and Dynamo would trace them."""

    def __init__(self, model: torch.nn.Module | None, optimizers: Sequence[Any], on_use: Callable[[], None]) -> None:
        """`on_use` raises, or puts things right."""
        self._on_use = on_use
        modules = [
            module
            for module in (() if model is None else model.modules())
            if any(True for _ in (*module.parameters(), *module.buffers()))
        ]
        owners = [(module, _OF_MODULES) for module in modules] + [(item, _OF_OPTIMIZERS) for item in optimizers]
        use = torch.compiler.disable(self._use)
        self._shadows = [(owner, {name: partial(use, owner, name) for name in names}) for owner, names in owners]
        self._hidden: list[tuple[dict[str, Any], str, Any]] | None = None  # What the instances had under those names.

    def arm(self) -> None:
        if self._hidden is None:
            self._hidden = []
            for owner, shadows in self._shadows:
                attributes = vars(owner)
                self._hidden += [(attributes, name, attributes[name]) for name in shadows if name in attributes]
                attributes.update(shadows)

    def disarm(self) -> None:
        if self._hidden is not None:
            for owner, shadows in self._shadows:
                attributes = vars(owner)
                for name, shadow in shadows.items():
                    if attributes.get(name) is shadow:
                        del attributes[name]
            for attributes, name, value in self._hidden:
                attributes.setdefault(name, value)
            self._hidden = None

    def _use(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._hidden is not None:
            self._on_use()
            self.disarm()
        return getattr(owner, name)(*args, **kwargs)
