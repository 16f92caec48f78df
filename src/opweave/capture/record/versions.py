"""Which tensors' version counters eager bumps. Autograd reads them to refuse a backward pass over changed values.

A write does not tell: one through `.data` bumps nothing, and nor does a fused optimizer.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch


class VersionWatch:
    """Finds the inputs whose versions a recording leaves alone. It looks only while it is entered."""

    def __init__(self) -> None:
        self.unbumped: set[int] = set()  # By buffer, as are the rest.
        self._aliases: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        # The user's tensors whose aliases have counters of their own.
        self._cut_off: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._versions: dict[int, int] = {}
        self._depth = 0

    def add(self, buffer: int, alias: torch.Tensor, cut_off_from: torch.Tensor | None) -> None:
        if alias.is_inference():  # It has no counter, but a later call's tensor may.
            return
        self.unbumped.add(buffer)
        self._aliases[buffer], self._versions[buffer] = alias, alias._version
        if cut_off_from is not None:
            self._cut_off[buffer] = cut_off_from

    def enter(self) -> None:
        if not self._depth:
            self._versions = {buffer: alias._version for buffer, alias in self._aliases.items()}
        self._depth += 1

    def leave(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        bumped = {buffer for buffer, alias in self._aliases.items() if alias._version != self._versions[buffer]}
        self.unbumped -= bumped
        torch.autograd.graph.increment_version([tensor for buffer, tensor in self._cut_off.items() if buffer in bumped])


@cache
def bumps_through_inner_operators(op: Any) -> bool:
    """As `_foreach_add_` does. Under a recorder the inner ones bump nothing, so it has to."""
    bumps_itself = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), torch._C.DispatchKey.ADInplaceOrView)
    return op._schema.is_mutable and not (bumps_itself or op.namespace == "opweave" or op._opname.startswith("_fused_"))


def bump_after_update(parameter: torch.Tensor, state: Iterable[torch.Tensor | None], is_fused: bool) -> None:
    """As the optimizer's own `step()` would have. The step count comes first in `state`."""
    step, *others = state
    changed = [step] if is_fused else [step, parameter, *others]
    torch.autograd.graph.increment_version([tensor for tensor in changed if tensor is not None])
