"""A model in a checkpoint: what its `state_dict()` gives, and its `load_state_dict()` takes.

Each rank writes and reads only what it holds. An optimized parameter that is not the model's is named by its position,
and goes with what is opweave's own.
"""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from opweave.core.errors import OpweaveError
from opweave.distributed.checkpoint.names import plain_name
from opweave.distributed.checkpoint.reading import OURS, StoredCheckpoint, require_shape
from opweave.distributed.holdings import Holdings

_EXTRA_STATE = "_extra_state"
_STATE_METHODS = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")


class ModelValues(NamedTuple):
    state_dict: dict[str, Any]
    outside: dict[torch.Tensor, torch.Tensor]


class ModelState:
    """It views the tensors' memory, so make a new one after they have moved between ranks."""

    def __init__(self, model: torch.nn.Module, optimized: Sequence[torch.Tensor]) -> None:
        self._model, self._values = model, model.state_dict()
        self.names: dict[torch.Tensor, str] = {tensor: plain_name(name) for name, tensor in model.named_parameters()}
        outside = [parameter for parameter in optimized if parameter not in self.names]
        self._outside = {f"outside the model {number}": parameter for number, parameter in enumerate(outside)}
        self.names |= {parameter: name for name, parameter in self._outside.items()}
        self._tensors = [*self.names, *model.buffers()]
        self._owners = {address: tensor for tensor in self._tensors if (address := _address_of(tensor))}

    def _owner_of(self, value: object) -> torch.Tensor | None:
        """The parameter or buffer that a value of the state_dict views."""
        return self._owners.get(_address_of(value))

    @property
    def computes_tensors(self) -> bool:
        """Whether `state_dict()` makes tensors of its own. A rank cannot do that from weights that it does not hold."""
        values = (value for name, value in self._values.items() if not name.endswith(_EXTRA_STATE))
        return any(_address_of(value) and self._owner_of(value) is None for value in values)

    @property
    def runs_user_code(self) -> bool:
        """Then no check can tell beforehand that loading will succeed."""
        return any(
            _has_own_layout(module) or module._load_state_dict_post_hooks or _overrides(module, "set_extra_state")
            for module in self._model.modules()
        )

    def own_part(self, holdings: Holdings) -> tuple[dict[str, Any], dict[str, Any]]:
        """What this rank writes: as plain PyTorch would, and beside that."""
        values = {plain_name(name): value for name, value in self._values.items()}
        written = {name: value for name, value in values.items() if holdings.writes(self._owner_of(value))}
        ours: dict[str, Any] = {
            "parameters": {name: value.detach() for name, value in self._outside.items() if holdings.writes(value)}
        }
        if holdings.rank == 0:
            ours["uninitialised"] = tuple(name for name, value in values.items() if is_lazy(value))
            ours["module_versions"] = tuple(_by_plain_name(getattr(self._values, "_metadata", {})).items())
        return {name: value for name, value in written.items() if not is_lazy(value)}, ours

    def check(self, stored: StoredCheckpoint) -> None:
        """Raises `OpweaveError` if it does not fit. What fits a module with a layout of its own is for it to say."""
        entries = stored.tree.at("model")
        modules = self._model.named_modules(remove_duplicate=False)
        unchecked = tuple(plain_name(f"{name}." if name else "") for name, item in modules if _has_own_layout(item))
        own = {plain_name(name): value for name, value in self._values.items()}
        for name, value in own.items():
            if not (torch.is_tensor(value) and not name.startswith(unchecked)):
                continue
            if value.layout is torch.strided and not name.endswith(_EXTRA_STATE):
                require_shape(name, entries.get(name), value.shape)
            elif name not in entries:
                raise OpweaveError(f"it lacks {name}")
        for name in map(str, entries):
            if name not in own and not name.startswith(unchecked):
                raise OpweaveError(f"it has {name}, which the model has not")
        for name, parameter in self._outside.items():
            require_shape(name, stored.tree.at(OURS, "parameters").get(name), parameter.shape)

    def read(self, stored: StoredCheckpoint, holdings: Holdings) -> ModelValues:
        entries, ours = stored.tree.at("model"), stored.tree.at(OURS)
        uninitialised = stored.read(ours["uninitialised"]) if "uninitialised" in ours else ()
        state: Any = OrderedDict()
        for name, value in self._values.items():
            entry, owner = entries.get(plain_name(name)), self._owner_of(value)
            if entry is not None and not (owner in holdings.absent and isinstance(owner, torch.nn.Parameter)):
                state[name] = stored.read(entry, None if torch.is_tensor(value) else value)
            elif entry is not None:
                state[name] = value  # Copying a tensor to itself does nothing.
            elif not torch.is_tensor(value):
                state[name] = value  # Plain PyTorch stores nothing for an empty mapping.
            elif is_lazy(value) and plain_name(name) in uninitialised:
                state[name] = value
        known = set(map(plain_name, self._values))
        state.update({name: stored.read(entry) for name, entry in entries.items() if name not in known})
        versions = dict(stored.read(ours["module_versions"])) if "module_versions" in ours else {}
        own_versions = getattr(self._values, "_metadata", {})
        state._metadata = {name: versions.get(_plain_module_name(name), own) for name, own in own_versions.items()}
        held = {name: parameter for name, parameter in self._outside.items() if parameter not in holdings.absent}
        return ModelValues(state, {item: stored.read(ours["parameters"][name]) for name, item in held.items()})

    def load(self, values: ModelValues) -> None:
        """A state_dict may leave out frozen weights, or add entries. So one with the model's own keys always fits."""
        state, load = values.state_dict, self._model.load_state_dict
        is_lenient = state.keys() == self._values.keys() and "strict" in inspect.signature(load).parameters
        try:
            result = load(state, strict=False) if is_lenient else load(state)
        except Exception as error:
            raise OpweaveError(f"the model's load_state_dict() raised {_in_one_line(error)}") from error
        for name in getattr(result, "unexpected_keys", ()):
            if self._owner_of(self._values.get(name)) is not None:  # A hook has renamed it, and none renames it back.
                self._values[name].detach().copy_(state[name])
            elif result.missing_keys:
                raise OpweaveError(f"the model's load_state_dict() needs {result.missing_keys[0]}, and not {name}")
        for parameter, value in values.outside.items():
            parameter.detach().copy_(value)

    def backup(self, holdings: Holdings) -> Callable[[], None]:
        """Returns a function that puts the model back as it is. It holds a copy of this rank's weights."""
        lazy: list[tuple[Any, type]] = [(tensor, type(tensor)) for tensor in self._tensors if is_lazy(tensor)]
        freed = {tensor for tensor in holdings.absent if isinstance(tensor, torch.nn.Parameter)}
        held = [tensor for tensor in self._tensors if not is_lazy(tensor) and tensor not in freed]
        copies = [(tensor, tensor.data, tensor.detach().to("cpu", copy=True)) for tensor in held]
        state = copy.copy(self._values)
        for name, value in self._values.items():
            if self._owner_of(value) is None and not is_lazy(value):
                state[name] = value.clone() if torch.is_tensor(value) else copy.deepcopy(value)

        def restore() -> None:
            for filled, lazy_class in lazy:
                filled.data = torch.empty(0, dtype=filled.dtype, device=filled.device)
                filled.__class__ = lazy_class
            with suppress(Exception):  # What has raised once may do so again, at the same point.
                self._model.load_state_dict(state)
            for tensor, memory, values in copies:  # A state_dict may leave some out, or round them.
                with suppress(RuntimeError):  # An expanded tensor cannot be written, so loading has not done so either.
                    tensor.data = memory.copy_(values)

        return restore


def _address_of(value: object) -> int:
    """Of a dense tensor's memory; 0 for anything else."""
    if not isinstance(value, torch.Tensor) or is_lazy(value) or value.layout is not torch.strided:
        return 0
    return value.untyped_storage().data_ptr() if type(value.data) is torch.Tensor else 0


def _overrides(module: torch.nn.Module, method: str) -> bool:
    """The layers of `torch.nn` do so only to read the state of their older versions."""
    return not (getattr(getattr(module, method), "__module__", None) or "").startswith("torch.nn.modules.")


def _has_own_layout(module: torch.nn.Module) -> bool:
    """As an observer has, which takes the shapes of what it loads; or a lazy layer."""
    has_hooks = module._load_state_dict_pre_hooks or module._state_dict_hooks
    return bool(has_hooks) or any(_overrides(module, method) for method in _STATE_METHODS)


def _plain_module_name(name: str) -> str:
    return plain_name(f"{name}.").removesuffix(".")


def _by_plain_name(versions: Mapping[str, Any]) -> dict[str, Any]:
    """A wrapped module comes after its wrapper, and so takes the name."""
    return {_plain_module_name(name): version for name, version in versions.items()}


def _in_one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
