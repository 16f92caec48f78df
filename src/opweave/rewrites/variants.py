"""The equivalent programs that profiling chooses between: eager's own, and one with every rewrite that applies."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from opweave.ir.program import Program
from opweave.rewrites.batch_norm import fuse_batch_norms
from opweave.rewrites.channels_last import to_channels_last
from opweave.rewrites.dropout_attention import fuse_dropout_attention
from opweave.rewrites.edges import fuse_edges
from opweave.rewrites.frozen_batch_norm import unfold_frozen_batch_norms
from opweave.rewrites.loops.fusion import generate_loops
from opweave.rewrites.parts_in_place import write_parts_in_place
from opweave.rewrites.repeated_weights import merge_weight_gradients, pack_repeated_weights
from opweave.rewrites.tiled_head import tile_heads

# In this order. Each returns the very program it was given if it does not apply. The self-check relies on two rules:
# a result keeps the number of the buffer that it stands for, and is ready where eager's last step towards it stood.
REWRITES: dict[str, Callable[[Program], Program]] = {
    "channels_last": to_channels_last,
    "fused edges": fuse_edges,
    "fused attention": fuse_dropout_attention,
    "tiled head": tile_heads,
    "merged weight gradients": merge_weight_gradients,
    "packed weights": pack_repeated_weights,
    "fused batch norm": fuse_batch_norms,
    "unfolded batch norm": unfold_frozen_batch_norms,
    "parts in place": write_parts_in_place,
    "generated loops": generate_loops,
}
# Between the passes of a region, its caller may change a weight, and eager's backward pass would see that.
REWRITES_OF_A_REGION = [name for name in REWRITES if name != "tiled head"]


class Variant(NamedTuple):
    program: Program
    rewrites: tuple[str, ...]
    changed_by: Mapping[int, str]  # By origin: the last rewrite that changed the instructions there.


def rewritten(program: Program, names: Collection[str]) -> Variant:
    numbered = [replace(instruction, origin=number) for number, instruction in enumerate(program.instructions)]
    program, applied = replace(program, instructions=numbered), []
    changed_by: dict[int, str] = {}
    for name, rewrite in REWRITES.items():
        if name in names and (changed := rewrite(program)) is not program:
            before, after = _by_origin(program), _by_origin(changed)
            changed_by |= {origin: name for origin, calls in after.items() if calls != before[origin]}
            program = changed
            applied.append(name)
    return Variant(program, tuple(applied), changed_by)


def _by_origin(program: Program) -> dict[int, list[object]]:
    calls: dict[int, list[object]] = defaultdict(list)
    for instruction in program.instructions:
        calls[instruction.origin].append((instruction.op, list(instruction.operands()), instruction.results))
    return calls
