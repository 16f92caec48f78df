"""Reads a Hugging Face `config.json`. A key that is left out has the default that transformers gives it."""

from collections.abc import Callable, Mapping
from typing import Any

from opweave.core.decoder import Decoder
from opweave.core.errors import OpweaveError

_MOST_SIZE, _MOST_BLOCKS = 2**24, 1024
_OTHER_NAMES = {  # transformers takes these for any family.
    "n_embd": "hidden_size",
    "d_model": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_layers": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_heads": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_LLAMA_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "vocab_size": 151_936},
    "qwen3": {"num_key_value_heads": 32, "vocab_size": 151_936, "head_dim": 128},
    "gemma": {"num_key_value_heads": 16, "vocab_size": 256_000, "head_dim": 256, "tie_word_embeddings": True},
    "phi3": {"vocab_size": 32_064},
}


class _Config:
    def __init__(self, keys: Mapping[str, Any]) -> None:
        self.keys = keys

    def size(self, key: str, default: int | None = None, most: int = _MOST_SIZE) -> int:
        value: Any = self.keys.get(_OTHER_NAMES.get(key, key), self.keys.get(key))
        if value is None:
            if default is None:
                raise OpweaveError(f"The config has no {key}.")
            return default
        if type(value) not in (int, float) or not 1 <= value <= most or value % 1:
            raise OpweaveError(f"The config's {key} must be a whole number from 1 to {most:,}, not {value!r:.60}.")
        return int(value)

    def switch(self, key: str, default: bool) -> bool:
        if (value := self.keys.get(key)) is None:
            return default
        if type(value) is not bool:
            raise OpweaveError(f"The config's {key} must be true or false, not {value!r:.60}.")
        return value

    def section(self, key: str) -> Mapping[str, Any]:
        return value if isinstance(value := self.keys.get(key), dict) else {}

    def shape(self, width_key: str, blocks_key: str, heads_key: str, has_head_dim: bool = False) -> dict[str, Any]:
        width, heads = self.size(width_key), self.size(heads_key)
        head_width = self.size("head_dim") if has_head_dim and self.keys.get("head_dim") is not None else None
        if head_width is None and width % heads:
            raise OpweaveError(f"The config's {width_key}, {width}, does not divide among its {heads} heads.")
        return {
            "family": self.keys["model_type"],
            "width": width,
            "blocks": self.size(blocks_key, most=_MOST_BLOCKS),
            "heads": heads,
            "key_heads": heads,
            "head_width": head_width or width // heads,
        }


def read_model_config(document: Mapping[str, Any]) -> Decoder:
    family = document.get("model_type")
    if any(document.get(key) for key in _EXPERT_COUNTS):
        raise OpweaveError("This config is of a mixture of experts, and only dense decoders can be predicted.")
    if not isinstance(family, str) or family not in _READERS:
        found = "has no model_type" if family is None else f"has the model_type {family!r:.60}"
        raise OpweaveError(
            f"This config {found}. Only these dense decoders can be predicted from a config: {', '.join(_READERS)}. "
            "For another model, use a profile from TrainStep.save_profile."
        )
    config = _Config(_LLAMA_DEFAULTS.get(family, {}) | dict(document))
    if config.switch("add_cross_attention", False):
        raise OpweaveError("This config has add_cross_attention, and only plain decoders can be predicted.")
    return _READERS[family](config)


def _gpt2(config: _Config) -> Decoder:
    shape = config.shape("n_embd", "n_layer", "n_head")
    return Decoder(
        **shape,
        mlp_width=config.size("n_inner", 4 * shape["width"]),
        vocabulary=config.size("vocab_size", 50_257),
        positions=config.size("n_positions", 1024),
        is_tied=config.switch("tie_word_embeddings", True),
        learns_positions=True,
        has_norm_bias=True,
        has_qkv_bias=True,
        has_output_bias=True,
        has_mlp_bias=True,
    )


def _neox(config: _Config) -> Decoder:
    has_bias = config.switch("attention_bias", True)
    return Decoder(
        **config.shape("hidden_size", "num_hidden_layers", "num_attention_heads"),
        mlp_width=config.size("intermediate_size"),
        vocabulary=config.size("vocab_size", 50_432),
        positions=config.size("max_position_embeddings", 2048),
        is_tied=config.switch("tie_word_embeddings", False),
        rotates=True,
        has_norm_bias=True,
        has_qkv_bias=has_bias,
        has_output_bias=has_bias,
        has_mlp_bias=True,
    )


def _mpt(config: _Config) -> Decoder:
    variants = (("ffn_config", "ffn_type", "mptmlp"), ("attn_config", "attn_type", "multihead_attention"))
    for section, key, usual in variants:
        if (variant := config.section(section).get(key, usual)) != usual:
            raise OpweaveError(f"This config has the {key} {variant!r:.60}, and only {usual} can be predicted.")
    shape = config.shape("d_model", "n_layers", "n_heads")
    return Decoder(
        **shape,
        mlp_width=config.size("expansion_ratio", 4, most=64) * shape["width"],
        vocabulary=config.size("vocab_size", 50_368),
        positions=config.size("max_seq_len", 2048),
        is_tied=config.switch("tie_word_embeddings", True),
    )


def _llama(config: _Config) -> Decoder:
    shape = config.shape("hidden_size", "num_hidden_layers", "num_attention_heads", has_head_dim=True)
    family, heads = shape["family"], shape["heads"]
    shape["key_heads"] = config.size("num_key_value_heads", heads)
    if heads % shape["key_heads"]:
        raise OpweaveError(f"The config's {heads} heads do not divide into num_key_value_heads, {shape['key_heads']}.")
    has_bias = family in ("llama", "qwen3", "gemma") and config.switch("attention_bias", False)
    has_window = family in ("mistral", "phi3") and config.keys.get("sliding_window") is not None
    return Decoder(
        **shape,
        mlp_width=config.size("intermediate_size"),
        vocabulary=config.size("vocab_size", 32_000),
        positions=config.size("max_position_embeddings", 2048),
        is_tied=config.switch("tie_word_embeddings", False),
        is_gated=True,
        rotates=True,
        window=config.size("sliding_window") if has_window else None,
        has_qkv_bias=has_bias or family == "qwen2",
        has_output_bias=has_bias,
        has_mlp_bias=family == "llama" and config.switch("mlp_bias", False),
        has_head_norms=family == "qwen3",
    )


_READERS: dict[str, Callable[[_Config], Decoder]] = {"gpt2": _gpt2, "gpt_neox": _neox, "mpt": _mpt}
_READERS |= dict.fromkeys(_LLAMA_DEFAULTS, _llama)
