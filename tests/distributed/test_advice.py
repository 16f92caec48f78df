"""What `calibrate` measures on real ranks, and every kind of line that `advise` prints for CPUs."""

import json
import os
import re

import pytest
import torch
from job import succeed
from safetensors.torch import save_file
from torch import nn

import opweave as package
from opweave.runtime.comm.calibration import measure_calibration

WIDTH, ROWS = 32, 64
MARGIN = 8  # The table only sketches what the model saves, so real batches are smaller.


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(8)))


def loss_fn(model, x):
    return model(x).square().mean()


def follow(rank, folder, options):
    """Returns each option's first and last loss."""
    os.chdir(folder)
    losses = []
    for option in options:
        with torch.device("meta" if "weights=" in option["code"] else "cpu"):
            model = network()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        names = {"opweave": package, "model": model, "optimizer": optimizer, "loss_fn": loss_fn}
        exec(option["code"].removesuffix(")") + ", strict=True)", names)
        batch = torch.randn(option["batch_per_call"] // MARGIN, WIDTH)
        with names["step"] as step:
            assert step.is_server == (option["ranks"][rank]["role"] == "server")
            if step.is_server:
                step.serve()
            else:
                losses.append([float(step(batch)) for _ in range(8)])
    return losses


def test_every_kind_of_line_trains(opweave, tmp_path):
    model, profile, cluster = network(), tmp_path / "profile.json", tmp_path / "cluster.toml"
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    rows = "".join(f"{number}.0,10,20,{4 * WIDTH * (WIDTH + 1)},1000,{8 * WIDTH * ROWS}\n" for number in range(8))
    profile.write_text("name,forward_ms,backward_ms,parameter_bytes,output_bytes,saved_bytes\n" + rows)
    by_kind = {}
    for memory, flags in (("9MB", ["--global-batch", 4 * ROWS]), ("9MB", []), ("230kB", []), ("150kB", [])):
        cluster.write_text(f'[[device]]\nname = "cpu"\ncount = 4\nmemory = "{memory}"\n')
        facts = json.loads(opweave("advise", profile, "--cluster", cluster, "--batch-size", ROWS, *flags, "--json"))
        for option in sorted(facts["options"], key=lambda option: len(option["ranks"])):
            for word in re.findall(r"\w+=(?:True|False)?|opweave\.\w+", option["code"]):
                by_kind.setdefault((option["strategy"], word), option)
    words = {word for _, word in by_kind}
    assert words >= {"defer_updates=True", "shard_optimizer=True", "replicas=", "memory_limit=", "weights="}
    assert len({strategy for strategy, _ in by_kind}) == 6
    options = list({option["code"]: option for option in by_kind.values()}.values())
    for size in {len(option["ranks"]) for option in options}:
        chosen = [option for option in options if len(option["ranks"]) == size]
        for losses in succeed(size, follow, tmp_path, chosen)[-1]:
            assert losses[-1] < losses[0]


def calibrate(rank, hosts):
    os.environ["GROUP_RANK"] = str(hosts[rank])
    return measure_calibration(stream_s=0.01)


@pytest.mark.parametrize("hosts", [(0, 0), (0, 1, 1, 2)])
def test_a_calibration_measures_what_its_ranks_allow(hosts):
    found, *others = succeed(len(hosts), calibrate, hosts)
    assert others == [None] * len(others)
    assert found.hosts == len(set(hosts))
    assert found.cores_per_host >= 1 and found.error > 0
    kinds = ("pair", "ring", "fan_in", "server", "host")
    assert all(0 < getattr(found, f"{kind}_bandwidth_bytes_per_s") < 1e12 for kind in kinds)
