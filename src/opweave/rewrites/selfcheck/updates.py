"""Compares the executor's update kernel with the optimizer's own `step()`, on a copy of the start of a parameter."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from opweave.capture.optimizers import OptimizerView, Update, distrust_kernel_for, update_by_kernel, update_by_optimizer
from opweave.reports.self_check import Findings
from opweave.rewrites.selfcheck.comparison import Outcome, compare
from opweave.rewrites.selfcheck.dataflow import Disturb

NAME = "update kernel"
_MOST_ELEMENTS, _WIDEST_VECTORS = 1 << 15, 64
_LEARNING_RATE = 0.1  # A small one, as in a warm-up, would hide the step in the weight's rounding.


class UpdateCheck:
    def __init__(self) -> None:
        self.findings = Findings()
        self.tested: set[Hashable] = set()

    def test(
        self, optimizer: Optimizer, group: Mapping[str, Any], parameter: torch.Tensor, gradient: torch.Tensor | None
    ) -> None:
        """Before the backward pass there is no gradient, so one is drawn."""
        # The kernel works element by element, so a size matters only for what is left after whole vectors.
        count = min(parameter.numel(), _MOST_ELEMENTS + parameter.numel() % _WIDEST_VECTORS)
        state = {key: value for key, value in optimizer.state.get(parameter, {}).items() if torch.is_tensor(value)}
        weights = _start_of(parameter, count)
        if gradient is None:
            gradient = torch.empty_like(weights).normal_(generator=torch.Generator().manual_seed(0))
        settings = {**group, "lr": _LEARNING_RATE, "foreach": False, "fused": False}

        def outcome(update: Callable[..., None], disturb: Disturb = torch.clone) -> Sequence[torch.Tensor]:
            own = {
                key: value.clone() if key == "step" else disturb(_start_of(value, count))
                for key, value in state.items()
            }
            new_weights = disturb(weights)
            update(type(optimizer), new_weights, disturb(_start_of(gradient, count)), own, settings)
            return [new_weights, *(own[key] for key in state)]

        reference = partial(outcome, update_by_optimizer)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            found = compare(outcome(update_by_kernel), reference(), reference, {parameter.dtype})
        where = f"{type(optimizer).__name__} on a parameter of shape {tuple(parameter.shape)}"
        if found.outcome is Outcome.WRONG:
            self.findings.reject(NAME, where, found.difference)
        elif found.outcome is not Outcome.UNTESTED:
            self.findings.accept(NAME, where, found.difference or 0.0, found.outcome is Outcome.SENSITIVE)


_checks: "WeakKeyDictionary[Optimizer, UpdateCheck]" = WeakKeyDictionary()


def checked_update_of(view: OptimizerView, parameter: torch.Tensor, gradient: torch.Tensor | None) -> Update | None:
    """For the executor's kernel, which must first agree with the optimizer on such a parameter."""
    if (update := view.update_of(parameter)) is None:
        return None
    optimizer, group = view.home_of(parameter)
    check = _checks.get(optimizer) or _checks.setdefault(optimizer, UpdateCheck())
    case = (update.kind, parameter.dtype, parameter.numel())
    if case not in check.tested and not check.findings.rejected:
        check.test(optimizer, group, parameter, gradient)
        check.tested.add(case)
    if check.findings.rejected:
        distrust_kernel_for(optimizer)
        return None
    return update


def update_findings(optimizers: Sequence[Optimizer]) -> Findings:
    """Other libraries' optimizers need not be hashable."""
    return Findings.joined(
        check.findings for known, check in _checks.items() if any(known is own for own in optimizers)
    )


def _start_of(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return tensor.detach().reshape(-1)[:count]
