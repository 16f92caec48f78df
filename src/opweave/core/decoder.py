"""A dense decoder's shape, and the settings that it is trained with."""

import enum
from dataclasses import dataclass

from opweave.core.errors import OpweaveError

CONFIG_KIND = "model config"  # Of a result's source.
ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


@dataclass(frozen=True, kw_only=True)
class Decoder:
    family: str
    width: int
    blocks: int
    heads: int
    key_heads: int  # Fewer than `heads` if they are grouped.
    head_width: int
    mlp_width: int
    vocabulary: int
    positions: int
    is_tied: bool  # Whether the head's weight is the embedding's.
    is_gated: bool = False
    learns_positions: bool = False
    rotates: bool = False
    window: int | None = None  # How far back attention looks.
    has_norm_bias: bool = False
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_mlp_bias: bool = False
    has_head_norms: bool = False  # On queries and keys.


class Sharding(enum.IntEnum):
    """ZeRO's stages. Each also shards what the lesser ones do."""

    NONE = 0
    OPTIMIZER = 1
    GRADIENTS = 2
    WEIGHTS = 3

    @classmethod
    def of(cls, optimizer: bool, gradients: bool, weights: bool) -> "Sharding":
        wanted = {cls.NONE: True, cls.OPTIMIZER: optimizer, cls.GRADIENTS: gradients, cls.WEIGHTS: weights}
        return max(stage for stage, is_wanted in wanted.items() if is_wanted)

    @property
    def switches(self) -> dict[str, bool]:
        """By the names of their flags."""
        return {f"shard_{stage.name.lower()}": self >= stage for stage in Sharding if stage}


@dataclass(frozen=True, kw_only=True)
class Training:
    sequence_length: int
    batch_size: int = 1  # Of a micro-batch.
    precision: str = "bf16"
    tensor_parallel: int = 1
    sharding: Sharding = Sharding.NONE
    recompute: bool = False
    plain_attention: bool = False
    bytes_per_parameter: float = 16  # With its gradient and Adam's state, in any precision.

    @property
    def tokens(self) -> int:
        return self.batch_size * self.sequence_length

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.precision]


def parse_precision(text: str, what: str) -> str:
    precision = _SPELLINGS.get(text.lower(), text.lower())
    if precision not in ELEMENT_BYTES:
        raise OpweaveError(f"{what} must be one of {', '.join(ELEMENT_BYTES)}; not {text!r:.60}.")
    return precision
