"""Optimizers in a checkpoint: what their `state_dict()` gives, and their `load_state_dict()` takes.

Groups and each parameter's state are laid out as by `torch.distributed.checkpoint.state_dict.get_state_dict`, and each
rank writes and reads what it holds. Whatever else a state_dict has is its rest, which goes with what is opweave's own.
"""

import copy
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from opweave.capture.optimizers import treats_elements_apart
from opweave.core.errors import OpweaveError
from opweave.distributed.checkpoint.portions import Portion
from opweave.distributed.checkpoint.reading import OURS, Branch, StoredCheckpoint, require_shape
from opweave.distributed.holdings import Holdings
from opweave.runtime.comm.bucket import elements_of
from opweave.runtime.comm.roll_call import checksum_of, fingerprint
from opweave.runtime.updates import parameters_of

_HOW_IT_RUNS = ("foreach", "fused", "capturable", "differentiable")
_MAY_BE_ABSENT = {*_HOW_IT_RUNS, "maximize", "decoupled_weight_decay"}  # Optimizers fill these in as they load.
Group = dict[str, Any]
StateDict = dict[str, Any]


class _Unpacked:
    """One optimizer's state_dict. If that has not the usual form, as a wrapper's may not, all of it is the rest."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.state_dict = optimizer, _state_dict_of(optimizer)
        self.is_usual = _has_usual_form(self.state_dict, optimizer)
        self.groups: list[tuple[Group, list[torch.Tensor]]] = []  # Each with its parameters.
        self.keys: dict[torch.Tensor, Any] = {}  # What stands for each parameter in the state_dict.
        self.rest = self.state_dict
        if self.is_usual:
            for packed, group in zip(self.state_dict["param_groups"], optimizer.param_groups, strict=True):
                self.groups.append((packed, group["params"]))
                self.keys.update(zip(group["params"], packed["params"], strict=True))
            of_parameters = set(self.keys.values())
            shared = {key: value for key, value in self.state_dict["state"].items() if key not in of_parameters}
            self.rest = {key: value for key, value in self.state_dict.items() if key != "param_groups"}
            self.rest["state"] = shared

    def state_of(self, parameter: torch.Tensor) -> Any:
        return self.state_dict["state"].get(self.keys[parameter])


class OptimizerStates:
    def __init__(self, optimizers: Sequence[Optimizer], names: Mapping[torch.Tensor, str]) -> None:
        self._all, self._names = [_Unpacked(optimizer) for optimizer in optimizers], names

    def _groups(self) -> Iterator[tuple[_Unpacked, Group, list[torch.Tensor]]]:
        return ((unpacked, *group) for unpacked in self._all for group in unpacked.groups)

    @property
    def runs_user_code(self) -> bool:
        """Then no check can tell beforehand that loading will succeed."""
        return not all(_is_stock(unpacked.optimizer) for unpacked in self._all)

    def checksum_of_rests(self) -> int:
        """Rank 0 writes them, which is right only if all ranks agree in them."""
        leaves = tree_leaves([unpacked.rest for unpacked in self._all])
        return fingerprint([checksum_of(leaf) if torch.is_tensor(leaf) else pickle.dumps(leaf) for leaf in leaves])

    def own_part(self, holdings: Holdings) -> tuple[dict[str, Any], dict[str, Any]]:
        """What this rank writes: as plain PyTorch would, and beside that."""
        states, stateless, groups = {}, {}, []
        for unpacked, group, parameters in self._groups():
            groups.append(group | {"params": [self._names[parameter] for parameter in parameters]})
            fresh = _fresh_state(unpacked.optimizer, group)
            for parameter in filter(holdings.writes_state_of, parameters):
                name, stretch = self._names[parameter], holdings.stretches.get(parameter)
                state = unpacked.state_of(parameter)
                if state is not None and not (isinstance(state, Mapping) and not state):
                    states[name] = state if stretch is None else _portions(state, parameter, stretch.start)
                elif stretch is None or stretch.start == 0:
                    stateless[name] = True
                    if parameter.requires_grad and not is_lazy(parameter):  # Plain PyTorch insists on its state.
                        states[name] = {key: _grown(value, parameter) for key, value in fresh.items()}
        if holdings.rank != 0:
            return {"state": states}, {"without_state": stateless}
        rests = [unpacked.rest for unpacked in self._all]
        return {"state": states, "param_groups": groups}, {"without_state": stateless, "optimizers": rests}

    def check(self, stored: StoredCheckpoint) -> None:
        """Raises `OpweaveError` if it does not fit."""
        ours, states = stored.tree.at(OURS), stored.tree.at("optimizer", "state")
        for (unpacked, group, parameters), settings in zip(self._groups(), self._stored_groups(stored), strict=True):
            fresh = _fresh_state(unpacked.optimizer, group | settings) if _is_stock(unpacked.optimizer) else {}
            for parameter in parameters:
                name = self._names[parameter]
                has_no_state = name in ours.at("without_state") or not (ours or name in states)
                if has_no_state or is_lazy(parameter):
                    continue
                for key, value in fresh.items():
                    shape = parameter.shape if value.dim() else value.shape
                    require_shape(f"the optimizer's {key} for {name}", states.at(name).get(key), shape)

    def _stored_groups(self, stored: StoredCheckpoint) -> list[Group]:
        entries, own = stored.tree.at("optimizer", "param_groups"), list(self._groups())
        if not own:
            return []
        if len(entries) != len(own):
            raise OpweaveError(f"it has {len(entries)} parameter groups, but the optimizers have {len(own)}")
        groups: list[Group] = stored.read(entries, like=[group for _, group, _ in own])
        for number, (settings, (unpacked, group, parameters)) in enumerate(zip(groups, own, strict=True)):
            if differing := {self._names[parameter] for parameter in parameters} ^ set(settings["params"]):
                raise OpweaveError(f"{min(differing)} is in parameter group {number} either there or here, not both")
            needed = (getattr(unpacked.optimizer, "defaults", {}).keys() & group.keys()) - _MAY_BE_ABSENT
            if missing := needed - settings.keys():
                kind = type(unpacked.optimizer).__name__
                raise OpweaveError(f"its optimizer has no {min(missing)}, so it was no {kind}")
        return groups

    def read(self, stored: StoredCheckpoint, holdings: Holdings) -> list[StateDict]:
        ours, groups = stored.tree.at(OURS), iter(self._stored_groups(stored))
        states, state_dicts = stored.tree.at("optimizer", "state"), []
        for number, unpacked in enumerate(self._all):
            state_dict = stored.read(ours.at("optimizers", number), like=unpacked.rest)
            if unpacked.is_usual:
                state_dict["param_groups"] = [next(groups) | {"params": own["params"]} for own, _ in unpacked.groups]
                state = state_dict.setdefault("state", {})
                for parameter, key in unpacked.keys.items():
                    name = self._names[parameter]
                    if name in states and name not in ours.at("without_state") and holdings.has_state_of(parameter):
                        state[key] = _read_state(stored, states[name], parameter, holdings)
            elif not state_dict:
                raise OpweaveError(f"it lacks the state_dict of a {type(unpacked.optimizer).__name__}")
            state_dicts.append(state_dict)
        return state_dicts

    def load(self, state_dicts: Sequence[StateDict]) -> None:
        for unpacked, state_dict in zip(self._all, state_dicts, strict=True):
            try:
                unpacked.optimizer.load_state_dict(state_dict)
            except Exception as error:
                raise OpweaveError(f"{type(unpacked.optimizer).__name__}.load_state_dict() raised {error!r}") from error

    def backup(self) -> Callable[[], None]:
        """Returns a function that puts the optimizers back as they are. Loading replaces each parameter's state."""
        backups = []
        for unpacked in self._all:
            optimizer, rest = unpacked.optimizer, _copied(unpacked.rest, unpacked.optimizer)
            state_dict = unpacked.state_dict | rest
            if unpacked.is_usual:
                state_dict["state"] = unpacked.state_dict["state"] | rest["state"]
            backups.append((optimizer, state_dict, dict(vars(optimizer))))

        def restore() -> None:
            for optimizer, state_dict, attributes in backups:
                with suppress(Exception):  # What has raised once may do so again, at the same point.
                    optimizer.load_state_dict(state_dict)
                vars(optimizer).update(attributes)  # Loading casts the state to the parameters' types.

        return restore


