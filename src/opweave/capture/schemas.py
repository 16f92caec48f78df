"""What an operator's schema and tags say about it, and what they leave out."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

# These write their running statistics without saying so.
_UNDECLARED_WRITES = {
    "native_batch_norm": ("running_mean", "running_var"),
    "cudnn_batch_norm": ("running_mean", "running_var"),
    "miopen_batch_norm": ("running_mean", "running_var"),
    "batch_norm_update_stats": ("running_mean", "running_var"),
    "mkldnn_rnn_layer_backward": ("workspace",),
}
# These carry the random tag, but on a CPU they never draw.
_NEVER_RANDOM = frozenset({"_scaled_dot_product_flash_attention_for_cpu"})
_WITHOUT_SIDE_EFFECTS = frozenset(
    f"opweave::{name}" for name in ("update", "lstm", "lstm_backward", "gru", "gru_backward")
)
_RESIZES = frozenset({"resize_", "resize_as_", "set_"})


@dataclass(frozen=True, slots=True)
class Schema:
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    types: tuple[str, ...]  # Without "Optional[...]" around the whole.
    optional: tuple[bool, ...]
    written: tuple[int, ...]
    ordered: bool
    pointwise: bool
    only_relabels: bool  # Changes a tensor's sizes or strides in place, and none of its data.
    returns_values: bool  # Hands Python something other than tensors and their sizes.
    shape_from_data: bool
    result_count: int


@cache
def schema_of(op: Any) -> Schema:
    arguments, name, tags = op._schema.arguments, op._opname, op.tags
    undeclared = _UNDECLARED_WRITES.get(name, ())
    types = [str(argument.type) for argument in arguments]
    random = torch.Tag.nondeterministic_seeded in tags and name not in _NEVER_RANDOM
    return Schema(
        names=tuple(argument.name for argument in arguments),
        defaults=tuple(argument.default_value for argument in arguments),
        types=tuple(text[len("Optional[") : -1] if text.startswith("Optional[") else text for text in types),
        optional=tuple(text.startswith("Optional[") for text in types),
        written=tuple(
            position
            for position, argument in enumerate(arguments)
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
        ),
        ordered=random or (op.namespace != "aten" and op._schema.name not in _WITHOUT_SIDE_EFFECTS),
        pointwise=torch.Tag.pointwise in tags,
        only_relabels=torch.Tag.inplace_view in tags and name not in _RESIZES,
        returns_values=_returns_values(op),
        shape_from_data=torch.Tag.dynamic_output_shape in tags,
        result_count=len(op._schema.returns),
    )


def _returns_values(op: Any) -> bool:
    """Beside their tensors, CUDA's attention kernels return two lengths, which follow from the shapes."""
    others = [result.real_type for result in op._schema.returns if "Tensor" not in str(result.type)]
    may_be_lengths = op.namespace == "aten" and len(others) < len(op._schema.returns)
    return any(not (may_be_lengths and isinstance(kind, torch.SymIntType)) for kind in others)


def qualified_name(op: Any) -> tuple[str, str]:
    return op._schema.name, op._schema.overload_name


@cache
def changes_shape_in_place(method: str) -> bool:
    """For a method of tensors, by name."""
    if not method.endswith("_") or method.startswith("__") or method in ("requires_grad_", "detach_"):
        return False
    packet = getattr(torch.ops.aten, method, None)
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, name).tags for name in packet.overloads()
    )
