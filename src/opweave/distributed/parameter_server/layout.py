"""Which server holds which part of each weight; and putting the parts together again."""

import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import optim

from opweave.capture.optimizer_reach import code_around_step
from opweave.capture.optimizers import treats_elements_apart
from opweave.core.errors import OpweaveError
from opweave.distributed.parameter_server.messages import Buffers, Settings, State
from opweave.ir.program import Ref
from opweave.planners.parameter_server import spread_weights
from opweave.runtime.comm.bucket import Stretch, elements_of
from opweave.runtime.updates import parameters_of

_NUMBERS_AND_TEXT = (bool, int, float, str, type(None))
_MEMBERS = ("params", "param_names")  # A group's other keys are its settings.


class Layout:
    def __init__(
        self, model: torch.nn.Module, optimizers: Sequence[optim.Optimizer], servers: int, is_spread: bool
    ) -> None:
        """Unless it `is_spread`, the first server holds everything."""
        self.model, self.optimizers, self.is_spread = model, optimizers, is_spread
        owners = {id(parameter): optimizer for optimizer in optimizers for parameter in parameters_of([optimizer])}
        everywhere = {id(parameter): parameter for parameter in (*model.parameters(), *parameters_of(optimizers))}
        self.parameters = [parameter for key, parameter in everywhere.items() if key in owners]
        self.owners = [owners[id(parameter)] for parameter in self.parameters]
        for parameter in self.parameters:
            if not parameter.is_cpu or parameter.layout is not torch.strided or not Ref.like(parameter, 0).is_dense:
                raise OpweaveError(f"ParameterServer needs dense parameters on the CPU; {self.name(parameter)} is not.")
        self.parts = []
        for trained in (True, False):  # Apart, since only those that are trained make traffic.
            self.parts += spread_weights(
                [parameter.numel() * (parameter.requires_grad == trained) for parameter in self.parameters],
                [parameter.itemsize for parameter in self.parameters],
                servers if is_spread else 1,
                list(map(treats_elements_apart, self.owners)),
            )
        self._first_groups = [dict(group) for group in self._groups()]
        self.parts_of: list[list[int]] = [[] for _ in self.parameters]
        self.bytes_by_server = [0] * servers
        for number, part in enumerate(self.parts):
            self.parts_of[part.weight].append(number)
            self.bytes_by_server[part.server] += (part.stop - part.start) * self.parameters[part.weight].itemsize

    def name(self, parameter: torch.Tensor) -> str:
        names = (name for name, other in self.model.named_parameters() if other is parameter)
        return next(names, f"a parameter of shape {tuple(parameter.shape)}")

    def slice_of(self, tensor: torch.Tensor, number: int) -> torch.Tensor:
        """That part of a weight, or of a tensor shaped like it."""
        part = self.parts[number]
        return elements_of(tensor, Stretch(self.parameters[part.weight], part.start, part.stop))

    def weights_of(self, number: int) -> torch.Tensor:
        return self.slice_of(self.parameters[self.parts[number].weight], number)

    def settings(self) -> Settings:
        """Of any type. One that cannot be sent is left out while it is still the one that the servers have."""
        settings: Settings = []
        for group, first in zip(self._groups(), self._first_groups, strict=False):
            own = {key: value for key, value in group.items() if key not in _MEMBERS}
            for key in [key for key, value in own.items() if not _can_be_sent(value)]:
                if (value := own.pop(key)) is not first.get(key):
                    raise OpweaveError(
                        f"The optimizer's setting {key!r} has changed to a {type(value).__name__}, which cannot be "
                        "sent to a ParameterServer. Use a value that can be pickled."
                    )
            settings.append(own)
        return settings

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def hooks(self) -> int:
        return sum(len(code_around_step(optimizer)) for optimizer in self.optimizers)

    def stamp(self) -> list[tuple[int, int]]:
        """It changes when a weight is written or replaced, and when an optimizer is loaded or extended."""
        weights = [(parameter._version, parameter.data_ptr()) for parameter in self.parameters]
        return weights + [(id(item.state), len(parameters_of([item]))) for item in self.optimizers]

    def load(self, states: Iterable[State]) -> None:
        """One from each server."""
        found: dict[int, dict[str, Any]] = {}
        for state in states:
            self.load_buffers(state.buffers)
            for number, (weights, optimizer_state) in state.parts.items():
                self.weights_of(number).copy_(weights)
                found[number] = optimizer_state
        for parameter, optimizer, numbers in zip(self.parameters, self.owners, self.parts_of, strict=True):
            torch.autograd.graph.increment_version(parameter)
            optimizer.state.pop(parameter, None)
            if numbers and all(found[number] for number in numbers):
                optimizer.state[parameter] = _joined(parameter, [found[number] for number in numbers])

    def load_buffers(self, buffers: Buffers) -> None:
        own = list(self.model.buffers()) if buffers else []
        for position, buffer in enumerate(own):
            if position in buffers and buffers[position].shape == buffer.shape:  # A cache may grow with the batch.
                buffer.detach().copy_(buffers[position])


def _can_be_sent(value: Any) -> bool:
    if type(value) in _NUMBERS_AND_TEXT:
        return True
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False
    return True


def _joined(parameter: torch.Tensor, states: list[dict[str, Any]]) -> dict[str, Any]:
    whole = dict(states[0])
    if len(states) == 1:
        return whole
    for key, value in whole.items():
        if isinstance(value, torch.Tensor) and value.dim():
            whole[key] = torch.empty_like(parameter, dtype=value.dtype)
            flat = elements_of(whole[key], Stretch(parameter, 0, parameter.numel()))
            torch.cat([state[key] for state in states], out=flat)
    return whole
