"""Architectures that others wrote, shrunk through their own configurations: transformers' and torch.nn's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.workloads.models import Workload

VOCABULARY, WIDTH, BATCH, LENGTH = 100, 32, 2, 8
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
PAIR = {"d_model": WIDTH, "use_cache": False} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}
T5 = {"d_model": WIDTH, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "use_cache": False}
VIT = ENCODER | {"image_size": 32, "patch_size": 8}
WAVES = ENCODER | {"conv_dim": (16, 16), "conv_stride": (4, 4), "conv_kernel": (8, 8), "num_conv_pos_embeddings": 8}
Batch = dict[str, Tensor]


def words() -> Tensor:
    return torch.randint(3, VOCABULARY, (BATCH, LENGTH))


def text() -> Batch:
    """The second row is padded."""
    mask = torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask[1, -int(torch.randint(1, 4, ())) :] = 0
    return {"input_ids": words() * mask, "attention_mask": mask, "labels": words()}


def classes() -> Tensor:
    return torch.randint(2, (BATCH,))


def images() -> Batch:
    return {"pixel_values": torch.randn(BATCH, 3, 32, 32), "labels": classes()}


def audio(name: str, *shape: int, labels: Callable[[], Tensor] = classes) -> Callable[[], Batch]:
    return lambda: {name: torch.randn(BATCH, *shape), "labels": labels()}


def from_config(head: str, kind: str, make_batch: Callable[[], Batch], options: dict[str, Any]) -> Workload:
    config = transformers.AutoConfig.for_model(kind, **options)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).train()
    return Workload(model, lambda model, batch: model(**batch).loss, lambda: (make_batch(),))


def from_torch(make: Callable[[], nn.Module], *shapes: tuple[int, ...]) -> Workload:
    def loss_fn(model: nn.Module, *inputs: Tensor) -> Tensor:
        output = model(*inputs)
        return (output[0] if isinstance(output, tuple) else output).sin().mean()

    return Workload(make(), loss_fn, lambda: tuple(torch.randn(shape) for shape in shapes))


_TEXT = {
    "MaskedLM": {
        **dict.fromkeys(("bert", "roberta", "electra", "albert", "deberta-v2", "mpnet", "roformer"), ENCODER),
        "distilbert": {"dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": 64},
        "modernbert": ENCODER | {"cls_token_id": 1, "sep_token_id": 2},
    },
    "CausalLM": {
        **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi"), DECODER),
        "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "use_cache": False},
        "gpt_neox": ENCODER | {"use_cache": False},
        "bloom": {"hidden_size": WIDTH, "n_layer": 2, "n_head": 4, "use_cache": False},
        "opt": ENCODER | {"ffn_dim": 64, "word_embed_proj_dim": WIDTH, "use_cache": False},
        "mixtral": DECODER | {"num_local_experts": 4, "experts_implementation": "eager"},
    },
    "Seq2SeqLM": {"t5": T5 | {"decoder_start_token_id": 0}, "bart": PAIR},
}
_IMAGES = {
    **dict.fromkeys(("vit", "beit", "dinov2"), VIT),
    "swin": {"image_size": 32, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
    "convnext": {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 2], "drop_path_rate": 0.1},
    **{kind: {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]} for kind in ("resnet", "regnet")},
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "poolformer": {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]},
    "segformer": {"hidden_sizes": [8, 16, 20, 32], "depths": [1, 1, 1, 1]},
}
_SPEECH = {
    "wav2vec2": ("AudioClassification", audio("input_values", 800), WAVES),
    "audio-spectrogram-transformer": (
        "AudioClassification",
        audio("input_values", 36, 26),
        ENCODER | {"max_length": 36, "num_mel_bins": 26},
    ),
    "whisper": (
        "SpeechSeq2Seq",
        audio("input_features", 16, 24, labels=words),
        PAIR | TOKENS | {"num_mel_bins": 16, "max_source_positions": 12, "decoder_start_token_id": 1},
    ),
}
_SEQUENCE = (LENGTH, BATCH, WIDTH)
_TORCH = {
    "nn.Transformer": (lambda: nn.Transformer(WIDTH, 4, 2, 2, 64), _SEQUENCE, _SEQUENCE),
    "nn.TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True), _SEQUENCE),
    "nn.MultiheadAttention": (lambda: nn.MultiheadAttention(WIDTH, 4, 0.1), _SEQUENCE, _SEQUENCE, _SEQUENCE),
    "nn.LSTM": (lambda: nn.LSTM(WIDTH, WIDTH, 2, dropout=0.2, bidirectional=True), _SEQUENCE),
    "nn.GRU": (lambda: nn.GRU(WIDTH, WIDTH, 2, dropout=0.2), _SEQUENCE),
}

ARCHITECTURES: dict[str, Callable[[], Workload]] = {
    **{
        kind: partial(from_config, head, kind, text, TOKENS | options)
        for head, kinds in _TEXT.items()
        for kind, options in kinds.items()
    },
    **{kind: partial(from_config, "ImageClassification", kind, images, options) for kind, options in _IMAGES.items()},
    **{kind: partial(from_config, head, kind, batch, options) for kind, (head, batch, options) in _SPEECH.items()},
    **{name: partial(from_torch, *parts) for name, parts in _TORCH.items()},
}
