"""One count of memory for every command. Four layers have 100 MB of weights and save 50 MB each."""

import json

import pytest
import torch
from torch import nn

from opweave import TrainStep

MB = 10**6


@pytest.fixture
def table(tmp_path):
    rows = "".join(f"layer{number},10,20,{100 * MB},{50 * MB}\n" for number in range(4))
    (path := tmp_path / "layers.csv").write_text("name,forward_ms,backward_ms,parameter_bytes,saved_bytes\n" + rows)
    return path


def cluster(folder, *entries):
    (path := folder / "cluster.toml").write_text("".join(f"[[device]]\n{entry}\n" for entry in entries))
    return "--cluster", path


def cpus(folder, count, memory):
    return cluster(folder, f'name = "cpu"\ncount = {count}\nmemory = "{memory}"')


def test_every_command_counts_one_device_alike(opweave, table, tmp_path):
    one = cpus(tmp_path, 1, "10GB")
    for flags, expected_mb in (((), 1600 + 200), (("--bytes-per-parameter", 8), 800 + 200)):

        def facts(*command, flags=flags):
            return json.loads(opweave(command[0], table, *command[1:], *one, *flags, "--json"))

        peaks = [
            facts("predict", "--strategy", "all-reduce", "--workers", 1)["points"][0]["peak_bytes"],
            facts("advise")["options"][0]["peak_bytes"],
            facts("pipeline", "--microbatches", 1)["peak_bytes"][0],
            facts("place", "--partitioner", "heft")["devices"]["cpu0"]["memory_bytes"],
        ]
        assert peaks == [expected_mb * MB] * 4


def test_sharding_divides_the_state_and_decides_what_fits(opweave, table, tmp_path):
    command = "predict", table, "--strategy", "all-reduce", "--workers", 4, *cpus(tmp_path, 4, "1.7GB"), "--json"
    (whole,), (sharded,) = (json.loads(opweave(*command, *flags))["points"] for flags in ((), ["--shard-optimizer"]))
    assert whole["peak_bytes"] - sharded["peak_bytes"] >= 600 * MB
    assert (whole["fits"], sharded["fits"]) == (False, True)


def test_workers_count_the_ranks_of_all_replicas(opweave, table):
    command = "predict", table, "--strategy", "pipeline", "--schedule", "1f1b", "--json", "--workers"
    (one,) = json.loads(opweave(*command, 2))["points"]
    points = json.loads(opweave(*command, "5-7", "--replicas", 3))["points"]
    assert [(point["workers"], point["steps_per_s"]) for point in points] == [
        (6, pytest.approx(3 * one["steps_per_s"]))
    ]
    assert "multiples of 3" in opweave(*command, 4, "--replicas", 3, status=2)


def test_a_pipeline_follows_its_clusters_speeds_and_memory(opweave, table, tmp_path):
    command = "pipeline", table, "--microbatches", 8, "--schedule", "1f1b"
    facts = json.loads(opweave(*command, *cluster(tmp_path, 'name = "fast"\nspeed = 3', 'name = "slow"'), "--json"))
    assert list(map(len, facts["stages"])) == [3, 1]
    assert facts["peak_saved_bytes"] == [300 * MB, 50 * MB]
    assert facts["peak_bytes"] == [1500 * MB, 450 * MB]
    assert "but the limit is" in opweave(*command, *cpus(tmp_path, 2, "700MB"), status=2)
    assert "It has 2 devices" in opweave(*command, "--devices", 3, *cpus(tmp_path, 2, "9GB"), status=2)


@pytest.mark.parametrize(("written", "held_bytes"), [({}, 400), ({"memory_bytes": 150}, 150)])
def test_an_operators_own_memory_stays_as_written(opweave, tmp_path, written, held_bytes):
    forward = {"name": "f", "seconds": 1, "phase": "forward", "parameter_bytes": 100, **written}
    ops = [forward, {"name": "w", "seconds": 1, "phase": "weight_grad", "inputs": ["f"]}]
    (graph := tmp_path / "graph.json").write_text(json.dumps({"format": "opweave-graph", "ops": ops}))
    facts = json.loads(opweave("place", graph, *cpus(tmp_path, 1, "1kB"), "--partitioner", "heft", "--json"))
    assert facts["devices"]["cpu0"]["memory_bytes"] == held_bytes


@pytest.mark.parametrize(
    ("make_optimizer", "state_copies"),
    [(lambda weights: torch.optim.SGD(weights, 0.1), 0), (lambda weights: torch.optim.Adam(weights, amsgrad=True), 3)],
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_profile_records_the_real_state(tmp_path, make_optimizer, state_copies, accumulate):
    model = nn.Sequential(nn.Linear(50, 50, bias=False), nn.Tanh(), nn.Linear(50, 20, bias=False)).double()
    model[0].requires_grad_(False)
    optimizer = make_optimizer(model[2].parameters())
    with TrainStep(model, optimizer, lambda net, x: net(x).sum(), accumulate=accumulate, strict=True) as step:
        for _ in range(6):
            step(torch.randn(10, 50, dtype=torch.float64))
        step.save_profile(tmp_path / "profile.json")
    memory = json.loads((tmp_path / "profile.json").read_text())["profile"]["memory"]
    assert (memory["parameters"], memory["weight_bytes"], memory["gradient_bytes"]) == (1000, 28000, 8000)
    assert memory["optimizer_bytes"] == pytest.approx(8000 * state_copies, abs=8)
    assert 4000 <= memory["activation_bytes"] <= 12000 and memory["largest_activation_bytes"] == 4000


def test_a_bad_size_is_refused(opweave, table):
    assert "--bytes-per-parameter" in opweave(
        "pipeline", table, "--devices", 1, "--microbatches", 1, "--bytes-per-parameter", "nan", status=2
    )
