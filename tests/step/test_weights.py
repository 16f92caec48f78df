"""`weights=`, in one process."""

import json
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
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
