"""`weights=`, in one process."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune
from twins import PlainLoop, classify, small_batch

import opweave


class Network(nn.Module):
    base_model_prefix = "body"

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())
        self.head = nn.Linear(6, 6)
        self.head.weight = self.body[0].weight
        self.double()

    def forward(self, x):
        return self.head(self.body(x))


@pytest.fixture
def trained():
    model = Network()
    model(small_batch()[0])
    return model


def stored(model):
    return {name: value.clone() for name, value in model.state_dict().items() if name != "head.weight"}


def on_meta():
    with torch.device("meta"):
        return Network()


def step_of(model, weights, optimizer=torch.optim.Adam):
    return opweave.TrainStep(model, optimizer(model.parameters(), 0.01), classify, weights=weights, strict=True)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad])
def test_a_model_from_the_meta_device_trains_like_the_stored_one(trained, optimizer, tmp_path):
    save_file(stored(trained) | {"extra": torch.ones(1)}, file := tmp_path / "mödel weights.safetensors")
    step = step_of(model := on_meta(), str(file), optimizer)
    reference = PlainLoop(trained, optimizer(trained.parameters(), 0.01), classify)
    for _ in range(4):
        torch.testing.assert_close(step(*(batch := small_batch())), reference(*batch).detach())
    assert model.head.weight is model.body[0].weight


@pytest.mark.parametrize("spelling", ["without the prefix", "with one more", "the other tied name"])
def test_names_match(trained, spelling, tmp_path):
    rename = {
        "without the prefix": lambda name: name.removeprefix("body."),
        "with one more": lambda name: f"body.{name}",
        "the other tied name": lambda name: name.replace("body.0.weight", "head.weight"),
    }[spelling]
    save_file({rename(name): value for name, value in stored(trained).items()}, tmp_path / "model.safetensors")
    step_of(model := on_meta(), tmp_path)
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_is_read_by_its_index_and_values_are_cast(trained, encoding, tmp_path):
    values = {name: value.bfloat16() if value.dim() else value for name, value in stored(trained).items()}
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(values)}
    for file in set(files.values()):
        save_file({name: value for name, value in values.items() if files[name] == file}, tmp_path / file)
    save_file({"head.bias": torch.zeros(6)}, tmp_path / "left over.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), encoding)
    step_of(model := on_meta(), tmp_path)
    torch.testing.assert_close(model.head.bias, trained.head.bias.bfloat16().double(), rtol=0, atol=0)


def test_real_buffers_are_read_and_real_parameters_stay(trained, tmp_path):
    save_file(stored(trained), tmp_path / "model.safetensors")
    model = Network()
    model.body[1].weight, new_bias = nn.Parameter(torch.empty(6, device="meta").double()), model.head.bias.clone()
    step_of(model, tmp_path)
    assert torch.equal(model.body[1].running_mean, trained.body[1].running_mean)
    assert torch.equal(model.head.bias, new_bias)


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


FAULTS = {
    "has no tensor head.bias": lambda values, file: save_file(
        {n: v for n, v in values.items() if n != "head.bias"}, file
    ),
    r"head.bias has shape \(7,\) in": lambda values, file: save_file(values | {"head.bias": torch.ones(7)}, file),
    "as safetensors.*Pickled": lambda _, file: file.write_bytes(pickle.dumps(Explosive())),
    "as safetensors": lambda values, file: (save_file(values, file), file.write_bytes(file.read_bytes()[:-9])),
    "has no safetensors files": lambda values, file: torch.save(values, file.with_name("pytorch_model.bin")),
    "is not an index": lambda _, file: file.with_suffix(".safetensors.index.json").write_text('{"weight_map": 3}'),
    "files beside it": lambda _, file: file.with_suffix(".safetensors.index.json").write_text(
        '{"weight_map": {"a": "../a.safetensors"}}'
    ),
    "gone.safetensors do not exist": lambda _, file: file.with_suffix(".safetensors.index.json").write_text(
        '{"weight_map": {"a": "gone.safetensors"}}'
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_weights_are_named_and_the_model_is_left_alone(trained, message, tmp_path):
    FAULTS[message](stored(trained), tmp_path / "model.safetensors")
    with pytest.raises(opweave.OpweaveError, match=message):
        step_of(model := on_meta(), tmp_path)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_weights_and_the_meta_device_need_each_other(tmp_path):
    with pytest.raises(opweave.OpweaveError, match=r"body\.0\.weight is on the meta device\. Pass weights="):
        step_of(on_meta(), None)
    with pytest.raises(opweave.OpweaveError, match="this model has none there"):
        step_of(Network(), tmp_path)


def mean_square(model, x):
    output = model(x)
    return (output[0] if isinstance(output, tuple) else output).square().mean()


def pruned(layer):
    return prune.identity(layer, "weight")


LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 4, num_layers=2, bidirectional=True),
    "GRU": lambda: nn.GRU(4, 4),
    "weight_norm by a hook": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "weight_norm in an RNN": lambda: nn.utils.weight_norm(nn.RNN(4, 4), "weight_hh_l0"),
    "spectral_norm by a hook": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "pruning": lambda: pruned(nn.Linear(4, 4)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::opweave.OpweaveWarning")
@pytest.mark.parametrize(
    ("saved", "built"),
    [(name, name) for name in LAYERS]
    + [("weight_norm by a hook", "weight_norm"), ("weight_norm", "weight_norm by a hook")],
)
def test_layers_that_refer_to_their_weights_train_like_the_stored_ones(saved, built, tmp_path):
    real = LAYERS[saved]()
    save_file(real.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = LAYERS[built]()
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), mean_square, weights=tmp_path)
    reference = PlainLoop(real, torch.optim.SGD(real.parameters(), 0.1), mean_square)
    for _ in range(3):
        torch.testing.assert_close(step(x := torch.randn(3, 2, 4)), reference(x).detach())


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PRETRAINED = {
    "GPTNeoXForCausalLM": {"vocab_size": 9, "intermediate_size": 8},
    "ViTForImageClassification": {"image_size": 4, "patch_size": 2, "intermediate_size": 8},
    "Dinov2Model": {"image_size": 4, "patch_size": 2, "use_swiglu_ffn": True},
    "MixtralForCausalLM": {"vocab_size": 9, "intermediate_size": 4, "num_key_value_heads": 1, "num_local_experts": 12},
}


def pretrained_and_empty(name):
    import accelerate
    import transformers

    model_class = getattr(transformers, name)
    config = model_class.config_class(**SMALL, **PRETRAINED[name])
    real = model_class(config)
    for parameter in real.parameters():  # No two are equal, so none can pass for another.
        nn.init.normal_(parameter)
    with accelerate.init_empty_weights():
        return real, model_class(config)


@pytest.mark.parametrize("writer", ["save_pretrained", "state_dict"])
@pytest.mark.parametrize("name", PRETRAINED)
def test_weights_that_transformers_renames_joins_or_splits_are_read(name, writer, tmp_path):
    real, model = pretrained_and_empty(name)
    if writer == "state_dict":
        save_file(real.state_dict(), tmp_path / "model.safetensors")
    else:
        real.save_pretrained(tmp_path, max_shard_size="2KB")
    step_of(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), real.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lost", ["experts.3.w1.weight", "experts.3.w2.weight"])
def test_a_missing_expert_is_refused(lost, tmp_path):
    real, model = pretrained_and_empty("MixtralForCausalLM")
    real.save_pretrained(tmp_path)
    values = load_file(file := tmp_path / "model.safetensors")
    save_file({name: value.clone() for name, value in values.items() if not name.endswith(lost)}, file)
    with pytest.raises(opweave.OpweaveError, match=r"cannot convert|has shape \(11, "):
        step_of(model, tmp_path)
    assert all(parameter.is_meta for parameter in model.parameters())


CODES, ONE = torch.arange(8.0).reshape(2, 4), torch.ones(())
QUANTISED = {
    "int8": ({"0.weight": CODES.to(torch.int8), "0.weight_scale": ONE}, None),
    "int8 whose scale is elsewhere": ({"0.weight": CODES.to(torch.int8)}, None),
    "two codes in a byte": ({"0.weight": torch.ones(4, 1, dtype=torch.uint8), "0.weight.absmax": ONE}, None),
    "FP8": ({"0.weight": CODES.to(torch.float8_e4m3fn), "0.weight_scale_inv": ONE}, None),
    "FP8 with a scale of any name": ({"0.weight": CODES.to(torch.float8_e5m2), "s0": ONE}, None),
    "FP8 with a scale in the header": ({"0.weight": CODES.to(torch.float8_e4m3fn)}, {"0.weight": "0.01"}),
    "GPTQ": ({"0.qweight": CODES.int(), "0.scales": ONE}, None),
}


@pytest.mark.parametrize("scheme", QUANTISED)
def test_quantised_codes_are_not_taken_for_weights(scheme, tmp_path):
    values, notes = QUANTISED[scheme]
    save_file(values, tmp_path / "model.safetensors", notes)
    model = nn.Sequential(nn.Linear(4, 2, bias=False, device="meta"))
    with pytest.raises(opweave.OpweaveError, match=r"quantised.*Dequantise"):
        step_of(model, tmp_path)
    assert model[0].weight.is_meta


def test_a_plain_cast_to_fp8_is_read(tmp_path):
    save_file({"weight": CODES.to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors", {"format": "pt"})
    step_of(model := nn.Linear(4, 2, bias=False, device="meta"), tmp_path)
    assert torch.equal(model.weight, CODES)


def test_a_layer_that_holds_codes_and_scales_gets_both_and_no_other_values(tmp_path):
    def quantised_layer():
        layer = nn.Linear(4, 2, device="meta")
        layer.weight = nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
        layer.register_buffer("weight_scale", torch.zeros(()))
        return layer

    values = {"weight": CODES.to(torch.int8), "weight_scale": ONE, "bias": torch.ones(2)}
    save_file(values, tmp_path / "model.safetensors")
    step_of(model := quantised_layer(), tmp_path)
    torch.testing.assert_close(model.state_dict(), values)
    save_file(values | {"weight": CODES / 100}, tmp_path / "model.safetensors")
    with pytest.raises(opweave.OpweaveError, match="int8 cannot hold it"):
        step_of(quantised_layer(), tmp_path)
