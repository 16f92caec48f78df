"""A model and its optimizers in a checkpoint, laid out as by `torch.distributed.checkpoint.state_dict.get_state_dict`.

Each rank writes and reads only what it holds. A parameter that is not the model's has no place in that layout, so it
is named by its position, and its values go with what is opweave's own.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.capture.optimizers import treats_elements_apart
from opweave.core.errors import OpweaveError
from opweave.distributed.checkpoint_folder import Entry, Portion, StoredCheckpoint
from opweave.distributed.holdings import Holdings
from opweave.distributed.meta_weights import plain_name
from opweave.runtime.comm.bucket import elements_of
from opweave.runtime.updates import parameters_of

OURS = "opweave"
_HOW_IT_RUNS = ("foreach", "fused", "capturable", "differentiable")
_MAY_BE_ABSENT = {*_HOW_IT_RUNS, "maximize", "decoupled_weight_decay"}  # Optimizers fill these in as they load.
Group = dict[str, Any]


class TrainingState:
    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._names: dict[torch.Tensor, str] = {tensor: plain_name(name) for name, tensor in model.named_parameters()}
        outside = [parameter for parameter in parameters_of(optimizers) if parameter not in self._names]
        self._outside = {f"outside the model {number}": parameter for number, parameter in enumerate(outside)}
        self._names |= {parameter: name for name, parameter in self._outside.items()}
        self._values = model.state_dict(keep_vars=True)

    def _groups(self) -> Iterator[tuple[Optimizer, Group]]:
        return ((optimizer, group) for optimizer in self._optimizers for group in optimizer.param_groups)

    def own_part(self, holdings: Holdings) -> dict[str, Any]:
        """What this rank writes."""

        def written(values: Mapping[str, Any]) -> dict[str, Any]:
            own = {plain_name(name): value for name, value in values.items() if holdings.writes(value)}
            return {name: value.detach() if torch.is_tensor(value) else value for name, value in own.items()}

        states, stateless = {}, {}
        for optimizer, group in self._groups():
            fresh = _fresh_state(optimizer, group)
            for parameter in filter(holdings.writes_state_of, group["params"]):
                name, stretch = self._names[parameter], holdings.stretches.get(parameter)
                if state := optimizer.state.get(parameter):
                    states[name] = state if stretch is None else _portions(state, parameter, stretch.start)
                elif stretch is None or stretch.start == 0:
                    stateless[name] = True
                    if parameter.requires_grad:  # Plain PyTorch loads no checkpoint that lacks it.
                        states[name] = {key: _grown(value, parameter) for key, value in fresh.items()}
        groups = [{**group, "params": [self._names[item] for item in group["params"]]} for _, group in self._groups()]
        return {
            "model": written(self._values),
            "optimizer": {"state": states} | ({"param_groups": groups} if holdings.rank == 0 else {}),
            OURS: {"parameters": written(self._outside), "without_state": stateless},
        }

    def check(self, stored: StoredCheckpoint) -> None:
        """Raises `OpweaveError` unless all of it fits. It changes nothing."""
        weights, ours = stored.tree.get("model", {}), stored.tree.get(OURS, {})
        own = {plain_name(name): value for name, value in self._values.items()}
        for values, entries in ((own, weights), (self._outside, ours.get("parameters", {}))):
            for name, value in values.items():
                if torch.is_tensor(value):
                    _require_shape(name, entries.get(name), value.shape)
        if unknown := [name for name in weights if name not in own]:
            raise OpweaveError(f"it has {unknown[0]}, which the model has not")
        states = stored.tree.get("optimizer", {}).get("state", {})
        for (optimizer, group), settings in zip(self._groups(), self._stored_groups(stored), strict=True):
            fresh = _fresh_state(optimizer, group | settings)
            for parameter in group["params"]:
                name = self._names[parameter]
                may_have_none = not ours or name in ours.get("without_state", {})
                for key, value in fresh.items() if name in states or not may_have_none else ():
                    entry, shape = states.get(name, {}).get(key), parameter.shape if value.dim() else value.shape
                    _require_shape(f"the optimizer's {key} for {name}", entry, shape)

    def _stored_groups(self, stored: StoredCheckpoint) -> list[Group]:
        groups: list[Group] = stored.read(stored.tree.get("optimizer", {}).get("param_groups", {}))
        own = list(self._groups())
        if len(groups) != len(own):
            raise OpweaveError(f"it has {len(groups)} parameter groups, but the optimizers have {len(own)}")
        for number, (settings, (optimizer, group)) in enumerate(zip(groups, own, strict=True)):
            if differing := {self._names[parameter] for parameter in group["params"]} ^ set(settings["params"]):
                raise OpweaveError(f"{min(differing)} is in parameter group {number} either there or here, not both")
            if missing := optimizer.defaults.keys() - settings.keys() - _MAY_BE_ABSENT:
                raise OpweaveError(f"its optimizer has no {min(missing)}, so it was no {type(optimizer).__name__}")
        return groups

    def load(self, stored: StoredCheckpoint, holdings: Holdings) -> None:
        weights, ours = stored.tree.get("model", {}), stored.tree.get(OURS, {})
        tensors = {*self._model.parameters(), *self._model.buffers()}
        derived = {}  # Extra state, and whatever hooks have made.
        for name, value in self._values.items():
            if (entry := weights.get(plain_name(name))) is None:
                continue
            if not (torch.is_tensor(value) and value in tensors):
                derived[name] = stored.read(entry)
            elif value not in holdings.absent:
                stored.read_into(entry, value.detach())
        if derived:
            self._model.load_state_dict(derived, strict=False)
        for name, parameter in self._outside.items():
            if parameter not in holdings.absent:
                stored.read_into(ours["parameters"][name], parameter.detach())
        states, groups = stored.tree["optimizer"].get("state", {}), iter(self._stored_groups(stored))
        for optimizer in self._optimizers:
            optimizer.state.clear()  # Or both would be in memory.
            numbers = {parameter: number for number, parameter in enumerate(parameters_of([optimizer]))}
            own = {
                number: _read_state(stored, states[name], parameter, holdings)
                for parameter, number in numbers.items()
                if (name := self._names[parameter]) in states and name not in ours.get("without_state", {})
                if holdings.has_state_of(parameter)
            }
            settings = [
                next(groups) | {"params": [numbers[item] for item in group["params"]]}
                for group in optimizer.param_groups
            ]
            optimizer.load_state_dict({"state": own, "param_groups": settings})


def _require_shape(name: str, entry: object, shape: torch.Size) -> None:
    if not isinstance(entry, Entry) or entry.shape is None:
        raise OpweaveError(f"it lacks {name}")
    if entry.shape != shape:
        raise OpweaveError(f"{name} has shape {tuple(entry.shape)} there, but {tuple(shape)} here")


def _portions(state: Mapping[str, Any], parameter: torch.Tensor, start: int) -> dict[str, Any]:
    """Of a parameter that ranks share out. What is not by element comes from the first of them."""
    own = {}
    for key, value in state.items():
        if torch.is_tensor(value) and value.dim():
            own[key] = Portion(value, start, parameter.shape, parameter.stride())
        elif start == 0:
            own[key] = value
    return own


def _read_state(
    stored: StoredCheckpoint, entries: Mapping[str, Any], parameter: torch.Tensor, holdings: Holdings
) -> dict[str, Any]:
    state, stretch = {}, holdings.stretches.get(parameter)
    for key, entry in entries.items():
        if isinstance(entry, Entry) and entry.shape and entry.shape == parameter.shape:
            whole = stored.read_into(entry, torch.empty_like(parameter, dtype=entry.dtype, requires_grad=False))
            state[key] = whole if stretch is None else elements_of(whole, stretch).clone()
        else:
            state[key] = stored.read(entry)
    return state


def _fresh_state(optimizer: Optimizer, group: Group) -> dict[str, torch.Tensor]:
    """For a parameter of one element, before its first update. Empty if the optimizer is not one that we know."""
    if not treats_elements_apart(optimizer):
        return {}
    probe = torch.zeros(1, device="cpu")
    probe.grad, twin = torch.zeros_like(probe), type(optimizer)([probe])  # type: ignore[call-arg]
    twin.param_groups[0] |= group | dict.fromkeys(_HOW_IT_RUNS, False) | {"params": [probe]}
    twin.step()
    state: dict[str, torch.Tensor] = twin.state[probe]
    return {key: value.zero_() if key == "step" else value for key, value in state.items()}


def _grown(value: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    return torch.full_like(parameter, value.item(), requires_grad=False) if value.dim() else value
