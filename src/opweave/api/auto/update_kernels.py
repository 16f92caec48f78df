"""Makes the update of one group of parameters with the executor's kernel, once that has passed the self-check."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from opweave.capture.optimizers import group_update_of
from opweave.capture.private_api import moved_api
from opweave.rewrites.selfcheck.updates import UpdateCheck
from opweave.runtime.cpu.build import executor_problem


def problem_with_kernels() -> str | None:
    return moved_api() or executor_problem()


class UpdateKernels:
    def __init__(self) -> None:
        self._check = UpdateCheck()
        self._checked_lists: set[Hashable] = set()

    def update(self, caller: FrameType, lists: Sequence[list[Any]], options: Mapping[str, Any]) -> bool:
        """`lists` are the parameters, their gradients and their state. False if nothing has been changed."""
        names = caller.f_locals
        optimizer, group = names.get("self"), names.get("group")
        is_scaled = options.get("grad_scale") is not None or options.get("found_inf") is not None
        if is_scaled or not lists[0] or (update := group_update_of(optimizer, group)) is None:
            return False
        if caller.f_code is not inspect.unwrap(type(optimizer).step).__code__:  # type: ignore[union-attr]
            return False
        parameters, gradients, *state = lists
        # With these, torch's operators on whole lists leave another state or other gradients than the loop does.
        if options.get("foreach") and (options.get("nesterov") or len(set(map(id, parameters))) < len(parameters)):
            return False
        steps = state.pop() if update.counts_steps else []
        if not all(set(map(type, tensors)) <= {torch.Tensor} for tensors in (steps, *state)):
            return False
        if not self._has_passed(optimizer, group, parameters, (update.rule, update.switches)):
            return False
        state += [[]] * (3 - len(state))
        arguments = parameters, gradients, steps, *state, update.settings, update.rule, bool(group.get("fused"))  # type: ignore[union-attr]
        return bool(torch.ops.opweave.update_all.default(*arguments))

    def _has_passed(self, optimizer: Any, group: Any, parameters: list[torch.Tensor], kind: Hashable) -> bool:
        key = kind, id(optimizer), len(parameters), id(parameters[0]), parameters[0].dtype
        if key not in self._checked_lists:
            for parameter in parameters:
                case = kind, parameter.dtype, parameter.numel()
                is_dense = parameter.is_cpu and parameter.grad is not None and not parameter.grad.is_sparse
                if not (is_dense and parameter.dtype in (torch.float32, torch.float64)):
                    return False
                if case not in self._check.tested:
                    self._check.test(optimizer, group, parameter, parameter.grad)
                    self._check.tested.add(case)
            self._checked_lists.add(key)
        return not self._check.findings.rejected
