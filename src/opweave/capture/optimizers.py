"""Reads torch.optim's classic optimizers, so that the executor can update their own state in place.

Everything is read again on each step: schedulers change any setting, and `load_state_dict` replaces the tensors.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop

from opweave.capture.hooks import is_torchs_own
from opweave.capture.selfcheck.updates import State, UpdateCheck
from opweave.reports.self_check import Findings

SETTINGS_PER_GROUP = 7  # The fields of `Settings` in update.h.
_OPTIMIZER_MODULE = sys.modules[Optimizer.__module__]
_FLOATS = (torch.float32, torch.float64)
Group = dict[str, Any]


class _Rule(NamedTuple):
    number: int  # As in update.h.
    counts_steps: bool
    settings: Callable[[Group], tuple[Any, ...]]  # Three.
    state_keys: Callable[[Group], tuple[str | None, str | None, str | None]]
    functions: tuple[ModuleType, tuple[str, ...]]  # That do the arithmetic of its `step()`.


def _functions_of(name: str) -> tuple[ModuleType, tuple[str, ...]]:
    return sys.modules[f"torch.optim.{name}"], (name, f"_single_tensor_{name}", f"_multi_tensor_{name}")


_ADAM = _Rule(
    1,
    True,
    lambda group: (*group["betas"], bool(group["decoupled_weight_decay"])),
    lambda group: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None),
    _functions_of("adam"),
)
_RULES: dict[type, _Rule] = {
    SGD: _Rule(
        0,
        False,
        lambda group: (group["momentum"], group["dampening"], bool(group["nesterov"])),
        lambda group: ("momentum_buffer" if group["momentum"] != 0 else None, None, None),
        _functions_of("sgd"),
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
        _functions_of("rmsprop"),
    ),
    Adagrad: _Rule(
        3, True, lambda group: (group["lr_decay"], 0, 0), lambda group: ("sum", None, None), _functions_of("adagrad")
    ),
}
_checks: "WeakKeyDictionary[Optimizer, UpdateCheck]" = WeakKeyDictionary()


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
    if not _has_own_step(optimizer):
        return f"{name}.step has been replaced"
    if (check := _checks.get(optimizer)) and check.findings.rejected:
        return f"the kernel for {name} failed the self-check"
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


def _has_own_step(optimizer: Optimizer) -> bool:
    """On the instance, as an LR scheduler wraps it; on the class; and in the functions that it calls."""
    kind = type(optimizer)
    step = vars(optimizer).get("step", kind.step)
    methods = [step, kind.step, vars(optimizer).get("_init_group", kind._init_group)]  # type: ignore[attr-defined]
    module, names = _RULES[kind].functions
    return all(map(is_torchs_own, [*methods, *(getattr(module, name) for name in names)]))


def _settings_of(group: Group, rule: _Rule) -> list[float]:
    """Raises TypeError, ValueError or RuntimeError if one is not a single number."""
    common = (group["lr"], group["weight_decay"], bool(group["maximize"]), group.get("eps", 0))
    return [float(value) for value in (*common, *rule.settings(group))]


def _rows_for(optimizer: Optimizer) -> list[list[float]] | None:
    """Each group's settings, or None if the optimizer must make its updates itself."""
    if why_not_native(optimizer):
        return None
    try:
        return [_settings_of(group, _RULES[type(optimizer)]) for group in optimizer.param_groups]
    except (TypeError, ValueError, RuntimeError):
        return None


def _update_kernel(rule: _Rule, parameter: torch.Tensor, gradient: torch.Tensor, state: State, group: Group) -> None:
    settings = torch.tensor(_settings_of(group, rule), dtype=torch.float64, device="cpu")
    step = state["step"] if rule.counts_steps else None
    tensors = [state[key] if key else None for key in rule.state_keys(group)]
    torch.ops.opweave.update.default(parameter, gradient, step, *tensors, settings, rule.number)


def update_findings(optimizers: Sequence[Optimizer]) -> Findings:
    return Findings.joined(_checks[item].findings for item in optimizers if type(item) in _RULES and item in _checks)


class OptimizerView:
    """The optimizers as they are at this step."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.members: set[int] = set()  # The id of every parameter.
        self._groups: dict[int, tuple[Optimizer, Group, _Rule, int, tuple[str | None, ...]]] = {}
        self._native: list[Optimizer] = []
        self._arrangement: list[Any] = []
        rows: list[list[float]] = []
        for optimizer in optimizers:
            own_rows = _rows_for(optimizer)
            rule = None if own_rows is None else _RULES[type(optimizer)]
            self._native += [optimizer] if rule else []
            for number, group in enumerate(optimizer.param_groups):
                keys = list(map(id, group["params"]))
                expected = len(self.members) + len(keys)
                self.members.update(keys)
                self._arrangement.append((keys, rule and (rule.number, rule.state_keys(group))))
                if rule and own_rows and len(self.members) == expected:  # A parameter listed twice is updated twice.
                    known = (optimizer, group, rule, len(rows), rule.state_keys(group))
                    self._groups.update(dict.fromkeys(keys, known))
                    rows.append(own_rows[number])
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
        optimizer, _, rule, row, keys = known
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

    def checked_update_of(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> Update | None:
        """For the executor's kernel, which must first agree with the optimizer on such a parameter."""
        if (update := self.update_of(parameter)) is None:
            return None
        optimizer, group, rule, _, _ = self._groups[id(parameter)]
        check = _checks.get(optimizer) or _checks.setdefault(optimizer, UpdateCheck())
        case = (update.kind, parameter.dtype, parameter.numel())
        if case not in check.tested and not check.findings.rejected:
            check.test(optimizer, group, parameter, gradient, partial(_update_kernel, rule))
            check.tested.add(case)
        return None if check.findings.rejected else update


def zero_gradients(optimizer: Optimizer) -> None:
    if type(optimizer) not in _RULES or not is_torchs_own(vars(optimizer).get("zero_grad", type(optimizer).zero_grad)):
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:  # The same, without the profiler's annotation.
        for parameter in group["params"]:
            parameter.grad = None


def mark_stepped(optimizer: Optimizer) -> None:
    """LR schedulers warn unless they have seen the optimizer step."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