def _state_dict_of(optimizer: Optimizer) -> StateDict:
    """PyTorch's raises a KeyError if a parameter that has left the groups still has state."""
    state, members = getattr(optimizer, "state", {}), set(parameters_of([optimizer]))
    strays = {key: state.pop(key) for key in list(state) if torch.is_tensor(key) and key not in members}
    try:
        return dict(optimizer.state_dict())
    finally:
        state.update(strays)


def _has_usual_form(state_dict: StateDict, optimizer: Optimizer) -> bool:
    groups = state_dict.get("param_groups")
    if not (isinstance(state_dict.get("state"), dict) and isinstance(groups, list)):
        return False
    sizes = [len(group.get("params", ())) if isinstance(group, dict) else None for group in groups]
    return sizes == [len(group["params"]) for group in optimizer.param_groups]


def _is_stock(optimizer: Optimizer) -> bool:
    """One of PyTorch's that we know, with its own way to save and load."""
    return treats_elements_apart(optimizer) and not (
        optimizer._optimizer_state_dict_post_hooks
        or optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
        or vars(optimizer).keys() & {"state_dict", "load_state_dict"}
    )


def _copied(rest: StateDict, optimizer: Optimizer) -> StateDict:
    return copy.deepcopy(rest, {id(parameter): parameter for parameter in parameters_of([optimizer])})


def _portions(state: Mapping[str, Any], parameter: torch.Tensor, start: int) -> dict[str, Any]:
    """Of a parameter that ranks share out. What is not by element comes from the first of them."""
    own = {}
    for key, value in state.items():
        if torch.is_tensor(value) and value.dim():
            own[key] = Portion(value, start, parameter.shape, parameter.stride())
        elif start == 0:
            own[key] = value
    return own


def _read_state(stored: StoredCheckpoint, entries: Branch, parameter: torch.Tensor, holdings: Holdings) -> Any:
    """State by element is laid out like its parameter, and cut to this rank's stretch."""
    state, stretch = stored.read(entries), holdings.stretches.get(parameter)
    if is_lazy(parameter) or not isinstance(state, dict):
        return state
    for key, value in state.items():
        if torch.is_tensor(value) and value.dim() and value.shape == parameter.shape and value.layout is torch.strided:
            if value.stride() != parameter.stride():
                value = torch.empty_like(parameter, dtype=value.dtype, device="cpu", requires_grad=False).copy_(value)
            state[key] = value if stretch is None else elements_of(value, stretch).clone()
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
