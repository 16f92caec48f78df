"""Decides, for each call of a module in a trace, whether Dynamo interprets it or a copy of an earlier call serves.

Two calls of one class are traced in full. If their nodes agree once each has its own weights and arguments, then what
differed between them is known to come from the module or the arguments, and all else must stay as it is. A third call
is copied if every guard of the second holds on it, so another mask, window, index or hook gets a trace of its own. It
gets those guards too. torch's `nested_compile_region` gives a reused block none, and would miss a later change to it.
"""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.variables import UnspecializedNNModuleVariable

from opweave.capture.dynamo.blocks.block import Block, Call
from opweave.capture.dynamo.blocks.mutations import OVERRIDES as WATCHING_MUTATIONS
from opweave.capture.dynamo.blocks.mutations import Mutations
from opweave.capture.dynamo.blocks.values import UnrepeatableError
from opweave.capture.dynamo.faithful.changes import notes_on
from opweave.capture.dynamo.faithful.departure import Args, Kwargs, Override

_MOST_OF_A_KIND = 8


@dataclass
class Blocks:
    """Of one trace."""

    copies: int = 0
    proven: dict[Hashable, list[Block]] = field(default_factory=dict)  # By the kind of call, as is the next.
    unproven: dict[Hashable, list[Block]] = field(default_factory=dict)

    def add(self, tx: Any, block: Block) -> None:
        earlier = self.unproven.setdefault(block.call.kind, [])
        is_proven = any(block.learn_from(tx, other) for other in earlier)
        known = self.proven.setdefault(block.call.kind, []) if is_proven else earlier
        known[:] = [block, *known[: _MOST_OF_A_KIND - 1]]


def _call_module(original: Any, module: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    blocks, mutations = notes_on(tx.output, Blocks), notes_on(tx.output, Mutations)
    try:
        call = Call(tx, module, args, kwargs)
    except UnrepeatableError:
        call = None
    if call is None or torch._C._are_functorch_transforms_active():
        return original(module, tx, args, kwargs)
    for block in blocks.proven.get(call.kind, ()):
        if (result := block.copy_for(tx, call)) is not None:
            blocks.copies += 1
            mutations.note_seen(block.seen_outside)
            return result
    with mutations.watching() as watch:
        result = original(module, tx, args, kwargs)
    if watch.is_pure:
        with suppress(UnrepeatableError):
            blocks.add(tx, Block(tx, call, result, watch))
    return result


OVERRIDES: tuple[Override, ...] = ((UnspecializedNNModuleVariable, "call_function", _call_module), *WATCHING_MUTATIONS)
