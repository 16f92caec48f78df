"""Runs each example briefly. Three of them download a pretrained model."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

STEPS = dict.fromkeys(["plain_loop.py", "trainer_distilbert.py", "lora_distilgpt2.py", "lightning_gan.py"], 10)
STEPS |= {"sb3_sac.py": 120, "sb3_ppo.py": 1, "deepxde_burgers.py": 12, "pyg_gin.py": 12}
TWO_RANKS = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TWO_RANKS += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("script", STEPS)
def test_example_trains_scheduled(script, cache, tmp_path):
    command = [sys.executable, Path(__file__).parent / script, str(STEPS[script])]
    environment = os.environ | {"OPWEAVE_CACHE": str(cache)}
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=380)
    assert result.returncode == 0, result.stderr
    assert "OpweaveWarning" not in result.stderr
    assert set(re.findall(r"scheduled +(\d+)% of", result.stdout)) == {"100"}, result.stdout


@pytest.mark.timeout(400)
def test_gpt2_is_fine_tuned_on_two_ranks(cache, tmp_path):
    command = [sys.executable, *TWO_RANKS, Path(__file__).parent / "pipeline_gpt2.py", "4"]
    environment = os.environ | {"OPWEAVE_CACHE": str(cache)}
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=380)
    assert result.returncode == 0, result.stderr
    assert "OpweaveWarning" not in result.stderr
    before, after = map(float, re.findall(r"held-out loss (\S+)", result.stdout))
    assert after < before < 5  # Untrained, it would be near 11.
    shutil.rmtree(tmp_path / "gpt2-checkpoint")


@pytest.fixture
def python(cache, tmp_path):
    def run(*arguments):
        environment = os.environ | {"OPWEAVE_CACHE": str(cache)}
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=180)
        assert result.returncode == 0, result.stderr
        return [float(loss) for loss in re.findall(r"^loss (\S+)", result.stdout, re.MULTILINE)]

    return run


@pytest.mark.timeout(400)
def test_an_exported_schedule_trains_as_one_process_does(python):
    script = Path(__file__).parent / "exported_schedule.py"
    python(script)
    flags = "--devices 2 --microbatches 4 --export order.csv --output plan.json"
    python("-m", "opweave", "pipeline", "profile.json", *flags.split())
    losses = python(*TWO_RANKS, script)

    example = runpy.run_path(str(script))
    model, expected = example["build_model"](), []
    optimizer = torch.optim.Adam(model.parameters())
    inputs, targets = torch.randn(2, 4 * example["MICROBATCH"], example["WIDTH"])
    for _ in range(example["STEPS"]):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(inputs), targets)).backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=1e-5)


@pytest.mark.timeout(400)
def test_a_device_map_is_applied(python, tmp_path):
    script = Path(__file__).parent / "device_map.py"
    python(script)
    (tmp_path / "cluster.toml").write_text('[[device]]\nname = "a100"\ncount = 2\nmemory = "5MiB"')
    flags = "--cluster cluster.toml --iterations 200 --device-map map.json"
    python("-m", "opweave", "place", "profile.json", *flags.split())
    assert set(json.loads((tmp_path / "map.json").read_text())["device_map"].values()) == {0, 1}
    first, *_, last = python(script, "map.json")
    assert last < first
