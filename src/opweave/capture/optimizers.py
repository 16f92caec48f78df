"""Reads torch.optim's classic optimizers, so that the executor can update their own state in place.

Everything is read again on each step: schedulers change any setting, and `load_state_dict` replaces the tensors.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop

SETTINGS_PER_GROUP = 7  # The fields of `Settings` in update.h.
_OPTIMIZER_MODULE = sys.modules[Optimizer.__module__]
_FLOATS = (torch.float32, torch.float64)
Group = dict[str, Any]


class _Rule(NamedTuple):
    number: int  # As in update.h.
    counts_steps: bool
    settings: Callable[[Group], tuple[Any, Any, Any]]
    state_keys: Callable[[Group], tuple[str | None, str | None, str | None]]


_ADAM = _Rule(
    1,
    True,
    lambda group: (*group["betas"], group["decoupled_weight_decay"]),
    lambda group: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None),
)
_RULES: dict[type, _Rule] = {
    SGD: _Rule(
        0,
        False,
        lambda group: (group["momentum"], group["dampening"], group["nesterov"]),
        lambda group: ("momentum_buffer" if group["momentum"] != 0 else None, None, None),
    ),
    Adam: _ADAM,
    AdamW: _ADAM,
    RMSprop: _Rule(
        2,
        True,
        lambda group: (group["alpha"], group["momentum"], 0),
        lambda group: (
            "square_avg",
            "grad_avg" if group["centered"] else None,
            "momentum_buffer" if group["momentum"] > 0 else None,
        ),
    ),
    Adagrad: _Rule(3, True, lambda group: (group["lr_decay"], 0, 0), lambda group: ("sum", None, None)),
}


class UpdateKind(NamedTuple):
    """What a program that contains the update depends on."""

    rule: int
    group: int
    step_dtype: torch.dtype | None
    has_state: tuple[bool, ...]


class Update(NamedTuple):
    kind: UpdateKind
    state: list[torch.Tensor | None]  # The step count, then three tensors shaped like the parameter.


def why_not_native(optimizer: Optimizer) -> str | None:
    name = type(optimizer).__name__
    if type(optimizer) not in _RULES:
        return f"{name} is not one of SGD, Adam, AdamW, RMSprop and Adagrad"
    if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        return f"{name}.step has been replaced"
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZER_MODULE._global_optimizer_pre_hooks
        or _OPTIMIZER_MODULE._global_optimizer_post_hooks
    ):
        return f"{name} has step hooks, which must see the gradients and the old weights"
    if any(group.get("differentiable") or group.get("capturable") for group in optimizer.param_groups):
        return f"{name} is differentiable or capturable"
    return None


class OptimizerView:
    """The optimizers as they are at this step."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.members: set[int] = set()  # The id of every parameter.
        self._groups: dict[int, tuple[Optimizer, _Rule, int, tuple[str | None, ...]]] = {}
        self._native: list[Optimizer] = []
        self._arrangement: list[Any] = []
        rows: list[list[float]] = []
        for optimizer in optimizers:
            rule = None if why_not_native(optimizer) else _RULES[type(optimizer)]
            self._native += [optimizer] if rule else []
            for group in optimizer.param_groups:
                keys = list(map(id, group["params"]))
                expected = len(self.members) + len(keys)
                self.members.update(keys)
                self._arrangement.append((keys, rule and (rule.number, rule.state_keys(group))))
                if rule and len(self.members) == expected:  # A parameter listed twice is updated twice.
                    self._groups.update(dict.fromkeys(keys, (optimizer, rule, len(rows), rule.state_keys(group))))
                    common = (group["lr"], group["weight_decay"], group["maximize"], group.get("eps", 0))
                    rows.append([float(value) for value in (*common, *rule.settings(group))])
        self.settings = torch.from_numpy(np.array(rows))

    def state_values(self) -> tuple[list[Any], Any]:
        """Every value in the state; and a stamp that changes whenever `update_of` would find other ones."""
        states = [state for optimizer in self._native for state in optimizer.state.values() if isinstance(state, dict)]
        values = list(chain.from_iterable(map(dict.values, states)))
        owners = [list(map(id, optimizer.state)) for optimizer in self._native]
        keys = list(map(tuple, states))
        return values, (self._arrangement, owners, keys, list(map(id, values)), list(map(type, values)))

    def update_of(self, parameter: torch.Tensor) -> Update | None:
        """None if the optimizer has to do it, as on the first step, when it creates its state."""
        if (known := self._groups.get(id(parameter))) is None or parameter.dtype not in _FLOATS:
            return None
        optimizer, rule, row, keys = known
        state = optimizer.state.get(parameter, {})
        step = state.get("step") if rule.counts_steps else None
        if rule.counts_steps and not (isinstance(step, torch.Tensor) and step.dtype in _FLOATS and step.dim() == 0):
            return None
        first, second, third = map(state.get, keys)
        has_state = (first is not None, second is not None, third is not None)
        if sum(has_state) + keys.count(None) != 3:
            return None
        return Update(
            UpdateKind(rule.number, row, None if step is None else step.dtype, has_state), [step, first, second, third]
        )


def zero_gradients(optimizer: Optimizer) -> None:
    if type(optimizer) not in _RULES or "zero_grad" in vars(optimizer):
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:  # The same, without the profiler's annotation.
        for parameter in group["params"]:
            parameter.grad = None


def mark_stepped(optimizer: Optimizer) -> None:
    """LR schedulers warn unless they have seen the optimizer step."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
