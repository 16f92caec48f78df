"""Runs the code of other people's operators on every call.

A recorder works below autograd. What such an operator does above it, in its `setup_context`, its backward function or
a composite kernel, would be frozen into the operators that it happened to call. So the call becomes two operators of
ours. The first runs it with autograd on, and keeps its small graph under a token; the second differentiates that graph.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._C import DispatchKey
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from opweave.capture.communication import collectives_started
from opweave.capture.record.recorder import CPU, Recorder, active_recorder
from opweave.core.errors import OpweaveError

Operator = OpOverload | OpOverloadPacket
_OWN_NAMESPACES = ("aten", "opweave", "profiler")
_AUTOGRAD_KEYS = (DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.ADInplaceOrView)


@dataclass(frozen=True)
class _Call:
    """All but the tensors."""

    op: Operator
    layout: TreeSpec
    constants: dict[int, Any]  # By position among the flattened arguments.
    needs_gradient: tuple[bool, ...]  # By tensor.
    autocast: tuple[torch.dtype, bool]


@dataclass
class _Pass:
    inputs: list[torch.Tensor]
    results: list[Any]  # Flattened, and attached to the inputs.
    layout: TreeSpec
    gradients: list[torch.Tensor | None] | None = None  # If they have been worked out ahead.

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [result for result in self.results if result is not None]


_calls: dict[str, _Call] = {}  # By their text, which is equal for equal calls.
_passes: dict[int, _Pass] = {}  # By the number in a token, for as long as that lives.
_numbers = itertools.count()


def is_custom_operator(target: Any) -> bool:
    return isinstance(target, Operator) and _overloads_of(target)[0].namespace not in _OWN_NAMESPACES


def call_custom_operator(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active_recorder()) is None:
        return op(*args, **kwargs)
    with _refusing_collectives(op, recorder):
        return _record_call(op, recorder, args, kwargs)


@contextlib.contextmanager
def _refusing_collectives(op: Operator, recorder: Recorder | None) -> Iterator[None]:
    """A program may run a call on another rank than its neighbours, or in another order than other ranks do."""
    before = collectives_started()
    yield
    if recorder is not None and collectives_started() != before:
        recorder.refuse(f"the custom operator {op} calls a collective")


def _record_call(op: Operator, recorder: Recorder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    flat, layout = tree_flatten((args, kwargs))
    tensors = [item for item in flat if isinstance(item, torch.Tensor)]
    needs_gradient = tuple(torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors)
    is_composite = any(
        overload.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd) for overload in _overloads_of(op)
    )
    if not (any(needs_gradient) or is_composite):
        return op(*args, **kwargs)
    if problem := _why_not_callable(op, recorder):
        recorder.refuse(f"the custom operator {op} {problem}")
        return op(*args, **kwargs)
    constants = {position: item for position, item in enumerate(flat) if not isinstance(item, torch.Tensor)}
    call = _Call(
        op, layout, constants, needs_gradient, (torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))
    )
    _calls[key := f"{op} {call}"] = call
    token, *outputs = CustomCall.apply(key, recorder, *tensors)
    done, remaining = _pass_of(token), iter(outputs)
    return tree_unflatten([None if result is None else next(remaining) for result in done.results], done.layout)


def _overloads_of(op: Operator) -> list[OpOverload]:
    return [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]


def _why_not_callable(op: Operator, recorder: Recorder) -> str | None:
    schemas = [overload._schema for overload in _overloads_of(op)]
    if any(argument.alias_info for schema in schemas for argument in schema.arguments):
        return "writes to an argument or returns a view of one, and has autograd or a composite kernel"
    if any("Tensor" not in str(result.type) for schema in schemas for result in schema.returns):
        return "returns a value that is not a tensor"
    if recorder.device != CPU or torch._C._are_functorch_transforms_active():
        return "has code that must run on every call"
    return None


class CustomCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, recorder: Recorder, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        token, *outputs = torch.ops.opweave.custom_forward(key, tensors)
        ctx.op = _calls[key].op
        ctx.name = str(ctx.op).split(".")[1]
        recorder.label_latest(ctx.name)
        ctx.recorder = weakref.ref(recorder)
        ctx.read_later = [tensor.detach() for tensor in tensors if recorder.is_input(recorder.ref(tensor))]
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, _pass_of(token).outputs, strict=True)
        ctx.mark_non_differentiable(*(output for output, own in pairs if not own.requires_grad))
        return token, *outputs

    @staticmethod
    def backward(ctx: Any, _: None, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        (token,) = ctx.saved_tensors
        done = _pass_of(token)
        # The operator must be told which gradients there are.
        with _disable_current_modes(), _refusing_collectives(ctx.op, ctx.recorder()):
            done.gradients = _differentiate(done, seeds)
        wanted = [gradient is not None for gradient in done.gradients]
        found = iter(torch.ops.opweave.custom_backward(token, seeds, wanted, ctx.read_later))
        if recorder := ctx.recorder():
            recorder.label_latest(ctx.name)
        return None, None, *(next(found) if flag else None for flag in wanted)


def _forward(key: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    call = _calls[key]
    with _above_autograd(), torch.autocast("cpu", *call.autocast, cache_enabled=False):
        inputs = [
            tensor.detach().requires_grad_(flag) for tensor, flag in zip(tensors, call.needs_gradient, strict=True)
        ]
        remaining = iter(inputs)
        flat = [call.constants[at] if at in call.constants else next(remaining) for at in range(call.layout.num_leaves)]
        args, kwargs = tree_unflatten(flat, call.layout)
        done = _Pass(inputs, *tree_flatten(call.op(*args, **kwargs)))
        outputs = [output.detach().clone() for output in done.outputs]  # Later operators may write to theirs.
    number = next(_numbers)
    memory = np.array([number])
    _passes[number] = done
    weakref.finalize(memory, _passes.pop, number).atexit = False
    return [torch.from_numpy(memory), *outputs]


def _backward(
    token: torch.Tensor, seeds: list[torch.Tensor | None], wanted: list[bool], read_later: list[torch.Tensor]
) -> list[torch.Tensor]:
    """`read_later` are operands only so that their updates wait."""
    done = _pass_of(token)
    gradients, done.gradients = done.gradients or _differentiate(done, seeds), None
    if [gradient is not None for gradient in gradients] != list(wanted):
        raise OpweaveError(
            "A custom operator's backward function returned None for other arguments than when the step was recorded. "
            "Have it return zeros instead."
        )
    return [gradient.clone() for gradient in gradients if gradient is not None]  # It may be the seed itself.


def _differentiate(done: _Pass, seeds: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    starts = [(output, seed) for output, seed in zip(done.outputs, seeds, strict=True) if seed is not None]
    if not starts:
        return [None] * len(done.inputs)
    outputs, given = zip(*starts, strict=True)
    leaves = [tensor for tensor in done.inputs if tensor.requires_grad]
    with _above_autograd():
        found = iter(torch.autograd.grad(outputs, leaves, given, retain_graph=True, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in done.inputs]


def _pass_of(token: torch.Tensor) -> _Pass:
    with _disable_current_modes():
        return _passes[token.tolist()[0]]


@contextlib.contextmanager
def _above_autograd() -> Iterator[None]:
    """The executor and the recorder both call operators below it. A checkpoint around the call must not see inside."""
    with contextlib.ExitStack() as stack:
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor))
        yield


_LIBRARY = torch.library.Library("opweave", "FRAGMENT")
_LIBRARY.define("custom_forward(str call, Tensor[] tensors) -> Tensor[]")
_LIBRARY.define("custom_backward(Tensor token, Tensor?[] seeds, bool[] wanted, Tensor[] read_later) -> Tensor[]")
_LIBRARY.impl("custom_forward", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("custom_backward", _backward, "CompositeExplicitAutograd")
