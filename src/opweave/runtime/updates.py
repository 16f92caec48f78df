"""Accumulates gradients, and makes the updates that no program holds."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch.optim import Optimizer

from opweave.capture.hooks import are_plain_leaves
from opweave.capture.optimizers import OptimizerView, Update, mark_stepped
from opweave.capture.record.versions import bump_after_update
from opweave.ir.program import Ref
from opweave.rewrites.selfcheck.updates import checked_update_of


def parameters_of(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def accumulate_gradients(leaves: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> None:
    for leaf, gradient in zip(leaves, gradients, strict=True):
        if (earlier := leaf.grad) is None:
            leaf.grad = gradient
        elif earlier.is_sparse or earlier.requires_grad:
            leaf.grad = gradient + earlier
        else:
            earlier.add_(gradient)


def deliver_gradients(targets: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> None:
    if are_plain_leaves(targets):
        accumulate_gradients(targets, gradients)
        return
    with torch.autocast(targets[0].device.type, enabled=False):  # Autograd runs hooks, and an input's history.
        torch.autograd.backward(targets, gradients)


def step_optimizers(optimizers: Sequence[Optimizer], with_kernel: bool) -> tuple[int, int]:
    """Returns how many parameters the executor's kernel updated, and how many the optimizers' own `step()`."""
    view = OptimizerView(optimizers) if with_kernel else None
    by_kernel = by_optimizer = 0
    for optimizer in optimizers:
        done, left = [], 0
        for parameter in parameters_of([optimizer]):
            if parameter.grad is None:
                continue
            if view and (update := native_update(parameter, parameter.grad, view)):
                update()
                done.append((parameter, parameter.grad))
            else:
                left += 1
        by_kernel += len(done)
        by_optimizer += left
        if done and not left:
            mark_stepped(optimizer)
        else:
            _step_without(optimizer, done)
    return by_kernel, by_optimizer


def _step_without(optimizer: Optimizer, hidden: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for parameter, _ in hidden:
        parameter.grad = None
    try:
        optimizer.step()
    finally:
        for parameter, gradient in hidden:
            parameter.grad = gradient


def step_only(optimizers: Sequence[Optimizer], gradients: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """By their own `step()`, and for just these parameters, each with its gradient. Every `.grad` stays as it was."""
    earlier = [(parameter, parameter.grad) for parameter in parameters_of(optimizers)]
    try:
        for parameter, _ in earlier:
            parameter.grad = None
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for optimizer in optimizers:
            if any(parameter.grad is not None for parameter in parameters_of([optimizer])):
                optimizer.step()
    finally:
        for parameter, own in earlier:
            parameter.grad = own


def kernel_update_of(view: OptimizerView, parameter: torch.Tensor, gradient: torch.Tensor | None) -> Update | None:
    """None if the executor's kernel cannot make it. A gradient still to come must have the parameter's layout."""
    is_plain = parameter.is_cpu and type(parameter) in (torch.Tensor, torch.nn.Parameter)
    is_unusual = gradient is not None and (gradient.layout is not torch.strided or type(gradient) is not torch.Tensor)
    if not is_plain or is_unusual or (update := checked_update_of(view, parameter, gradient)) is None:
        return None
    layout = (parameter.dtype, parameter.shape, parameter.stride())
    alike = all(
        other is None or (other.dtype, other.shape, other.stride()) == layout for other in (gradient, *update.state[1:])
    )
    return update if alike and (parameter.is_contiguous() or Ref.like(parameter, 0).is_dense) else None


def native_update(parameter: torch.Tensor, gradient: torch.Tensor, view: OptimizerView) -> Callable[[], None] | None:
    """The update by the executor's kernel, with the settings of `view` whenever it is made; None if it cannot."""
    update = kernel_update_of(view, parameter, gradient)
    return None if update is None else partial(_make_update, parameter, update, view, gradient)


def _make_update(parameter: torch.Tensor, update: Update, view: OptimizerView, gradient: torch.Tensor) -> None:
    settings = view.settings[update.kind.group]
    torch.ops.opweave.update.default(parameter.detach(), gradient, *update.state, settings, update.kind.rule)
    bump_after_update(parameter, update.state, update.kind.is_fused)
