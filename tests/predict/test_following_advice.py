"""What `advise` and `place` print can be followed, and is what they rated."""

import json
import re
import shlex
import time
from unittest import mock

import pytest
import torch
from torch import nn

import opweave as package

MB = 10**6


@pytest.fixture
def facts(opweave):
    return lambda *arguments: json.loads(opweave(*arguments, "--json"))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(devices, weights=(20, 60, 10, 40, 30, 5, 50, 20), saved=300):
        rows = [f"layer{at},{5 + at % 3},12,{size * MB},{4 * MB},{saved * MB}" for at, size in enumerate(weights)]
        heading = "name,forward_ms,backward_ms,parameter_bytes,output_bytes,saved_bytes"
        (tmp_path / "my layers.csv").write_text("\n".join([heading, *rows]))
        tables = "".join(f"[[device]]\n{device}\n" for device in devices)
        (tmp_path / "cluster.toml").write_text(f'[network]\nbandwidth = "10Gbit/s"\n{tables}')
        return "my layers.csv", "--cluster", "cluster.toml"

    return write


def device(name, count, memory, more=""):
    return f'name = "{name}"\ncount = {count}\nmemory = "{memory}"\n{more}'


@pytest.mark.parametrize(
    ("devices", "flags"),
    [
        ([device("a100", 4, "2.5GB")], ()),
        ([device("t4", 2, "3GB", "speed = 0.5"), device("a100", 2, "3GB")], ("--global-batch", 32, "--batch-size", 8)),
        ([device("gpu", 2, "2GB")], ("--bytes-per-parameter", 8)),
    ],
)
def test_the_printed_command_exports_the_pipeline_that_was_rated(facts, files, devices, flags):
    options = facts("advise", *files(devices), "--strategy", "pipeline", *flags)["options"]
    for option in options:
        (command,) = re.findall("`opweave (.*)`", option["code"])
        plan = facts(*shlex.split(command))
        assert plan["actions"] == option["actions"] and plan["fits"]
        assert max(plan["peak_bytes"]) <= option["peak_bytes"] + 1  # That also counts the start.
        first_rank = [stage for stage, home in zip(plan["stages"], plan["stage_devices"], strict=True) if home == 0]
        assert [layer for stage in first_rank for layer in stage] == option["ranks"][0]["layers"]
    assert options


@pytest.mark.parametrize("megabytes", [700, 1100, 1500, 2300, 3400])
def test_no_option_passes_its_devices_memory_and_every_reason_is_plain(facts, opweave, files, megabytes):
    advice = facts("advise", *files([device("cpu", 4, f"{megabytes}MB")], saved=100), "--workers", "1,4")
    assert all(rank["peak_bytes"] <= megabytes * MB for option in advice["options"] for rank in option["ranks"])
    assert not any("limit" in item["reason"] for item in advice["dropped"])
    assert not any("No device holds" in note for note in advice["notes"])


def test_a_hopeless_device_is_not_called_a_limit_of_zero(opweave, files):
    error = opweave("advise", *files([device("cpu", 2, "1MB")]), status=2)
    assert " 0 B" not in error and "976.6 KiB" in error


def test_servers_come_with_what_they_cannot_do(facts, opweave, files):
    arguments = "advise", *files([device("cpu", 4, "99GB")])
    advice = facts(*arguments, "--strategy", "async-ps, sync-ps")
    assert {option["strategy"] for option in advice["options"]} == {"async-ps", "sync-ps"}
    assert any("cannot save or load a checkpoint" in note for note in advice["notes"])
    assert "--strategy must be one of" in opweave(*arguments, "--strategy", "ddp", status=2)


def test_a_calibration_from_one_host_leaves_the_clusters_network(facts, files, tmp_path):
    arguments = "predict", *files([device("cpu", 16, "99GB")]), "--strategy", "all-reduce", "--workers", 16
    inside = {"bandwidth_bytes_per_s": 4e9, "ring_bandwidth_bytes_per_s": 1e9, "hosts": 1}
    (tmp_path / "host.json").write_text(json.dumps({"format": "opweave-calibration"} | inside))
    (plain,), (calibrated,) = facts(*arguments)["points"], facts(*arguments, "--calibration", "host.json")["points"]
    assert calibrated["steps_per_s"] == plain["steps_per_s"] < 16 / (2 * 15 / 16 * 235 * MB / 1.25e9)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def settled_step(lengths, **options):
    model, criterion = Model(), nn.MSELoss()
    step = package.TrainStep(model, torch.optim.Adam(model.parameters()), lambda m, x: criterion(m(x), x), **options)
    while not step.settled:
        for length in lengths:
            step(torch.randn(4, length, 64))
    for length in lengths * 4:
        step(torch.randn(4, length, 64))
    return model, step


