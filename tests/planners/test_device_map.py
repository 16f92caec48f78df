import json

import pytest
import torch
from accelerate.utils import check_device_map
from torch import nn

from opweave import TrainStep


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.embed = nn.Parameter(torch.zeros(32)), nn.Embedding(50, 32)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(4))
        self.unused, self.head = nn.BatchNorm1d(3), nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens) + self.start
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


@pytest.mark.usefixtures("cache")
def test_a_profile_becomes_a_device_map_that_fits_and_covers_the_model(opweave, tmp_path):
    model, tokens = Model(), torch.randint(50, (4, 8))
    step = TrainStep(
        model, torch.optim.Adam(model.parameters()), lambda model, x: model(x).square().mean(), strict=True
    )
    for _ in range(3):
        step(tokens)
    profile, cluster = tmp_path / "profile.json", tmp_path / "cluster.toml"
    step.save_profile(profile)
    used = [parameter for name, parameter in model.named_parameters() if not name.startswith("unused")]
    parameter_bytes = json.loads(opweave("inspect", profile, "--json"))["parameter_bytes"]
    assert parameter_bytes == sum(parameter.nbytes for parameter in used)
    held = sum(op.get("memory_bytes", op.get("parameter_bytes", 0)) for op in json.loads(profile.read_text())["ops"])
    assert held > 4 * parameter_bytes  # Weights, gradients, Adam's two moments, and what backward needs.
    cluster.write_text(f'[[device]]\nname = "gpu"\ncount = 2\nmemory = {int(held * 0.65)}')
    opweave("place", profile, "--cluster", cluster, "--iterations", 200, "--device-map", tmp_path / "map.json")
    device_map = json.loads((tmp_path / "map.json").read_text())["device_map"]
    assert set(device_map) == {"start", "embed", "head", "unused", *(f"layers.{number}" for number in range(4))}
    assert set(device_map.values()) == {0, 1}
    assert device_map["embed"] == device_map["head"] == device_map["start"]
    check_device_map(model, device_map)

    assert "offloading" not in (tmp_path / "map.json").read_text()

    room_bytes, saved = int(held * 0.65), tmp_path / "map.json"
    cluster.write_text("".join(f'[[device]]\nname = "{name}"\nmemory = {room_bytes}\n' for name in ("gpu", "cpu")))
    printed = opweave("place", profile, "--cluster", cluster, "--iterations", 200, "--device-map", saved)
    assert "offloading" in printed and "offloading" in saved.read_text()
