"""A decoder's operators on one rank, for one micro-batch.

Tensor parallelism is Megatron's: a block's first and third products are split by columns and the others by rows, so
each pass has two all-reduces. The vocabulary is split too.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from opweave.core.decoder import Decoder, Training
from opweave.core.errors import OpweaveError

EMBEDDING, BLOCK, HEAD = "embedding", "block", "head"
_LOGIT_BYTES = 6  # As computed, and in float32 for the loss.
# For each score of plain attention: its softmax and dropout, with a mask of half the size.
_SCORE_MOVES, _SCORE_COPIES = (4.5, 5.5), 2.5


class Product(NamedTuple):
    rows: float
    columns: float
    depth: float
    matrices: float = 1

    @property
    def flops(self) -> float:
        return 2 * math.prod(self)


@dataclass(frozen=True)
class Operator:
    """Pairs are for the forward pass and the input gradient. A product with parameters also has a weight gradient."""

    name: str
    type: str
    output_bytes: float
    product: Product | None = None
    attention_flops: float = 0  # Forward, if it is fused.
    moved_bytes: tuple[float, float] = (0, 0)  # Read and written, unless it is a product.
    reduced_bytes: tuple[float, float] = (0, 0)  # Among the ranks that split the layer.
    saved_bytes: float = 0
    parameters: int = 0


def operators_of(decoder: Decoder, training: Training, head_is_apart: bool = False) -> dict[str, list[Operator]]:
    """By kind of layer. A tied head that is on another rank than the embedding has a copy of its weight."""
    if decoder.heads % training.tensor_parallel:
        raise OpweaveError(
            f"Its {decoder.heads} heads do not divide among a tensor-parallel group of {training.tensor_parallel}."
        )
    rank = _RankOperators(decoder, training)
    return {EMBEDDING: rank.embedding(), BLOCK: rank.block(), HEAD: rank.head(head_is_apart)}


def layer_kinds(decoder: Decoder) -> list[str]:
    return [EMBEDDING, *[BLOCK] * decoder.blocks, HEAD]


def layer_names(decoder: Decoder) -> list[str]:
    return [EMBEDDING, *(f"blocks.{number}" for number in range(decoder.blocks)), HEAD]


def parameters_of(decoder: Decoder) -> int:
    operators = operators_of(decoder, Training(sequence_length=1))
    return sum(operator.parameters for kind in layer_kinds(decoder) for operator in operators[kind])


class _RankOperators:
    def __init__(self, decoder: Decoder, training: Training) -> None:
        self._decoder, self._training = decoder, training
        self._column_bytes = training.tokens * training.element_bytes
        self._hidden_bytes = self._column_bytes * decoder.width

    def embedding(self) -> list[Operator]:
        decoder, size_bytes = self._decoder, self._hidden_bytes
        rows = self._share_of(decoder.vocabulary) + (decoder.positions if decoder.learns_positions else 0)
        lookup = Operator("lookup", "embedding", size_bytes, moved_bytes=(2 * size_bytes, 2 * size_bytes))
        return [replace(lookup, parameters=rows * decoder.width), *self._all_reduce("lookup", is_forward=True)]

    def block(self) -> list[Operator]:
        decoder = self._decoder
        heads, key_heads = self._share_of(decoder.heads), self._share_of(decoder.key_heads)
        queries, keys, inner = (
            heads * decoder.head_width,
            key_heads * decoder.head_width,
            self._share_of(decoder.mlp_width),
        )
        raised = 2 * inner if decoder.is_gated else inner
        operators = [self._norm("attention_norm"), *self._by_columns("qkv", queries + 2 * keys, decoder.has_qkv_bias)]
        if decoder.has_head_norms:
            norms = self._elementwise("head_norms", "norm", queries + keys, queries + keys, saves_input=True)
            operators.append(replace(norms, parameters=2 * decoder.head_width))
        if decoder.rotates:
            operators.append(self._elementwise("rotation", "rotary", queries + keys, queries + keys))
        return [
            *operators,
            *self._attention(heads, queries + 2 * keys),
            *self._by_rows("output", queries, decoder.has_output_bias),
            self._elementwise("attention_residual", "add", 2 * decoder.width, decoder.width),
            self._norm("mlp_norm"),
            *self._by_columns("up", raised, decoder.has_mlp_bias),
            self._elementwise("activation", "activation", raised, inner, saves_input=True),
            *self._by_rows("down", inner, decoder.has_mlp_bias),
            self._elementwise("mlp_residual", "add", 2 * decoder.width, decoder.width),
        ]

    def head(self, is_apart: bool) -> list[Operator]:
        words = self._share_of(self._decoder.vocabulary)
        *collectives, logits = self._by_columns("logits", words, has_bias=False)
        if self._decoder.is_tied and not is_apart:
            logits = replace(logits, parameters=0)
        size_bytes = self._training.tokens * words * _LOGIT_BYTES
        loss = Operator(
            "loss", "cross_entropy", 0, moved_bytes=(3 * size_bytes, 2 * size_bytes), saved_bytes=size_bytes
        )
        return [self._norm("norm"), *collectives, logits, loss]

    def _share_of(self, size: int) -> int:
        return math.ceil(size / self._training.tensor_parallel)

    def _attention(self, heads: int, qkv_columns: int) -> list[Operator]:
        training, width = self._training, self._decoder.head_width
        length, matrices = training.sequence_length, training.batch_size * heads
        qkv_bytes, output_bytes = self._column_bytes * qkv_columns, self._column_bytes * heads * width
        if not training.plain_attention:
            reach = min(self._decoder.window or length, length)
            flops = 4 * matrices * width * reach * (length - reach / 2)  # It skips what the causal mask hides.
            passing_bytes = qkv_bytes + output_bytes, 2 * (qkv_bytes + output_bytes)
            return [Operator("attention", "attention", output_bytes, None, flops, passing_bytes, saved_bytes=qkv_bytes)]
        score_bytes = matrices * length**2 * training.element_bytes
        moved_bytes = _SCORE_MOVES[0] * score_bytes, _SCORE_MOVES[1] * score_bytes
        return [
            Operator("scores", "bmm", score_bytes, Product(length, length, width, matrices), saved_bytes=qkv_bytes),
            Operator(
                "softmax", "softmax", score_bytes, moved_bytes=moved_bytes, saved_bytes=_SCORE_COPIES * score_bytes
            ),
            Operator("values", "bmm", output_bytes, Product(length, width, length, matrices)),
        ]

    def _elementwise(self, name: str, type: str, read: int, written: int, saves_input: bool = False) -> Operator:
        """`read` and `written` are columns."""
        moved_bytes = self._column_bytes * (read + written)
        saved_bytes = self._column_bytes * read if saves_input else 0
        both_bytes = moved_bytes, moved_bytes + saved_bytes
        return Operator(name, type, self._column_bytes * written, moved_bytes=both_bytes, saved_bytes=saved_bytes)

    def _norm(self, name: str) -> Operator:
        width = self._decoder.width
        norm = self._elementwise(name, "norm", width, width, saves_input=True)
        return replace(norm, parameters=2 * width if self._decoder.has_norm_bias else width)

    def _by_columns(self, name: str, columns: int, has_bias: bool) -> list[Operator]:
        return [*self._all_reduce(name, is_forward=False), self._linear(name, self._decoder.width, columns, has_bias)]

    def _by_rows(self, name: str, depth: int, has_bias: bool) -> list[Operator]:
        return [self._linear(name, depth, self._decoder.width, has_bias), *self._all_reduce(name, is_forward=True)]

    def _linear(self, name: str, depth: int, columns: int, has_bias: bool) -> Operator:
        return Operator(
            name,
            "linear",
            self._column_bytes * columns,
            Product(self._training.tokens, columns, depth),
            saved_bytes=self._column_bytes * depth,
            parameters=(depth + 1 if has_bias else depth) * columns,
        )

    def _all_reduce(self, name: str, is_forward: bool) -> list[Operator]:
        if self._training.tensor_parallel == 1:
            return []
        reduced_bytes = (self._hidden_bytes, 0) if is_forward else (0, self._hidden_bytes)
        return [Operator(f"{name}_all_reduce", "collective", self._hidden_bytes, reduced_bytes=reduced_bytes)]
