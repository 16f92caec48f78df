"""Reads torch.optim's classic optimizers, so that the executor can update their own state in place.

Any step may find them changed: schedulers change any setting, and `load_state_dict` replaces the tensors.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from itertools import count
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop

from opweave.capture.hooks import is_torchs_own
from opweave.capture.private_api import dict_versions

SETTINGS_PER_GROUP = 7  # The fields of `Settings` in update.h.
_OPTIMIZER_MODULE = sys.modules[Optimizer.__module__]
_FLOATS = (torch.float32, torch.float64)
_WIDE_NUMBERS = {float, int, bool, np.float64}
Group = dict[str, Any]
State = dict[str, Any]
Rows = list[list[float]]  # The settings of each group.


class _Rule(NamedTuple):
    number: int  # As in update.h.
    counts_steps: bool
    settings: Callable[[Group], tuple[Any, ...]]  # Three.
    state_keys: Callable[[Group], tuple[str | None, str | None, str | None]]
    name: str  # Of its module in torch.optim.

    @property
    def module(self) -> ModuleType:
        return sys.modules[f"torch.optim.{self.name}"]

    def functions(self) -> tuple[Any, ...]:
        """Those that do the arithmetic of its `step()`."""
        return attrgetter(self.name, f"_single_tensor_{self.name}", f"_multi_tensor_{self.name}")(self.module)


_ADAM = _Rule(
    1,
    True,
    lambda group: (*group["betas"], bool(group["decoupled_weight_decay"])),
    lambda group: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None),
    "adam",
)
_RULES: dict[type, _Rule] = {
    SGD: _Rule(
        0,
        False,
        lambda group: (group["momentum"], group["dampening"], bool(group["nesterov"])),
        lambda group: ("momentum_buffer" if group["momentum"] != 0 else None, None, None),
        "sgd",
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
        "rmsprop",
    ),
    Adagrad: _Rule(3, True, lambda group: (group["lr_decay"], 0, 0), lambda group: ("sum", None, None), "adagrad"),
}
_is_dictionary = dict.__instancecheck__  # Some libraries keep numbers of their own in the state.
_serial_numbers = count()
_distrusted: "WeakKeyDictionary[Optimizer, None]" = WeakKeyDictionary()  # Those whose kernel has failed the self-check.


class UpdateKind(NamedTuple):
    """What a program that contains the update depends on."""

    rule: int
    group: int
    step_dtype: torch.dtype | None
    has_state: tuple[bool, ...]
    is_fused: bool = False  # Then eager's step bumps no version but the step count's.


class Update(NamedTuple):
    kind: UpdateKind
    state: list[torch.Tensor | None]  # The step count, then three tensors shaped like the parameter.


def why_not_native(optimizer: Optimizer) -> str | None:
    """Whatever this looks at must be in `arrangement_of` too."""
    name = type(optimizer).__name__
    if type(optimizer) not in _RULES:
        return f"{name} is not one of SGD, Adam, AdamW, RMSprop and Adagrad"
    if not all(map(is_torchs_own, functions_behind_step(optimizer))):
        return f"{name}.step has been replaced"
    if torch.are_deterministic_algorithms_enabled():
        return "in deterministic mode its own step() runs"
    if optimizer in _distrusted:
        return f"the kernel for {name} failed the self-check"
    if any(step_hook_tables(optimizer)):
        return f"{name} has step hooks, which must see the gradients and the old weights"
    if any(group.get("differentiable") or group.get("capturable") for group in optimizer.param_groups):
        return f"{name} is differentiable or capturable"
    return None


def treats_elements_apart(optimizer: object) -> bool:
    """So that it may be given a tensor in parts."""
    others = (
        torch.optim.Adamax,
        torch.optim.NAdam,
        torch.optim.RAdam,
        torch.optim.Adadelta,
        torch.optim.ASGD,
        torch.optim.Rprop,
    )
    return type(optimizer) in (*_RULES, *others)


def distrust_kernel_for(optimizer: Optimizer) -> None:
    _distrusted[optimizer] = None


def dictionaries_behind(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """Those that `arrangement_of` and `settings_rows` look into."""
    if type(optimizer) not in _RULES:
        return []
    hooks = step_hook_tables(optimizer)
    modules = _OPTIMIZER_MODULE, _RULES[type(optimizer)].module
    return [vars(optimizer), *optimizer.param_groups, *hooks, *map(vars, modules), _distrusted.data]  # type: ignore[attr-defined]


def arrangement_of(optimizer: Optimizer) -> list[Any]:
    """All that an `OptimizerView` depends on but the settings, in a form that is quick to make and to compare."""
    rule = _RULES.get(type(optimizer))
    found: list[Any] = [rule]
    if rule:
        found += (functions_behind_step(optimizer), any(step_hook_tables(optimizer)), optimizer in _distrusted)
        found.append(torch.are_deterministic_algorithms_enabled())
    for group in optimizer.param_groups:
        found += (id(group), list(map(id, group["params"])))
        if rule:
            found += (group.get("differentiable"), group.get("capturable"), rule.state_keys(group))
    return found


def functions_behind_step(optimizer: Optimizer) -> list[Any]:
    """On the instance, as an LR scheduler wraps it; on the class; and those that it calls."""
    kind: Any = type(optimizer)
    if (rule := _RULES.get(kind)) is None:
        return []
    own = vars(optimizer)
    return [own.get("step", kind.step), kind.step, own.get("_init_group", kind._init_group), *rule.functions()]


def step_hook_tables(optimizer: Optimizer) -> list[dict[int, Any]]:
    """Its own and the global ones. An optimizer that wraps another may have none of its own."""
    return [
        getattr(optimizer, "_optimizer_step_pre_hooks", {}),
        getattr(optimizer, "_optimizer_step_post_hooks", {}),
        _OPTIMIZER_MODULE._global_optimizer_pre_hooks,
        _OPTIMIZER_MODULE._global_optimizer_post_hooks,
    ]


def _settings_of(group: Group, rule: _Rule) -> list[float]:
    """Raises TypeError, ValueError or RuntimeError if one is not a single number that the kernel can take."""
    common = (group["lr"], group["weight_decay"], bool(group["maximize"]), group.get("eps", 0))
    settings = common + rule.settings(group)
    if not {*map(type, settings)} <= _WIDE_NUMBERS and _is_rounded_coarsely(group, rule):
        raise TypeError
    return list(map(float, settings))


def _is_rounded_coarsely(group: Group, rule: _Rule) -> bool:
    """Eager derives its factors in the settings' own type, such as NumPy's float32. The kernel uses float64."""
    if rule.counts_steps and any(getattr(rate, "itemsize", 8) < 8 for rate in rule.settings(group)):
        return True  # Their distance from 1 magnifies the error.
    factors = [group["lr"], group["weight_decay"]] if rule.counts_steps else [group["dampening"]]
    narrowest = min(getattr(factor, "itemsize", 8) for factor in factors)
    return any(parameter.itemsize > narrowest for parameter in group["params"])


def settings_rows(optimizer: Optimizer) -> Rows | None:
    """None if the kernel has no rule for this optimizer, or cannot take its settings."""
    if (rule := _RULES.get(type(optimizer))) is None:
        return None
    try:
        return [_settings_of(group, rule) for group in optimizer.param_groups]
    except (TypeError, ValueError, RuntimeError):
        return None


class GroupUpdate(NamedTuple):
    rule: int
    counts_steps: bool
    settings: list[float]
    switches: tuple[Any, ...]  # Those that choose the arithmetic.


def group_update_of(optimizer: Any, group: Any) -> GroupUpdate | None:
    """For the function that a `step()` calls for one group. None if the kernel cannot take its place."""
    rule = _RULES.get(type(optimizer))
    if rule is None or type(group) is not dict or group.get("differentiable") or group.get("capturable"):
        return None
    if not all(map(is_torchs_own, rule.functions()[1:])):
        return None
    try:
        settings = _settings_of(group, rule)
    except (TypeError, ValueError, RuntimeError):
        return None
    return GroupUpdate(rule.number, rule.counts_steps, settings, (*rule.state_keys(group), *map(bool, settings[1:])))


def update_by_kernel(
    kind: type[Optimizer], parameter: torch.Tensor, gradient: torch.Tensor, state: State, group: Group
) -> None:
    rule = _RULES[kind]
    settings = torch.tensor(_settings_of(group, rule), dtype=torch.float64, device="cpu")
    step = state["step"] if rule.counts_steps else None
    tensors = [state[key] if key else None for key in rule.state_keys(group)]
    torch.ops.opweave.update.default(parameter, gradient, step, *tensors, settings, rule.number)


def update_by_optimizer(
    kind: type[Optimizer], parameter: torch.Tensor, gradient: torch.Tensor, state: State, group: Group
) -> None:
    """By the class's own `step()`, without the wrappers that run hooks."""
    optimizer = kind([parameter])  # type: ignore[call-arg]
    optimizer.param_groups[0] |= {**group, "params": [parameter]}
    optimizer.state[parameter], parameter.grad = state, gradient
    inspect.unwrap(kind.step)(optimizer)