@pytest.mark.usefixtures("cache")
def test_advice_keeps_the_profiled_steps_options(facts, files):
    _, step = settled_step([8], clip_grad_norm=0.25, schedule="serial", strict=True)
    step.save_profile("profile.json")
    advice = facts("advise", "profile.json", *files([device("cpu", 2, "99GB")])[1:])
    assert not any(option["defer_updates"] for option in advice["options"])
    for option in advice["options"]:
        assert all(word in option["code"] for word in ("clip_grad_norm=0.25", 'schedule="serial"', "strict=True"))
    predicted = facts("predict", "profile.json", "--strategy", "all-reduce", "--defer-updates")
    assert any("not deferred" in note for note in predicted["notes"])


@pytest.mark.usefixtures("cache")
def test_a_profile_of_changing_lengths_has_the_longest_ones_memory_whenever_it_is_saved(tmp_path):
    def saved(step):
        step.save_profile(tmp_path / "profile.json")
        return json.loads((tmp_path / "profile.json").read_text())["profile"]

    lengths = [20, 200, 50, 400, 30]
    _, step = settled_step(lengths, strict=True)
    longest = saved(settled_step([400], strict=True)[1])["memory"]["activation_bytes"]
    for length in lengths:
        step(torch.randn(4, length, 64))
        profile = saved(step)
        assert profile["memory"]["activation_bytes"] == pytest.approx(longest, rel=0.25)
        assert profile["step_s"] == pytest.approx(sum(profile["calls_s"]) / len(profile["calls_s"]))


@pytest.mark.usefixtures("cache")
def test_one_pause_is_not_taken_for_the_time_to_load_a_batch(tmp_path):
    """A report ends a streak of calls, so the call after it is booked singly."""
    _, step = settled_step([8], strict=True)
    for pauses in range(40):
        step.report()
        with mock.patch("time.perf_counter", lambda now=time.perf_counter, later_s=1000 * pauses: now() + later_s):
            for _ in range(8):
                step(torch.randn(4, 8, 64))
    step.save_profile(tmp_path / "profile.json")
    assert json.loads((tmp_path / "profile.json").read_text())["profile"]["between_calls_s"] < 100


@pytest.mark.usefixtures("cache")
def test_a_device_map_has_modules_on_numbered_gpus(facts, files):
    model, step = settled_step([8], strict=True)
    step.save_profile("profile.json")
    memory = facts("predict", "profile.json", "--strategy", "all-reduce", "--workers", 1)["points"][0]["peak_bytes"]
    cluster = files([device("a100", 1, memory // 2), device("t4", 1, memory // 2)])[1:]
    placed = facts("place", "profile.json", *cluster, "--iterations", 50, "--device-map", "map.json")["device_map"]
    assert set(placed.values()) == {0, 1} and set(placed) == {f"layers.{number}" for number in range(4)}
    assert set(placed) < dict(model.named_modules()).keys()


def test_advice_for_gpus_holds_the_map_that_it_rated(facts, files):
    gpus = device("t4", 1, "1GB", "speed = 0.5"), device("a100", 2, "2GB")
    advice = facts("advise", *files(gpus), "--strategy", "model-parallel", "--workers", 2)
    (option,) = advice["options"]
    assert repr(option["device_map"]) in option["code"]
    for rank in option["ranks"]:
        assert rank["layers"] == [layer for layer, gpu in option["device_map"].items() if gpu == 1 + rank["rank"]]


def test_a_trace_is_not_placed_optimally_and_gives_no_map(opweave, files, data):
    trace, cluster = data / "hta" / "cpu_only.json.gz", files([device("cpu", 1, "99GB")])[1:]
    assert "optim" not in opweave("place", trace, *cluster, "--partitioner", "heft").splitlines()[0]
    assert "no data flow" in opweave("place", trace, *cluster, "--device-map", "map.json", status=2)
