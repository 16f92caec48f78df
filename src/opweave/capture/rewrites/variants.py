"""The equivalent programs that profiling chooses between: eager's own, and one with every rewrite that applies."""

from collections.abc import Callable
from typing import NamedTuple

from opweave.capture.program import Program
from opweave.capture.rewrites.batch_norm import fuse_batch_norms
from opweave.capture.rewrites.channels_last import to_channels_last
from opweave.capture.rewrites.pointwise import fuse_pointwise
from opweave.capture.rewrites.repeated_weights import merge_weight_gradients, pack_repeated_weights

# In this order. Each returns the very program it was given if it does not apply.
_REWRITES: dict[str, Callable[[Program], Program]] = {
    "channels_last": to_channels_last,
    "merged weight gradients": merge_weight_gradients,
    "packed weights": pack_repeated_weights,
    "fused batch norm": fuse_batch_norms,
    "fused element-wise": fuse_pointwise,
}


class Variant(NamedTuple):
    program: Program
    rewrites: tuple[str, ...] = ()


def rewritten(program: Program, across_layers: bool) -> Variant:
    """Without `across_layers` every operator stays with its layer, which a program that is spread over ranks needs."""
    applied = []
    for name, rewrite in _REWRITES.items():
        if (across_layers or rewrite is to_channels_last) and (changed := rewrite(program)) is not program:
            program = changed
            applied.append(name)
    return Variant(program, tuple(applied))
