"""A server's parts of the weights, updated by the user's own optimizers."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from opweave.capture.optimizers import OptimizerView
from opweave.distributed.parameter_server.layout import Layout
from opweave.distributed.parameter_server.messages import Push, Settings
from opweave.runtime.updates import native_update, step_only

_CLIP_EPSILON = 1e-6  # As in torch's clip_grad_norm_.


class Shard:
    """Until `give_back`, the optimizers hold these parts instead of their parameters. The caller does the locking."""

    def __init__(self, layout: Layout, server: int, native: bool) -> None:
        self.layout, self.native = layout, native
        self.tensors: dict[int, torch.Tensor] = {}  # By part, as are the next two.
        self.weights = {n: layout.weights_of(n) for n, part in enumerate(layout.parts) if part.server == server}
        self.versions = dict.fromkeys(self.weights, 0)
        self._groups = [group for optimizer in layout.optimizers for group in optimizer.param_groups]
        self._members = [group["params"] for group in self._groups]
        self._first_settings = copy.deepcopy(layout.settings())
        self._scheduled: set[tuple[int, str]] = set()
        own: dict[int, torch.Tensor] = {}
        states: dict[int, Any] = {id(optimizer): defaultdict(dict) for optimizer in layout.optimizers}
        for number, weights in self.weights.items():
            weight = layout.parts[number].weight
            parameter, optimizer = layout.parameters[weight], layout.owners[weight]
            parameter.grad, whole = None, len(layout.parts_of[weight]) == 1
            tensor = own[id(parameter)] = self.tensors[number] = parameter if whole else torch.nn.Parameter(weights)
            if state := optimizer.state.get(parameter):
                states[id(optimizer)][tensor] = state if whole else self._cut(state, number)
        for group in self._groups:
            group["params"] = [own[id(parameter)] for parameter in group["params"] if id(parameter) in own]
        for optimizer in layout.optimizers:
            optimizer.state = states[id(optimizer)]

    def _cut(self, state: Mapping[str, Any], number: int) -> dict[str, Any]:
        return {
            key: self.layout.slice_of(value, number).clone() if torch.is_tensor(value) and value.dim() else value
            for key, value in state.items()
        }

    def use(self, settings: Settings) -> None:
        """Only what some worker has changed is set, since an optimizer may keep running figures in its groups."""
        for number, (given, first) in enumerate(zip(settings, self._first_settings, strict=True)):
            for key, value in given.items():
                if (number, key) in self._scheduled or key not in first or not np.array_equal(value, first[key]):
                    self._scheduled.add((number, key))
                    self._groups[number][key] = value

    def restart(self, parts: Iterable[int]) -> None:
        for number in parts:
            self.layout.owners[self.layout.parts[number].weight].state.pop(self.tensors[number], None)

    def export(self, is_final: bool) -> dict[int, tuple[torch.Tensor, dict[str, Any]]]:
        """Copies, unless no update will follow."""
        parts = {}
        for number, tensor in self.tensors.items():
            weights = self.weights[number]
            state = self.layout.owners[self.layout.parts[number].weight].state.get(tensor, {})
            if not is_final or weights.untyped_storage().nbytes() > weights.nbytes:  # Pickle takes a whole storage.
                weights = weights.clone()
            parts[number] = weights, state if is_final else copy.deepcopy(state)
        return parts

    def give_back(self) -> None:
        for group, members in zip(self._groups, self._members, strict=True):
            group["params"] = members
        for optimizer in self.layout.optimizers:
            optimizer.state.clear()


class Round:
    """One update: of one worker's push, or of the mean of all. Without clipping, no part waits for another."""

    def __init__(self, shard: Shard, workers: int) -> None:
        self.pushes: dict[int, Push] = {}
        self.done = False
        self.squared_norm: float | None = None  # Of this server's means, once all are there to be clipped.
        self._to_clip: list[tuple[int, torch.Tensor]] = []
        self._shard, self._workers = shard, workers
        self._expected: Counter[int] = Counter()
        self._arrived: dict[int, dict[int, torch.Tensor]] = {}
        self._left_to_step: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._view: OptimizerView | None = None

    def join(self, worker: int, push: Push) -> None:
        self.pushes[worker] = push
        self._expected.update(push.parts)
        if len(self.pushes) == self._workers:
            first = self.pushes[min(self.pushes)]
            self._shard.use(first.settings)
            self._shard.restart(first.restarted)
            self._view = OptimizerView(self._shard.layout.optimizers) if self._shard.native else None
            self._apply(list(self._arrived))

    def add(self, worker: int, number: int, gradient: torch.Tensor) -> None:
        self._arrived.setdefault(number, {})[worker] = gradient
        if len(self.pushes) == self._workers:
            self._apply([number])

    def _apply(self, numbers: list[int]) -> None:
        is_clipped = self.pushes[min(self.pushes)].max_norm is not None
        for number in numbers:
            if len(self._arrived[number]) < self._expected[number]:
                continue
            del self._expected[number]
            total, *others = (gradient for _, gradient in sorted(self._arrived.pop(number).items()))
            for other in others:
                total.add_(other)
            tensor = self._shard.tensors[number]
            mean = (total.div_(self._workers) if self._workers > 1 else total).as_strided(tensor.shape, tensor.stride())
            if is_clipped:
                self._to_clip.append((number, mean))
            else:
                self._update(number, mean)
        if self._expected:
            return
        if is_clipped:
            self.squared_norm = float(torch.nn.utils.get_total_norm([mean for _, mean in self._to_clip])) ** 2
        else:
            self._step()
            self.done = True

    def finish_clipped(self, max_norm: float, norm: torch.Tensor) -> None:
        if self.done:
            return
        factor = torch.clamp(max_norm / (norm + _CLIP_EPSILON), max=1.0)
        for number, mean in self._to_clip:
            self._update(number, mean.mul_(factor))
        self._step()
        self.done = True

    def _update(self, number: int, mean: torch.Tensor) -> None:
        tensor = self._shard.tensors[number]
        if self._view and (update := native_update(tensor, mean, self._view)):
            update()
        else:
            self._left_to_step.append((tensor, mean))
        self._shard.versions[number] += 1

    def _step(self) -> None:
        if not self._left_to_step:
            return
        self._shard.use(self.pushes[min(self.pushes)].settings)
        # An optimizer may keep a gradient, and the worker's next pull overwrites `mean`.
        step_only(self._shard.layout.optimizers, [(tensor, mean.clone()) for tensor, mean in self._left_to_step])
