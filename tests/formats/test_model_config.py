"""Hugging Face configs, against the models that transformers builds from them."""

import gzip
import json
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from opweave import OpweaveError
from opweave.core.decoder import Training
from opweave.formats.read import read_graph, read_model
from opweave.predict.decoder.operators import layer_kinds, operators_of, parameters_of

GPT2 = {"model_type": "gpt2", "n_embd": 96, "n_layer": 3, "n_head": 4}
SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 32, "intermediate_size": 200}
LLAMA = SIZES | {"model_type": "llama"}
MPT = {"model_type": "mpt", "d_model": 96, "n_layers": 3, "n_heads": 4}
CONFIGS = [
    GPT2,
    GPT2 | {"n_inner": 100, "n_positions": 77, "vocab_size": 1001, "tie_word_embeddings": False},
    SIZES | {"model_type": "gpt_neox"},
    SIZES | {"model_type": "gpt_neox", "attention_bias": False, "tie_word_embeddings": True},
    MPT,
    MPT | {"vocab_size": 500, "tie_word_embeddings": False},
    LLAMA,
    LLAMA | {"num_key_value_heads": 2, "tie_word_embeddings": True, "head_dim": 24},
    LLAMA | {"attention_bias": True, "mlp_bias": True},
    *(SIZES | {"model_type": family} for family in ("mistral", "qwen2", "qwen3", "gemma", "phi3")),
    SIZES | {"model_type": "qwen3", "num_key_value_heads": 4, "attention_bias": True},
]


def built(keys, **options):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), **options)


def read(keys, folder):
    (folder / "config.json").write_text(json.dumps(keys))
    return read_model(folder)


@pytest.mark.parametrize("keys", CONFIGS, ids=lambda keys: keys["model_type"])
def test_parameters_are_those_of_transformers(keys, tmp_path):
    model = built(keys)
    decoder = read(keys, tmp_path)
    assert parameters_of(decoder) == sum(parameter.numel() for parameter in model.parameters())
    model.config.save_pretrained(tmp_path)
    assert parameters_of(read_model(tmp_path / "config.json")) == parameters_of(decoder)


def test_products_have_the_operations_that_pytorch_counts(tmp_path):
    keys = LLAMA | {"num_key_value_heads": 8, "vocab_size": 300}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(3, 40, dtype=torch.long))
    decoder = read(keys, tmp_path)
    operators = operators_of(decoder, Training(sequence_length=40, batch_size=3, plain_attention=True))
    flops = sum(op.product.flops for kind in layer_kinds(decoder) for op in operators[kind] if op.product)
    assert flops == pytest.approx(counter.get_total_flops(), rel=1e-4)  # The rest makes the rotation's angles.


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (SIZES | {"model_type": "bert"}, "model_type 'bert'.*gpt2, gpt_neox, mpt, llama"),
        (SIZES | {"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        ({"model_type": "llava", "text_config": LLAMA}, "model_type 'llava'"),
        (SIZES, "no model_type"),
        (LLAMA | {"model_type": ["llama"]}, "has the model_type"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
        (MPT | {"ffn_config": {"ffn_type": "mb_moe"}}, "ffn_type 'mb_moe'"),
        (LLAMA | {"hidden_size": None}, "no hidden_size"),
        (LLAMA | {"num_hidden_layers": True}, "num_hidden_layers must be a whole number"),
        (LLAMA | {"hidden_size": float("nan")}, "hidden_size must be a whole number"),
        (LLAMA | {"num_key_value_heads": 5}, "do not divide"),
        (GPT2 | {"n_head": 5}, "does not divide"),
        (GPT2 | {"tie_word_embeddings": "no"}, "true or false"),
    ],
)
def test_any_other_config_gets_one_error(keys, cause, tmp_path):
    with pytest.raises(OpweaveError, match=cause):
        read(keys, tmp_path)


def test_a_config_reads_as_people_save_it_and_is_no_graph(tmp_path):
    clean, path = read(GPT2, tmp_path), tmp_path / "saved"
    text = json.dumps(GPT2 | {"_name_or_path": "modèle", "n_embd": 96.0}, indent=2, ensure_ascii=False)
    for content in (
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(text.encode()),
    ):
        path.write_bytes(content)
        assert read_model(path) == clean
    with pytest.raises(OpweaveError, match="config, not a graph"):
        read_graph(path)


def test_a_config_needs_neither_torch_nor_transformers(tmp_path):
    read(GPT2, tmp_path)
    arguments = ["opweave", "predict", str(tmp_path), "--strategy", "pipeline", "--sequence-length", "64"]
    script = f"import runpy, sys; sys.modules.update(torch=None, transformers=None); sys.argv = {arguments}\n"
    script += "runpy.run_module('opweave', run_name='__main__')"
    assert "tokens/s" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
