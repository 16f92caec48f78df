"""Keeps an optimizer's `step()` and `zero_grad()` in the graph, as nodes of `effects.py`. No optimizer is traced."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import (
    ConstantVariable,
    SymNodeVariable,
    TupleVariable,
    UserMethodVariable,
    VariableTracker,
)
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module
from torch.optim.lr_scheduler import LRScheduler

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.faithful.calls import OPTIMIZERS_FOLDER
from opweave.capture.dynamo.faithful.departure import (
    Args,
    DepartureError,
    Kwargs,
    Override,
    add_node,
    arguments_of,
    inline,
    is_in_subgraph,
    parts_of_method,
    tensors_in,
)
from opweave.capture.dynamo.faithful.gradients import zero_gradients
from opweave.capture.dynamo.faithful.handlers import is_inside_try
from opweave.capture.dynamo.faithful.objects import guard_absent_from_instance
from opweave.capture.dynamo.faithful.restarts import Break, depart_if_needed, trace_again_with
from opweave.capture.errors import OPTIMIZER
from opweave.capture.hooks import is_torchs_own
from opweave.capture.optimizers import why_not_native
from opweave.capture.private_api import READ_ATTRIBUTE


class _OptimizerMethod(VariableTracker):
    """After a graph break, its source gives Python the real method."""

    def __init__(self, optimizer: Any, call: Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.optimizer, self.call = optimizer, call

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        try:
            return self.call(tx, self.optimizer, args, kwargs)
        except DepartureError as departure:
            departure.break_graph()


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _evaluate(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    if optimizer._optimizer_step_pre_hooks or optimizer_module._global_optimizer_pre_hooks:  # They come first.
        torch._dynamo.graph_break()
    with torch.enable_grad():
        return closure()


def _zero_grad(tx: Any, optimizer: Any, args: Args, kwargs: Kwargs) -> Any:
    given = arguments_of(Optimizer.zero_grad, [optimizer, *args], kwargs)
    return zero_gradients(tx, tensors_in(inline(tx, _parameters_of, optimizer)), given)


def _step(tx: Any, optimizer: Any, args: Args, kwargs: Kwargs) -> Any:
    depart_if_needed(Break.AT_GRADIENTS, tx)
    depart_if_needed(Break.AT_STEPS, tx)
    real = optimizer.value
    if reason := why_not_native(real):
        raise DepartureError(f"{OPTIMIZER}{reason}")
    if is_in_subgraph(tx) or is_inside_try(tx):
        raise DepartureError("the optimizer steps inside try, a checkpoint or an autograd function")
    if any(torch.is_tensor(value) for group in real.param_groups for value in group.values()):
        raise DepartureError(f"{OPTIMIZER}one of its settings is a tensor")
    result = ConstantVariable.create(None)
    closure = arguments_of(torch.optim.SGD.step, [optimizer, *args], kwargs).get("closure", result)
    if not closure.is_constant_none():
        result = inline(tx, _evaluate, optimizer, closure)
    parameters = tensors_in(inline(tx, _parameters_of, optimizer))
    _uses(tx).add((id(real), "step"))
    if (id(real), "state") in _uses(tx):
        trace_again_with(Break.AT_STEPS)
    proxies = [parameter.as_proxy() for parameter in parameters]
    add_node(tx, effects.step, effects.key_of(real), proxies, _new_settings(tx, real))
    return result


def _uses(tx: Any) -> set[tuple[int, str]]:
    """Which optimizers the trace has stepped, and whose state it has read. A program cannot hold both for one."""
    uses: set[tuple[int, str]] = vars(tx.output).setdefault("_opweave_optimizers", set())
    return uses


def _new_settings(tx: Any, optimizer: Optimizer) -> list[effects.Setting]:
    """Those that differ, at this point, from what they were when the call began."""

    def changed(item: Any) -> Any:
        variable = tx.output.side_effects.id_to_variable.get(id(item))
        return variable if variable is not None and tx.output.side_effects.is_modified(variable) else None

    groups = optimizer.param_groups
    if any(changed(item) is not None for item in (optimizer, groups, *(group["params"] for group in groups))):
        raise DepartureError(f"{OPTIMIZER}the function changes its attributes or parameters")
    settings: list[effects.Setting] = []
    for number, group in enumerate(groups):
        if (variable := changed(group)) is None:
            continue
        if not group.keys() <= {key.vt.as_python_constant() for key in variable.items}:
            raise DepartureError(f"{OPTIMIZER}the function deletes one of its settings")
        for key, value in variable.items.items():
            if variable.is_new_item(variable.original_items.get(key.vt), value):
                name = key.vt.as_python_constant()
                settings.append((effects.key_of(optimizer), number, name, _as_setting(value.realize())))
    return settings


def _as_setting(value: Any) -> Any:
    if isinstance(value, TupleVariable):
        return tuple(_as_setting(item.realize()) for item in value.items)
    if not isinstance(value, SymNodeVariable | ConstantVariable):
        raise DepartureError(f"{OPTIMIZER}the function gives it a setting that is not a number")
    return value.as_proxy()


def _read_from_optimizer(original: Any, optimizer: Any, tx: Any, name: str) -> Any:
    real = optimizer.value
    is_usual = type(real).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(real)
    if name == "zero_grad" and is_usual and is_torchs_own(Optimizer.zero_grad):
        guard_absent_from_instance(optimizer, name)
        return _OptimizerMethod(optimizer, _zero_grad, source=AttrSource(optimizer.source, name))
    if name == "step":
        return _OptimizerMethod(optimizer, _step, source=AttrSource(optimizer.source, name))
    if name == "state":
        _uses(tx).add((id(real), "state"))
        if (id(real), "step") in _uses(tx):
            trace_again_with(Break.AT_STEPS)
    return original(optimizer, tx, name)


def _call_method(original: Any, method: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    """A scheduler's counters, and the steps of other libraries' optimizers, would be traced again and again."""
    function, bound = parts_of_method(method)
    owner = getattr(bound.realize(), "value", None)
    if isinstance(owner, LRScheduler | Optimizer) and function.__name__ in ("step", "get_last_lr"):
        raise DepartureError(f"{OPTIMIZER}{type(owner).__name__}.{function.__name__}() runs in Python")
    return original(method, tx, args, kwargs)


def is_optimizers_own(frame: Any) -> bool:
    """Of a frame that Dynamo is about to trace."""
    is_method = isinstance(frame.f_locals.get("self"), LRScheduler | Optimizer | GradScaler)
    return is_method or bool(frame.f_code.co_filename.startswith(OPTIMIZERS_FOLDER))


OVERRIDES: tuple[Override, ...] = (
    (OptimizerVariable, READ_ATTRIBUTE, _read_from_optimizer),
    (UserMethodVariable, "call_function", _call_method),
)