class _Member(NamedTuple):
    optimizer: Optimizer
    group: Group
    rule: _Rule
    row: int  # Of the settings.
    state_keys: tuple[str | None, ...]


class OptimizerView:
    """The optimizers as they are at this step."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.serial_number = next(_serial_numbers)  # To know it again without keeping it alive.
        members: set[int] = set()  # The id of every parameter.
        self._native: list[Optimizer] = []
        self._updatable: dict[int, _Member] = {}
        self._row_sources: list[tuple[int, int]] = []  # The optimizer and the group.
        all_rows = list(map(settings_rows, optimizers))
        for position, (optimizer, rows) in enumerate(zip(optimizers, all_rows, strict=True)):
            rule = None if rows is None or why_not_native(optimizer) else _RULES[type(optimizer)]
            if rule:
                self._native.append(optimizer)
            for number, group in enumerate(optimizer.param_groups):
                keys = list(map(id, group["params"]))
                expected = len(members) + len(keys)
                members.update(keys)
                if rule and len(members) == expected:  # A parameter listed twice is updated twice.
                    member = _Member(optimizer, group, rule, len(self._row_sources), rule.state_keys(group))
                    self._updatable.update(dict.fromkeys(keys, member))
                    self._row_sources.append((position, number))
        self.are_all_native = len(self._native) == len(optimizers)
        self.use_settings(all_rows)

    def use_settings(self, all_rows: Sequence[Any]) -> None:
        """Takes `settings_rows` of each optimizer."""
        self.settings = torch.from_numpy(np.array([all_rows[position][group] for position, group in self._row_sources]))

    def state_stamp(self) -> list[int]:
        """Changes whenever `update_of` would find other tensors."""
        states: list[Any] = []
        for optimizer in self._native:
            states += (optimizer.state, *filter(_is_dictionary, optimizer.state.values()))
        return list(dict_versions(states))

    def home_of(self, parameter: torch.Tensor) -> tuple[Optimizer, Group]:
        """Of a parameter that has an `update_of`."""
        member = self._updatable[id(parameter)]
        return member.optimizer, member.group

    def kind_of(self, parameter: torch.Tensor) -> UpdateKind | None:
        """As it is, or as it will be once the optimizer has made its state. None if the kernel cannot update it."""
        if update := self.update_of(parameter):
            return update.kind
        if (member := self._updatable.get(id(parameter))) is None or parameter.dtype not in _FLOATS:
            return None
        is_fused = bool(member.group.get("fused"))
        is_wide = torch.get_default_dtype() is torch.float64 and not is_fused
        step_dtype = torch.float64 if is_wide else torch.float32
        has_state = tuple(key is not None for key in member.state_keys)
        return UpdateKind(
            member.rule.number, member.row, step_dtype if member.rule.counts_steps else None, has_state, is_fused
        )

    def update_of(self, parameter: torch.Tensor) -> Update | None:
        """None if the optimizer has to do it, as on the first step, when it creates its state."""
        if (member := self._updatable.get(id(parameter))) is None or parameter.dtype not in _FLOATS:
            return None
        optimizer, group, rule, row, keys = member
        state = optimizer.state.get(parameter, {})
        step = state.get("step") if rule.counts_steps else None
        if rule.counts_steps and not (isinstance(step, torch.Tensor) and step.dtype in _FLOATS and step.dim() == 0):
            return None
        first, second, third = map(state.get, keys)
        has_state = (first is not None, second is not None, third is not None)
        if sum(has_state) + keys.count(None) != 3:
            return None
        kind = UpdateKind(rule.number, row, None if step is None else step.dtype, has_state, bool(group.get("fused")))
        return Update(kind, [step, first, second, third])


def has_usual_zero_grad(optimizer: Optimizer) -> bool:
    return type(optimizer) in _RULES and is_torchs_own(vars(optimizer).get("zero_grad", type(optimizer).zero_grad))


def zero_gradients(optimizer: Optimizer) -> None:
    if not has_usual_zero_grad(optimizer):
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:  # The same, without the profiler's annotation.
        for parameter in group["params"]:
            parameter.grad = None


def mark_stepped(optimizer: Optimizer) -> None:
    """LR schedulers warn unless they have seen the optimizer step."""
    vars(optimizer)["_opt_called"] = True  # Unlike setting the attribute, this keeps the dictionary's version.
